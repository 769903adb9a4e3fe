"""A Google ADK session that lives in cellq, with memory. A scripted model stands in for a real one.

Start `cellq up`, then run `python examples/adk_session.py [SESSION_ID]`, twice with one id to see it go on.
It needs the `adk` extra.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator
from uuid import uuid4

from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import ToolContext
from google.genai.types import Content, Part

from cellq.adapters.adk import CellqMemoryService, CellqSessionService


def weather(city: str, tool_context: ToolContext) -> dict[str, str]:
    """Tell a city's weather."""
    tool_context.state["lookups"] = tool_context.state.get("lookups", 0) + 1
    tool_context.state["user:city"] = city
    return {"sky": f"Sunny in {city}"}


class ScriptedModel(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        if llm_request.contents[-1].parts[0].function_response:
            part = Part(text=f"It is sunny. I was shown {len(llm_request.contents)} messages.")
        else:
            part = Part.from_function_call(name="weather", args={"city": "Oslo"})
        yield LlmResponse(content=Content(role="model", parts=[part]))


async def main(session_id: str) -> None:
    sessions, memory = CellqSessionService(), CellqMemoryService()
    agent = Agent(name="forecaster", model=ScriptedModel(model="script"), tools=[weather])
    runner = Runner(
        app_name="weather",
        agent=agent,
        session_service=sessions,
        memory_service=memory,
        auto_create_session=True,
    )
    whose = {"user_id": "ada", "session_id": session_id}
    question = Content(role="user", parts=[Part(text="How is the weather in Oslo?")])
    async with sessions.lock(app_name="weather", **whose):
        async for event in runner.run_async(**whose, new_message=question):
            if event.is_final_response():
                print(event.content.parts[0].text)
    session = await sessions.get_session(app_name="weather", **whose)
    await memory.add_session_to_memory(session)
    found = await memory.search_memory(app_name="weather", user_id="ada", query="a city in Norway")
    print(f"State: {session.state}. Remembered: {found.memories[0].content.parts[0].text}")
    print(f"Try: cellq show {sessions.cell(app_name='weather', **whose).id}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else f"chat-{uuid4()}"))
