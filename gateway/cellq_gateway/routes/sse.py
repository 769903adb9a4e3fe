"""A cell's events as Server-Sent Events. Comments say where the stream starts and why it ends."""

import asyncio
from contextlib import suppress
from functools import partial

from msgspec import Struct

from cellq_core.errors import InvalidRequest, Unauthorized
from cellq_core.shapes import StreamEvent
from cellq_gateway.call import Call, Stream
from cellq_gateway.feed import Feed, open_feed
from cellq_gateway.routing import CELL, route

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
    named: bool = True
    incarnation: int = 0


def frame(event: StreamEvent, named: bool) -> bytes:
    data = bytes(event.data)
    for line_break, stand_in in _LINE_BREAKS.items():
        data = data.replace(line_break, stand_in)
    name = b"event: %b\n" % event.event_type.encode() if named else b""
    return b"id: %d\n%bdata: %b\n\n" % (event.sequence, name, data)


@route(
    "GET",
    f"{CELL}/stream",
    needs="read",
    media_type="text/event-stream",
    headers={"Last-Event-ID": "The last sequence seen. It wins over `since`."},
)
async def stream_events(call: Call, query: StreamQuery) -> Stream:
    """Follow the events of every branch, as Server-Sent Events."""
    if last_seen := call.header(b"last-event-id"):
        try:
            query.since = int(last_seen)
        except ValueError:
            raise InvalidRequest("The Last-Event-ID is not a sequence.") from None
    return Stream(partial(_serve, call, query))


async def _serve(call: Call, query: StreamQuery) -> None:
    async with open_feed(call, query.since, query.incarnation) as feed:
        await call.begin(200, [*_HEADERS, *feed.headers()])
        try:
            if call.scope["method"] != "HEAD":
                await feed.run(_pass_on(feed, query.named), _keep_alive(call), call.until_gone())
            farewell = b": deleted\n\n" if feed.deleted else b""
        except Unauthorized:
            farewell = b": unauthorized\n\n"
    # A reader that has stalled is not waited for.
    with suppress(TimeoutError):
        async with asyncio.timeout(_FAREWELL_SECONDS):
            await call.send_body(farewell)


async def _pass_on(feed: Feed, named: bool) -> None:
    announced = None
    async for page in feed.pages():
        frames = [frame(event, named) for event in page.events]
        if page.incarnation != announced:
            announced = page.incarnation
            frames.insert(0, b": start %d %d\n\n" % (feed.start, announced))
        if frames:
            await feed.call.send_body(b"".join(frames), more=True)


async def _keep_alive(call: Call) -> None:
    while True:
        await asyncio.sleep(_KEEP_ALIVE_SECONDS)
        await call.send_body(b": keep-alive\n\n", more=True)
