"""A cell's events as a stream with no holes, all from one history.

Live messages carry events while all goes well. After a gap in their sequences, a new connection or a new
owner, and every `REREAD_SECONDS` regardless, the stream reads on from the last event that it gave. Each read
also shows whether the cell still has that event. Writes are lost only along with an owner, or by a repair
that announces itself as one, so a read always stands between a loss and the live events that follow it.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.streams import Bookmark, EventsLost, ReadStream, StreamEvent, StreamPage
from cellq_core.errors import SequenceConflict, Unavailable
from cellq_core.identity import cell_name
from cellq_core.json import jsontext
from cellq_core.positions import now_ms, position_at
from cellq_core.redis.live import REREAD_SECONDS, Listener
from cellq_core.redis.sender import Sender
from cellq_core.redis.wire import decode_live

_PAGE = msgspec.json.Decoder(StreamPage)
_ADVICE = "Read the cell again, and open a new stream."


async def follow(
    sender: Sender, workspace: str, cell: str, start: Bookmark
) -> AsyncGenerator[StreamPage, None]:
    """Yield the events of every branch after `start`, a page at a time.

    The first page comes at once and may be empty; whatever is wrong with the request is raised before it.
    The stream waits for a missing cell, rides out outages, and ends when the cell is deleted. If the cell no
    longer has what the stream has passed, it raises `EventsLost`.
    """
    start.check()
    loop, place = asyncio.get_running_loop(), start
    async with sender.notices(cell_name(workspace, cell)) as listener:
        page = await _read(sender, listener, workspace, cell, start.sequence)
        while continues(place, page):
            reread_at = loop.time() + REREAD_SECONDS
            place = place.after(page)
            yield page
            while place.sequence == page.event_sequence and (
                events := await _next_live(listener, reread_at, page)
            ):
                page = replace(page, event_sequence=events[-1].sequence, events=events)
                place = place.after(page)
                yield page
            page = await _read_until_answered(sender, listener, workspace, cell, place.sequence)


def continues(place: Bookmark, page: StreamPage) -> bool:
    """Whether the page that was read at `place` goes on from it. False means deleted; all else is raised."""
    if place.incarnation not in (0, page.incarnation):
        # A tombstone is forgotten with its receipts, so an older cell can be gone without a trace.
        forgotten = 0 if 0 < page.incarnation < place.incarnation else now_ms() - limits.RECEIPT_MS
        if place.incarnation <= max(page.deleted_position, position_at(forgotten)):
            return False
        raise EventsLost(
            f"Acknowledged writes were lost, and with them the cell that was followed. {_ADVICE}"
        )
    since = place.sequence or 0
    if place.event_id is not None and (place.event_id != page.since_id or since > page.event_sequence):
        if place.incarnation:
            raise EventsLost(f"Acknowledged writes were lost, and with them event {since}. {_ADVICE}")
        if since <= page.earlier_sequence:
            raise SequenceConflict(
                f"Event {since} is not the one last seen: a cell with this id has been deleted. {_ADVICE}"
            )
        raise EventsLost(
            f"Event {since} is not the one last seen: it was lost, or its cell deleted long ago. {_ADVICE}"
        )
    if since > page.event_sequence:
        raise SequenceConflict(
            f"The stream cannot start after {since}: the cell is at {page.event_sequence}."
        )
    return True


async def _next_live(listener: Listener, deadline: float, page: StreamPage) -> list[StreamEvent]:
    """The live events that directly follow the page's `event_sequence`, or none when it is time to read."""
    last = page.event_sequence
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            while not listener.missed and asyncio.get_running_loop().time() < deadline:
                if not listener.messages:
                    listener.news.clear()
                    await listener.news.wait()
                    continue
                live = decode_live(listener.take())
                if live.incarnation != page.incarnation:
                    break
                if live.event_sequence <= last:
                    continue
                if not live.events or live.events[0][0] > last + 1:
                    break
                return [StreamEvent(n, kind, Raw(data)) for n, kind, data in live.events if n > last]
    return []


async def _read(
    sender: Sender, listener: Listener, workspace: str, cell: str, since: int | None
) -> StreamPage:
    await listener.subscribe()
    return jsontext.decode(_PAGE, await sender.send(workspace, cell, ReadStream(since)))


async def _read_until_answered(
    sender: Sender, listener: Listener, workspace: str, cell: str, since: int | None
) -> StreamPage:
    while True:
        with suppress(Unavailable):
            return await _read(sender, listener, workspace, cell, since)
        await asyncio.sleep(1)
