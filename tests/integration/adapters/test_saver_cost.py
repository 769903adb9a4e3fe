"""What a thread costs in bytes and round trips."""

import os
from contextlib import contextmanager, suppress

import msgspec
import pytest
from langchain_core.messages import AIMessage, HumanMessage

from cellq import Client
from cellq.adapters.langgraph import CellqSaver
from cellq.transports.connection import Connection
from cellq_core.identity import cell_name
from tests.integration.adapters.graphs import chat, deltas, on
from tests.support.programs import paths_in, wait_until


def kilobyte():
    return os.urandom(512).hex()


def size_of(path):
    """A scrub may take the file away at any moment."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def converse(saver, turns):
    graph = chat(saver, lambda state: [AIMessage(kilobyte())])
    for _ in range(turns):
        state = graph.invoke({"messages": [HumanMessage(kilobyte())]}, on("t"))
    return state["messages"]


@pytest.fixture
def traffic(monkeypatch):
    """`with traffic() as calls` collects the bytes sent and received by each round trip."""

    @contextmanager
    def watch():
        calls, run = [], Connection.run

        async def counted(self, call):
            read, sent = call.read, len(msgspec.msgpack.encode(call.request))
            call.read = lambda result: (calls.append((sent, len(result))), read(result))[1]
            return await run(self, call)

        with monkeypatch.context() as patched:
            patched.setattr(Connection, "run", counted)
            yield calls

    return watch


def test_a_thread_grows_with_its_turns_and_pruning_gives_the_space_back(own_stack, name, tmp_path):
    stack = own_stack
    saver = CellqSaver(stack.redis_url, prefix=name)
    file_name = cell_name("default", saver.cell_id("t"))

    def file_bytes(cell):
        """Of the file as it is restored from the bucket, receipts and indexes included."""
        cell.evict()
        cell.info()
        return wait_until(
            lambda: sum(map(size_of, paths_in(stack.data, f"workers/**/{file_name}.*/db"))), "a file"
        )

    with Client(stack.redis_url) as client:
        cell, sizes = client.cell(saver.cell_id("t")), []
        for _ in range(2):
            messages = converse(saver, 200)
            sizes.append(file_bytes(cell))
        assert len(list(saver.list(on("t"), filter={"step": 0}))) == 1
        saver.prune(["t"])
        assert file_bytes(cell) < 0.75 * sizes[1]
        # The erasure that follows packs what is left, to under twice the messages' own text.
        wait_until(lambda: file_bytes(cell) < 2 * 800 * 1024, "the file to shrink")
        cell.export_to(tmp_path / "db", format="sqlite")
        stored = (tmp_path / "db").read_bytes()
        assert {stored.count(message.content.encode()) for message in messages} == {1}
        print("Bytes at 200 turns, at 400, and pruned:", *sizes, file_bytes(cell))
    assert 400 * 1024 < sizes[0] <= 3_000_000
    assert sizes[1] <= 2.15 * sizes[0]
    assert CellqSaver(stack.url, prefix=name).get(on("t"))["channel_values"]["messages"] == messages


def test_a_turn_moves_its_own_messages_and_not_the_threads(stack, name, traffic):
    ours, theirs = (CellqSaver(stack.redis_url, prefix=name) for _ in range(2))
    converse(ours, 50)
    with traffic() as calls:
        assert len(theirs.get(on("t"))["channel_values"]["messages"]) == 100
    assert len(calls) == 1
    for saver in (ours, theirs, ours):
        with traffic() as calls:
            converse(saver, 1)
        # One get, three puts, and the writes of two tasks.
        assert len(calls) == 6
        assert max(map(sum, zip(*calls, strict=True))) < 16_000


def test_a_delta_channels_history_is_one_round_trip(stack, name, traffic):
    saver = CellqSaver(stack.redis_url, prefix=name)
    for turn in range(10):
        deltas(saver).invoke({"log": [turn]}, on("t"))
    with traffic() as calls:
        history = CellqSaver(stack.url, prefix=name).get_delta_channel_history(
            config=on("t"), channels=["never"]
        )
    assert (len(calls), len(history["never"]["writes"])) == (1, 30)
