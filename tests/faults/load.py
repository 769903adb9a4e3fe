"""Writers, readers and followers that use the gateways as careful clients do, and record all they see."""

import json
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPConnection, HTTPException
from itertools import cycle, islice

from tests.faults.history import Event, History, Read, Write, check
from tests.support.programs import wait_until

WRITERS, READERS, FOLLOWERS = 16, 2, 4
# The load is bounded in rate, which leaves the servers some CPU, and in length.
_MOST_STEPS = 50_000
_RETRY_SECONDS = 150
_CROWD_WRITERS = 12


def to_event(body):
    payload = body["payload"]
    return Event(body["sequence"], body["id"], body["created_at"], payload["key"], payload["part"])


class Caller:
    """One thread's connections, a gateway to each."""

    def __init__(self, ports, seed, root="/api/v1/cells"):
        self.random, self._root = random.Random(seed), root
        self._connections = [HTTPConnection("127.0.0.1", port, timeout=60) for port in ports]
        self._used_at = {}

    def close(self):
        for connection in self._connections:
            connection.close()

    def request(self, method, path, body=None, headers=None):
        """The status and the JSON of the response. The status is 0 if the connection failed."""
        connection = self.random.choice(self._connections)
        # A server closes an idle connection, which must not be taken for a failed request.
        if time.monotonic() - self._used_at.get(connection, 0) > 2:
            connection.close()
        try:
            headers = {"Content-Type": "application/json", **(headers or {})}
            data = None if body is None else json.dumps(body).encode()
            connection.request(method, self._root + path, data, headers)
            response = connection.getresponse()
            status, text = response.status, response.read()
        except (OSError, HTTPException) as error:
            connection.close()
            return 0, {"code": "connection", "error": repr(error)}
        self._used_at[connection] = time.monotonic()
        return status, json.loads(text or "{}")

    def insist(self, method, path, body=None, headers=None, allowed=()):
        """Repeat a request until it gets a definite answer, which must be a success or `allowed`."""

        def attempt():
            status, answer = self.request(method, path, body, headers)
            assert status in (0, 429, 503, *allowed) or status < 300, (path, status, answer)
            return status not in (0, 429, 503) and [answer]

        return wait_until(attempt, f"an answer to {method} {path}", _RETRY_SECONDS)[0]


def each_cell(ports, cells, action, threads=8):
    """`action(caller, cell)` for each cell, several at once."""

    def run(cell):
        with closing(Caller(ports, cell)) as caller:
            return action(caller, cell)

    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(cells, pool.map(run, cells), strict=True))


def read_cells(ports, cells):
    def read(caller, cell):
        return list(map(to_event, caller.insist("GET", f"/{cell}/events?limit=-1&branch=all")["events"]))

    return each_cell(ports, cells, read)


class Load:
    """Runs inside a `with` block. Leaving it checks the history, which stays in `final`."""

    def __init__(self, ports, cells, seed=0, pause_seconds=0.02):
        self.ports, self.cells = ports, cells
        self.history = History(streams={cell: [] for cell in cells[:FOLLOWERS]})
        # Every attempt that got no definite answer, whether or not a retry made up for it.
        self.failed_requests = []
        self.final = {}
        self._seed, self._pause_seconds = seed, pause_seconds
        self._newest = dict.fromkeys(cells, 0)
        self._acknowledged_since = dict.fromkeys(cells, 0)
        self._stopping, self._over = threading.Event(), threading.Event()
        self._stream_sockets = {}
        self._pool = ThreadPoolExecutor(WRITERS + READERS + FOLLOWERS)

    def __enter__(self):
        def create(caller, cell):
            caller.insist("POST", "", {"id": cell}, {"Idempotency-Key": "create"})

        each_cell(self.ports, self.cells, create)
        steps = [self._write] * WRITERS + [self._read] * READERS
        self._callers = [self._pool.submit(self._loop, step, number) for number, step in enumerate(steps)]
        self._followers = [self._pool.submit(self._follow, cell) for cell in self.history.streams]
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        try:
            if not failure:
                self._finish()
        finally:
            self._end_threads()
        if not failure:
            for follower in self._followers:
                follower.result()
            violations = check(self.history, self.final)
            kinds = Counter(violation.kind for violation in violations)
            assert not violations, "\n".join([str(kinds), *map(str, violations[:10])])

    def stop(self):
        """Send no more requests, and wait for those under way."""
        self._stopping.set()
        for caller in self._callers:
            caller.result()

    def _finish(self):
        self.stop()

        def caught_up():
            self.final = read_cells(self.ports, self.cells)
            return all(len(got) == len(self.final[cell]) for cell, got in self.history.streams.items())

        # A stream that never catches up is for the checker to name.
        deadline = time.monotonic() + 30
        while not caught_up() and time.monotonic() < deadline:
            time.sleep(0.2)

    def _end_threads(self):
        self._over.set()
        for stream in list(self._stream_sockets.values()):
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)
        self._pool.shutdown()

    def totals(self):
        counts = Counter(write.outcome for write in self.history.writes)
        streamed = sum(map(len, self.history.streams.values()))
        return counts + Counter(reads=len(self.history.reads), streamed=streamed)

    def progress(self, cells=None):
        """A condition that holds once each cell has acknowledged a write that began after this call."""
        now = time.monotonic()

        def holds():
            for caller in self._callers:
                if caller.done():
                    caller.result()
            return all(self._acknowledged_since[cell] > now for cell in cells or self.cells)

        return holds

    @contextmanager
    def losing_redis(self):
        start = time.monotonic()
        yield
        self.history.redis_losses.append((start, time.monotonic()))

    def _loop(self, step, number):
        with closing(Caller(self.ports, f"{self._seed}-{number}")) as caller:
            for turn in range(_MOST_STEPS):
                if self._stopping.wait(self._pause_seconds):
                    return
                step(caller, caller.random.choice(self.cells), f"{number}-{turn}")

    def _write(self, caller, cell, key):
        write = Write(cell, key, caller.random.choice([1, 1, 1, 3]), time.monotonic())
        self.history.writes.append(write)
        dice = caller.random.random()
        if dice < 0.15:
            # Half of these expect a sequence that is already past.
            write.expected_sequence = max(0, self._newest[cell] - caller.random.randrange(2))
            self._send(caller, write)
        elif dice < 0.25:
            write.parts = 1
            self._send(caller, write, {"Prefer": "respond-async"})
            if dice < 0.18 and write.outcome == "queued":
                self._send(caller, write)
        else:
            self._send(caller, write, gives_up=dice < 0.4)
        if dice > 0.95:
            earlier = caller.random.choice(self.history.writes)
            if earlier.ended and earlier.outcome in ("acknowledged", "conflict"):
                repeat = replace(earlier, events=[])
                self._send(caller, repeat)
                self.history.repeats.append(repeat)

    def _send(self, caller, write, headers=None, gives_up=False):
        """Send a write, with the same key each time, until it has a definite answer."""
        events = [
            {"event_type": "step", "payload": {"key": write.key, "part": part, "text": "lorem " * 40}}
            for part in range(write.parts)
        ]
        path, body = ("events", events[0]) if write.parts == 1 else ("events/batch", {"events": events})
        if write.expected_sequence is not None:
            body["expected_sequence"] = write.expected_sequence
        headers = {"Idempotency-Key": write.key, **(headers or {})}
        deadline = time.monotonic() + _RETRY_SECONDS
        while True:
            status, answer = caller.request("POST", f"/{write.cell}/{path}", body, headers)
            if status in (0, 429, 503):
                self.failed_requests.append((write.cell, status, answer))
                if not gives_up and not self._over.wait(0.1):
                    assert time.monotonic() < deadline, f"{write} still gets {status} {answer}"
                    continue
            break
        write.ended = time.monotonic()
        if status == 201:
            write.events = list(map(to_event, answer.get("events") or [answer["event"]]))
            write.outcome = "acknowledged"
            self._newest[write.cell] = max(self._newest[write.cell], write.events[-1].sequence)
            self._acknowledged_since[write.cell] = max(self._acknowledged_since[write.cell], write.started)
        elif status == 202:
            write.outcome = "queued"
        elif answer["code"] == "sequence_conflict" and write.expected_sequence is not None:
            write.outcome = "conflict"
        elif gives_up and answer["code"] in ("backlog_full", "unavailable"):
            write.outcome = "turned_away"
        elif status not in (0, 429, 503):
            self.history.surprises.append(f"{write} got {status} {answer}")

    def _read(self, caller, cell, _):
        started = time.monotonic()
        status, answer = caller.request("GET", f"/{cell}/events?order=desc&limit=4")
        if status == 200:
            events = [to_event(event) for event in reversed(answer["events"])]
            self.history.reads.append(Read(cell, started, time.monotonic(), events))
        elif status in (0, 503):
            self.failed_requests.append((cell, status, answer))
        else:
            self.history.surprises.append(f"a read of {cell} got {status} {answer}")

    def _follow(self, cell):
        got, choose = self.history.streams[cell], random.Random(cell).choice
        while not self._over.wait(0.05):
            connection = HTTPConnection("127.0.0.1", choose(self.ports), timeout=60)
            with closing(connection), suppress(OSError, HTTPException):
                headers = {"Last-Event-ID": str(got[-1].sequence if got else 0)}
                connection.request("GET", f"/api/v1/cells/{cell}/stream", headers=headers)
                self._stream_sockets[cell] = connection.sock
                if self._over.is_set():
                    return
                with connection.getresponse() as response:
                    if response.status not in (200, 503):
                        self.history.surprises.append(f"a stream of {cell} got {response.read()}")
                    for line in response:
                        if line.startswith(b"data:") and line.endswith(b"\n"):
                            got.append(to_event(json.loads(line[5:])))


class Crowd(Load):
    """Many cells that take one small append each in turn, about once in `lap_seconds`, and a rare read."""

    def __init__(self, ports, cells, lap_seconds):
        super().__init__(ports, cells, pause_seconds=lap_seconds * _CROWD_WRITERS / len(cells))
        self.history.streams.clear()
        self._followers = []

    def __enter__(self):
        self._callers = [self._pool.submit(self._go_round, number) for number in range(_CROWD_WRITERS)]
        try:
            wait_until(self._has_lapped, "a write to every cell", 300, pause_seconds=0.5)
        except BaseException as failure:
            self.__exit__(failure)
            raise
        return self

    def read_all(self):
        """Read every cell whole. The checker holds that against the writes."""
        started = time.monotonic()
        for cell, events in read_cells(self.ports, self.cells).items():
            assert events[0].sequence == 1, (cell, events)
            self.history.reads.append(Read(cell, started, time.monotonic(), events))

    def _has_lapped(self):
        for caller in self._callers:
            if caller.done():
                caller.result()
        return all(self._acknowledged_since.values())

    def _go_round(self, number):
        due = time.monotonic()
        with closing(Caller(self.ports, number)) as caller:
            for turn, cell in enumerate(islice(cycle(self.cells[number::_CROWD_WRITERS]), _MOST_STEPS)):
                due = max(due + self._pause_seconds, time.monotonic())
                if self._stopping.wait(due - time.monotonic()):
                    return
                self.history.writes.append(write := Write(cell, f"{number}-{turn}", 1, time.monotonic()))
                self._send(caller, write)
                if caller.random.random() < 0.02:
                    self._read(caller, cell, None)
