"""Search. Each shard names the cells that may match, by its index. These are then read, latest first.

A cell that changes moves ahead of a reader who is paging. So a search that takes more than one look at the
shards ends with a *late* pass: over the cells changed since it began, in an order that cannot change.
"""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api import cursors
from cellq_core.api.base import CELL, Asked, EventRead, ShardOp, Steps, check_count, check_filter, declare
from cellq_core.api.cursors import Count
from cellq_core.api.forms import MayBeEmpty
from cellq_core.api.listing import Filters, ListCells, Listed, ListedPage, merged, part_of
from cellq_core.api.shapes import CellHitPage, HitPage
from cellq_core.api.shard import Ping
from cellq_core.errors import CellNotFound, InvalidRequest, TooLarge, Unavailable
from cellq_core.identity import check_id, check_text
from cellq_core.json import jsontext
from cellq_core.json.values import array, fields

MOST_HITS = 1000
_CELLS_A_STEP = 200
_FIRST_READS, _MOST_READS = 4, 16
# A page ends after this long, however few hits it has.
_PAGE_SECONDS = 3
_FOREIGN = "The cursor is not one that a search gave."


@declare("search_cell", "GET", f"{CELL}/search", CellHitPage)
class SearchCell(EventRead, tag="search_cell"):
    """Find the events of the active branch that have all of some words and phrases."""

    q: str
    since: int = 0
    limit: int = 20
    event_type: str | None = None

    def check(self) -> None:
        if not check_text("query", self.q, limits.QUERY_BYTES).strip():
            raise InvalidRequest("The query is empty.")
        check_count("since", self.since)
        check_count("limit", self.limit, 1, MOST_HITS)
        check_filter("event_type", self.event_type, limits.TEXT_BYTES)


class ListCandidates(ShardOp, tag="list_candidates"):
    """Answers `Candidates`: that part of a listing which may have such events."""

    listing: ListCells
    search: SearchCell

    def check(self) -> None:
        self.listing.check()
        self.search.check()


class Candidate(Struct, array_like=True):
    id: str
    is_parked: bool = False


class Candidates(ListedPage):
    """Each cell is a `Candidate`."""

    # No change that the shard had yet to read is earlier.
    next_ms: int


class _Place(Struct, array_like=True, frozen=True):
    began_ms: Count = 0
    is_late: bool = False
    # The last cell that was read. If it has more hits, also its id and the sequence of the last one given.
    after: tuple[Count, str] | None = None
    cell_id: str = ""
    sequence: Count = 0


class _CellHits(Struct):
    hits: list[Raw]
    has_more: bool
    is_unread: bool = False


class _Numbered(Struct):
    sequence: int


_CANDIDATES, _CANDIDATE = msgspec.json.Decoder(Candidates), msgspec.json.Decoder(Candidate)
_CELL_HITS, _NUMBERED = msgspec.json.Decoder(_CellHits), msgspec.json.Decoder(_Numbered)


@declare("search", "GET", "/api/v1/search", HitPage, slow=True)
class Search(Filters, Steps, kw_only=True):
    """Find the events that have all of some words and phrases, in the cells that changed last."""

    q: str
    kind: str = "*"
    event_type: str | None = None
    limit: int = 20
    cursor: MayBeEmpty = ""

    def of_cell(self) -> SearchCell:
        return SearchCell(self.q, 0, self.limit, self.event_type)

    def check(self) -> None:
        self.for_shards().check()
        self.of_cell().check()

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        page = _Page(self, asked)
        is_whole = await page.fill()
        yield fields(
            hits=array(map(bytes, page.hits)),
            next_cursor=b"null" if is_whole else cursors.write(page.place),
            unread_cells=jsontext.dumps(page.unread) if page.unread else None,
        )


class _Page:
    def __init__(self, search: Search, asked: Asked) -> None:
        self.hits: list[Raw] = []
        self.unread: list[str] = []
        self.place = cursors.read(search.cursor, _Place, _FOREIGN) if search.cursor else _Place()
        self._search, self._asked = search, asked
        self._seen: set[str] = set()
        self._ends_at = monotonic() + _PAGE_SECONDS

    @property
    def _room(self) -> int:
        return self._search.limit - len(self.hits)

    async def fill(self) -> bool:
        """Returns whether the search has ended."""
        if (place := self.place).cell_id:
            self._take(place.after, place.cell_id, await self._read(check_id(place.cell_id), place.sequence))
        while not self.place.cell_id:
            is_first, step = not self.place.began_ms, await self._step()
            if not await self._go_through(step.cells):
                return False
            if not step.has_more:
                if is_first or self.place.is_late:
                    return True
                self.place = _Place(self.place.began_ms, is_late=True)
        return False

    async def _step(self) -> ListedPage:
        (sender, workspace, *_), place, wanted = self._asked, self.place, self._search.for_shards()
        if place.is_late:
            wanted.updated_since_ms = max(place.began_ms, wanted.updated_since_ms or 0)
        limit = part_of(_CELLS_A_STEP, shards := await sender.shards())
        listing = ListCells(wanted, limit, place.after, "created" if place.is_late else "updated")
        request = ListCandidates(listing, self._search.of_cell())
        answers = await asyncio.gather(*(sender.ask(shard, workspace, request) for shard in range(shards)))
        pages = [jsontext.decode(_CANDIDATES, answer) for answer in answers]
        self.place = replace(place, began_ms=place.began_ms or max(page.next_ms for page in pages))
        return merged(pages, _CELLS_A_STEP)

    async def _go_through(self, listed: list[Listed]) -> bool:
        """Returns whether all their hits are on the page."""
        at_once = _FIRST_READS
        while listed:
            # Every page makes some way.
            if not self._room or (self._seen and monotonic() > self._ends_at):
                return False
            count, at_once = min(at_once, self._room), _MOST_READS
            batch, listed = listed[:count], listed[count:]
            cells = [jsontext.decode(_CANDIDATE, bytes(each.cell)) for each in batch]
            found = await asyncio.gather(*map(self._read_new, cells))
            for each, cell, hits in zip(batch, cells, found, strict=True):
                if hits.hits and not self._room:
                    return False
                self._take((each.ms, each.name), cell.id, hits)
                if self.place.cell_id:
                    return False
        return True

    async def _read_new(self, cell: Candidate) -> _CellHits:
        if cell.is_parked or cell.id in self._seen:
            return _CellHits([], False, is_unread=cell.is_parked)
        return await self._read(cell.id)

    async def _read(self, cell_id: str, since: int = 0) -> _CellHits:
        request = replace(self._search.of_cell(), since=since, limit=self._room)
        try:
            answer = await self._asked.sender.send(self._asked.workspace, cell_id, request)
        except CellNotFound:
            return _CellHits([], False)
        except (TooLarge, Unavailable):
            # If its shard answers, the trouble is this cell's, and must not keep the others' hits back.
            await self._asked._replace(cell=cell_id).ask_owner(Ping())
            return _CellHits([], False, is_unread=True)
        return jsontext.decode(_CELL_HITS, answer)

    def _take(self, after: tuple[int, str] | None, cell_id: str, found: _CellHits) -> None:
        taken = found.hits[: self._room]
        self.hits += taken
        self._seen.add(cell_id)
        if found.is_unread and cell_id not in self.unread:
            self.unread.append(cell_id)
        self.place = _Place(self.place.began_ms, self.place.is_late, after)
        if found.has_more or len(taken) < len(found.hits):
            last = jsontext.decode(_NUMBERED, bytes(taken[-1]))
            self.place = replace(self.place, cell_id=cell_id, sequence=last.sequence)
