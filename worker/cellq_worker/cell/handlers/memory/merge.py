"""Three-way merge, one memory at a time.

The base of a memory is the latest revision that both sides have in their past. A side has changed the memory
if its fingerprint differs from the base's, and it is a conflict only if both have, and differently. A merged
memory gets a revision with both sides as parents, which moves the base, so merging again finds nothing to do.
"""

from typing import Literal, NamedTuple

from cellq_core.api.memory.commands import MergeBranch
from cellq_core.api.memory.names import derived_id
from cellq_core.api.memory.shapes import MergeConflict, Merged
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.fork import attach_seed
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.handlers.memory.store import COLUMNS, DELETED, MemoryRow, Store, Vectors
from cellq_worker.cell.registry import Answer, writes
from cellq_worker.cell.state import ROW_BYTES, CellState

# The seed's memories whose heads the target has never seen, oldest first.
_UNSEEN = """
SELECT id, stamp, number FROM seed.heads
WHERE NOT EXISTS (SELECT 1 FROM main.revisions WHERE id = heads.id AND stamp = heads.stamp) ORDER BY rowid"""


class _Revision(NamedTuple):
    parent: int | None
    other_parent: int | None
    fingerprint: bytes | None


class _Change(NamedTuple):
    """A memory of the source that the target has to take into account."""

    id: str
    stamp: int
    # Its row in the seed, unless it is deleted.
    number: int | None
    theirs: bytes
    ours: bytes
    # Whether the source has seen all that the target did to it.
    follows: bool
    winner: Literal["source", "target"] | None

    def conflict(self) -> MergeConflict:
        return MergeConflict(
            self.id, "modified" if self.theirs else "deleted", "modified" if self.ours else "deleted"
        )


def _past(cell: CellState, schema: str, memory_id: str) -> dict[int, _Revision]:
    rows = cell.run(
        f"SELECT stamp, parent, other_parent, fingerprint FROM {schema}.revisions WHERE id = ?", (memory_id,)
    )
    return {stamp: _Revision(*rest) for stamp, *rest in rows}


def _base(source: dict[int, _Revision], target: dict[int, _Revision]) -> bytes | None:
    """The base's fingerprint. None if it is forgotten, or if merges that crossed left bases that disagree."""
    common = source.keys() & target.keys()
    latest = common - {parent for stamp in common for parent in source[stamp][:2]}
    marks = {
        target[stamp].fingerprint if source[stamp].fingerprint is None else source[stamp].fingerprint
        for stamp in latest
    }
    return marks.pop() if len(marks) == 1 else None


def _judge(branch: Store, memory_id: str, stamp: int, number: int | None) -> _Change:
    source, target = _past(branch.cell, "seed", memory_id), _past(branch.cell, "main", memory_id)
    head = branch.head(memory_id)
    theirs = source[stamp].fingerprint or DELETED
    ours = DELETED if head is None else target[head].fingerprint or DELETED
    follows = head is None or head in source
    base = ours if follows else _base(source, target)
    winner: Literal["source", "target"] | None = None
    if theirs in (ours, base):
        winner = "target"
    elif ours == base:
        winner = "source"
    return _Change(memory_id, stamp, number, theirs, ours, follows, winner)


def _from_seed(cell: CellState, number: int) -> tuple[MemoryRow, Vectors | None]:
    row = MemoryRow(*cell.run(f"SELECT {COLUMNS} FROM seed.memories WHERE number = ?", (number,)).get)
    vectors = cell.run("SELECT space, data FROM seed.vectors WHERE number = ?", (number,)).get
    return row, Vectors(*vectors) if vectors else None


def _settle(branch: Store, change: _Change, take: bool) -> None:
    """Join the two pasts, leaving the source's version if `take`, and else the target's."""
    cell = branch.cell
    if take and change.number is None:
        branch.remove(change.id)
    elif take and change.number is not None:
        branch.put(*_from_seed(cell, change.number))
    count = "SELECT count(*) FROM main.revisions WHERE id = ?", (change.id,)
    before = cell.run(*count).get
    cell.run(
        "INSERT INTO main.revisions SELECT * FROM seed.revisions WHERE id = ?"
        " ON CONFLICT DO UPDATE SET fingerprint = ifnull(fingerprint, excluded.fingerprint)",
        (change.id,),
    )
    cell.grow(ROW_BYTES * (cell.run(*count).get - before))
    fingerprint = change.theirs if take else change.ours
    if fingerprint == DELETED:
        branch.forget_fingerprints(change.id)
    if change.follows:
        branch.move_head(change.id, change.stamp)
    else:
        branch.revise(change.id, fingerprint, change.stamp)


def _add_beside(branch: Store, number: int) -> None:
    row, vectors = _from_seed(branch.cell, number)
    new_id = derived_id(branch.cell.new_id())
    row = row._replace(id=new_id, fingerprint=store.fingerprint_of(new_id, row.content))
    branch.put(row, vectors)
    branch.revise(row.id, row.fingerprint)


@writes(MergeBranch)
def merge_branch(cell: CellState, op: MergeBranch) -> Answer:
    attach_seed(cell)
    with store.writing(cell) as branch:
        changes = [_judge(branch, *head) for head in list(cell.run(_UNSEEN))]
        conflicts = [change.conflict() for change in changes if change.winner is None]
        if op.strategy == "manual" and conflicts:
            skipped = sum(change.winner != "target" for change in changes)
            return Answer(encode(Merged(False, 0, skipped, conflicts, [])))
        applied = skipped = 0
        for change in changes:
            disputed = change.winner is None
            take = op.strategy == "theirs" if disputed else change.winner == "source"
            if op.strategy or not disputed:
                _settle(branch, change, take)
            if disputed and op.strategy == "union" and change.number is not None:
                _add_beside(branch, change.number)
                take = True
            applied += take
            skipped += disputed and not take
    left, resolved = ([], conflicts) if op.strategy else (conflicts, [])
    return Answer(encode(Merged(not left, applied, skipped, left, resolved)))
