"""Requests that look across a workspace's cells in one shard. They see every write that was logged before."""

from zlib import crc32

from msgspec import Raw
from msgspec.json import encode

from cellq_core.api.changes import FOREIGN, CursorExpired, ListChanges, Place
from cellq_core.api.listing import ListCells, Listed
from cellq_core.api.queues import CountQueues
from cellq_core.api.retention import CountCells
from cellq_core.api.search import Candidate, Candidates, ListCandidates
from cellq_core.errors import InvalidRequest
from cellq_core.positions import ms_of
from cellq_worker.protocol.slot import Work
from cellq_worker.shard.index import Index
from cellq_worker.shard.loop import Shard


async def _settle(shard: Shard, workspace: str) -> None:
    waiting = [
        slot for slot in (*shard.behind.values(), *shard.parked.values()) if slot.workspace == workspace
    ]
    for slot, position in [(slot, shard.ledger.last(slot.name)) for slot in waiting]:
        if slot.state.answered < position:
            await slot.ready(needs_file=False)
    await shard.services.turns.line_up()


async def list_cells(shard: Shard, workspace: str, op: ListCells) -> bytes:
    await _settle(shard, workspace)
    if op.order == "deleted":
        return shard.listing.current().trash_page(
            workspace, op, shard.clock_ms(), shard.services.settings.trash_ms
        )
    return shard.listing.current().page(workspace, op, shard.clock_ms())


async def count_cells(shard: Shard, workspace: str, op: CountCells) -> bytes:
    await _settle(shard, workspace)
    return encode(shard.listing.current().count_of(workspace, op.filter, shard.clock_ms()))


async def list_changes(shard: Shard, workspace: str, op: ListChanges) -> bytes:
    await _settle(shard, workspace)
    listings, last = shard.listing.current(), shard.listing.last_stamp
    origin = crc32(f"{shard.services.cluster_id} {workspace}".encode())
    start = op.place or Place(origin, shard.losses, last, last if op.from_now else 0)
    if start.origin != origin:
        raise InvalidRequest(FOREIGN)
    # A cursor is ahead of its shard if the bucket was put back to an earlier state.
    if start.losses != shard.losses or max(start.began, start.after) > last:
        raise CursorExpired("Writes that the cursor has passed may have been lost; start again without one.")
    return listings.changes(workspace, op, start, last, shard.clock_ms())


async def list_candidates(shard: Shard, index: Index, workspace: str, op: ListCandidates) -> bytes:
    next_ms = ms_of(shard.tenure.cursor) + 1
    await _settle(shard, workspace)
    names = await index.candidates(op.search)
    await shard.services.turns.line_up()
    rows, has_more = shard.listing.current().among(workspace, op.listing, names, shard.clock_ms())
    parked = {name for name, slot in shard.parked.items() if slot.state.work is Work.PARKED}
    cells = [Listed(ms, name, Raw(encode(Candidate(cell, name in parked)))) for ms, name, cell in rows]
    return encode(Candidates(cells, has_more, next_ms))


async def count_queues(shard: Shard, workspace: str, op: CountQueues) -> bytes:
    await _settle(shard, workspace)
    expired = shard.listing.current().expired(now_ms := shard.clock_ms())
    return encode(shard.queues.cells.count(now_ms, expired, workspace, op.queue, op.after))
