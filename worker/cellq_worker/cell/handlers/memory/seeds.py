"""What leaves a branch for another: the seed of a fork or a merge, and the fingerprints of a diff.

A seed is a SQLite file of the branch's tables, without indexes or staged memories. A parent already has all
that its child inherited, so a seed for it holds only what the child has changed since.
"""

from collections.abc import Iterator

import msgspec

from cellq_core.api.memory.commands import ForkBranch, PlantTrunk, ReadBranchSeed, ReadFingerprints
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.handlers.fork import attach_seed
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.handlers.memory.store import COLUMNS
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.seed_files import finish_seed, seed_file
from cellq_worker.cell.state import CellState, Description, Header

_COPY_OUT = f"""
CREATE TABLE seed.heads AS SELECT id, stamp, number FROM main.heads LEFT JOIN main.memories USING (id)
  WHERE NOT (inherited AND ?) ORDER BY number;
CREATE TABLE seed.memories (number INTEGER PRIMARY KEY, space, spaced, {COLUMNS});
INSERT INTO seed.memories SELECT number, space, spaced, {COLUMNS} FROM main.memories
  WHERE number IN (SELECT number FROM seed.heads);
CREATE TABLE seed.vectors (number INTEGER PRIMARY KEY, space, data);
INSERT INTO seed.vectors SELECT number, vectors.space, data
  FROM seed.memories CROSS JOIN main.vectors USING (number);
CREATE TABLE seed.revisions (
  id TEXT, stamp, parent, other_parent, fingerprint, PRIMARY KEY (id, stamp)) WITHOUT ROWID;
INSERT INTO seed.revisions SELECT * FROM main.revisions WHERE id IN (SELECT id FROM seed.heads);
"""

_COPY_IN = f"""
INSERT INTO main.memories (number, space, spaced, {COLUMNS}) SELECT * FROM seed.memories;
INSERT INTO main.vectors SELECT number, number, space, data FROM seed.vectors;
INSERT INTO main.heads SELECT id, stamp, true FROM seed.heads ORDER BY id;
INSERT INTO main.revisions SELECT * FROM seed.revisions;
INSERT OR IGNORE INTO main.tags SELECT value, number FROM seed.memories, json_each(CAST(tags AS TEXT));
INSERT INTO memory_words (memory_words) VALUES ('rebuild');
"""


@writes(PlantTrunk)
def plant_trunk(cell: CellState, op: PlantTrunk) -> Answer:
    with store.writing(cell):
        return Answer(DONE)


@reads(ReadBranchSeed, needs_cell=False)
def read_branch_seed(cell: CellState, op: ReadBranchSeed) -> Iterator[bytes]:
    store.has_memories(cell)
    cell.require()
    origin = cell.description.forked_from
    with seed_file(cell) as file:
        cell.db.execute(_COPY_OUT, (origin is not None and origin.cell_id == op.target,))
        size_bytes = cell.header.size_bytes - int(cell.run("SELECT total(size_bytes) FROM transactions").get)
        counters = Header(cell.header.workspace, cell.id, size_bytes=size_bytes)
        yield from finish_seed(cell, file, counters, Description(metadata=cell.description.metadata))


@writes(ForkBranch)
def fork_branch(cell: CellState, op: ForkBranch) -> Answer:
    counters, about = attach_seed(cell)
    store.create(cell, op.source)
    inherited = msgspec.json.decode(about.metadata, type=store.State)
    with store.writing(cell) as branch:
        cell.run(_COPY_IN)
        last_serial = cell.run("SELECT ifnull(max(serial), 0) FROM main.vectors").get
        branch.state = store.State(inherited.memories, inherited.space, last_serial)
        cell.grow(counters.size_bytes)
    return Answer(DONE)


@reads(ReadFingerprints, needs_cell=False)
def read_fingerprints(cell: CellState, op: ReadFingerprints) -> bytes | Iterator[bytes]:
    if not store.has_memories(cell):
        return b"{}"
    rows = cell.db.execute("SELECT id, hex(fingerprint) FROM memories ORDER BY number")
    return joined(b"{", (f'"{memory_id}":"{mark}"'.encode() for memory_id, mark in rows), b"}")
