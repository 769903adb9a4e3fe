"""A cell's *duty*: its lock and its wake-ups. It is part of the header, and so outside the history.

Nothing is written when a lock expires. Whoever looks next works out what became of its wake-ups.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

MOST_ATTEMPTS = 5
_FIRST_PAUSE_MS = 1000


class Lock(Struct, frozen=True, array_like=True, gc=False):
    token: str
    holder: str | None
    ttl_ms: int
    expires_ms: int
    # See `claim_of`.
    claim: str = ""
    # Of a lock that a take gave.
    queue: str = ""
    attempt: int = 0


class Wake(Struct, frozen=True, array_like=True, gc=False):
    id: str
    queue: str
    at_ms: int
    # When it may next be delivered, or None if it has failed.
    ready_ms: int | None
    # Several appends' wake-ups are one, since none of them has an id of its own to be cancelled by.
    is_shared: bool = False
    attempts: int = 0
    # Whether the lock was given for it.
    is_taken: bool = False
    # Whether its cell is not idle for as long as it waits. Otherwise that holds only until `at_ms`.
    keeps_cell: bool = False


class Queued(NamedTuple):
    """What a queue needs to know of one cell."""

    queue: str
    # When a wake-up is due, and when it can be taken, which a lock may put off. None if all have failed.
    ready_ms: int | None
    due_ms: int | None
    has_failed: bool
    # Of a lock that this queue gave.
    running_until_ms: int
    claim: str | None


def _given_back(wakes: Iterable[Wake], ready_ms: int | None) -> tuple[Wake, ...]:
    return tuple(replace(w, ready_ms=ready_ms, is_taken=False) if w.is_taken else w for w in wakes)


class Duty(Struct, frozen=True, array_like=True, gc=False):
    lock: Lock | None = None
    wakes: tuple[Wake, ...] = ()

    def freed(self, ms: int, done: bool = False) -> "Duty":
        """With the lock ended at that time. A job's wake-ups wait, and fail, as the newest of them does."""
        kept = [wake for wake in self.wakes if not (done and wake.is_taken)]
        attempts = min((wake.attempts for wake in kept if wake.is_taken), default=MOST_ATTEMPTS)
        ready_ms = ms + (_FIRST_PAUSE_MS << attempts - 1) if attempts < MOST_ATTEMPTS else None
        return Duty(None, _given_back(kept, ready_ms))

    def preempted(self, ms: int) -> "Duty":
        """With the lock taken away at that time. That is no failure of its job, which comes again soon."""
        return Duty(None, _given_back(self.wakes, ms + _FIRST_PAUSE_MS))

    @property
    def keeps_cell(self) -> bool:
        """Whether a wake-up is still to be delivered, even if the lock runs out."""
        return any(wake.keeps_cell and wake.ready_ms is not None for wake in self.freed(0).wakes)

    def at(self, ms: int) -> "Duty":
        return self.freed(self.lock.expires_ms) if self.lock and self.lock.expires_ms <= ms else self

    def queued(self) -> Iterator[Queued]:
        """It holds for as long as nothing is written to the cell."""
        lock, free_ms = self.lock, self.lock.expires_ms if self.lock else 0
        wakes = self.freed(free_ms).wakes
        for queue in dict.fromkeys(wake.queue for wake in wakes):
            times = [wake.ready_ms for wake in wakes if wake.queue == queue]
            ready_ms = min((ms for ms in times if ms is not None), default=None)
            due_ms = None if ready_ms is None else max(ready_ms, free_ms)
            running = (free_ms, lock.claim) if lock and lock.queue == queue else (0, None)
            yield Queued(queue, ready_ms, due_ms, None in times, *running)


NO_DUTY = Duty()
