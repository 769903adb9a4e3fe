"""Holds what callers were told against the final history, and forgives only what the promise leaves out.

That is a *double loss*: Redis loses data, and the owner is lost too, with no confirm round completed between
the two. It costs the writes acknowledged between the last round and Redis's loss, and no others. Whatever is
missing must have been told. A cluster that another has superseded may still hold its last writes in its log.
"""

from typing import NamedTuple


class Violation(AssertionError):
    pass


class Write(NamedTuple):
    cell: str
    key: str


class Judge:
    def __init__(self, clock):
        self.clock = clock
        # Each acknowledged write's index in its cell, and the time of each one not yet behind a round.
        self.indexes, self.unconfirmed = {}, {}
        self.first_told_ms = {}
        self.queued = set()
        self.at_risk, self.forgiven = set(), set()
        self.redis_lost_at = self.worker_lost_at = None

    def acknowledged(self, write, index):
        self.first_told_ms.setdefault(write, self.clock.ms)
        if write in self.forgiven:
            return
        if self.indexes.setdefault(write, index) != index:
            raise Violation(f"{write} was acknowledged as number {self.indexes[write]} and as {index}")
        self.unconfirmed.setdefault(write, self.clock.now)

    def start_read(self, cell):
        """Returns what to call with the keys that the read gives."""
        expected = {write for write in (*self.indexes, *self.queued) if write.cell == cell}

        def finish(keys):
            for write in expected - self.forgiven:
                if write.key not in keys and (write in self.indexes or write in self.queued):
                    raise Violation(f"a read missed {write}, which came before it")
            for index, key in enumerate(keys):
                self.acknowledged(Write(cell, key), index)

        return finish

    def redis_lost_data(self):
        self.redis_lost_at = self.clock.now
        self.at_risk |= {write for write, at in self.unconfirmed.items() if at >= 0}
        self.queued.clear()
        self._forgive()

    def worker_lost(self, until):
        self.worker_lost_at = max(until, self.worker_lost_at or 0)
        self._forgive()

    def _forgive(self):
        if self.worker_lost_at is not None:
            self.forgiven |= self.at_risk

    def round_completed(self, began, is_latest_owner):
        # A write behind a round stays there, whenever it is acknowledged again.
        self.unconfirmed |= {write: -1 for write, at in self.unconfirmed.items() if at < began}
        if self.redis_lost_at is not None and began > self.redis_lost_at:
            self.at_risk.clear()
        if is_latest_owner:
            self.worker_lost_at = None

    def check(self, history, losses, kept):
        for cell, keys in history.items():
            if len(set(keys)) != len(keys):
                raise Violation(f"a write to {cell} was applied twice")
        for write, index in self.indexes.items():
            if history[write.cell][index : index + 1] == (write.key,):
                continue
            if write not in self.forgiven and write not in kept:
                raise Violation(f"{write}, acknowledged as number {index}, is lost or has moved")
            if not any(since_ms <= self.first_told_ms[write] for since_ms in losses):
                raise Violation(f"{write} is missing, and nobody was told")
        for write in self.queued - kept:
            if write.key not in history[write.cell]:
                raise Violation(f"{write} was queued and then skipped")
