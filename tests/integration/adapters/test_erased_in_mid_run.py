"""What is erased while an agent runs does not come back from the copy that the agent holds."""

import pytest
from google.adk.errors import StaleSessionError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict

from cellq import AsyncClient, Conflict
from cellq.adapters.adk import CellqMemoryService, CellqSessionService
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.openai_agents import CellqSession
from cellq.adapters.pydantic_ai import CellqConversationStore
from cellq.checkpointer import AgentState, AsyncCheckpointer
from tests.integration.adapters.test_adk import said, texts
from tests.integration.adapters.test_claude import prompt
from tests.integration.adapters.test_pydantic_ai import turn

pytestmark = pytest.mark.anyio


@pytest.fixture
async def client(stack, name):
    async with AsyncClient(stack.redis_url, workspace=name) as opened:
        yield opened


@pytest.fixture(params=["caller", "delete", "clear", "redact"])
def erasure(request):
    return request.param


@pytest.fixture
def erase(client, erasure):
    async def erase(cell, sequences=(), keys=()):
        if erasure == "caller":
            await client.delete_caller("ada", now=True)
        else:
            await (cell.redact(sequences, keys) if erasure == "redact" else getattr(cell, erasure)())

    return erase


async def everything(client):
    return str([await client.cell(info.id).export() for info in await client.list_cells(kind="*")])


async def test_pydantic_ai_does_not_save_its_history_again(client, erase):
    store = CellqConversationStore(client)
    await store.save(Conversation(conversation_id="c", messages=[*turn("a"), *turn("b")]), scope="ada")
    for sequence in 1, 3:
        if loaded := await store.load("c"):
            # As after a history processor, nothing marks the messages that are stored already.
            held = Conversation(conversation_id="c", messages=loaded.messages, revision=loaded.revision)
            await erase(store.cell("c"), [sequence])
            with pytest.raises(ConversationConflict):
                await store.save(held, scope="ada")
    assert "'content': 'a'" not in await everything(client)
    fresh = await store.load("c") or Conversation(conversation_id="c")
    for text in "cd":
        fresh.messages += turn(text)
        await store.save(fresh, scope="ada")
    assert await store.load("c") == fresh


@pytest.mark.parametrize("write", ["summary", "state"])
async def test_adk_stores_no_summary_or_state_from_before(client, erase, write):
    service, key = CellqSessionService(client), {"app_name": "a", "user_id": "ada", "session_id": "s"}
    session = await service.create_session(**key)
    await service.append_event(session, said("secret", delta={"cart": ["secret"]}))
    await erase(service.cell(**key), [2], ["cart"])
    summary = EventCompaction(start_timestamp=0, end_timestamp=1, compacted_content=session.events[0].content)
    actions = {"compaction": summary} if write == "summary" else {"state_delta": {"user:k": session.state}}
    with pytest.raises((StaleSessionError, SessionNotFoundError)):
        await service.append_event(session, Event(author="user", actions=EventActions(**actions)))
    assert "secret" not in await everything(client)
    session = await service.get_session(**key) or await service.create_session(**key)
    for n in range(2):
        await service.append_event(session, said("more", delta={"cart": n}))
    assert (await service.get_session(**key)).state == {"cart": 1}


@pytest.mark.parametrize("when", ["before", "during"])
async def test_adk_makes_no_memories_of_erased_events(client, erasure, erase, when, monkeypatch):
    service, memory = CellqSessionService(client), CellqMemoryService(client)
    user = {"app_name": "a", "user_id": "ada"}
    session, cell = await service.create_session(**user, session_id="s"), service.cell(**user, session_id="s")
    await service.append_event(session, said("secret"))
    session = await service.get_session(**user, session_id="s")
    await service.append_event(session, said("harmless"))
    remember, erasures = memory._remember, [erase]

    async def erase_first(*arguments, **more):
        if erasures:
            await erasures.pop()(cell, [2])
        return await remember(*arguments, **more)

    if when == "before":
        await erase(cell, [2])
    else:
        monkeypatch.setattr(memory, "_remember", erase_first)
    if erasure == "redact":
        await memory.add_session_to_memory(session)
    else:
        with pytest.raises(SessionNotFoundError):
            await memory.add_session_to_memory(session)
    found = await memory.search_memory(**user, query="secret harmless")
    assert texts(found.memories) == (["harmless"] if erasure == "redact" else [])


async def test_an_openai_run_keeps_the_owner_that_it_found(client):
    cell, session = await client.create("s", caller_id="ada"), CellqSession("s", client)
    await session.get_items()
    await client.delete_caller("ada", now=True)
    await session.get_items()
    await session.add_items([{"role": "assistant", "content": "late"}])
    assert (await cell.info()).caller_id == "ada"


@pytest.mark.parametrize("erasure", ["caller", "delete", "clear"])
async def test_claude_does_not_go_on_with_an_erased_transcript(client, erase):
    key, store = {"project_key": "p", "session_id": "s"}, CellqSessionStore(client)
    await CellqSessionStore(client, caller_id="ada").append(key, [prompt("secret")])
    await store.load(key)
    await erase(client.cell(store.cell_id(key)))
    for to, entry in (
        (key, {"type": "last-prompt", "lastPrompt": "secret"}),
        (key, prompt("a reply to the secret", parentUuid="secret")),
        (key, {"type": "system", "uuid": "cut", "parentUuid": None, "logicalParentUuid": "secret"}),
        (key | {"subpath": "subagents/1"}, prompt("work on the secret")),
    ):
        with pytest.raises(Conflict, match="erased"):
            await store.append(to, [entry])
    assert "secret" not in await everything(client)
    await store.append(key, [prompt("anew", parentUuid=None)])
    await store.append(key, [prompt("more", parentUuid="anew")])
    assert len(await store.load(key)) == 2


async def test_a_claude_subagent_has_its_sessions_owner_and_idle_time(client):
    key, store = {"project_key": "p", "session_id": "s"}, CellqSessionStore(client)
    await store.append(key | {"subpath": "early"}, [prompt("a")])
    await client.create(store.cell_id(key), caller_id="ada", idle_seconds=800)
    await store.append(key, [prompt("b")])
    await store.append(key | {"subpath": "late"}, [prompt("c")])
    cells = await client.list_cells(kind="transcript")
    assert [(info.caller_id, info.idle_seconds) for info in cells] == [("ada", 1001)] * 2


async def test_a_checkpointer_does_not_save_an_erased_state_again(client, erase):
    threads, cell = AsyncCheckpointer(client), await client.create("t", kind="thread", caller_id="ada")
    await AsyncCheckpointer(client).save_state("t", AgentState(scratchpad="secret"))
    state = await threads.load_state("t")
    await erase(cell, keys=["agent_state"])
    with pytest.raises(Conflict, match="erased"):
        await threads.save_state("t", state)
    assert "secret" not in await everything(client)
    assert await threads.load_state("t") is None
    await threads.save_state("t", AgentState(scratchpad="new"))
    assert (await threads.load_state("t")).scratchpad == "new"
