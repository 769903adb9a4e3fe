"""Offering a shard's due cells to takers, and telling those who wait when to ask again.

All of this is advice. A cell is taken, or its lock given, only by a command in the log. A timer runs only
for a queue or a lock that somebody waits for, so wake-ups that are not due cost no time.
"""

import asyncio
import time
from collections.abc import Callable, Container
from itertools import islice

from cellq_core.api.locks import freeing_of
from cellq_core.api.queues import Offer, Offers, channel_of
from cellq_core.redis.live import REREAD_SECONDS
from cellq_worker.cell.duty import NO_DUTY, Duty
from cellq_worker.shard.slot import Slot
from cellq_worker.storage.queued import QueuedCells

# A reserved cell is offered again after this long, in case its taker has gone.
_RESERVED_MS = 500
# A lock may still hold by the log's clock when it has ended by this one.
_LEAST_LOCK_WAIT_MS = 20


class Queues:
    cells: QueuedCells

    def __init__(
        self, clock_ms: Callable[[], int], tell: Callable[[str], None], parked: Container[str]
    ) -> None:
        """`tell` publishes a notice on a channel."""
        self.clock_ms, self._tell, self._parked = clock_ms, tell, parked
        # By workspace and queue, until when somebody may be waiting.
        self._watched: dict[tuple[str, str], float] = {}
        self._reserved: dict[str, int] = {}
        # By channel, the notice that is set for a time.
        self._timers: dict[str, tuple[int, asyncio.TimerHandle]] = {}

    def note(self, slot: Slot, duty: Duty | None) -> None:
        """The cell's duty as of its last answer."""
        if duty == slot.duty:
            slot.duty = duty
        else:
            slot.contain("queue", lambda _: self._change(slot, duty))

    def _change(self, slot: Slot, duty: Duty | None) -> None:
        slot.duty = NO_DUTY
        self.cells.put(slot.name, slot.workspace, slot.id, duty)
        self._reserved.pop(slot.name, None)
        if (channel := freeing_of(slot.name)) in self._timers:
            self._notify_at(channel, duty.lock.expires_ms if duty and duty.lock else 0)
        for each in duty.queued() if duty and self._watched else ():
            if each.due_ms is not None and (slot.workspace, each.queue) in self._watched:
                self._notify_queue_at(slot.workspace, each.queue, each.due_ms)
        slot.duty = duty

    def refused_lock(self, slot: Slot) -> None:
        if slot.duty and (lock := slot.duty.lock):
            self._notify_at(
                freeing_of(slot.name), max(lock.expires_ms, self.clock_ms() + _LEAST_LOCK_WAIT_MS)
            )

    def offer(self, workspace: str, op: Offer) -> Offers:
        now_ms, is_new = self.clock_ms(), (workspace, op.queue) not in self._watched
        self._watched[workspace, op.queue] = time.monotonic() + 3 * REREAD_SECONDS
        if is_new:
            self._notify_next(workspace, op.queue, now_ms)
        free = (
            row
            for row in self.cells.due(workspace, op.queue, now_ms)
            if self._is_free(workspace, op, row[1], now_ms)
        )
        rows = list(islice(free, op.count + 1))
        for _, name, _ in rows[: op.count] if op.reserve else ():
            self._reserved[name] = now_ms + _RESERVED_MS
            self._notify_queue_at(workspace, op.queue, now_ms + _RESERVED_MS)
        claimed = self.cells.claimed(workspace, op.queue, op.claims, now_ms) if op.claims else {}
        return Offers([(ms, cell_id) for ms, _, cell_id in rows[: op.count]], len(rows) > op.count, claimed)

    def _is_free(self, workspace: str, op: Offer, name: str, now_ms: int) -> bool:
        if (until_ms := self._reserved.get(name, 0)) > now_ms:
            self._notify_queue_at(workspace, op.queue, until_ms)
        return until_ms <= now_ms and name not in self._parked

    def forget_old(self) -> None:
        now, now_ms = time.monotonic(), self.clock_ms()
        self._watched = {key: until for key, until in self._watched.items() if until > now}
        self._reserved = {name: until_ms for name, until_ms in self._reserved.items() if until_ms > now_ms}

    def close(self) -> None:
        for _, timer in self._timers.values():
            timer.cancel()

    def _notify_next(self, workspace: str, queue: str, after_ms: int) -> None:
        if (workspace, queue) in self._watched and (ms := self.cells.next_ms(workspace, queue, after_ms)):
            self._notify_queue_at(workspace, queue, ms)

    def _notify_queue_at(self, workspace: str, queue: str, ms: int) -> None:
        self._notify_at(
            channel_of(workspace, queue), ms, lambda now_ms: self._notify_next(workspace, queue, now_ms)
        )

    def _notify_at(self, channel: str, ms: int, then: Callable[[int], None] = lambda _: None) -> None:
        """Only the earliest time of a channel is kept."""
        if pending := self._timers.get(channel):
            if pending[0] <= ms:
                return
            pending[1].cancel()

        def notify() -> None:
            del self._timers[channel]
            # The loop's timers can be a millisecond early.
            if (now_ms := self.clock_ms()) < ms:
                self._notify_at(channel, ms, then)
            else:
                self._tell(channel)
                then(now_ms)

        self._timers[channel] = (
            ms,
            asyncio.get_running_loop().call_later(max(ms - self.clock_ms(), 0) / 1000, notify),
        )
