"""What leaves a branch for another: the seed of a fork or a merge, and what a comparison needs.

A seed is a SQLite file of the branch's tables, without indexes or staged memories. A parent already has all
that its child inherited, so a seed for it holds only what the child has changed since.
"""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from cellq_core.api.memory.commands import (
    Filter,
    ForkBranch,
    PlantTrunk,
    ReadBranchSeed,
    ReadFingerprints,
    ReadPasts,
)
from cellq_core.api.memory.names import TRUNK
from cellq_core.api.shapes import ForkOrigin
from cellq_core.memory.revisions import Past
from cellq_worker.cell import costs
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.handlers.fork import attach_seed
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import index, layout, owners, store
from cellq_worker.cell.handlers.memory.filters import wanted_by
from cellq_worker.cell.handlers.memory.layout import COLUMNS
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.seed_files import finish_seed, seed_file
from cellq_worker.cell.state import CellState, Description, Header

_COPY_OUT = f"""
CREATE TABLE seed.heads AS SELECT id, stamp, number FROM main.heads LEFT JOIN main.memories USING (id)
  WHERE NOT (inherited AND ?) ORDER BY number;
CREATE TABLE seed.memories (number INTEGER PRIMARY KEY, owner, space, {COLUMNS});
INSERT INTO seed.memories SELECT number, owner, space, {COLUMNS} FROM main.memories
  WHERE number IN (SELECT number FROM seed.heads);
CREATE TABLE seed.vectors (number INTEGER PRIMARY KEY, owner, space, data);
INSERT INTO seed.vectors SELECT number, vectors.owner, vectors.space, data
  FROM seed.memories CROSS JOIN main.vectors USING (number);
CREATE TABLE seed.revisions (
  id TEXT, stamp, parent, other_parent, fingerprint, PRIMARY KEY (id, stamp)) WITHOUT ROWID;
INSERT INTO seed.revisions SELECT * FROM main.revisions WHERE id IN (SELECT id FROM seed.heads);
CREATE TABLE seed.filings (id TEXT PRIMARY KEY, written_ms, is_refiled) WITHOUT ROWID;
INSERT INTO seed.filings SELECT filings.* FROM seed.heads CROSS JOIN main.filings USING (id);
CREATE TABLE seed.unchecked AS SELECT * FROM main.unchecked;
"""

_INDEXES = "owners", "words", "tags"
_COPY_INDEXES_OUT = "".join(f"CREATE TABLE seed.{name} AS SELECT * FROM main.{name};" for name in _INDEXES)
_COPY_IN = f"""
INSERT INTO main.memories (number, owner, space, {COLUMNS}) SELECT * FROM seed.memories;
INSERT INTO main.vectors SELECT number, * FROM seed.vectors;
{"".join(f"REPLACE INTO main.{name} SELECT * FROM seed.{name};" for name in _INDEXES)}"""
_COPY_PAST_IN = """
INSERT INTO main.heads SELECT id, stamp, true FROM seed.heads ORDER BY id;
INSERT INTO main.revisions SELECT * FROM seed.revisions;
"""
_COPY_FILINGS_IN = """
INSERT INTO main.filings SELECT * FROM seed.filings;
INSERT INTO main.unchecked SELECT * FROM seed.unchecked;
"""


@writes(PlantTrunk)
def plant_trunk(cell: CellState, op: PlantTrunk) -> Answer:
    with store.writing(cell):
        return Answer(DONE)


@reads(ReadBranchSeed, needs_cell=False)
def read_branch_seed(cell: CellState, op: ReadBranchSeed) -> Iterator[bytes]:
    store.is_readable(cell)
    cell.require()
    origin = cell.description.forked_from
    with seed_file(cell) as file:
        cell.db.execute(_COPY_OUT, (origin is not None and origin.cell_id == op.target,))
        if op.for_fork:
            cell.db.execute(_COPY_INDEXES_OUT)
        size_bytes = cell.header.size_bytes - int(cell.run("SELECT total(size_bytes) FROM transactions").get)
        counters = Header(cell.header.workspace, cell.id, size_bytes=size_bytes)
        yield from finish_seed(cell, file, counters, Description(metadata=cell.description.metadata))


@writes(ForkBranch)
def fork_branch(cell: CellState, op: ForkBranch) -> Answer:
    counters, about = attach_seed(cell)
    # Deleting a caller makes an empty branch of one that is reserved.
    if not cell.exists or cell.description.forked_from or cell.id == TRUNK:
        store.create(cell)
    cell.description = replace(cell.description, forked_from=ForkOrigin(op.source, 0))
    inherited = msgspec.json.decode(about.metadata, type=store.State)
    with store.writing(cell) as branch:
        if cell.run("SELECT 1 FROM seed.sqlite_schema WHERE name = 'words'").get:
            cell.run(_COPY_IN)
            branch.state.memories, branch.state.unknown_ms = inherited.memories, inherited.unknown_ms
            branch.state.last_serial = cell.run("SELECT ifnull(max(serial), 0) FROM main.vectors").get
        else:
            branch.take_in("seed.", inherited.layout)
        cell.run(_COPY_PAST_IN)
        if inherited.layout < layout.FOLLOWED_LAYOUT:
            cell.spend(costs.ALLOWANCE + 1)
            index.add_hidden_words(cell)
            branch.check_all_summaries()
        else:
            cell.run(_COPY_FILINGS_IN)
        branch.state.space, cell.header.size_bytes = inherited.space, counters.size_bytes
        owners.forget_again(branch)
    return Answer(DONE)


@reads(ReadFingerprints, needs_cell=False)
def read_fingerprints(cell: CellState, op: ReadFingerprints) -> bytes | Iterator[bytes]:
    if not store.is_readable(cell):
        return b"{}"
    wanted = wanted_by(cell, Filter(caller_id=op.caller_id))
    rows = cell.db.execute(
        f"SELECT id, hex(fingerprint) FROM memories WHERE {wanted.where} ORDER BY number", wanted.values
    )
    return joined(b"{", (f'"{memory_id}":"{mark}"'.encode() for memory_id, mark in rows), b"}")


@reads(ReadPasts, needs_cell=False)
def read_pasts(cell: CellState, op: ReadPasts) -> bytes:
    is_there = store.is_readable(cell)
    return encode([store.past_of(cell, "main", each) if is_there else Past(None, {}) for each in op.ids])
