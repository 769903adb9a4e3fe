"""Reads the gateway's server-sent events.

Comments carry the stream's state: `start <event_sequence> <incarnation>` when it opens and when the cell
comes to exist, and `deleted` at its end. Lines end at a line feed alone; a payload may hold characters
that Python's text functions would also break at.
"""

from collections.abc import AsyncGenerator, AsyncIterator

from cellq.transport import Page
from cellq_core.errors import Unavailable


async def read_pages(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Page, None]:
    """Ends at the cell's deletion, and raises `Unavailable` if the bytes end before that."""
    unfinished = bytearray()
    data: list[bytes] = []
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
            elif line.startswith(b": start "):
                start, incarnation = map(int, line.split()[2:4])
                page = Page(page.start, incarnation, page.events) if page else Page(start, incarnation, [])
            elif line == b": deleted":
                if page:
                    yield page
                return
        if page:
            yield page
            page = Page(page.start, page.incarnation, [])
    raise Unavailable("The gateway ended the stream.")
