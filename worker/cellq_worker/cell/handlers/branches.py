"""Checkpoints, restores, and the list of branches."""

from collections.abc import Iterator

from msgspec.structs import replace

from cellq_core.api.branches import MakeCheckpoint, ReadBranches, ReadCheckpoints, Restore, undo_id
from cellq_core.api.events import REWOUND, NewEvent
from cellq_core.api.shapes import Branch, Checkpoint, CheckpointResult, Restored
from cellq_worker.cell import events, points, tree
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import ROW_BYTES, CellState
from cellq_worker.cell.thread import keeping

# SQLite passes over this many runs in the time that a scan takes for one entry.
_RUNS_AN_ENTRY = 100


@writes(MakeCheckpoint, metered=True)
def make_checkpoint(cell: CellState, op: MakeCheckpoint) -> Answer:
    cell.require()
    if op.adopt and cell.awaits_adoption:
        keeping.adopt(cell)
    size_bytes = ROW_BYTES + len(op.label.encode())
    cell.require_room(size_bytes)
    made = Checkpoint(cell.new_id(), cell.id, cell.header.event_sequence, op.label, cell.now)
    cell.header.last_checkpoint += 1
    cell.run(
        "INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?, ?, ?)",
        (made.id, cell.header.last_checkpoint, *tree.head(cell), cell.now, op.label),
    )
    cell.grow(size_bytes)
    return Answer(encode(CheckpointResult(made)), erased=encode(CheckpointResult(replace(made, label=""))))


@reads(ReadCheckpoints, scans=lambda header, op: header.last_checkpoint, shows_thread=True)
def read_checkpoints(cell: CellState, op: ReadCheckpoints) -> Iterator[bytes]:
    # They are sorted before the first is given.
    cell.spend(int(cell.run("SELECT total(octet_length(label)) FROM checkpoints").get))
    rows = cell.db.execute(
        "SELECT id, ?, sequence, label, created_at FROM checkpoints ORDER BY sequence, number", (cell.id,)
    )
    return joined(b'{"checkpoints":[', (encode(Checkpoint(*row)) for row in rows), b"]}")


@writes(Restore, metered=True)
def restore(cell: CellState, op: Restore) -> Answer:
    cell.require()
    cell.require_open()
    cell.require_sequence(op.expected_sequence)
    cell.require_no_rival(op.if_locked)
    cell.preempt(op.if_locked)
    if op.adopt and cell.awaits_adoption:
        keeping.adopt(cell)
    if op.revised and cell.header.thread:
        keeping.revise(cell)
    place = (points.locate if op.revised else tree.locate)(cell, op.point)
    payload = encode({"checkpoint_id": op.point.checkpoint_id, "target_sequence": place.sequence})
    rewound = NewEvent(REWOUND, payload)
    size_bytes = events.size_of(rewound)
    cell.require_room(size_bytes)
    tree.branch_from(cell, place)
    events.add(cell, [rewound], place.sequence, size_bytes)
    sequence = cell.header.event_sequence
    undo = undo_id(sequence, events.by_sequence(cell, sequence, "id"))
    if cell.header.thread:
        keeping.follow_head(cell)
    return Answer(encode(Restored("restored", place.sequence, undo)))


def branches(cell: CellState) -> Iterator[bytes]:
    newest = cell.header.event_sequence
    rows = cell.db.execute("SELECT branch_id, tip FROM runs WHERE branch_id IS NOT NULL ORDER BY first")
    return (encode(Branch(name, newest if tip is None else tip, tip is None)) for name, tip in rows)


@reads(ReadBranches, scans=lambda header, op: header.event_sequence // _RUNS_AN_ENTRY, shows_thread=True)
def read_branches(cell: CellState, op: ReadBranches) -> Iterator[bytes]:
    return joined(b'{"branches":[', branches(cell), b"]}")
