"""Listings: each shard gives its latest cells below a cursor, and the pages are merged here."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from typing import Literal, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cellq_core.api.base import (
    CELLS,
    Asked,
    Sends,
    ShardOp,
    Steps,
    check_count,
    check_filter,
    declare,
    recast,
)
from cellq_core.api.forms import MayBeEmpty
from cellq_core.api.shapes import CellPage, Outcome, TrashedFork
from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext
from cellq_core.positions import ms_from

_CURSOR = re.compile(r"([ud]?)([0-9a-f]{1,16})\.([0-9a-f]{32})")
_CURSOR_MARKS = {"created": "", "updated": "u", "deleted": "d"}
_CELLS_A_STEP = 1000
_IDS_A_STEP = 200


S = TypeVar("S", bound=Struct)
Order = Literal["created", "updated"]


class _Filters(Struct, omit_defaults=True):
    kind: str = "session"
    id_prefix: str | None = None
    caller_id: str | None = None
    outcome: Outcome | None = None
    open_only: bool = False
    forked_from: str | None = None
    # A second kind to list.
    or_kind: str | None = None
    # Leaves out the LangGraph threads that are known to have no checkpoint of this run.
    run_id: str | None = None

    def check(self) -> None:
        for what in ("kind", "id_prefix", "caller_id", "forked_from", "or_kind", "run_id"):
            check_filter(what, getattr(self, what))


class CellFilter(_Filters):
    since_ms: int | None = None
    until_ms: int | None = None
    updated_since_ms: int | None = None
    # Forks of these cells, and forks that know one of them as an earlier ancestor.
    descends_from: list[str] = []
    # Cells that follow their workspace's default idle time, and have been idle for at least so long.
    idle_for_ms: int | None = None
    # In the trash: the cells whose id no later cell has had.
    is_latest: bool = False


class Filters(_Filters):
    """Which cells a request is about, as its caller says it."""

    since: str | None = None
    until: str | None = None
    updated_since: str | None = None

    def for_shards(self) -> CellFilter:
        times = "since", "until", "updated_since"
        return recast(
            self, CellFilter, **{f"{name}_ms": bound_ms(name, getattr(self, name)) for name in times}
        )


class Listed(Struct, array_like=True, gc=False):
    """A cell in a listing, behind the two fields that order it."""

    ms: int
    name: str
    cell: Raw


class ListedPage(Struct):
    cells: list[Listed]
    has_more: bool


class ListCells(ShardOp, tag="list_cells"):
    """Answers a `ListedPage`, newest first, from below `after`. A large page stops short of `limit`."""

    filter: CellFilter
    limit: int
    after: tuple[int, str] | None = None
    # `deleted` lists the trash.
    order: Literal["created", "updated", "deleted"] = "created"

    def check(self) -> None:
        self.filter.check()
        check_count("cursor", self.after[0] if self.after else None)


@declare("get_cells", "GET", CELLS, CellPage)
class FindCells(Filters, Steps):
    """List cells, from the one that was created last, or updated last."""

    limit: int | None = None
    cursor: MayBeEmpty = ""
    order: Order = "created"

    def check(self) -> None:
        super().check()
        check_count("limit", self.limit, 1)
        check_cursor(self.cursor, self.order)

    def run(self, asked: Asked) -> AsyncIterator[bytes]:
        wanted = ListCells(self.for_shards(), 0, order=self.order)
        return list_cells(asked.sender, asked.workspace, wanted, self.limit, self.cursor)


class _Identified(Struct):
    id: str


_PAGE = msgspec.json.Decoder(ListedPage)


def check_cursor(cursor: str, order: str) -> None:
    match = _CURSOR.fullmatch(cursor)
    if cursor and not (match and match[1] == _CURSOR_MARKS[order]):
        raise InvalidRequest("The cursor is not one that a listing in this order gave.")


def bound_ms(name: str, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise InvalidRequest(
            f"The {name} is not a time such as 2030-01-31T12:00:00Z; in a query, '+' is written %2B."
        ) from None
    # Cells change on whole milliseconds, and all bounds are inclusive.
    return ms_from(moment.replace(tzinfo=moment.tzinfo or UTC), round_up=name.endswith("since"))


def _order(cell: Listed) -> tuple[int, str]:
    return cell.ms, cell.name


def part_of(limit: int, shards: int) -> int:
    """How many cells to ask one shard for. They spread evenly, so it seldom has over twice its part."""
    return min(limit, 2 * limit // shards + 8)


def merged(pages: Sequence[ListedPage], limit: int) -> ListedPage:
    """If a shard has more, the page is cut where that shard stopped, and the next step goes on from there."""
    floor = max((_order(page.cells[-1]) for page in pages if page.has_more), default=None)
    cells = [cell for page in pages for cell in page.cells if floor is None or _order(cell) >= floor]
    cells.sort(key=_order, reverse=True)
    return ListedPage(cells[:limit], has_more=floor is not None or len(cells) > limit)


async def _step(sender: Sends, workspace: str, whole: ListCells) -> ListedPage:
    shards = await sender.shards()
    request = replace(whole, limit=part_of(whole.limit, shards))
    answers = await asyncio.gather(*(sender.ask(shard, workspace, request) for shard in range(shards)))
    return merged([jsontext.decode(_PAGE, answer) for answer in answers], whole.limit)


async def list_cells(
    sender: Sends, workspace: str, request: ListCells, limit: int | None, cursor: str
) -> AsyncIterator[bytes]:
    """Yield the JSON of a `CellPage` in pieces, newest first. A refusal comes before the first piece."""
    match, order = _CURSOR.fullmatch(cursor), request.order
    after = (int(match[2], 16), match[3]) if match else None
    opening, listed = b'{"cells":[', 0
    while True:
        wanted = _CELLS_A_STEP if limit is None else min(limit - listed, _CELLS_A_STEP)
        page = await _step(sender, workspace, replace(request, limit=wanted, after=after))
        piece = opening + b",".join(cell.cell for cell in page.cells) if page.cells or not listed else b""
        opening, listed = b",", listed + len(page.cells)
        if not page.has_more:
            yield piece + b'],"next_cursor":null}'
            return
        after = _order(page.cells[-1])
        if listed == limit:
            yield piece + f'],"next_cursor":"{_CURSOR_MARKS[order]}{after[0]:x}.{after[1]}"}}'.encode()
            return
        yield piece


async def each_page(
    sender: Sends, workspace: str, request: ListCells, kind: type[S]
) -> AsyncIterator[list[S]]:
    """All that a listing has, a page at a time. Of each cell it gives the fields that `kind` has."""
    after, has_more, decoder = None, True, msgspec.json.Decoder(kind)
    while has_more:
        page = await _step(sender, workspace, replace(request, limit=_IDS_A_STEP, after=after))
        if page.cells:
            yield [jsontext.decode(decoder, bytes(each.cell)) for each in page.cells]
            after = _order(page.cells[-1])
        has_more = page.has_more


async def each_id(sender: Sends, workspace: str, request: ListCells) -> AsyncIterator[list[str]]:
    async for page in each_page(sender, workspace, request, _Identified):
        yield [each.id for each in page]


async def all_of(
    sender: Sends, workspace: str, wanted: CellFilter, kind: type[S], *, deleted: bool = False
) -> list[S]:
    """The live cells that fit, or those in the trash."""
    request = ListCells(wanted, 0, order="deleted" if deleted else "created")
    return [each async for page in each_page(sender, workspace, request, kind) for each in page]


def forks_of(parents: Sequence[str]) -> list[CellFilter]:
    """Filters that together find these cells' descendants."""
    starts = range(0, len(parents), _IDS_A_STEP)
    return [CellFilter("*", descends_from=list(parents[at : at + _IDS_A_STEP])) for at in starts]


async def trashed_descendants(
    sender: Sends, workspace: str, parents: Sequence[str], *, latest: bool = False
) -> list[TrashedFork]:
    found = {
        (each.id, each.deleted_at): each
        for wanted in forks_of(parents)
        for each in await all_of(
            sender, workspace, replace(wanted, is_latest=latest), TrashedFork, deleted=True
        )
    }
    return list(found.values())


async def descendants(sender: Sends, workspace: str, cell: str) -> list[str]:
    """The ids of the cell's forks, of theirs, and so on. Ids are used again, so these can run in a circle."""
    found, seen, asked = [cell], {cell}, 0
    while parents := found[asked : asked + _IDS_A_STEP]:
        asked += len(parents)
        async for forks in each_id(sender, workspace, ListCells(CellFilter("*", descends_from=parents), 0)):
            found += [fork for fork in forks if fork not in seen]
            seen.update(forks)
    return found[1:]
