"""The change feed. Each shard gives its cells by their *stamps*, and a cursor has a place in each shard.

A shard's owner stamps a cell whenever it notes that the cell has changed. Stamps rise through every failover,
since they start with the owner's epoch. So whatever a successor replays comes again, and nothing is passed.
"""

import asyncio
from collections.abc import AsyncIterator
from heapq import merge
from itertools import islice
from time import monotonic

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api import cursors
from cellq_core.api.base import Asked, ShardOp, Steps, check_count, check_seconds, declare
from cellq_core.api.cursors import Count
from cellq_core.api.forms import MayBeEmpty
from cellq_core.api.listing import CellFilter, Filters, part_of
from cellq_core.api.shapes import ChangePage
from cellq_core.errors import InvalidRequest, Refused
from cellq_core.json import jsontext

NOW = "now"
MOST_CHANGES = 1000
FOREIGN = "The cursor is not one that this workspace's feed gave."

_POLL_SECONDS = 0.25


class CursorExpired(Refused):
    """The feed cannot say all that has changed since the cursor. Start again without one."""

    code, status = "cursor_expired", 410


class Place(Struct, array_like=True, frozen=True):
    """How far a reader has come in one shard."""

    # Stands for the cluster and the workspace.
    origin: Count
    # The shard's possible losses so far. After another, the reader may know of writes that are gone.
    losses: Count
    # The last stamp when the reader began. It needs no deletion up to there.
    began: Count
    after: Count


class Changed(Struct, array_like=True, gc=False):
    stamp: int
    updated_ms: int
    # A `shapes.Change`.
    change: Raw


class ChangedPage(Struct):
    changes: list[Changed]
    # Where a reader is that takes them all.
    place: Place


class ListChanges(ShardOp, tag="list_changes"):
    """Answers a `ChangedPage`, which is empty only if there is no more. With no place, a reader begins."""

    filter: CellFilter
    limit: int
    place: Place | None = None
    from_now: bool = False


_PAGE = msgspec.json.Decoder(ChangedPage)


def _places_in(cursor: str) -> list[Place]:
    return cursors.read(cursor, list[Place], FOREIGN)


def has_passed(cursor: str, other: str) -> bool:
    """Whether a reader at `cursor` has been given all that came before the other cursor."""
    return all(
        own.after >= goal.after for own, goal in zip(_places_in(cursor), _places_in(other), strict=True)
    )


@declare("get_changes", "GET", "/api/v1/changes", ChangePage, slow=True)
class GetChanges(Filters, Steps):
    """Read the cells that have changed since a cursor, each as it now is."""

    kind: str = "*"
    cursor: MayBeEmpty = ""
    limit: int = 100
    wait_seconds: float = 0

    def check(self) -> None:
        self.for_shards().check()
        check_count("limit", self.limit, 1, MOST_CHANGES)
        check_seconds("wait_seconds", self.wait_seconds, limits.WAIT_SECONDS)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        until, shards = monotonic() + self.wait_seconds, await asked.sender.shards()
        places = None if self.cursor in ("", NOW) else _places_in(self.cursor)
        if places is not None and len(places) != shards:
            raise InvalidRequest(FOREIGN)
        while True:
            changes, places = await self._step(asked, shards, places)
            left = until - monotonic()
            if changes or left <= 0 or not await asked.pause(min(left, _POLL_SECONDS)):
                break
        yield b'{"changes":[%b],"cursor":"%b"}' % (b",".join(changes), cursors.write(places).encode())

    async def _step(
        self, asked: Asked, shards: int, places: list[Place] | None
    ) -> tuple[list[Raw], list[Place]]:
        first = ListChanges(self.for_shards(), part_of(self.limit, shards), from_now=self.cursor == NOW)
        requests = [replace(first, place=place) for place in places] if places else [first] * shards
        answers = await asyncio.gather(
            *(asked.sender.ask(shard, asked.workspace, each) for shard, each in enumerate(requests))
        )
        pages = [jsontext.decode(_PAGE, answer) for answer in answers]
        # Merging keeps each shard's own order, so what is left of a page is its end.
        rest = merge(
            *([(shard, each) for each in page.changes] for shard, page in enumerate(pages)),
            key=lambda found: found[1].updated_ms,
        )
        taken, reached = [each.change for _, each in islice(rest, self.limit)], [page.place for page in pages]
        for shard, left in reversed(list(rest)):
            reached[shard] = replace(reached[shard], after=left.stamp - 1)
        return taken, reached
