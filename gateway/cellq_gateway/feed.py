"""A cell's events on their way to one caller, by SSE or WebSocket.

A feed holds one page at a time and reads the next only when that one is written, so a slow reader costs
bounded memory. No page leaves unless the caller's access can be confirmed.
"""

from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from cellq_core.api.streams import Bookmark, StreamEvent, StreamPage
from cellq_core.redis.follow import follow
from cellq_gateway.browsers import Headers
from cellq_gateway.call import Call, race


@dataclass
class Feed:
    call: Call
    # None if the incarnation that the caller asked for is gone.
    first: StreamPage | None
    rest: AsyncIterator[StreamPage]
    # Where the feed starts, and where it is after the last page that it gave.
    start: Bookmark
    place: Bookmark
    # With None, every event is wanted.
    event_types: frozenset[str] | None
    # Set once the last page is given. A feed that ends for any other cause than a deletion raises it.
    deleted: bool = False

    def headers(self) -> Headers:
        return [(b"x-cellq-incarnation", b"%d" % (self.first.incarnation if self.first else 0))]

    async def pages(self) -> AsyncIterator[StreamPage]:
        page, self.first = self.first, None
        while page:
            await self.call.gateway.guard.confirm(self.call.caller, None)
            self.place = self.place.after(page)
            yield page
            page = await anext(self.rest, None)
        self.deleted = True

    def wanted(self, page: StreamPage) -> list[StreamEvent]:
        if self.event_types is None:
            return page.events
        return [event for event in page.events if event.event_type in self.event_types]

    async def run(self, *work: Coroutine[Any, Any, object]) -> None:
        """Do the work until a part of it ends, the gateway stops, or the caller loses access."""
        gateway = self.call.gateway
        await race(*work, gateway.guard.watch(self.call.caller), gateway.stopping.wait())


@asynccontextmanager
async def open_feed(call: Call, start: Bookmark, event_types: list[str]) -> AsyncIterator[Feed]:
    """Raises whatever is wrong with the request, so that it can still be given a status."""
    wanted = frozenset(event_types) or None
    if token := call.caller.token:
        start = replace(start, incarnation=token.incarnation)
        if token.event_types is not None:
            wanted = frozenset(token.event_types).intersection(wanted or token.event_types)
    if start.sequence is not None:
        start = replace(start, sequence=max(start.sequence, 0))
    async with aclosing(follow(call.gateway.sender, call.workspace, call.cell, start)) as pages:
        if first := await anext(pages, None):
            start = start.settled(first)
        yield Feed(call, first, pages, start, start, wanted)
