"""Events that were enqueued and are not yet stored.

Each cell has a lane of batches, with one on its way at a time; that keeps their order through any retry.
What is enqueued meanwhile joins the last batch. When a batch fails, those behind it are dropped and the
cell takes no more until a flush has reported it, so what is stored never has a hole in the middle.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from cellq.appending import append_call
from cellq.transport import Transport
from cellq_core.commands.history import Append, NewEvent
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
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Outbox:
    def __init__(self, transport: Transport) -> None:
        self.lanes: dict[str, deque[_Batch]] = {}
        self._transport = transport
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: dict[str, Exception] = {}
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
        if cell in self._failures:
            raise self._failures[cell].with_traceback(None)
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

    async def settle(self, cell: str | None = None) -> None:
        """Wait until what has been enqueued so far, on one cell or on all, is stored or has failed."""
        cells = self.lanes.keys() if cell is None else self.lanes.keys() & {cell}
        for batch in [self.lanes[name][-1] for name in cells]:
            await batch.settled.wait()

    async def flush(self, cell: str | None = None) -> None:
        async with self._turn:
            pass  # Callers that were waiting for room have now added theirs.
        await self.settle(cell)
        cells = list(self._failures) if cell is None else self._failures.keys() & {cell}
        if failures := [self._failures.pop(name) for name in cells]:
            for other in failures[1:]:
                failures[0].add_note(f"{other.__notes__[-1]} {other}")
            raise failures[0]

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
        while lane:
            batch = lane[0]
            batch.sealed = True
            if cell not in self._failures:
                try:
                    await self._transport.run(append_call(cell, Append(batch.events, True), batch.key))
                except Exception as error:
                    count = sum(len(waiting.events) for waiting in lane)
                    error.add_note(f"The last {count} events enqueued on {cell!r} are not acknowledged.")
                    self._failures[cell] = error
            lane.popleft()
            self._size_bytes -= batch.size_bytes
            batch.settled.set()
            self._room.set()
        del self.lanes[cell]
