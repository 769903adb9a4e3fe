"""A cell's events as Server-Sent Events. Comments say where the stream starts and why it ends.

A client comes back with the last `id` that it saw. A *full* id is `SEQUENCE:EVENT_ID`, and is checked
against the cell. An event's id is the bare sequence for as long as that can have named no other event; so a
bare id is refused if the event now at its sequence could not have had it.

A browser's `EventSource` sees no comment and comes back by itself, until it gets an error's status. So it is
also sent full ids in blocks without data, which move its place and give the page no message. In an
outage it gets a stream that ends at once, in place of a 503 after which it would never come back.
"""

import asyncio
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qs, quote, unquote

from msgspec import Struct

from cellq_core.api.base import CELL
from cellq_core.api.streams import Bookmark, EventsLost, StreamEvent, StreamPage
from cellq_core.errors import InvalidRequest, SequenceConflict, Unauthorized
from cellq_gateway.call import Call, Stream
from cellq_gateway.feed import Feed, open_feed
from cellq_gateway.routing import EVENT_STREAM, route

_KEEP_ALIVE_SECONDS = 15
_FAREWELL_SECONDS = 1
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-store"),
    (b"x-accel-buffering", b"no"),
]
# In JSON the first two are only spacing. The others stand in strings, and some parsers end a line at them.
_LINE_BREAKS = {b"\n": b" ", b"\r": b" "} | {
    character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"
}


class StreamQuery(Struct):
    since: int | None = None
    since_id: str | None = None
    named: bool = True
    incarnation: int = 0
    bookmarks: bool | None = None
    event_type: list[str] = []


def _id_line(sequence: int | None, event_id: str | None) -> bytes:
    suffix = b":" + quote(event_id, safe="").encode() if event_id else b""
    return b"id: %d%b\n" % (sequence or 0, suffix)


def frame(event: StreamEvent, named: bool, full_id: bool = False) -> bytes:
    data = bytes(event.data)
    for line_break, stand_in in _LINE_BREAKS.items():
        data = data.replace(line_break, stand_in)
    name = b"event: %b\n" % event.event_type.encode() if named else b""
    return b"%b%bdata: %b\n\n" % (_id_line(event.sequence, event.id if full_id else None), name, data)


def _is_event_source(call: Call) -> bool:
    return call.headers.get(b"accept") == EVENT_STREAM.encode()


def is_resuming_source(call: Call) -> bool:
    """One that has no place to go on from would take an empty stream for its start, and miss events."""
    if not (call.route and call.route.handler is stream_events and _is_event_source(call)):
        return False
    query = parse_qs(call.scope["query_string"].decode("latin-1"))
    return call.scope["type"] == "http" and (b"last-event-id" in call.headers or "since" in query)


async def send_away(call: Call) -> None:
    await call.begin(200, [*_HEADERS])
    # An empty line would end a block without an id, which by the standard clears the source's place.
    await call.send_body(b": unavailable\n")


def check_bare_id(last_seen: Bookmark, page: StreamPage) -> None:
    """Refuse an id that is only a sequence, unless it can name no other event than the one there now."""
    sequence = last_seen.sequence or 0
    advice = "Send the id that the stream gave, or read the cell again and open a new stream."
    if 0 < sequence <= page.earlier_sequence and not last_seen.incarnation:
        raise SequenceConflict(f"The Last-Event-ID {sequence} is that of a deleted cell's event. {advice}")
    if page.since_follows_loss:
        raise EventsLost(f"The Last-Event-ID {sequence} is that of an event which was lost. {advice}")


@route(
    "GET",
    f"{CELL}/stream",
    needs="read",
    media_type=EVENT_STREAM,
    headers={"Last-Event-ID": "The last `id` that the stream gave. It wins over `since` and `since_id`."},
)
async def stream_events(call: Call, query: StreamQuery) -> Stream:
    """Follow the events of every branch, as Server-Sent Events."""
    start = Bookmark(query.since, query.since_id, query.incarnation)
    if last_seen := call.header(b"last-event-id"):
        sequence, colon, event_id = last_seen.partition(":")
        try:
            start = Bookmark(
                int(sequence), unquote(event_id, errors="strict") if colon else None, query.incarnation
            )
        except ValueError:
            raise InvalidRequest("The Last-Event-ID is not an id that a stream gives.") from None
    if query.bookmarks is None:
        # Some libraries would make an empty event of a block without data. No browser does.
        is_browser = call.headers.get(b"user-agent", b"").startswith(b"Mozilla/")
        query.bookmarks = is_browser and _is_event_source(call)
    return Stream(partial(_serve, call, query, start, is_bare_id=bool(last_seen) and not start.event_id))


async def _serve(call: Call, query: StreamQuery, start: Bookmark, is_bare_id: bool) -> None:
    async with open_feed(call, start, query.event_type) as feed:
        if is_bare_id and feed.first:
            check_bare_id(start, feed.first)
        await call.begin(200, [*_HEADERS, *feed.headers()])
        try:
            if call.scope["method"] != "HEAD":
                await feed.run(_pass_on(feed, query), _keep_alive(call), call.until_gone())
            farewell = b": deleted\n\n" if feed.deleted else b""
        except EventsLost:
            # A client that skips comments comes back with this id, and is refused.
            farewell = _id_line(feed.place.sequence, feed.place.event_id) + b": lost\n\n"
        except Unauthorized:
            farewell = b": unauthorized\n\n"
    # A reader that has stalled is not waited for.
    with suppress(TimeoutError):
        async with asyncio.timeout(_FAREWELL_SECONDS):
            await call.send_body(farewell)


async def _pass_on(feed: Feed, query: StreamQuery) -> None:
    announced, start = None, feed.start
    async for page in feed.pages():
        frames = [frame(event, query.named, page.may_reuse(event.sequence)) for event in feed.wanted(page)]
        if query.bookmarks and page.events:
            frames.append(_id_line(feed.place.sequence, feed.place.event_id) + b"\n")
        if page.incarnation != announced:
            announced = page.incarnation
            bookmark = _id_line(start.sequence, start.event_id) if query.bookmarks else b""
            frames.insert(0, bookmark + b": start %d %d\n\n" % (start.sequence or 0, announced))
        if frames:
            await feed.call.send_body(b"".join(frames), more=True)


async def _keep_alive(call: Call) -> None:
    while True:
        await asyncio.sleep(_KEEP_ALIVE_SECONDS)
        await call.send_body(b": keep-alive\n\n", more=True)
