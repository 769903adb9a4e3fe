"""`CellqSession`, alone and under the SDK's Runner."""

import asyncio
import random
from functools import partial
from operator import methodcaller
from types import SimpleNamespace

import pytest
from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession, Session
from agents.testing import ScriptedModel, assistant_message, function_call

from cellq import AsyncClient, Client, Conflict
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver, CellqStore
from cellq.adapters.openai_agents import CellqSession
from tests.integration.adapters.graphs import chat, on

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


@pytest.mark.parametrize("cell_id", ["langgraph/{}", "langgraph-store/{}", "claude/{}/s"])
async def test_no_session_touches_another_adapters_cell(url, name, cell_id):
    graph, store, claude = chat(CellqSaver(url)), CellqStore(url, name=name), CellqSessionStore(url)
    key, entry = {"project_key": name, "session_id": "s"}, {"type": "user", "message": {"content": "hi"}}
    state = await graph.ainvoke({"messages": ["hi"]}, on(name))
    await store.aput(("n",), "k", {"a": 1})
    await claude.append(key, [entry])
    session = CellqSession(cell_id.format(name), url)
    assert (await session.get_items(), await session.pop_item()) == ([], None)
    await session.add_items(said("mine"))
    assert await CellqSession(cell_id.format(name), url).get_items() == said("mine")
    await session.clear_session()
    assert (await graph.aget_state(on(name))).values == state
    assert ((await store.aget(("n",), "k")).value, await claude.load(key)) == ({"a": 1}, [entry])


async def test_adapters_whose_prefixes_meet_leave_each_other_alone(url, name):
    saver, claude = CellqSaver(url, prefix=name), CellqSessionStore(url, prefix=name)
    sessions = [CellqSession(f"{name}/{rest}", url) for rest in ("7", "p/s", "p/s/sub")]
    for session in sessions:
        await session.add_items(said("mine"))
    await chat(saver).ainvoke({"messages": ["hi"]}, on("thread"))
    await saver.aprune(["7"], strategy="delete")
    await claude.delete({"project_key": "p", "session_id": "s"})
    assert (await saver.athread_ids(), await claude.list_sessions("p")) == (["thread"], [])
    assert [await session.get_items() for session in sessions] == [said("mine")] * 3
    with pytest.raises(Conflict, match="another adapter's"):
        await CellqSession(f"{name}/thread", url).clear_session()


async def test_a_session_that_was_stored_under_another_adapters_prefix_is_still_found(url, name):
    async with AsyncClient(url) as client:
        await client.cell(f"claude/{name}").append("user_message", said("stored")[0])
    assert await CellqSession(f"claude/{name}", url).get_items() == said("stored")


@pytest.mark.parametrize("how", ["automatic", "manual", "encrypted", "cleared"])
async def test_compacting_keeps_the_cells_owner_expiry_and_metadata(url, name, how):
    async with AsyncClient(url) as client:
        cell = await client.create(name, name="N", metadata={"plan": "pro"}, caller_id="ada", ttl_seconds=999)
        before, inner = await cell.info(), CellqSession(name, client)
        inner = EncryptedSession(name, inner, "a key") if how == "encrypted" else inner
        session = compacting(inner, lambda _: how == "automatic")
        await ask(session, "Oslo")
        if how != "automatic":
            await (session.clear_session() if how == "cleared" else session.run_compaction({"force": True}))
        after = await cell.info()
        assert await session.get_items() == ([] if how == "cleared" else said("summary of 4"))
        assert ("Oslo" in str(await cell.export())) == (how in ("automatic", "manual"))
    for field in ("name", "metadata", "caller_id", "expires_at"):
        assert getattr(after, field) == getattr(before, field)


def compacting(session, should):
    async def compact(model, input):
        return SimpleNamespace(output=said(f"summary of {len(input)}"), usage=None)

    return OpenAIResponsesCompactionSession(
        session.session_id,
        session,
        client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
        compaction_mode="input",
        should_trigger_compaction=should,
    )


def often(found):
    return any("Rome" in str(item) or "Sunny." in str(item) for item in found["session_items"][-2:])


WRAPPERS = {
    "bare": lambda session: session,
    "compacting": lambda session: compacting(session, often),
    "encrypted": lambda session: EncryptedSession("s", session, "a key"),
    "compacting encrypted": lambda session: compacting(EncryptedSession("s", session, "a key"), often),
    "encrypted compacting": lambda session: EncryptedSession("s", compacting(session, often), "a key"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("limit", [None, 2, 5])
async def test_it_does_what_sqlite_session_does(stack, name, wrapper, limit):
    chance, settings = random.Random(f"{wrapper} {limit}"), {"limit": limit}
    reference = SQLiteSession("s", session_settings=settings)
    ours, theirs = map(
        WRAPPERS[wrapper], (CellqSession(name, stack.redis_url, session_settings=settings), reference)
    )
    for step in range(16):
        city, most = chance.choice(["Oslo", "Rome"]) + str(step), chance.choice([None, 0, 1, 3])
        items = said(*(chance.choice(["a", "é\0", "", "x" * 300]) for _ in range(chance.randrange(3))))
        moves = {
            partial(ask, city=city): 6,
            methodcaller("add_items", items): 2,
            methodcaller("get_items", most): 2,
            methodcaller("pop_item"): 2,
            methodcaller("clear_session"): 0.5,
            methodcaller("run_compaction", {"force": True}): "compacting" in wrapper,
        }
        (move,) = chance.choices(list(moves), moves.values())
        assert await move(ours) == await move(theirs), (step, move)
        assert await ours.get_items(99) == await theirs.get_items(99), (step, move)
    reference.close()


async def test_a_compaction_replaces_only_what_it_saw(url, name):
    session = CellqSession(name, url)
    await session.add_items(said(*"abcd"))
    late, fresh = [await session._get_compaction_snapshot(3) for _ in range(2)]
    assert (fresh.items, fresh.complete) == (said(*"bcd"), False)
    assert (await fresh.replace_suffix(1, said("x")), await late.replace_suffix(1, said("y"))) == (
        True,
        False,
    )
    assert await session.get_items() == said(*"abx")
