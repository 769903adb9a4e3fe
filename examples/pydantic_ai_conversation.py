"""A Pydantic AI conversation that lives in cellq. A scripted model stands in for a real one.

Start `cellq up`, then run `python examples/pydantic_ai_conversation.py [CONVERSATION_ID]`, twice with one id
to see it go on. It needs the `pydantic-ai` extra.
"""

import asyncio
import sys
from uuid import uuid4

from pydantic_ai import Agent
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from cellq.adapters.pydantic_ai import CellqConversationStore


def weather(city: str) -> str:
    """Tell a city's weather."""
    return f"Sunny in {city}"


async def script(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    if isinstance(messages[-1].parts[-1], ToolReturnPart):
        return ModelResponse([TextPart(f"It is sunny. I was shown {len(messages)} messages.")])
    return ModelResponse([ToolCallPart("weather", {"city": "Oslo"})])


async def main(conversation_id: str) -> None:
    store = CellqConversationStore()
    agent = Agent(FunctionModel(script), system_prompt="Be brief.", tools=[weather])
    async with store.lock(conversation_id):
        conversation = await store.load(conversation_id, scope="ada")
        conversation = conversation or Conversation(conversation_id=conversation_id)
        result = await agent.run("How is the weather in Oslo?", conversation=conversation)
        await store.save(result, scope="ada")
    print(result.output)
    print(f"Try: cellq show {store.cell(conversation_id).id}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else f"chat-{uuid4()}"))
