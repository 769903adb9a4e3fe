"""Events that were enqueued and are not yet stored.

Each cell has a lane of batches, with one on its way at a time; that keeps their order through any retry.
What is enqueued meanwhile joins the last batch. When a batch fails, those behind it are dropped and the
cell takes no further write until a flush has reported it, so what is stored never has a hole in the middle.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from cellq import background
from cellq.models import nothing
from cellq.transports.base import Transport
from cellq.transports.call import Call
from cellq_core.api.events import AppendEvents, NewEvent
from cellq_core.errors import Refused, Unavailable
from cellq_core.identity import new_key

MOST_BYTES = 16 * 2**20
_BATCH_EVENTS = 1000
_BATCH_BYTES = 2**20
# Roughly what an event costs to hold and to send, beside its payload.
_EVENT_BYTES = 256


@dataclass(slots=True)
class _Batch:
    key: str = field(default_factory=new_key)
    events: list[NewEvent] = field(default_factory=list)
    size_bytes: int = 0
    sealed: bool = False
    failure: Exception | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class EventQueue:
    def __init__(self, transport: Transport, failures: dict[str, Exception]) -> None:
        """`failures` has, by cell, what no flush has reported. A client's queues share it."""
        self.lanes: dict[str, deque[_Batch]] = {}
        self.failures = failures
        self._transport = transport
        self._tasks: set[asyncio.Task[None]] = set()
        self._size_bytes = 0
        self._room = asyncio.Event()
        # Callers that wait for room take turns, so that their events keep the order of their calls.
        self._turn = asyncio.Lock()

    async def add(self, cell: str, event: NewEvent) -> None:
        size = len(event.payload) + _EVENT_BYTES
        async with self._turn:
            while self._size_bytes and self._size_bytes + size > MOST_BYTES:
                self._room.clear()
                await self._room.wait()
        if failure := self.failures.get(cell):
            raise failure.with_traceback(None)
        lane = self.lanes.get(cell)
        if lane is None:
            lane = self.lanes[cell] = deque([_Batch()])
            self._start(cell)
        elif (last := lane[-1]).sealed or (
            len(last.events) == _BATCH_EVENTS or last.size_bytes + size > _BATCH_BYTES
        ):
            lane.append(_Batch())
        lane[-1].events.append(event)
        lane[-1].size_bytes += size
        self._size_bytes += size
        if background.wound_up:
            await self.flush(cell)

    async def settle(self, cell: str | None = None) -> dict[str, Exception]:
        """Wait until what has been enqueued so far, on one cell or on all, is stored or has failed.

        Returns the failures among what it waited for, even if a flush has reported them meanwhile.
        """
        cells = self.lanes.keys() if cell is None else self.lanes.keys() & {cell}
        batches = {name: self.lanes[name][-1] for name in cells}
        for batch in batches.values():
            await batch.settled.wait()
        return {name: batch.failure for name, batch in batches.items() if batch.failure}

    async def make_way(self, cell: str) -> None:
        """Wait until a write may follow what was enqueued on the cell, or refuse it."""
        if failure := (await self.settle(cell)).get(cell) or self.failures.get(cell):
            # Whatever became of those events, this write is known not to have been sent.
            kind = type(failure) if isinstance(failure, Refused) else Unavailable
            raise kind(
                "The write was not sent, because events enqueued before it are not acknowledged. "
                f"Call flush() on the cell before writing to it again. {failure}"
            ) from failure

    async def finish(self, cell: str | None = None) -> dict[str, Exception]:
        """Like `settle`, but also for the events of callers that are waiting for room."""
        async with self._turn:
            pass
        return await self.settle(cell)

    async def flush(self, cell: str | None = None) -> None:
        failed = await self.finish(cell)
        for name in list(self.failures) if cell is None else [cell]:
            if failure := self.failures.pop(name, None):
                failed.setdefault(name, failure)
        if failed:
            first, *others = failed.values()
            for other in others:
                first.add_note(f"{other.__notes__[-1]} {other}")
            raise first

    async def move_to(self, transport: Transport) -> None:
        """Go on over another transport. A batch that was on its way goes again, with the same key."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._transport = transport
        for cell in self.lanes:
            self._start(cell)

    def _start(self, cell: str) -> None:
        task = asyncio.create_task(self._drain(cell))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _drain(self, cell: str) -> None:
        lane = self.lanes[cell]
        failure: Exception | None = None
        while lane:
            batch = lane[0]
            batch.sealed = True
            failure = failure or self.failures.get(cell)
            if failure is None:
                try:
                    await self._transport.run(Call(cell, AppendEvents(batch.events), nothing, batch.key))
                except Exception as error:
                    count = sum(len(waiting.events) for waiting in lane)
                    error.add_note(f"The last {count} events enqueued on {cell!r} are not acknowledged.")
                    failure = self.failures[cell] = error
            batch.failure = failure
            lane.popleft()
            self._size_bytes -= batch.size_bytes
            batch.settled.set()
            self._room.set()
        del self.lanes[cell]
