"""A cell's events as they happen, with no hole and no repeat.

A task follows the cell, and opens the stream again after the last event that it saw whenever it is cut. It
runs one page ahead of the reader at most, so a slow reader costs no memory, and a reader that is cancelled
while it waits loses nothing.
"""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Self

from cellq import background
from cellq.cell.handle import Handle
from cellq.models import Event, RawEvent, reader
from cellq.transports.base import Page
from cellq.transports.call import check
from cellq.transports.connection import Channel
from cellq_core.api.streams import Bookmark, ReadStream
from cellq_core.errors import BacklogFull, InvalidRequest, Unavailable

_EVENT = reader(Event)
_RAW_EVENT = reader(RawEvent, raw=True)
_REOPEN_SECONDS = 0.2

EventTypes = str | Sequence[str] | None


def _after(place: Bookmark, page: Page, events: list[Event]) -> Bookmark:
    if events:
        return Bookmark(events[-1].sequence, events[-1].id, page.incarnation)
    sequence = page.start if place.sequence is None else place.sequence
    return Bookmark(sequence, place.event_id or page.start_id, page.incarnation)


class _Follower:
    def __init__(
        self,
        channel: Channel,
        cell: str,
        start: Bookmark,
        read: Callable[[bytes], Event],
        event_types: list[str],
    ) -> None:
        self._event_types = event_types
        self.events: deque[Event] = deque()
        self.opened = False
        self._failure: Exception | None = None
        self._changed = asyncio.Event()
        self._wanted = asyncio.Event()
        self.task = channel.spawn(self._follow(channel, cell, start, read))
        self.task.add_done_callback(lambda _: self._changed.set())

    async def _follow(
        self, channel: Channel, cell: str, place: Bookmark, read: Callable[[bytes], Event]
    ) -> None:
        await channel.queue.settle(cell)
        while True:
            try:
                async with aclosing(channel.transport.follow(cell, place, self._event_types)) as pages:
                    async for page in pages:
                        events = [read(event) for event in page.events]
                        place, self.opened = _after(place, page, events), True
                        self.events.extend(events)
                        self._changed.set()
                        while self.events:
                            self._wanted.clear()
                            await self._wanted.wait()
                return
            except Exception as error:
                if not (self.opened and isinstance(error, Unavailable | BacklogFull)):
                    self._failure = error
                    return
            await asyncio.sleep(_REOPEN_SECONDS)

    async def wait(self, for_events: bool) -> None:
        """Wait until the stream is open, or has events, or has ended."""
        self._wanted.set()
        while not (self.events if for_events else self.opened):
            if self._failure:
                raise self._failure
            if self.task.done():
                return
            self._changed.clear()
            await self._changed.wait()


class AsyncStream:
    """Opens on `async with`, or else at the first event asked for. Ends when the cell is deleted.

    Raises `EventsLost` if the cell no longer has the events that the stream has passed.
    """

    def __init__(
        self, cell: Handle, since: int | None, raw: bool, since_id: str | None, event_type: EventTypes
    ) -> None:
        check(ReadStream(since))
        self._event_types = [event_type] if isinstance(event_type, str) else list(event_type or ())
        if not all(isinstance(each, str) and each for each in self._event_types):
            raise InvalidRequest("A stream's event_type is one type of event, or a list of them.")
        if not isinstance(since_id, str | None):
            raise InvalidRequest("The since_id is an event's id, which is text.")
        self._cell, self._since = cell, Bookmark(since, since_id)
        self._since.check()
        self._read = _RAW_EVENT if raw else _EVENT
        self._follower: _Follower | None = None

    def _start(self) -> _Follower:
        if self._follower is None:
            channel = self._cell._connection.channel()
            self._follower = _Follower(channel, self._cell.id, self._since, self._read, self._event_types)
            weakref.finalize(self, channel.cancel_soon, self._follower.task)
        return self._follower

    async def __aenter__(self) -> Self:
        await self._start().wait(for_events=False)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        follower = self._start()
        if not follower.events:
            await follower.wait(for_events=True)
        if not follower.events:
            raise StopAsyncIteration
        return follower.events.popleft()

    async def aclose(self) -> None:
        if self._follower:
            self._follower.task.cancel()
            await asyncio.wait([self._follower.task])
            self._follower.events.clear()


class Stream:
    """Is open once it has been made. Ends when the cell is deleted, or on `close` from any thread."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = background.run(stream.__aenter__())
        self._process = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if self._process != os.getpid():
            raise Unavailable("A stream stays with the process that opened it; open another in the child.")
        try:
            return background.run(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        if self._process == os.getpid():
            background.run(self._stream.aclose())
