"""`CellqSession`, alone and under the SDK's Runner."""

import asyncio

import pytest
from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool
from agents.memory import Session
from agents.testing import ScriptedModel, assistant_message, function_call

from cellq import Client
from cellq.adapters.openai_agents import CellqSession

pytestmark = pytest.mark.anyio

ITEMS = [
    {"role": "user", "content": "a\0\udc88", "z": 2**64, "a": 1.0},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "done"},
    {"type": "compaction", "encrypted_content": "x"},
    {"type": "rewound"},
    {"id": "a reference"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]},
]


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


@function_tool
def weather(city: str) -> str:
    """Tell a city's weather."""
    return f"Sunny in {city}"


async def ask(session, city):
    """Returns what the model was last shown."""
    call = function_call("weather", {"city": city}, call_id=f"call-{city}", item_id=f"item-{city}")
    model = ScriptedModel([[call], [assistant_message("Sunny.", item_id=f"answer-{city}")]])
    agent = Agent(name="Forecaster", model=model, tools=[weather])
    await Runner.run(agent, f"And {city}?", session=session, run_config=RunConfig(tracing_disabled=True))
    return model.calls[-1].input


async def test_the_runner_carries_a_conversation_with_tools_across_a_restart(own_stack):
    stack, reference = own_stack, SQLiteSession("chat")
    assert await ask(CellqSession("chat", stack.url), "Oslo") == await ask(reference, "Oslo")
    stack.kill()
    stack.start()
    session = CellqSession("chat", stack.redis_url)
    shown = await ask(session, "Rome")
    assert shown == await ask(reference, "Rome")
    assert [item["output"] for item in shown if "output" in item] == ["Sunny in Oslo", "Sunny in Rome"]
    assert await session.get_items() == await reference.get_items()
    reference.close()


async def test_items_come_back_exactly_as_given(url, name):
    session = CellqSession(name, url)
    assert isinstance(session, Session)
    await session.add_items([])
    assert (await session.get_items(), await session.pop_item(), await session.cell.exists()) == (
        [],
        None,
        False,
    )
    await session.add_items(ITEMS)
    assert repr(await session.get_items()) == repr(ITEMS)
    for limit, expected in ((0, []), (2, ITEMS[-2:]), (99, ITEMS), (-1, ITEMS)):
        assert await session.get_items(limit) == expected
    assert await CellqSession(name, url, session_settings={"limit": 1}).get_items() == ITEMS[-1:]
    await session.clear_session()
    await session.clear_session()
    assert await session.get_items() == []


async def test_callers_that_pop_at_once_each_get_another_item(url, name):
    items = said(*"abcdefghijkl")
    await CellqSession(name, url).add_items(said("first") + items)
    popped = await asyncio.gather(*(CellqSession(name, url).pop_item() for _ in items))
    assert sorted(popped, key=str) == items
    assert await CellqSession(name, url).get_items(1) == said("first")


async def test_a_session_is_an_ordinary_cell(stack, url, name):
    session = CellqSession(name, url)
    await session.add_items(said("one", "two"))
    with Client(url) as client:
        cell = client.cell(name)
        cell.fork(f"{name}-fork")
        cell.restore(sequence=1)
        cell.append("trace", {"role": "not an item"})
        cell.append("user_message", {"content": "three"})
        assert [message.content for message in cell.messages()] == ["one", "three"]
    assert await session.get_items(2) == said("one", "three")
    assert await CellqSession(f"{name}-fork", url).get_items() == said("one", "two")
    assert [await session.pop_item() for _ in range(3)] == [*said("three", "one"), None]


async def test_any_session_id_works(url, name):
    ids = [f"{name}\n", f"%={name}%0A", name * 20, name * 21, f"{name}\udc88"]
    for number, session_id in enumerate(ids):
        await CellqSession(session_id, url).add_items(said(number))
    assert [await CellqSession(each, url).get_items() for each in ids] == [said(n) for n in range(len(ids))]
