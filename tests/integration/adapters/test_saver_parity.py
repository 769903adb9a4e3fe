"""Where a graph could tell the saver from `InMemorySaver`, and what the Agent Server asks of it."""

import asyncio
import operator
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, TranscriptConflictError, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptRef, _TranscriptWrite
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from cellq import background
from cellq.adapters.langgraph import CellqSaver
from cellq.adapters.langgraph.putting import CheckpointPut
from cellq.transports.connection import Connection
from tests.integration.adapters.graphs import chat, deltas, on, story


@pytest.fixture
def saver(stack, name):
    return CellqSaver(stack.redis_url, prefix=name)


class Lists(TypedDict):
    items: Annotated[list, operator.add]
    step: int


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_a_change_in_place_that_is_not_returned_is_not_saved(url, name, cache_bytes):
    def meddle(state):
        state["items"].append("in place")
        return {"step": 1}

    stories = []
    for saver in (CellqSaver(url, prefix=name, cache_bytes=cache_bytes), InMemorySaver()):
        graph = StateGraph(Lists).add_node(meddle).add_edge(START, "meddle").compile(saver)
        graph.invoke({"items": ["given"]}, on("t"), durability="sync")
        stories.append(story(graph, on("t")))
    assert stories[0] == stories[1]
    assert stories[0][0][0]["items"] == ["given"]


def test_values_are_taken_before_a_put_waits_for_anything(saver, monkeypatch):
    """A node that starts meanwhile may change them in place."""
    items, start = [HumanMessage("given")], background.start
    monkeypatch.setattr(background, "start", lambda work: (items.append("leaked"), start(work))[1])
    checkpoint = empty_checkpoint() | {"channel_values": {"items": items}, "channel_versions": {"items": 1}}
    config = saver.put(on("t"), checkpoint, {}, {"items": 1})
    saver.put_writes(config, [("items", items)], "task")
    found = saver.get_tuple(config)
    assert (len(found.checkpoint["channel_values"]["items"]), len(found.pending_writes[0][2])) == (1, 2)


@pytest.fixture
def gate(monkeypatch):
    """Holds up each checkpoint's commit until it is opened, and then fails it if it has an error."""
    gate, commit = SimpleNamespace(is_open=False, error=None, begun=0), CheckpointPut._commit

    async def held(self):
        gate.begun += 1
        while not gate.is_open:
            await asyncio.sleep(0.005)
        if gate.error:
            raise gate.error
        await commit(self)

    monkeypatch.setattr(CheckpointPut, "_commit", held)
    return gate


@pytest.mark.parametrize("way", ["sync", "async"])
def test_a_slow_put_lets_no_change_in_place_into_the_next_checkpoint(stack, name, gate, way):
    shown = threading.Semaphore(0)

    class Watched(CellqSaver):
        def _checkpoint_put(self, *given):
            put = super()._checkpoint_put(*given)
            shown.release()
            return put

    def meddle(state):
        was_shown = all(shown.acquire(timeout=20) for _ in range(2))
        state["items"].append("in place")
        gate.is_open = True
        interrupt(was_shown)

    saver = Watched(stack.redis_url, prefix=name)
    graph = StateGraph(Lists).add_node(meddle).add_edge(START, "meddle").compile(saver)
    asked = {"items": ["given"]}, on("t")
    graph.invoke(*asked) if way == "sync" else asyncio.run(graph.ainvoke(*asked))
    state = graph.get_state(on("t"))
    assert (state.values["items"], state.interrupts[0].value) == (["given"], True)
    assert not saver._relay._legs


@pytest.mark.parametrize("error", [None, OSError("refused")])
@pytest.mark.parametrize("writes_first", [False, True])
@pytest.mark.parametrize("way", ["sync", "async"])
def test_writes_that_take_over_a_puts_wait_end_only_with_it(saver, gate, error, writes_first, way):
    put, put_writes = saver.aput, saver.aput_writes
    if way == "sync":
        put, put_writes = (partial(asyncio.to_thread, each) for each in (saver.put, saver.put_writes))

    async def run():
        first, second = empty_checkpoint(), empty_checkpoint()
        config = on("t")
        config["configurable"]["checkpoint_id"] = first["id"]
        calls = [put(on("t"), first, {}, {}), put_writes(config, [("a", 1)], "task")]
        tasks = {call: asyncio.create_task(call) for call in (calls[::-1] if writes_first else calls)}
        await tasks[calls[0]]
        waiting = tasks[calls[1]], asyncio.create_task(put(config, second, {}, {}))
        done, _ = await asyncio.wait(waiting, timeout=0.3)
        assert (done, gate.begun) == (set(), 1)
        gate.error, gate.is_open = error, True
        return await asyncio.gather(*waiting, return_exceptions=True)

    outcomes = asyncio.run(run())
    assert [each is error for each in outcomes] == [True, bool(error)]
    assert (len(list(saver.list(on("t")))), gate.begun) == ((0, 1) if error else (2, 2))


def test_with_sync_durability_a_node_runs_only_after_its_checkpoint_is_stored(saver):
    def count(state):
        return {"items": [len(list(saver.list(on("t"))))]}

    builder = StateGraph(Lists).add_sequence([("a", count), ("b", count)]).add_edge(START, "a")
    assert builder.compile(saver).invoke({"items": []}, on("t"), durability="sync")["items"] == [2, 3]


def test_one_node_may_send_more_than_a_commit_holds(saver):
    graph = StateGraph(Lists).add_node("fan", lambda state: {"step": 1}).add_node("each", lambda n: {})
    graph.add_edge(START, "fan").add_conditional_edges(
        "fan", lambda _: [Send("each", n) for n in range(10_001)]
    )
    graph.compile(saver, interrupt_before=["each"]).invoke({"items": []}, on("t"))
    last, before = saver.list(on("t"), limit=2)
    assert [send.arg for send in last.checkpoint["channel_values"]["__pregel_tasks"]] == list(range(10_001))
    assert [value for _, _, value in before.pending_writes] == [1, *(Send("each", n) for n in range(10_001))]


def test_many_writes_to_several_channels_keep_their_order(saver):
    writes, found = [("ab"[n % 3 == 0], [n]) for n in range(1500)] + [("__error__", "x")], []
    for each in (saver, InMemorySaver()):
        first = each.put(
            {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}, empty_checkpoint(), {}, {}
        )
        each.put_writes(first, writes, "task")
        history = each.get_delta_channel_history(
            config=each.put(first, empty_checkpoint(), {}, {}), channels=["b"]
        )
        found.append((each.get_tuple(first).pending_writes, history))
    assert found[0] == found[1]


def test_a_transcript_channel_has_the_history_that_it_has_in_memory(url, name):
    def run(graph):
        def say(text, config):
            graph.invoke({"messages": [HumanMessage(text, id=text)]}, config)

        for text in ("one", "two", "three"):
            say(text, on("t"))
        past = list(graph.get_state_history(on("t")))[3].config
        graph.update_state(on("t"), {"messages": [HumanMessage("edited", id="two"), RemoveMessage("r1")]})
        say("four", on("t"))
        say("another way", past)
        return story(graph, on("t"))

    expected = run(chat(InMemorySaver(), state="transcript"))
    assert run(chat(CellqSaver(url, prefix=name), state="transcript")) == expected
    assert story(chat(CellqSaver(url, prefix=name), state="transcript"), on("t")) == expected


def test_runs_that_overlap_on_a_transcript_each_keep_their_messages(stack, name, saver):
    chat(saver, state="transcript").invoke({"messages": [HumanMessage("start")]}, on("t"))
    together = threading.Barrier(3, timeout=60)

    class Overlapping(CellqSaver):
        def get_transcript(self, **options):
            found = super().get_transcript(**options)
            together.wait()
            return found

    def run(text):
        graph = chat(
            Overlapping(stack.redis_url, prefix=name), lambda _: [AIMessage(f"to {text}")], "transcript"
        )
        return [each.content for each in graph.invoke({"messages": [text]}, on("t"))["messages"]]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, "abc"))
    history = chat(saver, state="transcript").get_state_history(on("t"))
    stored = [[each.content for each in state.values["messages"]] for state in history]
    assert results == [["start", "reply 1", text, f"to {text}"] for text in "abc"]
    assert all(result in stored for result in results)


@pytest.mark.parametrize("seed", range(3))
def test_transcripts_are_taken_and_refused_by_the_rules_that_memory_has(saver, seed):
    chance, savers, outcomes = random.Random(seed), (saver, InMemorySaver()), set()
    root = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
    stored = [(root, _TranscriptRef("none", 0), None, None)]

    def outcome(work):
        try:
            return work()
        except (ValueError, TranscriptConflictError) as error:
            return type(error)

    for step in range(120):
        parent, ref, version, _ = chance.choice(stored[-3:])
        is_new, fork_seq = chance.random() < 0.4, chance.randint(0, ref.head + (chance.random() < 0.1))
        base = (fork_seq if is_new else ref.head) + (chance.random() < 0.1)
        entries = [_TranscriptEntry(base + n + 1, f"m{step}.{n}", [step]) for n in range(chance.randrange(3))]
        fork = (ref.transcript_id, fork_seq) if is_new and version else ()
        write = _TranscriptWrite(
            f"t{step}" if is_new else ref.transcript_id, base, base + len(entries), entries, *fork
        )
        changed = {"m": f"{step:032}.0"} if chance.random() < 0.8 or not version else {}
        write = write if changed or chance.random() < 0.3 else ref
        checkpoint = empty_checkpoint() | {
            "channel_values": {"m": write},
            "channel_versions": {"m": version} | changed,
        }
        put = (
            (parent, checkpoint, {}, changed) if chance.random() < 0.9 or not stored[-1][3] else stored[-1][3]
        )
        found, expected = (outcome(lambda: each.put(*put)) for each in savers)  # noqa: B023
        assert found == expected, (step, put)
        outcomes.add(found if isinstance(found, type) else None)
        if isinstance(found, dict) and changed and put[1] is checkpoint:
            stored.append((found, _TranscriptRef(write.transcript_id, write.head), changed["m"], put))
        asked = chance.choice(stored)[1]
        asked = asked._replace(head=chance.randint(0, asked.head + 1))
        found, expected = (outcome(lambda: each.get_transcript(config=root, ref=asked)) for each in savers)  # noqa: B023
        assert found == expected, (step, asked)
    assert outcomes == {None, ValueError, TranscriptConflictError}


def test_a_rollback_opens_only_its_runs_thread(stack, saver, monkeypatch):
    async def run(thread, turns):
        for turn in range(turns):
            await chat(saver).ainvoke(
                {"messages": ["hi"]}, on(thread, metadata={"run_id": f"{thread} {turn}"})
            )

    async def fill():
        await asyncio.gather(run("long", 70), *(run(str(thread), 2) for thread in range(12)))

    asyncio.run(fill())
    saver.copy_thread("3", "copy")
    asked, send = set(), Connection.run
    monkeypatch.setattr(Connection, "run", lambda self, call: (asked.add(call.cell), send(self, call))[1])
    for run_id, threads in (
        ("3 1", ["3", "copy"]),
        ("long 0", ["long"]),
        ("long 69", ["long"]),
        ("never", []),
    ):
        asked.clear()
        saver.delete_for_runs([run_id])
        assert asked - {""} == set(map(saver.cell_id, threads))
        assert list(saver.list(None, filter={"run_id": run_id})) == []
    saver.prune(["3"], strategy="delete_all")
    assert (saver.get(on("3")), len(saver.get(on("copy"))["channel_values"]["messages"])) == (None, 2)


def test_a_pruned_delta_channel_reads_whole_through_a_wrapper_that_walks_parents(saver):
    """The Agent Server's does not pass `get_delta_channel_history` on."""

    class Wrapper(BaseCheckpointSaver):
        get_tuple = saver.get_tuple

    for turn in range(5):
        values = deltas(saver).invoke({"log": [turn]}, on("t"))
    saver.prune(["t"])
    assert deltas(Wrapper()).get_state(on("t")).values == values
