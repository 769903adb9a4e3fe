"""Changes to many memories at once: by a filter, by their caller, or by their time."""

from hashlib import blake2b

import msgspec

from cellq_core.api.memory.commands import (
    DeleteMemories,
    ExpireMemories,
    GiveOwners,
    NewMemory,
    ReadUnknown,
)
from cellq_core.api.memory.names import TRUNK, UNKNOWN_CALLER, summary_id
from cellq_core.api.memory.shapes import Deleted
from cellq_core.positions import rfc3339
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import index, store
from cellq_worker.cell.handlers.memory.filters import wanted_by
from cellq_worker.cell.handlers.memory.layout import IS_SUMMARY
from cellq_worker.cell.handlers.memory.summaries import erase_corrections
from cellq_worker.cell.registry import Answer, chore, reads, writes
from cellq_worker.cell.state import CellState

_AT_ONCE = 1000
# Well past the deadline of any fork or merge.
_COPY_MS = 3_600_000
_STAGED = msgspec.msgpack.Decoder(NewMemory)


def _delete(branch: store.Store, where: str, values: dict[str, str | int | None]) -> int:
    ids = branch.run(f"SELECT id FROM memories WHERE {where}", values).fetchall()
    for (memory_id,) in ids:
        branch.delete(str(memory_id))
    return len(ids)


@writes(DeleteMemories)
def delete_memories(cell: CellState, op: DeleteMemories) -> Answer:
    with store.writing(cell) as branch:
        wanted = wanted_by(cell, op.filter, with_unowned=False)
        return Answer(encode(Deleted(_delete(branch, wanted.where, dict(wanted.values)))))


def _digest(caller_id: str) -> bytes:
    return blake2b(caller_id.encode(), digest_size=8).digest()


def forget_callers(cell: CellState, caller_id: str, sessions: list[str]) -> int:
    """Erase the caller's memories, staged ones too, and their live cells' summaries. Returns how many."""
    if cell.id != TRUNK and not (cell.exists or cell.header.erased_position):
        # The branch is reserved, and its fork is on the way.
        store.create(cell)
    if not store.has_memories(cell):
        return 0
    with store.writing(cell) as branch:
        cell.run("DELETE FROM deleted_callers WHERE ms < ?", (cell.ms - _COPY_MS,))
        cell.run("REPLACE INTO deleted_callers VALUES (?, ?)", (_digest(caller_id), cell.ms))
        ids = encode(list(map(summary_id, sessions))).decode()
        where = "owner = :owner OR id IN (SELECT value FROM json_each(:ids))"
        count = _delete(branch, where, {"owner": index.owner_of(cell, caller_id), "ids": ids})
        erase_corrections(cell, "caller_id = ?", caller_id)
        rows = cell.db.execute("SELECT rowid, memory FROM staged")
        for row_id in [row_id for row_id, memory in rows if _STAGED.decode(memory).caller_id == caller_id]:
            cell.run("DELETE FROM staged WHERE rowid = ?", (row_id,))
            cell.header.erased_position = cell.header.position
            count += 1
    return count


def forget_again(branch: store.Store) -> None:
    """Erase what a seed has brought of callers who were deleted after it was read."""
    recent = branch.run(
        "SELECT digest, ms FROM main.deleted_callers WHERE ms >= ?", (branch.cell.ms - _COPY_MS,)
    )
    if deleted := dict[bytes, int](recent):
        for owner, caller_id in list(branch.run("SELECT owner, caller_id FROM main.owners WHERE owner")):
            if ms := deleted.get(_digest(caller_id)):
                where = f"owner = :owner AND created_at <= :at AND NOT ({IS_SUMMARY})"
                _delete(branch, where, {"owner": owner, "at": rfc3339(ms)})


@writes(ExpireMemories)
def expire_memories(cell: CellState, op: ExpireMemories) -> Answer:
    with store.writing(cell) as branch:
        count = _delete(branch, f"expires_ms <= :now_ms LIMIT {_AT_ONCE}", {"now_ms": cell.ms})
        erase_corrections(cell, "expires_ms <= ?", cell.ms)
    return Answer(encode(Deleted(count)))


@chore("expire_memories")
def expiry_due_ms(cell: CellState) -> int | None:
    return store.state_of(cell).expire_ms


@reads(ReadUnknown, needs_cell=False)
def read_unknown(cell: CellState, op: ReadUnknown) -> bytes:
    if not store.is_readable(cell):
        return b"[]"
    found = cell.run(
        "SELECT session_id FROM memories WHERE owner = ? AND session_id > ? ORDER BY 1 LIMIT ?",
        (index.owner_of(cell, UNKNOWN_CALLER), op.after, _AT_ONCE),
    )
    return encode([session for (session,) in found])


@writes(GiveOwners)
def give_owners(cell: CellState, op: GiveOwners) -> Answer:
    """Every branch does this for itself, so it is no change that a merge has to carry."""
    with store.writing(cell) as branch:
        for session, caller_id in op.callers.items():
            if (found := branch.find(summary_id(session))) and found[1].caller_id == UNKNOWN_CALLER:
                branch.put(found[1]._replace(caller_id=caller_id), branch.vectors_of(found[0]))
        if op.is_last:
            branch.state.unknown_ms = None
    return Answer(DONE)


@chore("give_owners")
def owners_due_ms(cell: CellState) -> int | None:
    return store.state_of(cell).unknown_ms
