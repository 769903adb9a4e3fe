"""`CellqSaver` against LangGraph's own suite, and against `InMemorySaver` on real graphs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from cellq import CellExists, CheckpointNotFound
from cellq.adapters.langgraph import CellqSaver
from cellq_core.api.records import RecordQuery
from tests.integration.adapters import graphs
from tests.integration.adapters.graphs import chat, deltas, on, review, story
from tests.support.serializers import Scrambler


@pytest.fixture
def saver(url, name):
    return CellqSaver(url, prefix=name)


def say(graph, text, config=None):
    message = HumanMessage(text, id=text[:20])
    return [each.content for each in graph.invoke({"messages": [message]}, config or on("t"))["messages"]]


def stored_bytes(client, saver, thread_id="t"):
    (page,) = client.cell(saver.cell_id(thread_id)).read([RecordQuery(prefix=b"")]).results
    return b"".join(record.value for record in page.records)


@pytest.mark.anyio
async def test_langgraphs_conformance_suite_passes_whole(url):
    @checkpointer_test(name="CellqSaver")
    async def new_saver():
        yield CellqSaver(url, prefix=uuid4().hex)

    results = (await validate(new_saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert (sum(r.tests_passed for r in results), sum(r.tests_skipped for r in results)) == (81, 0)


def test_a_run_resumed_in_another_process_outlives_its_worker(own_stack):
    stack, start = own_stack, {"messages": [HumanMessage("Begin", id="0")]}
    expected = review(InMemorySaver())
    graph = review(CellqSaver(stack.url), midway=stack.kill_worker)
    for each in (expected, graph):
        assert each.invoke(start, on("t"))["__interrupt__"][0].value == "Approve?"
    assert story(graph, on("t")) == story(expected, on("t"))
    expected.invoke(Command(resume="approved"), on("t"))
    subprocess.run([sys.executable, graphs.__file__, stack.redis_url, "t"], check=True, timeout=60)
    assert graph.get_state(on("t")).values["notes"][-4:] == ["approved", "filed 0", "filed 1", "filed 2"]
    assert story(graph, on("t")) == story(expected, on("t"))


@pytest.mark.anyio
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_an_async_run_has_the_history_that_it_has_in_memory(saver, durability):
    stories = []
    for graph in (review(saver), review(InMemorySaver())):
        for step in ({"messages": [HumanMessage("Begin", id="0")]}, Command(resume="approved")):
            await graph.ainvoke(step, on("t"), durability=durability)
        stories.append(story(graph, on("t")))
    assert stories[0] == stories[1]


def test_edits_removals_and_time_travel_agree_with_memory(url, name, saver):
    def reply(state):
        first, *_, last = [*state["messages"]] * 2
        if last.content == "mutate":
            first.content, first.additional_kwargs["seen"] = "changed in place", True
        edits = {"edit": [HumanMessage("edited", id=first.id)], "remove": [RemoveMessage(id=first.id)]}
        return [*edits.get(last.content, []), AIMessage("ok", id=f"after {last.id}")]

    def run(graph):
        for text in ("one", "two", "mutate", "edit", "remove"):
            graph.invoke({"messages": [HumanMessage(text, id=text)]}, on("t"), durability="sync")
        past = list(graph.get_state_history(on("t")))[9].config
        say(graph, "another way", past)
        say(graph, "and on", graph.update_state(past, {"messages": [HumanMessage("rewritten", id="two")]}))
        return story(graph, on("t"))

    expected = run(chat(InMemorySaver(), reply))
    assert run(chat(saver, reply)) == expected
    assert story(chat(CellqSaver(url, prefix=name)), on("t")) == expected


@pytest.mark.parametrize("meddling", ["write", "prune", "delete", "replace"])
@pytest.mark.parametrize("mid_run", [False, True])
def test_what_another_process_did_to_the_thread_is_never_missed(url, name, saver, meddling, mid_run):
    other = CellqSaver(url, prefix=name)
    ours, theirs, text = chat(saver), chat(other), "first " * 100
    say(ours, text)
    say(theirs, "elsewhere", on("u"))

    def meddle():
        if meddling in ("write", "prune"):
            theirs.update_state(on("t"), {"messages": [RemoveMessage(id=text[:20])]})
        if meddling == "prune":
            other.prune(["t"])
        if meddling in ("delete", "replace"):
            other.delete_thread("t")
        if meddling == "replace":
            other.copy_thread("u", "t")
        return [AIMessage("meddled")]

    left = {"delete": [], "replace": ["elsewhere", "reply 1"]}.get(meddling, ["reply 1"])
    run = partial(
        chat(saver, lambda state: meddle()).invoke, {"messages": ["next"]}, on("t"), durability="sync"
    )
    if mid_run and meddling == "write":
        run()
        expected = [text, "reply 1", "next", "meddled"]
    else:
        with pytest.raises(CheckpointNotFound) if mid_run else nullcontext():
            run() if mid_run else meddle()
        expected = [*left, *["next"] * (mid_run and meddling == "prune"), text]
        assert say(ours, text)[:-1] == expected
    fresh = chat(CellqSaver(url, prefix=name)).get_state(on("t"))
    assert [message.content for message in fresh.values["messages"]][: len(expected)] == expected


def test_delta_channels_read_the_same_after_pruning_and_deleting_runs(saver):
    graph, expected = deltas(saver), deltas(InMemorySaver())
    for turn in range(9):
        config = on("t", metadata={"run_id": f"run {turn}"})
        assert graph.invoke({"log": [turn]}, config) == expected.invoke({"log": [turn]}, config)
        if turn == 2:
            assert story(graph, on("t")) == story(expected, on("t"))
            saver.delete_for_runs(["run 1"])
            assert [s.values for s in graph.get_state_history(on("t"))] == [
                s.values for s in expected.get_state_history(on("t")) if s.metadata["run_id"] != "run 1"
            ]
        if turn in (3, 4, 7):
            saver.prune(["t"])
            saver.prune(["t"])
            assert len(list(saver.list(on("t")))) == 1
        assert graph.get_state(on("t")).values == expected.get_state(on("t")).values


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_delta_channels_survive_updates_time_travel_and_pruning(stack, name, durability):
    def run(saver, prune):
        graph, seen = deltas(saver), []
        for turn in range(6):
            graph.invoke({"log": [turn]}, on("t"), durability=durability)
            if turn == 1:
                past = graph.get_state(on("t")).config
            if turn == 2:
                graph.update_state(past, {"log": ["instead"]}, as_node="a")
            if turn == 4:
                graph.update_state(on("t"), {"never": ["by hand"]}, as_node="a")
            if turn >= 2:
                prune()
            seen.append(graph.get_state(on("t")).values)
        return seen

    saver = CellqSaver(stack.redis_url, prefix=name)
    assert run(saver, lambda: saver.prune(["t"])) == run(InMemorySaver(), lambda: None)


def test_threads_are_copied_from_another_saver_and_go_on(saver):
    source = InMemorySaver()
    review(source).invoke({"messages": [HumanMessage("Begin", id="0")]}, on("waiting"))
    for turn in range(4):
        deltas(source).invoke({"log": [turn]}, on("deltas"))
    assert saver.copy_from(source, ["deltas"]) == 12
    assert saver.copy_from(source) == len(list(source.list(None))) == len(list(saver.list(None)))
    for build, thread, step in ((review, "waiting", Command(resume="yes")), (deltas, "deltas", {"log": [9]})):
        assert build(saver).invoke(step, on(thread)) == build(source).invoke(step, on(thread))
        assert story(build(saver), on(thread)) == story(build(source), on(thread))


def test_any_thread_id_works(saver):
    ids = ["a/b", ".", "", "nul\0", "%=a", "x" * 600, "x" * 601, "会话"]
    for number, thread_id in enumerate(ids):
        assert say(chat(saver), str(number), on(thread_id)) == [str(number), "reply 1"]
    saver.copy_thread(ids[5], "y" * 600)
    with pytest.raises(CellExists):
        saver.copy_thread(ids[0], ids[1])
    saver.prune("a/b.", strategy="delete")
    assert {found.config["configurable"]["thread_id"] for found in saver.list(None)} == {*ids, "y" * 600}
    assert len(list(saver.list(None, limit=4, filter={"source": "loop"}))) == 4


def test_a_state_larger_than_a_request_is_stored(stack, name):
    saver, text = CellqSaver(stack.url, prefix=name, cache_bytes=2**20), os.urandom(7_000_000).hex()
    assert say(chat(saver), text) == [text, "reply 1"]
    assert saver.get(on("t"))["channel_values"]["messages"][0].content == text


def test_an_encrypting_serializer_leaves_no_plain_text_and_still_stores_once(client, name):
    saver = CellqSaver(client, prefix=name, serde=EncryptedSerializer(Scrambler()))
    text = "private " * 5000
    say(chat(saver), text)
    first_bytes = len(stored_bytes(client, saver))
    saver.close()
    assert say(chat(saver), "more")[0] == text
    assert b"private" not in stored_bytes(client, saver)
    assert len(stored_bytes(client, saver)) - first_bytes < len(text)


def test_one_saver_serves_many_threads_while_they_are_pruned(saver):
    def converse(thread_id):
        for turn in range(5):
            said = say(chat(saver), f"{turn} {thread_id} " * 100, on(thread_id))
        return said[::2]

    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(converse, thread_id) for thread_id in "abcd"]
        while not all(run.done() for run in runs):
            saver.prune(list("abcd"))
    assert [run.result() for run in runs] == [[f"{turn} {t} " * 100 for turn in range(5)] for t in "abcd"]
