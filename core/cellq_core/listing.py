"""Listings: each shard gives its newest cells below a cursor, and the pages are merged here."""

import asyncio
import re
from collections.abc import AsyncIterator

import msgspec

from cellq_core import jsontext
from cellq_core.commands.base import check_count
from cellq_core.commands.shard import CellFilter, ListCells, Listed, ListedPage
from cellq_core.errors import InvalidRequest
from cellq_core.sender import Sender

_PAGE = msgspec.json.Decoder(ListedPage)
_CURSOR = re.compile(r"([0-9a-f]{1,16})\.([0-9a-f]{32})")
_CELLS_A_STEP = 1000


def _order(cell: Listed) -> tuple[int, str]:
    return cell.created, cell.name


async def _step(
    sender: Sender, workspace: str, filters: CellFilter, after: tuple[int, str] | None, limit: int
) -> ListedPage:
    shards = await sender.shards()
    # Cells spread evenly, so a shard seldom has more than twice its part of a page. If it does, the page is
    # cut where that shard stopped, and the next step goes on from there.
    request = ListCells(filters, min(limit, 2 * limit // shards + 8), after)
    answers = await asyncio.gather(*(sender.ask(shard, workspace, request) for shard in range(shards)))
    pages = [jsontext.decode(_PAGE, answer) for answer in answers]
    floor = max((_order(page.cells[-1]) for page in pages if page.has_more), default=None)
    cells = [cell for page in pages for cell in page.cells if floor is None or _order(cell) >= floor]
    cells.sort(key=_order, reverse=True)
    return ListedPage(cells[:limit], has_more=floor is not None or len(cells) > limit)


async def list_cells(
    sender: Sender, workspace: str, filters: CellFilter, limit: int | None = None, cursor: str | None = None
) -> AsyncIterator[bytes]:
    """Yield the JSON of a `CellPage` in pieces, newest first. A refusal comes before the first piece."""
    check_count("limit", limit, 1)
    after = None
    if cursor is not None:
        if not (match := _CURSOR.fullmatch(cursor)):
            raise InvalidRequest("The cursor is not one that a listing gave.")
        after = int(match[1], 16), match[2]
    opening, listed = b'{"cells":[', 0
    while True:
        wanted = _CELLS_A_STEP if limit is None else min(limit - listed, _CELLS_A_STEP)
        page = await _step(sender, workspace, filters, after, wanted)
        piece = opening + b",".join(cell.cell for cell in page.cells) if page.cells or not listed else b""
        opening, listed = b",", listed + len(page.cells)
        if not page.has_more:
            yield piece + b'],"next_cursor":null}'
            return
        after = _order(page.cells[-1])
        if listed == limit:
            yield piece + f'],"next_cursor":"{after[0]:x}.{after[1]}"}}'.encode()
            return
        yield piece
