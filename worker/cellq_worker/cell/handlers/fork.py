"""Forking: the parent writes one path of its history to a seed, and the child is created from it.

A seed is a SQLite file with the cell's own tables, less their indexes. So each side copies a table in one
statement, during which other threads run. In the child, the path is the whole tree, and so a single run.
"""

from collections.abc import Iterator

from cellq_core.api.branches import Fork, ReadForkSeed
from cellq_core.api.shapes import ForkOrigin
from cellq_core.identity import cell_name
from cellq_worker.cell import lending, points, schema, tree
from cellq_worker.cell.handlers.lifecycle import bring_to_life
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.schema import BadCellFile
from cellq_worker.cell.seed_files import finish_seed, seed_file
from cellq_worker.cell.shown import answer_with_cell
from cellq_worker.cell.state import CellState, Description, Header, Thread, read_header
from cellq_worker.cell.thread import keeping

# A redaction finds the forks of its forks by their ancestors, across this many deleted ones in a row.
_MOST_ANCESTORS = 64

# The runs from the place (?1, ?2) up to the root, in the form of `path`.
_ROUTE = """
CREATE TABLE seed.route (first INTEGER PRIMARY KEY, last_sequence, base_version, last_version);
INSERT INTO seed.route
WITH RECURSIVE climb (first, last_sequence, last_version) AS (
  SELECT max(first), ?1, ?2 FROM runs WHERE first <= ?1
  UNION ALL
  SELECT (SELECT max(first) FROM runs WHERE first <= child.parent_sequence), parent_sequence, parent_version
  FROM climb JOIN runs AS child USING (first) WHERE child.first > 0)
SELECT first, last_sequence, base_version, last_version FROM climb JOIN runs USING (first)"""

_COPY_OUT = """
CREATE TABLE seed.events AS SELECT events.* FROM route
  CROSS JOIN main.events ON sequence BETWEEN first AND last_sequence ORDER BY first, sequence;
CREATE TABLE seed.changes AS SELECT changes.* FROM route
  CROSS JOIN main.changes ON version > base_version AND version <= last_version ORDER BY first, version;
CREATE TABLE seed.checkpoints AS SELECT checkpoints.* FROM main.checkpoints
  CROSS JOIN route ON first = (SELECT max(first) FROM route WHERE first <= sequence)
  WHERE sequence <= last_sequence AND version <= last_version;
CREATE TABLE seed.records AS SELECT * FROM main.records ORDER BY key;
"""


@reads(ReadForkSeed, shows_thread=True)
def read_fork_seed(cell: CellState, op: ReadForkSeed) -> Iterator[bytes]:
    place, about = points.locate(cell, op.point), cell.description
    counters = Header(
        cell.header.workspace,
        cell.id,
        event_sequence=place.sequence,
        record_version=cell.header.record_version,
        thread=cell.header.thread and Thread(revised=True),
    )
    parent = (cell_name(cell.header.workspace, about.forked_from.cell_id),) if about.forked_from else ()
    ancestors = (*parent, *about.ancestors)[:_MOST_ANCESTORS]
    inherited = Description(
        metadata=about.metadata,
        kind=about.kind,
        caller_id=about.caller_id,
        ancestors=ancestors,
        births=(about.born_ms, *about.births)[: _MOST_ANCESTORS + 1],
        idle_seconds=about.idle_seconds,
    )
    with seed_file(cell) as file:
        cell.db.execute(_ROUTE, place)
        cell.db.execute(_COPY_OUT)
        lending.settle_seed(cell)
        yield from finish_seed(cell, file, counters, inherited)


def attach_seed(cell: CellState) -> tuple[Header, Description]:
    """Make the command's seed the schema `seed`, until the command ends."""
    assert cell.seed is not None
    cell.db.execute("ATTACH ? AS seed", (schema.uri(cell.seed, "immutable=1"),))
    schema.check_format(cell.db, "seed")
    header, description = read_header(cell.db, "seed")
    if header is None:
        raise BadCellFile("The fork's seed has no header.")
    return header, description


@writes(Fork)
def fork(cell: CellState, op: Fork) -> Answer:
    counters, inherited = attach_seed(cell)
    bring_to_life(
        cell,
        name=cell.id if op.name is None else op.name,
        metadata=inherited.metadata,
        kind=inherited.kind,
        caller_id=inherited.caller_id,
        forked_from=ForkOrigin(op.source, counters.event_sequence),
        ancestors=inherited.ancestors,
        births=inherited.births,
        idle_seconds=inherited.idle_seconds,
    )
    for table in ("events", "changes", "checkpoints", "records"):
        cell.run(f"INSERT INTO main.{table} SELECT * FROM seed.{table}")
    tree.activate(cell)
    cell.header.last_checkpoint = cell.run("SELECT ifnull(max(number), 0) FROM main.checkpoints").get
    cell.header.record_version = counters.record_version
    cell.measure()
    if counters.thread:
        if counters.thread.revised:
            keeping.revise(cell)
        keeping.follow_head(cell, is_fork=True)
    return answer_with_cell(cell)
