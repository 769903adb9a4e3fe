"""Agents that take cells from a queue, of which some crash or freeze, beside users who wake those cells."""

import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from itertools import pairwise
from uuid import uuid4

from tests.faults.load import Caller, each_cell
from tests.support.programs import wait_until

TTL = timedelta(seconds=2)
_AGENTS, _CELLS, _MOST_STEPS = 4, 8, 20_000
_time = datetime.fromisoformat


def check_holders(events):
    """Tokens rise, so an event with an earlier one than the event before it is a stale holder's."""
    tokens = [event["payload"]["token"] for event in events if event["event_type"] == "answer"]
    assert tokens == sorted(tokens)


class Agents:
    """They work from `start` until `check` or `close`."""

    def __init__(self, ports, queue):
        self.ports, self.queue, self.totals = ports, queue, Counter()
        self._cells = [f"{queue}-{number}" for number in range(_CELLS)]
        # By cell: a timer's time; and each lock that was given, by its token.
        self._timers, self._locks = {}, defaultdict(dict)
        self._released = set()
        self._asking, self._working = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(_AGENTS + 1)

    def start(self):
        self._user = self._pool.submit(self._ask)
        self._agents = [self._pool.submit(self._work, number) for number in range(_AGENTS)]
        return self

    def close(self):
        self._asking.set()
        self._working.set()
        self._pool.shutdown()

    def _post(self, caller, path, body, lock=None):
        headers = {"Idempotency-Key": uuid4().hex} | ({"Cellq-Lock": lock["token"]} if lock else {})
        return caller.insist("POST", path, body, headers, allowed=[409])

    def _ask(self):
        with closing(Caller(self.ports, self.queue, "/api/v1")) as caller:
            for step in range(_MOST_STEPS):
                if self._asking.wait(0.3):
                    return
                if step % 25:
                    ask = {"event_type": "ask", "payload": step, "wake": self.queue}
                    self._post(caller, f"/cells/{caller.random.choice(self._cells)}/events", ask)
                else:
                    cell, timer = f"{self.queue}-timer-{step}", {"queue": self.queue, "delay_seconds": 2}
                    self._timers[cell] = _time(self._post(caller, f"/cells/{cell}/wake", timer)["wake"]["at"])

    def _work(self, number):
        with closing(Caller(self.ports, number, "/api/v1")) as caller:
            terms = {"ttl_seconds": TTL.seconds, "wait_seconds": 1}
            for _ in range(_MOST_STEPS):
                if self._working.is_set():
                    return
                if job := self._post(caller, f"/queues/{self.queue}/take", terms):
                    self._do(caller, job["cell_id"], job["lock"], job["attempt"])

    def _do(self, caller, cell, lock, attempt):
        self._locks[cell][lock["token"]] = lock
        fate = (
            caller.random.choices(["works", "crashes", "freezes"], [8, 1, 1])[0] if attempt == 1 else "works"
        )
        self.totals[fate] += 1
        if fate == "crashes":
            return
        if fate == "freezes":
            # Until the lock has gone, and mostly to another.
            self._working.wait(TTL.seconds + 1.2)
        answer = self._post(caller, f"/cells/{cell}/events", {"event_type": "answer", "payload": lock}, lock)
        self.totals["refused"] += answer.get("code") == "lock_lost"
        if "event" in answer:
            self._released.add(lock["token"])
            self._post(caller, f"/cells/{cell}/lock/release", {"token": lock["token"]})

    def check(self):
        self._asking.set()
        self._user.result()
        with closing(Caller(self.ports, 0, "/api/v1")) as caller:

            def left():
                counts = caller.insist("GET", f"/queues/{self.queue}")
                return [counts[state] for state in ("due", "scheduled", "running", "failed")]

            wait_until(lambda: not any(left()), lambda: f"the queue to be done, not {left()}", 90, 0.2)
        self.close()
        for agent in self._agents:
            agent.result()
        cells = [*self._cells, *self._timers]
        found = each_cell(self.ports, cells, lambda caller, c: caller.insist("GET", f"/{c}/events?limit=-1"))
        for cell, page in found.items():
            self._check_cell(cell, page["events"])
        assert min(self.totals[each] for each in ("works", "crashes", "freezes", "refused")) > 0, self.totals

    def _check_cell(self, cell, events):
        check_holders(events)
        answers = [event for event in events if event["event_type"] == "answer"]
        assert all(_time(each["created_at"]) < _time(each["payload"]["expires_at"]) for each in answers)
        given = {token: _time(lock["expires_at"]) - TTL for token, lock in self._locks[cell].items()}
        for earlier, later in pairwise(sorted(given)):
            assert earlier in self._released or given[later] >= given[earlier] + TTL, (cell, later)
        # The last wake-up was followed by a take, whose holder then got its work done.
        asked = [_time(event["created_at"]) for event in events if event["event_type"] == "ask"]
        assert given[answers[-1]["payload"]["token"]] >= (self._timers.get(cell) or asked[-1]), cell
        assert min(given.values()) >= (self._timers.get(cell) or asked[0]), cell
