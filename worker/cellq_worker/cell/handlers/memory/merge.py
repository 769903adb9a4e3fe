"""Merging a seed into a branch, one memory at a time, as `cellq_core.memory.revisions` judges each.

A merged memory gets a revision with both sides as parents, which moves the base, so merging again finds
nothing to do.
"""

from typing import Literal, NamedTuple

import msgspec

from cellq_core.api.memory.commands import MergeBranch
from cellq_core.api.memory.names import derived_id
from cellq_core.api.memory.shapes import MergeConflict, Merged
from cellq_core.memory.revisions import DELETED, judge
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.fork import attach_seed
from cellq_worker.cell.handlers.memory import owners, store
from cellq_worker.cell.handlers.memory.layout import FOLLOWED_LAYOUT, MemoryRow, read_from
from cellq_worker.cell.handlers.memory.store import Store
from cellq_worker.cell.registry import Answer, writes
from cellq_worker.cell.state import ROW_BYTES, CellState

# The seed's memories whose heads the target has never seen, oldest first.
_UNSEEN = """
SELECT id, stamp, number FROM seed.heads
WHERE NOT EXISTS (SELECT 1 FROM main.revisions WHERE id = heads.id AND stamp = heads.stamp) ORDER BY rowid"""


class _Change(NamedTuple):
    """A memory of the source that the target has to take into account."""

    id: str
    stamp: int
    # Its row in the seed, unless it is deleted.
    number: int | None
    # The rest is its `Verdict`.
    theirs: bytes
    ours: bytes
    follows: bool
    winner: Literal["source", "target"] | None

    def conflict(self) -> MergeConflict:
        return MergeConflict(
            self.id, "modified" if self.theirs else "deleted", "modified" if self.ours else "deleted"
        )


def _judge(cell: CellState, memory_id: str, stamp: int, number: int | None) -> _Change:
    pasts = store.past_of(cell, "seed", memory_id, stamp), store.past_of(cell, "main", memory_id)
    return _Change(memory_id, stamp, number, *judge(*pasts))


def _note_taken(cell: CellState, row: MemoryRow, their_layout: int) -> None:
    """A summary's cell may have changed since the seed was read, so it has to be asked."""
    if row.is_summary:
        cell.run(
            "REPLACE INTO main.unchecked VALUES (?, ?)", (row.session_id, their_layout < FOLLOWED_LAYOUT)
        )


def _settle(branch: Store, change: _Change, take: bool, their_layout: int) -> None:
    """Join the two pasts, leaving the source's version if `take`, and else the target's."""
    cell = branch.cell
    if take and change.number is None:
        branch.remove(change.id)
    elif take and change.number is not None:
        row, _, vectors = read_from(cell, "seed.", their_layout, change.number)
        branch.put(row, vectors)
        _note_taken(cell, row, their_layout)
        if row.is_summary:
            cell.run("DELETE FROM main.filings WHERE id = ?", (row.id,))
            if their_layout >= FOLLOWED_LAYOUT:
                cell.run(
                    "INSERT INTO main.filings SELECT id, written_ms, true FROM seed.filings WHERE id = ?",
                    (row.id,),
                )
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


def _add_beside(branch: Store, number: int, their_layout: int) -> None:
    row, _, vectors = read_from(branch.cell, "seed.", their_layout, number)
    branch.write(row._replace(id=derived_id(branch.cell.new_id())), vectors)
    _note_taken(branch.cell, row, their_layout)


@writes(MergeBranch)
def merge_branch(cell: CellState, op: MergeBranch) -> Answer:
    their_layout = msgspec.json.decode(attach_seed(cell)[1].metadata, type=store.State).layout
    with store.writing(cell) as branch:
        changes = [_judge(cell, *head) for head in list(cell.run(_UNSEEN))]
        conflicts = [change.conflict() for change in changes if change.winner is None]
        if op.strategy == "manual" and conflicts:
            skipped = sum(change.winner != "target" for change in changes)
            return Answer(encode(Merged(False, 0, skipped, conflicts, [])))
        applied = skipped = 0
        for change in changes:
            disputed = change.winner is None
            take = op.strategy == "theirs" if disputed else change.winner == "source"
            if op.strategy or not disputed:
                _settle(branch, change, take, their_layout)
            if disputed and op.strategy == "union" and change.number is not None:
                _add_beside(branch, change.number, their_layout)
                take = True
            applied += take
            skipped += disputed and not take
        if their_layout >= FOLLOWED_LAYOUT:
            owners.forget_again(branch)
    left, resolved = ([], conflicts) if op.strategy else (conflicts, [])
    return Answer(encode(Merged(not left, applied, skipped, left, resolved)))
