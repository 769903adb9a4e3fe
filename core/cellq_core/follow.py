"""A cell's events as a stream with no holes.

Live messages carry events while all goes well. After a gap in their sequences, a new connection or a new
owner, and every `REREAD_SECONDS` regardless, the stream reads on from the last sequence that it gave.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec
from msgspec import Raw

from cellq_core import jsontext
from cellq_core.commands.streams import ReadStream
from cellq_core.errors import SequenceConflict, Unavailable
from cellq_core.identity import cell_name
from cellq_core.live import Listener
from cellq_core.sender import Sender
from cellq_core.shapes import StreamEvent, StreamPage
from cellq_core.wire import decode_live

# A worker publishes a cell's events for three times this long after a `ReadStream`.
REREAD_SECONDS = 15

_PAGE = msgspec.json.Decoder(StreamPage)


async def follow(
    sender: Sender, workspace: str, cell: str, since: int | None, incarnation: int = 0
) -> AsyncGenerator[StreamPage, None]:
    """Yield the events of every branch after `since`, or with None those from now on, a page at a time.

    The first page comes at once and may be empty; whatever is wrong with the request is raised before it.
    The stream waits for a missing cell, rides out outages, and ends when the cell is deleted. A caller that
    resumes passes the `incarnation` it saw, so that a new cell with the same id is not taken for the old.
    """
    loop = asyncio.get_running_loop()
    async with sender.live.listen(cell_name(workspace, cell)) as listener:
        page = await _read(sender, listener, workspace, cell, since)
        last = page.event_sequence if since is None else since
        if last > page.event_sequence and incarnation in (0, page.incarnation):
            raise SequenceConflict(
                f"The stream cannot start after {last}: the cell is at {page.event_sequence}."
            )
        reread_at = loop.time() + REREAD_SECONDS
        while incarnation in (0, page.incarnation):
            incarnation = page.incarnation
            page.events = [event for event in page.events if event.sequence > last]
            last = page.events[-1].sequence if page.events else last
            behind = last < page.event_sequence
            yield page
            if not behind and (live := await _next_live(listener, reread_at, incarnation, last)):
                page = live
                continue
            page = await _read_until_answered(sender, listener, workspace, cell, last)
            reread_at = loop.time() + REREAD_SECONDS


async def _next_live(listener: Listener, deadline: float, incarnation: int, last: int) -> StreamPage | None:
    """The live events that directly follow `last`, or None when it is time to read."""
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            while not listener.missed and asyncio.get_running_loop().time() < deadline:
                if not listener.messages:
                    listener.news.clear()
                    await listener.news.wait()
                    continue
                live = decode_live(listener.take())
                if live.incarnation != incarnation:
                    break
                if live.event_sequence <= last:
                    continue
                if not live.events or live.events[0][0] > last + 1:
                    break
                events = [StreamEvent(sequence, kind, Raw(data)) for sequence, kind, data in live.events]
                return StreamPage(incarnation, live.event_sequence, events)
    return None


async def _read(
    sender: Sender, listener: Listener, workspace: str, cell: str, since: int | None
) -> StreamPage:
    listener.missed = False
    await sender.live.subscribe(listener, asyncio.get_running_loop().time() + sender.request_seconds)
    return jsontext.decode(_PAGE, await sender.send(workspace, cell, ReadStream(since)))


async def _read_until_answered(
    sender: Sender, listener: Listener, workspace: str, cell: str, since: int
) -> StreamPage:
    while True:
        with suppress(Unavailable):
            return await _read(sender, listener, workspace, cell, since)
        await asyncio.sleep(1)
