"""An OpenAI Agents SDK conversation that lives in cellq. A scripted model stands in for a real one.

Start `cellq up`, then run `python examples/openai_agents_session.py`. It needs the `openai-agents` extra.
"""

import asyncio
from uuid import uuid4

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from cellq.adapters.openai_agents import CellqSession


@function_tool
def weather(city: str) -> str:
    """Tell a city's weather."""
    return f"Sunny in {city}"


async def main() -> None:
    model = ScriptedModel(
        [
            [function_call("weather", {"city": "Oslo"}, call_id="call-1")],
            [assistant_message("It is sunny in Oslo.", item_id="answer-1")],
            [assistant_message("No umbrella needed.", item_id="answer-2")],
        ]
    )
    agent, session_id = Agent(name="Forecaster", model=model, tools=[weather]), f"chat-{uuid4()}"
    for question in ("How is the weather in Oslo?", "Do I need an umbrella?"):
        # The session object holds nothing, so each request, in any process, can make its own.
        session = CellqSession(session_id)
        result = await Runner.run(
            agent, question, session=session, run_config=RunConfig(tracing_disabled=True)
        )
        print(question, result.final_output)
    print(f"The model saw {len(model.calls[-1].input)} items. Try: cellq tail {session_id}")


if __name__ == "__main__":
    asyncio.run(main())
