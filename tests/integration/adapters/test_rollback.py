"""A cell that goes back to an earlier state in the middle of an adapter's call, as after a loss of writes."""

import claude_agent_sdk as sdk
import pytest

from cellq import AgentState, AsyncCheckpointer, AsyncClient, CheckpointNotFound
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver
from cellq.transports.connection import Connection
from cellq_core.api.kv import SetKv
from cellq_core.api.records import CommitOps, DeleteRecords
from tests.integration.adapters.graphs import deltas, on

pytestmark = pytest.mark.anyio


@pytest.fixture
async def client(stack):
    async with AsyncClient(stack.redis_url) as opened:
        yield opened


@pytest.fixture
def before(monkeypatch):
    """`before(fits, meddle)` runs `meddle` once, just before the next command that fits is sent."""
    waiting, run = [], Connection.run

    async def meddled(self, call):
        if waiting and waiting[0][0](call.request):
            await waiting.pop()[1]()
        return await run(self, call)

    monkeypatch.setattr(Connection, "run", meddled)
    yield lambda fits, meddle: waiting.append((fits, meddle))
    assert not waiting


async def way_back(client, cell_id):
    """A function that makes the cell as it is now."""
    cell = client.cell(cell_id)
    copy = await cell.fork(f"copy/{cell_id}")

    async def go_back():
        await cell.delete()
        await copy.fork(cell_id)

    return go_back


def is_deletion(command):
    return isinstance(command, CommitOps) and any(isinstance(op, DeleteRecords) for op in command.ops)


@pytest.mark.parametrize("lost_turns", [0, 1])
async def test_pruning_deletes_nothing_on_the_strength_of_what_was_lost(client, name, before, lost_turns):
    saver = CellqSaver(client, prefix=name)
    graph = deltas(saver)
    for turn in range(2):
        kept = await graph.ainvoke({"log": [turn]}, on("t"))
    go_back = await way_back(client, saver.cell_id("t"))
    for _ in range(lost_turns):
        await graph.ainvoke({"log": ["lost"]}, on("t"))
    before(is_deletion, go_back)
    await saver.aprune(["t"])
    assert [state.values async for state in graph.aget_state_history(on("t"))] == [kept]


async def test_a_closed_thread_can_be_pruned(client, name):
    saver = CellqSaver(client, prefix=name)
    graph = deltas(saver)
    await graph.ainvoke({"log": [0]}, on("t"))
    latest = await saver.aget_tuple(on("t"))
    await saver.aput(on("t"), latest.checkpoint | {"id": "0"}, {}, {})
    await client.cell(saver.cell_id("t")).close("success")
    await saver.aprune(["t"])
    assert [found.config async for found in saver.alist(on("t"))] == [latest.config]


async def test_a_checkpoint_that_is_lost_while_it_is_read_is_not_given_with_empty_channels(
    client, name, before
):
    saver = CellqSaver(client, prefix=name)
    graph = deltas(saver)
    kept = await graph.ainvoke({"log": [0]}, on("t"))
    go_back = await way_back(client, saver.cell_id("t"))
    await graph.ainvoke({"log": ["lost"]}, on("t"))
    before(lambda command: command.queries[0].lineage, go_back)
    with pytest.raises(CheckpointNotFound):
        await graph.aget_state(on("t"))
    assert (await graph.aget_state(on("t"))).values == kept


async def test_a_copy_can_be_made_again_after_another_saver_deleted_it(client, name):
    source, saver = CellqSaver(client, prefix=f"{name}-source"), CellqSaver(client, prefix=name)
    state = await deltas(source).ainvoke({"log": [0]}, on("t"))
    for _ in range(2):
        await CellqSaver(client, prefix=name).adelete_thread("t")
        await saver.acopy_from(source)
        assert (await deltas(saver).aget_state(on("t"))).values == state


async def test_a_claude_summary_is_not_folded_from_lost_entries(client, name, before):
    store, key = CellqSessionStore(client, prefix=name), {"project_key": "p", "session_id": "s"}
    kept, lost, other, ours = ({"type": "user", "uuid": text} for text in ("kept", "lost", "other", "ours"))
    await store.append(key, [kept])
    go_back = await way_back(client, store.cell_id(key))
    await store.append(key, [lost | {"customTitle": "lost"}])

    async def reuse_the_sequence():
        await go_back()
        await CellqSessionStore(client, prefix=name).append(key, [other])

    before(lambda command: isinstance(command, CommitOps), reuse_the_sequence)
    await store.append(key, [ours])
    (summary,) = await store.list_session_summaries("p")
    assert summary["data"] == sdk.fold_session_summary(None, key, [kept, other, ours])["data"]


async def test_a_thread_whose_cell_goes_during_a_save_is_still_a_thread(client, name, before):
    checkpointer, state = AsyncCheckpointer(client), AgentState(files={"a": "b"})
    before(lambda command: isinstance(command, CommitOps | SetKv), client.cell(name).delete)
    await checkpointer.save_state(name, state)
    assert await checkpointer.load_state(name) == state
