"""Reads the gateway's server-sent events.

Comments carry the stream's state: `start <event_sequence> <incarnation>` when it opens and when the cell
comes to exist, and `deleted` or `lost` at its end. The `id` before a `start` names the event that the stream
starts after. Lines end at a line feed alone; a payload may hold characters that Python's text functions would
also break at.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from urllib.parse import unquote

from cellq.transports.base import Page
from cellq_core.api.streams import EventsLost
from cellq_core.errors import Unavailable


async def read_pages(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Page, None]:
    """Ends at the cell's deletion, and raises `Unavailable` if the bytes end with no reason."""
    unfinished = bytearray()
    data: list[bytes] = []
    last_id = b""
    page: Page | None = None
    async for chunk in chunks:
        unfinished += chunk
        if b"\n" not in chunk:
            continue
        *lines, rest = bytes(unfinished).split(b"\n")
        unfinished[:] = rest
        for line in lines:
            line = line.removesuffix(b"\r")
            if line.startswith(b"data:"):
                data.append(line[5:].removeprefix(b" "))
            elif not line and data and page:
                page.events.append(b"\n".join(data))
                data = []
            elif line.startswith(b"id:"):
                last_id = line[3:]
            elif line.startswith(b": start "):
                start, incarnation = map(int, line.split()[2:4])
                start_id = unquote(last_id.partition(b":")[2]) or None
                page = replace(page or Page(start, 0, [], start_id), incarnation=incarnation)
            elif line in (b": deleted", b": lost"):
                if page:
                    yield page
                if line == b": lost":
                    raise EventsLost(
                        "Acknowledged writes were lost, and with them events that the stream had passed. "
                        "Read the cell again, and open a new stream."
                    )
                return
        if page:
            yield page
            page = replace(page, events=[])
    raise Unavailable("The gateway ended the stream.")
