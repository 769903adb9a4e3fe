"""An adapter's cell beside the rest of cellq: its description, its forks, its lock and its retention."""

import asyncio
import contextvars
from functools import partial

import httpx
import pytest
from google.adk.events import Event, EventActions
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict

from cellq import AsyncClient, CellLocked, LockLost
from cellq.adapters.adk import CellqSessionService
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.openai_agents import CellqSession
from cellq.adapters.pydantic_ai import CellqConversationStore
from cellq.transports.call import segment
from tests.integration.adapters.test_adk import said
from tests.integration.adapters.test_claude import prompt
from tests.integration.adapters.test_locks import steal
from tests.integration.adapters.test_pydantic_ai import turn

pytestmark = pytest.mark.anyio

ITEM = {"role": "user", "content": "hi"}


@pytest.fixture
async def client(stack):
    async with AsyncClient(stack.url) as opened:
        yield opened


def outside(work):
    """As another process would run it."""
    return asyncio.create_task(work, context=contextvars.Context())


@pytest.fixture(params=["pydantic-ai", "adk", "claude", "openai"])
def adapter(request, client, name):
    """A session's cell id, its first write, and a read of the session with a given id."""
    if request.param == "pydantic-ai":
        store = CellqConversationStore(client)
        first = Conversation(conversation_id=name, messages=turn("a"))
        return store.cell(name).id, partial(store.save, first, scope="ada"), store.load
    if request.param == "adk":
        service, user = CellqSessionService(client), {"app_name": name, "user_id": "a/" * 200}
        return (
            service.cell(**user, session_id="s" * 300).id,
            partial(service.create_session, **user, session_id="s" * 300),
            lambda other: service.get_session(**user, session_id=other),
        )
    if request.param == "claude":
        store, key = CellqSessionStore(client), {"project_key": name, "session_id": "s"}
        write = partial(store.append, key, [prompt("a")])
        return store.cell_id(key), write, lambda other: store.load(key | {"session_id": other})
    write = partial(CellqSession(name, client, caller_id="ada").add_items, [ITEM])
    return name, write, lambda other: CellqSession(other, client).get_items()


@pytest.mark.parametrize("metadata", [{"title": "Mine", "metadata": 1, "derived": {"n": 1}}, ["Mine"]])
async def test_the_first_write_keeps_the_description(client, adapter, metadata):
    cell_id, write, _ = adapter
    cell = await client.create(cell_id, name="Trip", metadata=metadata, caller_id="acct", idle_seconds=999)
    await write()
    info = await cell.info()
    assert (info.name, info.caller_id, info.idle_seconds) == ("Trip", "acct", 999)
    if isinstance(metadata, dict):
        assert [info.metadata[each] for each in ("title", "metadata")] == ["Mine", 1]
        assert info.metadata["derived"]["n"] == 1
    else:
        assert metadata == info.metadata or metadata == info.metadata["value"]


async def test_its_framework_loads_a_fork_with_the_default_id(stack, client, adapter):
    cell_id, write, load = adapter
    await write()
    async with httpx.AsyncClient(trust_env=False) as http:
        answer = await http.post(f"{stack.url}/api/v1/cells/{segment(cell_id)}/fork", json={})
    for fork_id in (await client.cell(cell_id).fork()).id, answer.json()["cell"]["id"]:
        assert await load(fork_id[-36:])


async def test_a_fork_of_a_cell_with_the_longest_id_gets_an_id(client, name):
    cell = await client.create(f"{name}/{'é' * 238}/x")
    assert (await cell.fork()).id[:-36] == f"{name}/"


async def test_a_conversations_name_follows_only_its_title(client, name):
    store = CellqConversationStore(client)
    cell = await client.create(store.cell(name).id, name="Trip", caller_id="acct")
    await store.save(Conversation(conversation_id=name, messages=turn("a")), scope="ada")
    for title, expected in (None, "Trip"), ("Oslo", "Oslo"), (None, name):
        await store.update(name, title=title)
        assert (await cell.info()).name == expected
    fork = await store.fork(name)
    assert (await store.cell(fork.conversation_id).info()).caller_id == "acct"


async def test_a_conversation_that_is_saved_during_its_deletion_stays(client, name, monkeypatch):
    store, conversation = CellqConversationStore(client), Conversation(conversation_id=name)
    await store.save(conversation)
    stored = store._stored

    async def save_after_the_read(conversation_id):
        found = await stored(conversation_id)
        await CellqConversationStore(client).save(conversation)
        return found

    monkeypatch.setattr(store, "_stored", save_after_the_read)
    with pytest.raises(ConversationConflict):
        await store.delete_record(name, expected_revision=conversation.revision)
    assert await store.cell(name).exists()


@pytest.mark.parametrize("undo", ["pop", "clear", "branch", "rewind"])
async def test_an_undo_works_inside_the_lock_and_is_refused_outside(client, name, undo):
    if undo == "branch":
        store = CellqConversationStore(client)
        await store.save(held := Conversation(conversation_id=name, messages=turn("a")))
        lock, act = store.lock(name), partial(store.branch, name, at=1, expected_revision=held.revision)
    elif undo == "rewind":
        service, key = CellqSessionService(client), {"app_name": name, "user_id": "u", "session_id": "s"}
        await service.append_event(held := await service.create_session(**key), said("a", invocation_id="i"))
        rewind = Event(author="user", actions=EventActions(rewind_before_invocation_id="i"))
        lock, act = service.lock(**key), partial(service.append_event, held, rewind)
    else:
        await (session := CellqSession(name, client)).add_items([ITEM])
        lock, act = session.lock(), session.pop_item if undo == "pop" else session.clear_session
    async with lock as cell:
        before = await cell.events()
        with pytest.raises(CellLocked):
            await outside(act())
        assert await cell.events() == before
        await act()
        assert await cell.events() != before


async def test_a_claude_sessions_lock_fences_its_subagents(stack, client, name):
    store, key = CellqSessionStore(client), {"project_key": name, "session_id": "s"}
    subagent = key | {"subpath": "subagents/1"}

    async def run():
        async with store.lock(key) as locked:
            await outside(store.append(subagent, [prompt("held")]))
            steal(stack, locked)
            await outside(store.append(subagent, [prompt("stale")]))

    with pytest.raises(LockLost):
        await run()
    assert await store.load(subagent) == [prompt("held")]


async def test_a_workspaces_idle_time_keeps_a_subagent_for_as_long_as_its_session(stack, name):
    async with AsyncClient(stack.redis_url, workspace=name) as client:
        store = CellqSessionStore(client)
        kept, ended = ({"project_key": "p", "session_id": each} for each in ("kept", "ended"))
        for key in kept, ended:
            await store.append(key | {"subpath": "subagents/1"}, [prompt("a")])
            await store.append(key, [prompt("a")])
        async with store.lock(kept):
            await client.set_retention(1)
            async with asyncio.timeout(60):
                while await store.load(ended) or await store.list_subkeys(ended):
                    await asyncio.sleep(0.2)
            assert await store.list_subkeys(kept) == ["subagents/1"]
