"""A thread where features meet: a user's records, pruning, restores and forks, exports, and erasure."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt

from cellq import CellNotFound, CheckpointNotFound, Conflict, InvalidRequest, RecordQuery, ops
from cellq.adapters.langgraph import CellqSaver, CellqStore
from cellq.adapters.langgraph.thread import Thread
from cellq_core import threads
from tests.integration.adapters.graphs import STATES, agent, chat, extend, on
from tests.integration.adapters.test_threads import contents, say, state_of, stored
from tests.unit.cell.harness import anonymous

# The first three start as the keys of a piece, a checkpoint and a transcript do. The fourth is as long as a
# piece's, and the last two start as a shelved record's and a write's.
KEYS = [b"pdf/0", b"contract.pdf", b"tax", b"pdf/0123456789012", b"c", b"invoice", b"\xfeshelf", b"wc.txt"]


@pytest.fixture
def url(request, stack):
    return stack.redis_url if getattr(request, "param", "") == "redis" else stack.url


on_both_transports = pytest.mark.parametrize("url", ["http", "redis"], indirect=True)


def numbered():
    numbers = count(1)
    return lambda state: [AIMessage(f"<answer {next(numbers)}>")]


def ask(graph, text, thread="t", **options):
    return contents(
        graph.invoke({"messages": [HumanMessage(text, id=text)]}, on(thread), **options)["messages"]
    )


def values_in(cell, keys=KEYS):
    pages = cell.read([RecordQuery(key=key) for key in keys]).results
    return {record.key: record.value for page in pages for record in page.records}


@on_both_transports
def test_a_users_records_stand_beside_the_thread(client, saver, cell):
    graph, kept = chat(saver), {key: b"%PDF " + key for key in KEYS}
    first = say(graph, "one")
    for value in (lambda key: b"<draft>", kept.get):
        cell.commit([ops.put_record(key, value(key)) for key in KEYS])
    say(graph, "two", on("t", metadata={"run_id": "second"}))
    assert (len(list(saver.list(on("t")))), len(list(saver.list(None)))) == (6, 6)
    saver.copy_thread("t", "copy")
    children = [cell.fork(saver.cell_id("u"), sequence=2), client.cell(saver.cell_id("copy"))]
    cell.restore(sequence=2)
    assert values_in(cell) == kept
    saver.delete_for_runs(["second"])
    saver.prune(["t", "u", "copy"])
    for each in (cell, *children, client.import_cell(cell.export(), saver.cell_id("v"))):
        assert values_in(each) == kept
        assert b"<draft>" not in stored(each)
    assert state_of(graph) == state_of(graph, "u") == state_of(graph, "v") == first


def test_a_users_records_outlast_the_pruning_and_adoption_of_an_old_thread(saver, cell, unadopted):
    said = say(chat(saver), "one")
    cell.commit([ops.put_record(key, b"%PDF") for key in KEYS])
    saver.prune(["t"])
    assert (contents(cell.context()), len(values_in(cell.fork()))) == (said, len(KEYS))


def test_deleting_a_users_records_leaves_the_thread_whole(saver, cell):
    graph = chat(saver)
    say(graph, "one")
    both = say(graph, "two")
    undo = cell.restore(sequence=2).undo_checkpoint_id
    cell.commit([ops.put_record(key, b"%PDF") for key in KEYS])
    deletions = [
        ops.delete_records(key=b"c"),
        ops.delete_records(prefix=b"p"),
        ops.delete_records(start=b"a", end=b"u"),
    ]
    done = cell.commit([*deletions, ops.collect_records(b"w")])
    assert [result.deleted for result in done.results] == [1, 2, 3, 1]
    cell.restore(undo)
    assert (state_of(graph), len(list(saver.list(on("t")))), list(values_in(cell))) == (
        both,
        6,
        [b"\xfeshelf"],
    )


def test_a_record_that_would_be_taken_for_the_latest_checkpoint_is_refused(saver, cell):
    first = say(chat(saver), "one")
    with pytest.raises(InvalidRequest, match="LangGraph"):
        cell.commit([ops.put_record(b"c" + (50_000).to_bytes(4), b"")])
    assert state_of(chat(saver)) == first


def test_a_cell_with_only_a_users_record_is_no_thread(saver, cell):
    cell.commit([ops.put_record(b"contract.pdf", b"%PDF"), ops.put_record(b"pdf/0", b"%PDF")])
    saver.prune(["t"])
    saver.delete_thread("t")
    assert (saver.thread_ids(), len(values_in(cell))) == ([], 2)


@pytest.mark.parametrize("shape", [chat, agent])
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("change", ["remove", "edit", "clear"])
def test_pruning_erases_a_message_that_has_left_the_state(saver, cell, shape, state, change):
    graph = shape(saver, numbered(), state)
    for text in ("<secret>", "two"):
        ask(graph, text)
    changes = {
        "remove": [RemoveMessage("<secret>")],
        "edit": [HumanMessage("withheld", id="<secret>")],
        "clear": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("afresh")],
    }
    graph.update_state(on("t"), {"messages": changes[change]})
    left = state_of(graph)
    saver.prune(["t"])
    # An edit, or a removal, names the message by its id, which here is its text.
    assert [each.payload for each in cell.events(limit=1)] == [{"redacted": True}]
    assert b"content\xa8<secret>" not in stored(cell)
    cell.redact([1])
    assert state_of(graph) == contents(cell.context()) == left
    assert (len(list(saver.list(on("t")))), ask(graph, "more")[: len(left)]) == (1, left)


def test_pruning_keeps_a_subgraph_that_waits_and_one_that_remembers(saver):
    waits = agent(saver, lambda state: [AIMessage(interrupt("Approve?"))])
    remembers = agent(saver, numbered(), remembers=True)
    for text in ("one", "two"):
        ask(waits, text)
        ask(remembers, text, "u")
        saver.prune(["t", "u"])
        assert [len(list(saver.list(on(thread)))) for thread in "tu"] == [2, 2]
        said = contents(waits.invoke(Command(resume="yes"), on("t"))["messages"])
    assert said == ["one", "looking", "yes", "two", "looking", "yes"]


def test_a_subgraph_that_remembers_keeps_a_message_until_it_is_removed_there_too(saver, cell):
    graph = agent(saver, numbered(), remembers=True)
    graph.invoke({"messages": [HumanMessage("<secret>", id="0")]}, on("t"))
    graph.update_state(on("t"), {"messages": [RemoveMessage("0")]})
    saver.prune(["t"])
    with pytest.raises(Conflict, match="subgraph"):
        cell.redact([1])
    graph.update_state(
        {"configurable": {"thread_id": "t", "checkpoint_ns": "agent"}}, {"messages": [RemoveMessage("0")]}
    )
    saver.prune(["t"])
    assert b"<secret>" not in stored(cell)


@pytest.mark.parametrize(
    "said", ["<secret>", ("user", "<secret>"), [{"role": "user", "content": "<secret>" * 99}]]
)
def test_pruning_erases_a_delta_channels_message_of_any_form(saver, cell, said):
    graph = chat(saver, state="delta")
    for given in (["first"], said):
        graph.invoke({"messages": given}, on("t"))
    graph.update_state(
        on("t"), {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("afresh", id="0")]}
    )
    saver.prune(["t"])
    assert (b"<secret>" in stored(cell), state_of(graph)) == (False, ["afresh"])


def test_a_thread_whose_removal_is_redacted_imports_equal(client, saver, cell):
    say(graph := chat(saver), "one")
    graph.update_state(on("t"), {"messages": [RemoveMessage("one")]})
    cell.redact([3])
    copy = client.import_cell(cell.export(), saver.cell_id("u"))
    assert (copy.info().event_sequence, contents(copy.context())) == (3, ["reply 1"])


@pytest.mark.parametrize("url", ["redis"], indirect=True)
def test_pruning_never_stops_a_threads_only_run(client, name, saver):
    def converse(state, durability):
        graph = agent(saver, numbered(), state)
        return [len(ask(graph, str(turn), state, durability=durability)) for turn in range(6)]

    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(converse, *each) for each in zip(STATES, ["exit", "async", "async"], strict=True)]
        while not all(run.done() for run in runs):
            CellqSaver(client, prefix=name).prune(list(STATES))
    assert [run.result() for run in runs] == [[3, 6, 9, 12, 15, 18]] * 3


def test_pruning_erases_a_transcripts_other_branch_that_the_active_one_has_outgrown(saver, cell):
    graph = chat(saver, state="transcript")
    for text in ("one", "<rewound>"):
        say(graph, text)
    cell.restore(sequence=2)
    said = say(graph, "instead")
    saver.prune(["t"])
    assert (b"<rewound>" in stored(cell), say(graph, "on")[:-2]) == (False, said)


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_run_that_is_rolled_back_takes_its_writes_to_a_delta_channel_with_it(saver, cell, durability):
    graph = chat(saver, lambda state: [AIMessage(state["messages"][-1].content)], "delta")
    first = say(graph, "one")
    graph.invoke({"messages": ["<secret>"]}, on("t", metadata={"run_id": "run"}), durability=durability)
    saver.delete_for_runs(["run"])
    assert (b"<secret>" in stored(cell), say(graph, "two")) == (False, [*first, "two", "two"])


def test_pruning_leaves_alone_a_channel_that_only_lists_what_is_written(saver):
    class Audit(TypedDict):
        log: Annotated[list, DeltaChannel(extend)]

    graph = StateGraph(Audit).add_node("idle", lambda _: {}).add_edge(START, "idle").compile(saver)
    for text in ("first", "second", "third"):
        log = graph.invoke({"log": [AIMessage(text, id="same")]}, on("t"))["log"]
    saver.prune(["t"])
    assert contents(graph.get_state(on("t")).values["log"]) == contents(log) == ["first", "second", "third"]


def test_pruning_erases_writes_that_came_after_their_checkpoint_went(client, name, saver, cell):
    say(chat(saver), "one")
    *_, oldest = saver.list(on("t"))
    saver.prune(["t"])
    CellqSaver(client, prefix=name).put_writes(oldest.config, [("messages", ["<late>"])], "task")
    saver.prune(["t"])
    assert b"<late>" not in stored(cell)


@on_both_transports
def test_pruning_is_no_activity_but_the_feed_tells_of_it(client, name, cell):
    saver = CellqSaver(client, prefix=name, idle_seconds=3600)
    graph = chat(saver, state="delta")
    for thread in "ttu":
        graph.invoke({"messages": ["hi"]}, on(thread))
    cell.close("success", summary="done")
    graph.invoke({"messages": ["hi"]}, on("u"))
    before, cursor = cell.info(), client.changes("now").cursor
    saver.prune(["t"])
    after = cell.info()
    assert (after.updated_at, after.expires_at) == (before.updated_at, before.expires_at)
    assert (len(list(saver.list(on("t")))), len(state_of(graph))) == (1, 4)
    listed = client.list_cells(kind="*", id_prefix=name, order="updated")
    assert [info.id for info in listed] == [saver.cell_id("u"), cell.id]
    assert [c.cell for c in client.feed(cursor, follow=False) if c.cell_id == cell.id][-1:] == [after]


@on_both_transports
@pytest.mark.parametrize(
    ("shape", "durability", "asked", "taken"),
    [
        (agent, "async", 5, 4),
        (agent, "sync", 4, 4),
        (chat, "exit", 3, 2),
        (agent, "exit", 5, 3),
        (chat, "exit", 1, 0),
    ],
)
def test_nothing_after_the_point_is_kept(saver, cell, shape, durability, asked, taken):
    graph = shape(saver, numbered())
    ask(graph, "one", durability=durability)
    kept = ask(graph, "two", durability=durability)[:taken]
    child = cell.fork(saver.cell_id("u"), event_id=cell.events()[asked - 1].id)
    assert (child.info().forked_from.sequence, child.info().event_sequence) == (taken, taken)
    assert b"<answer 2>" not in stored(child)
    assert cell.restore(sequence=asked) == taken
    assert cell.events()[-1].payload["target_sequence"] == taken
    for each, thread in ((cell, "t"), (child, "u")):
        assert state_of(graph, thread) == contents(each.context()) == kept


def test_a_branch_from_among_a_checkpoints_messages_starts_before_them(saver, cell):
    ask(graph := agent(saver, numbered()), "one")
    assert cell.append("note", "again", parent_sequence=2).parent_sequence == 1
    assert state_of(graph) == contents(cell.context()) == ["one"]


def test_the_command_line_says_where_it_landed(stack, saver, cell):
    ask(agent(saver, numbered()), "one")
    forked, restored = (stack.cli(verb, cell.id, "--sequence", "2") for verb in ("fork", "restore"))
    assert all("sequence 1 was taken" in done.stderr for done in (forked, restored))
    assert f"Restored {cell.id} to sequence 1." in restored.stdout


def test_an_event_with_what_was_written_after_it_is_a_point_that_does_not_move(saver, cell):
    graph = agent(saver, numbered())
    first = ask(graph, "one")
    # As a task's writes do when they come late.
    saver.put_writes(list(saver.list(on("t")))[1].config, [("branch", None)], "late")
    cell.set("seen", True)
    at_the_head = cell.fork(saver.cell_id("head"), checkpoint_id="after-3")
    ask(graph, "<two>")
    later = cell.fork(saver.cell_id("later"), checkpoint_id="after-3")
    assert b"<two>" not in stored(later)
    assert (cell.restore("after-5"), cell.restore("after-3")) == (4, 3)
    for each, thread in ((at_the_head, "head"), (later, "later"), (cell, "t")):
        assert (state_of(graph, thread), contents(each.context()), each.kv()) == (
            first,
            first,
            {"seen": True},
        )


@pytest.mark.parametrize("remembers", [None, True])
def test_a_subgraph_that_overtook_the_users_message_is_run_again(saver, cell, monkeypatch, remembers):
    graph, store = agent(saver, numbered(), remembers=remembers), Thread.store
    answered = []

    async def slow_for_the_root(thread, roots, records, *more):
        """The root's checkpoint with the user's message is stored after all that its subgraph stores."""
        is_root = records[-1].key.startswith(threads.namespace_key(""))
        if is_root and b"branch:to:agent" in records[-1].value and not answered:
            while await thread.read([RecordQuery(prefix=b"w" + records[-1].key)]) == [[]]:
                await asyncio.sleep(0.01)
            answered.append(True)
        await store(thread, roots, records, *more)

    monkeypatch.setattr(Thread, "store", slow_for_the_root)
    assert (ask(graph, "one")[-1], answered) == ("<answer 1>", [True])
    undo = cell.restore(sequence=1).undo_checkpoint_id
    assert contents(graph.invoke(None, on("t"))["messages"]) == ["one", "looking", "<answer 2>"]
    cell.restore(undo)
    assert state_of(graph) == ["one", "looking", "<answer 1>"]


@pytest.mark.parametrize(
    ("shape", "state", "durability", "erasure"),
    [
        (chat, "list", "async", "caller"),
        (chat, "list", "exit", "thread"),
        (chat, "list", "sync", "message"),
        (chat, "delta", "exit", "clear"),
        (chat, "transcript", "async", "caller"),
        (agent, "list", "async", "caller"),
        (agent, "list", "sync", "message"),
        (agent, "delta", "async", "thread"),
        (agent, "transcript", "exit", "clear"),
    ],
)
def test_what_is_erased_during_a_run_stays_erased(
    client, name, saver, cell, shape, state, durability, erasure
):
    other = CellqSaver(client, prefix=name)

    def erase(_):
        if erasure == "message":
            shape(other, None, state).update_state(on("t"), {"messages": [RemoveMessage("0")]})
        {
            "caller": lambda: client.delete_caller(name, now=True),
            "thread": lambda: saver.delete_thread("t"),
            "clear": cell.clear,
            "message": lambda: other.prune(["t"]),
        }[erasure]()
        return [AIMessage("You said <secret>")]

    config = {"configurable": {"thread_id": "t", "caller_id": name}}
    shape(saver, numbered(), state).invoke({"messages": [HumanMessage("<secret>", id="0")]}, config)
    with pytest.raises(CheckpointNotFound, match="deleted"):
        ask(shape(saver, erase, state), "two", durability=durability)
    if erasure in ("caller", "thread"):
        with pytest.raises(CellNotFound):
            cell.info()
    else:
        assert b"<secret>" not in stored(cell)
    assert "<secret>" not in str(ask(shape(saver, numbered(), state), "three", durability=durability))


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("is_watched", [False, True])
def test_a_subgraph_that_starts_after_an_erasure_stores_nothing(saver, cell, durability, is_watched):
    say(chat(saver), "<secret>")
    inner = agent(None, lambda state: [interrupt("Approve?")])

    def erase_then_call(state):
        cell.delete(now=True)
        if is_watched:
            assert saver.get_tuple(on("t")) is None
        return inner.invoke(state)["messages"]

    with pytest.raises(CheckpointNotFound):
        ask(chat(saver, erase_then_call), "two", durability=durability)
    with pytest.raises(CellNotFound):
        cell.info()


@pytest.mark.parametrize("is_old_run", [False, True])
def test_a_write_that_overtakes_its_checkpoint_after_an_erasure_shares_its_fate(saver, cell, is_old_run):
    say(chat(saver), "one")
    parent = saver.get_tuple(on("t")).config if is_old_run else on("t")
    cell.delete(now=True)
    assert saver.get_tuple(on("t")) is None
    checkpoint = empty_checkpoint()
    config = {"configurable": {"thread_id": "t", "checkpoint_id": checkpoint["id"]}}

    async def overtake():
        writing = asyncio.create_task(saver.aput_writes(config, [("messages", ["early"])], "task"))
        await asyncio.wait([writing], timeout=0.1)
        return await asyncio.gather(writing, saver.aput(parent, checkpoint, {}, {}), return_exceptions=True)

    assert isinstance(asyncio.run(overtake())[0], CheckpointNotFound) == is_old_run
    assert [len(each.pending_writes) for each in saver.list(on("t"))] == ([] if is_old_run else [1])
    assert saver.thread_ids() == ([] if is_old_run else ["t"])


def test_a_store_keeps_nothing_of_a_user_who_is_deleted_between_its_calls(client, name):
    store = CellqStore(client, name=name, caller_id=name, ttl={"default_ttl": 60})
    store.put(("users",), "seat", {"text": "<secret>"})
    assert store.get(("users",), "seat")
    client.delete_caller(name, now=True)
    store.put(("users",), "meal", {"text": "new"})
    assert [item.key for item in store.search(("users",))] == ["meal"]
    client.delete_caller(name, now=True)
    assert store.search(("users",)) == []


@pytest.mark.parametrize("url", ["redis"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_a_random_thread_keeps_to_a_list_of_its_messages(client, saver, seed):
    chance, thread, said, points = random.Random(seed), "start", [], {0: []}
    graph = [chat, agent][seed % 2](saver, numbered(), list(STATES)[seed // 2 % 3])
    was_pruned = False
    for step in range(24):
        cell = client.cell(saver.cell_id(thread))
        move = (
            chance.choice(["say"] * 4 + ["remove", "prune", "prune", "restore", "fork", "move"])
            if said
            else "say"
        )
        if move == "say":
            now = ask(graph, f"<said {step}>", thread, durability=chance.choice(["sync", "async", "exit"]))
            assert now[: len(said) + 1] == [*said, f"<said {step}>"]
            last, said = cell.info().event_sequence, now[: len(said)]
            points |= {last - len(now) + at: now[:at] for at in range(len(said) + 1, len(now) + 1)}
            said = now
        elif move == "remove":
            messages = graph.get_state(on(thread)).values["messages"]
            graph.update_state(
                on(thread), {"messages": [RemoveMessage(messages[at := chance.randrange(len(said))].id)]}
            )
            said = points[cell.info().event_sequence] = said[:at] + said[at + 1 :]
        elif move == "prune":
            saver.prune([thread])
            was_pruned = True
            shown = [event.payload.get("content") for event in cell.events(branch="all")]
            assert sorted(filter(None, shown)) == sorted(said), (step, move)
        elif move == "move":
            document = cell.export()["export"]
            cell = client.import_cell({"export": document}, saver.cell_id(thread := str(step)))
            assert anonymous(cell.export()["export"]) == anonymous(document) | {
                "meta": anonymous(document)["meta"] | {"name": cell.id}
            }
        else:
            asked = chance.choice([each.sequence for each in cell.events() if each.sequence in points])
            try:
                if move == "restore":
                    taken = cell.restore(sequence=asked)
                    points[cell.info().event_sequence] = points[taken]
                else:
                    cell = cell.fork(saver.cell_id(str(step)), sequence=asked)
                    taken, thread = cell.info().forked_from.sequence, str(step)
                assert taken <= asked
                said = points[taken]
            except CheckpointNotFound:
                assert was_pruned
        cell.checkpoint()
        assert state_of(graph, thread) == contents(cell.context()) == said, (step, move)
