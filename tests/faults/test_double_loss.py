"""What streams and savers make of Redis and the worker being lost together.

Recovery takes a while, so there is one loss for all. Each story is a generator that pauses three times: for
what it has written to reach the bucket, for the loss, and for its readers to be let back in.
"""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosed

from cellq import CellqError, Client, NewEvent
from cellq.adapters.langgraph import CellqSaver
from tests.acceptance.console.browser import chromium
from tests.acceptance.console.event_source import listen
from tests.integration.adapters.graphs import chat, extend, on
from tests.integration.gateway.helpers import Cell, http, receive
from tests.support.buckets import FileBucket, is_listening
from tests.support.fleet import Fleet
from tests.support.programs import CELLQ, ROOT, free_port, spawn, wait_until
from tests.support.redis_servers import RedisServer

WAIT_SECONDS = 45
# Events 4 to 6 are lost. This many take their place before a reader looks again.
HISTORIES = {"shorter": 1, "as_long": 3, "longer": 5}
STORIES = {}


def story(**variants):
    """Registers a story, once for each value of its one further argument."""

    def register(tell):
        for name, value in variants.items():
            STORIES[f"{tell.__name__}-{name}"] = partial(tell, variant=value)
        if not variants:
            STORIES[tell.__name__] = tell

    return register


class World:
    """Readers are kept away from the loss until the new history is written: one gateway is `frozen`
    meanwhile, the other is `restarted`, and Redis is `relayed`."""

    def __init__(self, folder, held):
        self.folder, self.hold = folder, held.enter_context
        self.pool = self.hold(ThreadPoolExecutor(32))
        self.redis = self.hold(RedisServer(folder / "redis"))
        settings = {"CELLQ_SHARDS": "1", "CELLQ_CONFIRM_SECONDS": "600", "CELLQ_LEASE_SECONDS": "3"}
        self.fleet = self.hold(Fleet(folder, self.redis, FileBucket(folder / "bucket"), 1, 2, **settings))
        self.frozen, self.restarted = (gateway.url for gateway in self.fleet.gateways)
        self._relay_port = free_port()
        self.relayed = f"redis://127.0.0.1:{self._relay_port}"
        self._start_relay()
        held.callback(lambda: self.end(self._relay))
        self.later = held.callback
        self.writer = self.hold(Client(self.redis.url, timeout_seconds=90))
        self.browser = self.hold(chromium())

    def end(self, process):
        process.kill()
        process.wait()

    def _start_relay(self):
        command = [sys.executable, ROOT / "tests/support/relay.py", self._relay_port, self.redis.port]
        self._relay = spawn(command, self.folder / "relay.log")
        wait_until(partial(is_listening, self._relay_port), "the relay")

    def cell(self, events=3):
        cell = self.writer.cell(uuid4().hex)
        say(cell, "kept", events)
        return cell

    def plain(self, url, cell):
        return Cell(self.hold(http(url)), cell.id)

    def soon(self, work, *arguments):
        return self.pool.submit(work, *arguments).result(WAIT_SECONDS)

    def back_up(self):
        self.cell().backup()

    def lose(self):
        self.fleet.gateways[0].process.send_signal(signal.SIGSTOP)
        self.fleet.gateways[1].kill()
        self.end(self._relay)
        self.fleet.workers[0].kill_with_disk()
        self.redis.wipe()
        self.redis.start()
        self.fleet.workers[0].start()
        self.cell()

    def let_readers_in(self):
        self.fleet.gateways[0].process.send_signal(signal.SIGCONT)
        self.fleet.gateways[1].start()
        self._start_relay()
        self.fleet.wait_ready()


def say(cell, text, count):
    return cell.append_batch([NewEvent("user_message", {"content": text})] * count) if count else []


def replace_the_lost(cell, count):
    assert say(cell, "new", count)[0].sequence == 4


def code_of(work, *arguments):
    with pytest.raises(CellqError) as raised:
        work(*arguments)
    return raised.value.code


def answer_to(plain, headers=None, **query):
    with plain.client.stream("GET", f"{plain.path}/stream", headers=headers, params=query) as response:
        return response.status_code, response.is_error and json.loads(response.read())["code"]


def assert_closes_as_lost(socket):
    assert json.loads(socket.recv(WAIT_SECONDS)).get("code") == "events_lost"
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(WAIT_SECONDS)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4409, "lost")


@story(**HISTORIES)
def sse_ends_with_the_reason_and_its_last_id_is_refused(world, variant):
    cell = world.cell()
    yield
    plain = world.plain(world.frozen, cell)
    stream = world.hold(plain.stream(since=0))
    lost = say(cell, "lost", 3)
    stream.events(6)
    yield
    replace_the_lost(cell, variant)
    yield
    farewell = world.soon(next, (block for block in iter(stream.block, None) if block != {"": "keep-alive"}))
    assert (farewell, stream.block()) == ({"id": f"6:{lost[-1].id}", "": "lost"}, None)
    assert answer_to(plain, {"Last-Event-ID": farewell["id"]}) == (409, "events_lost")


@story()
def a_bare_last_event_id_of_a_lost_event_is_refused(world):
    cell = world.cell()
    yield
    say(cell, "lost", 3)
    yield
    replace_the_lost(cell, 5)
    yield
    plain = world.plain(world.restarted, cell)
    assert answer_to(plain, {"Last-Event-ID": "6"}) == (409, "events_lost")
    with plain.stream({"Last-Event-ID": "3"}) as stream:
        stream.block()
        new_id = stream.block()["id"]
    with plain.stream({"Last-Event-ID": new_id}) as stream:
        assert stream.sequences(1) == [5]


@story(**HISTORIES)
def a_websocket_closes_with_the_reason_and_so_does_its_resumption(world, variant):
    cell = world.cell()
    yield
    socket = world.hold(world.plain(world.frozen, cell).socket(since=3))
    say(cell, "lost", 3)
    last = [receive(socket)["data"] for _ in range(3)][-1]
    yield
    replace_the_lost(cell, variant)
    yield
    assert_closes_as_lost(socket)
    with world.plain(world.restarted, cell).socket(since=6, since_id=last["id"]) as resumed:
        assert_closes_as_lost(resumed)


@story(
    **{
        f"{way}-{name}": (way, n)
        for way in ("frozen", "restarted", "relayed")
        for name, n in HISTORIES.items()
    }
)
def the_clients_streams_raise_unless_they_passed_nothing_lost(world, variant):
    way, new_events = variant
    cell, spared = world.cell(), world.cell()
    yield
    client = world.hold(Client(getattr(world, way)))
    reading, unharmed = client.cell(cell.id).stream(3), client.cell(spared.id).stream()
    say(cell, "lost", 3)
    assert [next(reading).sequence for _ in range(3)] == [4, 5, 6]
    silent = client.cell(cell.id).stream()
    yield
    replace_the_lost(cell, new_events)
    replace_the_lost(spared, 1)
    yield
    assert [code_of(world.soon, next, stream) for stream in (reading, silent)] == ["events_lost"] * 2
    say(spared, "live", 1)
    assert [world.soon(next, unharmed).payload["content"] for _ in range(2)] == ["new", "live"]


@story(left_missing=0, made_again=5)
def a_cell_that_was_lost_whole_is_not_called_deleted(world, variant):
    yield
    cell = world.cell()
    streams = [world.hold(Client(url)).cell(cell.id).stream() for url in (world.restarted, world.relayed)]
    streams.append(cell.stream())
    yield
    say(cell, "new", variant)
    yield
    assert [code_of(world.soon, next, stream, None) for stream in streams] == ["events_lost"] * 3


@story()
def tail_fails_with_the_reason(world):
    cell = world.cell()
    yield
    log = world.folder / "tail.log"
    tail = spawn([CELLQ, "tail", cell.id, "--url", world.restarted], log)
    world.later(world.end, tail)
    say(cell, "doomed", 3)
    wait_until(lambda: log.read_text().count("doomed") == 3, "tail to print the events")
    yield
    replace_the_lost(cell, 5)
    yield
    assert tail.wait(WAIT_SECONDS) == 1
    after = log.read_text().rpartition("doomed")[2]
    assert "Acknowledged writes were lost" in after
    assert "user_message" not in after


@story(frozen="frozen", restarted="restarted")
def the_console_says_so_and_then_shows_what_the_cell_has(world, variant):
    cell = world.cell()
    yield
    page = world.browser.new_page()
    page.goto(f"{getattr(world, variant)}/#/cell?id={cell.id}")
    shows = partial(expect(page.locator(".entry .prose")).to_have_text, timeout=1000 * WAIT_SECONDS)
    shows(["kept"] * 3)
    say(cell, "lost", 3)
    shows(["kept"] * 3 + ["lost"] * 3)
    yield
    replace_the_lost(cell, 5)
    yield
    expect(page.get_by_role("alert")).to_contain_text("were lost", timeout=1000 * WAIT_SECONDS)
    page.get_by_role("button", name="Show what the cell has now").click()
    shows(["kept"] * 3 + ["new"] * 5)
    say(cell, "live", 1)
    shows(["kept"] * 3 + ["new"] * 5 + ["live"])


@story()
def an_event_source_that_missed_the_reason_is_closed(world):
    cell = world.cell()
    yield
    page = world.browser.new_page()
    heard = listen(page, world.restarted, f"/api/v1/cells/{cell.id}")
    say(cell, "lost", 3)
    wait_until(lambda: len(heard()) == 3, "the events")
    yield
    replace_the_lost(cell, 5)
    yield
    wait_until(lambda: len(heard()) > 3, "the source to come back", WAIT_SECONDS)
    assert heard() == ["4", "5", "6", "closed"]


@story()
def a_saver_returns_no_lost_state_and_stores_lost_pieces_again(world):
    saver, thread = world.hold(CellqSaver(world.writer)), on(uuid4().hex)
    graph, text = chat(saver), "the same long message " * 50
    graph.invoke({"messages": [("user", "kept")]}, thread)
    yield
    graph.invoke({"messages": [("user", text)]}, thread)
    yield
    yield
    graph.invoke({"messages": [("user", text)]}, thread)
    state = chat(CellqSaver(world.writer)).get_state(thread)
    assert [message.content for message in state.values["messages"]] == ["kept", "reply 1", text, "reply 3"]


class Steps(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=1000)]


@story(a_checkpoint="first", a_write=START)
def a_run_does_not_build_a_delta_channel_on_what_was_lost(world, variant):
    """`second` runs after `first` or beside it. What `first` wrote is lost while `second` is running."""
    gates = {name: (threading.Event(), threading.Event()) for name in ("first", "second")}

    def node(name, state):
        started, may_end = gates[name]
        started.set()
        may_end.wait()
        return {"log": [name]}

    builder = StateGraph(Steps).add_node("first", partial(node, "first")).add_edge(START, "first")
    builder.add_node("second", partial(node, "second")).add_edge(variant, "second")
    # With no cache, so that it is not a memo that tells.
    graph, thread = builder.compile(CellqSaver(world.writer, cache_bytes=0)), on(uuid4().hex)
    other = builder.compile(CellqSaver(world.writer))
    for _, may_end in gates.values():
        world.later(may_end.set)
    run = world.pool.submit(graph.invoke, {"log": ["input"]}, thread, durability="sync")
    assert gates["first"][0].wait(WAIT_SECONDS)
    yield
    gates["first"][1].set()
    assert gates["second"][0].wait(WAIT_SECONDS)
    wait_until(lambda: other.get_state(thread).values["log"] == ["input", "first"], "the write")
    yield
    yield
    gates["second"][1].set()
    assert code_of(run.result, WAIT_SECONDS) == "checkpoint_not_found"
    graph.invoke(None, thread)
    assert other.get_state(thread).values["log"] == ["input", "first", "second"]


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    """Each story, told up to its last pause."""
    with ExitStack() as held:
        world = World(tmp_path_factory.mktemp("loss"), held)
        told = {name: tell(world) for name, tell in STORIES.items()}
        for step in (world.back_up, world.lose, world.let_readers_in):
            for each in told.values():
                next(each)
            step()
        yield told


@pytest.mark.parametrize("name", STORIES)
def test_after_a_double_loss(stories, name):
    assert list(stories[name]) == []
