"""Each adapter says whose its data is, and when it may go."""

import asyncio
import secrets

import pytest
from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph

from cellq import AsyncClient, InvalidRequest
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver, CellqStore
from cellq.adapters.openai_agents import CellqSession
from tests.integration.worker.test_erasure import in_any_index, in_any_restore, on_disk
from tests.support.programs import wait_until

pytestmark = pytest.mark.anyio


def remembering(saver, kept):
    def remember(state, *, store):
        store.put(
            ("notes", state["messages"][-1].content[:4]), "last", {"text": state["messages"][-1].content}
        )

    return StateGraph(MessagesState).add_node(remember).add_edge(START, "remember").compile(saver, store=kept)


def of(caller_id, thread_id):
    return {"configurable": {"thread_id": thread_id, "caller_id": caller_id}}


async def test_one_call_erases_a_user_from_every_copy_and_leaves_the_others(own_stack, tmp_path):
    places = (
        "thread",
        "fork",
        "item",
        "session",
        "claude",
        "subagent",
        "summary",
        "memory",
        "branch",
        "staged",
    )
    markers = {(user, place): secrets.token_hex(12) for user in ("ada", "bob") for place in places}
    async with AsyncClient(own_stack.redis_url, workspace="owners") as client:
        graph = remembering(CellqSaver(client), CellqStore(client))
        for user in "ada", "bob":
            said = {place: text for (whose, place), text in markers.items() if whose == user}
            # The cell is there before any adapter is.
            await client.cell(f"langgraph/{user}").wake("q", delay_seconds=3600)
            await graph.ainvoke({"messages": [HumanMessage(said["thread"])]}, of(user, user))
            await (await client.cell(f"langgraph/{user}").fork()).append("note", said["fork"])
            await CellqStore(client, name="other", caller_id=user).aput((user,), "k", {"text": said["item"]})
            session = CellqSession(user, client, caller_id=user)
            await session.add_items([{"role": "user", "content": "cleared"}])
            await session.clear_session()
            await CellqSession(user, client).add_items([{"role": "user", "content": said["session"]}])
            claude, key = CellqSessionStore(client, caller_id=user), {"project_key": "p", "session_id": user}
            await claude.append(key, [{"type": "user", "message": {"content": said["claude"]}}])
            await claude.append(key | {"subpath": "a"}, [{"type": "user", "text": said["subagent"]}])
            # Its summary reaches a branch while the cell is still nobody's.
            closed = await client.create(f"closed-{user}")
            await closed.close("success", said["summary"])
            memory = client.memory(caller_id=user)
            while not await client.memory().memories(session_id=closed.id):
                await asyncio.sleep(0.1)
            await memory.remember(said["memory"])
            await memory.on(await memory.create_branch(user)).remember(said["branch"])
            await closed.update(caller_id=user)
            await (transaction := memory.transaction()).begin()
            await transaction.remember(said["staged"])

        def left():
            found = on_disk(own_stack.data, markers) | in_any_index(own_stack.data, markers)
            return found | in_any_restore(own_stack, markers, tmp_path / "scratch")

        assert left() == markers.keys()
        report = await client.delete_caller("ada")
        # A memory and a summary on three branches, one more on one of them, and one staged.
        assert (len(report.cells), report.store_items, report.memories) == (6, 2, 8)
        bobs = {key for key in markers if key[0] == "bob"}
        await asyncio.to_thread(wait_until, lambda: left() == bobs, lambda: left() - bobs, pause_seconds=1)
        assert len(await client.list_cells(kind="*", caller_id="bob")) == 6


async def test_a_store_can_be_told_which_items_are_shared(url, name):
    async with AsyncClient(url) as client:
        store = CellqStore(
            client, name=name, caller_id=lambda namespace: name if "mine" in namespace else None
        )
        graph = remembering(CellqSaver(client), store)
        for text in "mine", "ours":
            await graph.ainvoke({"messages": [HumanMessage(text)]}, of(name, name))
        assert (await client.delete_caller(name)).store_items == 1
        assert await store.alist_namespaces() == [("notes", "ours")]


async def test_an_idle_time_ends_no_conversation_that_goes_on(stack, name):
    async with AsyncClient(stack.url) as client:
        store, claude = (
            CellqStore(client, name=name, idle_seconds=3),
            CellqSessionStore(client, idle_seconds=3),
        )
        graph, key = (
            remembering(CellqSaver(client, idle_seconds=3), store),
            {"project_key": name, "session_id": "s"},
        )
        session = CellqSession(name, client, idle_seconds=3)
        await claude.append(key | {"subpath": "early"}, [{"type": "user"}])
        for _ in range(6):
            state = await graph.ainvoke({"messages": [HumanMessage("more")]}, of(7, name))
            await session.add_items([{"role": "user", "content": "more"}])
            await claude.append(key, [{"type": "user"}])
            await asyncio.sleep(0.7)
        assert [
            len(each) for each in (state["messages"], await session.get_items(), await claude.load(key))
        ] == [6] * 3
        assert (await claude.list_subkeys(key), len(await store.asearch(()))) == (["early"], 1)
        assert (await client.cell(f"langgraph/{name}").info()).caller_id == "7"
        await asyncio.sleep(4)
        assert (await session.get_items(), await claude.list_subkeys(key), await store.asearch(())) == (
            [],
            [],
            [],
        )
        assert (await graph.aget_state(of(7, name))).values == {}


@pytest.mark.parametrize(
    "adapter", [CellqSaver, CellqStore, CellqSessionStore, lambda **o: CellqSession("s", **o)]
)
@pytest.mark.parametrize("bad", [{"caller_id": ""}, {"caller_id": ["ada"]}, {"idle_seconds": 0.5}])
async def test_a_bad_owner_or_time_is_refused_at_once(adapter, bad):
    with pytest.raises(InvalidRequest, match=next(iter(bad))):
        adapter(**bad)
