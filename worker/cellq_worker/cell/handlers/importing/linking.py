"""The second pass of an import: the stored entries must form a history that commands could have made."""

from collections.abc import Iterator
from typing import Any

from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext
from cellq_worker.cell import changes, tree
from cellq_worker.cell.changes import KV
from cellq_worker.cell.state import CellState


def _unknown(column: str) -> str:
    return f"{column} > 0 AND NOT EXISTS (SELECT 1 FROM events AS known WHERE known.sequence = this.{column})"


# Each query finds the entry that its sentence is about.
_FAULTS = {
    f"SELECT sequence, parent_sequence FROM events AS this WHERE {_unknown('parent_sequence')}": (
        "event {} has the parent {}, which is missing"
    ),
    "SELECT sequence, parent_sequence FROM events WHERE parent_sequence >= sequence": (
        "event {} has the parent {}, which is not before it: the history has a cycle or is out of order"
    ),
    "SELECT min(sequence), max(sequence) FROM events GROUP BY id HAVING count(*) > 1": (
        "events {} and {} have the same id"
    ),
    f"SELECT version, sequence FROM changes AS this WHERE {_unknown('sequence')}": (
        "KV version {} follows event {}, which is missing"
    ),
    "SELECT version FROM (SELECT version, sequence < lag(sequence) OVER (ORDER BY version) AS early"
    " FROM changes) WHERE early": "KV version {} follows an earlier event than the version before it does",
    f"SELECT number, sequence FROM checkpoints AS this WHERE {_unknown('sequence')}": (
        "checkpoint number {} is at event {}, which is missing"
    ),
}

_FIND_RUNS = """
INSERT OR IGNORE INTO runs (first, parent_sequence)
SELECT sequence, parent FROM (
  SELECT sequence, ifnull(parent_sequence, 0) AS parent,
         lag(sequence, 1, 0) OVER (ORDER BY sequence) AS previous
  FROM events)
WHERE parent != previous;
UPDATE runs SET branch_id = NULL, tip = (
  SELECT ifnull(max(sequence), 0) FROM events
  WHERE sequence < (SELECT min(first) FROM runs AS later WHERE later.first > runs.first))
WHERE first < (SELECT max(first) FROM runs);
"""


def _refuse(problem: str) -> InvalidRequest:
    return InvalidRequest(f"The export cannot be imported: {problem}.")


def link(cell: CellState, *, has_kv_history: bool, event_sequence: int | None, may_lack_marks: bool) -> None:
    if not has_kv_history:
        _adopt_bare_export(cell)
    for query, problem in _FAULTS.items():
        for row in cell.run(f"{query} LIMIT 1").fetchall():
            raise _refuse(problem.format(*row))
    cell.run(_FIND_RUNS)
    _hang_runs(cell, may_lack_marks)
    tree.activate(cell)
    if event_sequence not in (None, cell.header.event_sequence):
        raise _refuse(
            f"its meta counts {event_sequence} events, but the last is {cell.header.event_sequence}"
        )
    _name_branches(cell)
    for checkpoint_id, number, sequence, version in _rows(
        cell, "checkpoints", "id, number, sequence, version", ""
    ):
        version = _version_at(cell, sequence, version, f"checkpoint number {number}", may_lack_marks)
        cell.run("UPDATE checkpoints SET version = ? WHERE id = ?", (version, checkpoint_id))
    _compare_kv(cell)


def _adopt_bare_export(cell: CellState) -> None:
    """Give cellz's export the meaning that it had there.

    A restore in cellz leaves KV alone, so the values go before the first event, where every branch has them.
    It also deletes events but not their checkpoints, which then name nothing.
    """
    cell.run(
        "INSERT INTO changes SELECT row_number() OVER (ORDER BY key), 0, ?, key, ?, value FROM shown_kv",
        (KV, cell.description.created_at),
    )
    cell.run("""
        DELETE FROM checkpoints WHERE sequence > (SELECT ifnull(max(sequence), 0) FROM events);
        UPDATE checkpoints SET version = NULL;
        DELETE FROM runs WHERE first > 0;
    """)


def _rows(cell: CellState, table: str, columns: str, after: object) -> Iterator[Any]:
    """Rows in the order of their first column, fetched so that the table can be changed meanwhile."""
    key = columns.partition(",")[0]
    while rows := cell.run(
        f"SELECT {columns} FROM {table} WHERE {key} > ? ORDER BY 1 LIMIT 256", (after,)
    ).fetchall():
        yield from rows
        after = rows[-1][0]


def _version_at(cell: CellState, sequence: int, claimed: int | None, what: str, may_lack_marks: bool) -> int:
    """Check the version of a place after the event `sequence`. By default it has every change made there."""
    if claimed is None:
        return tree.place_at(cell, sequence, later_changes=True).version
    follows = cell.run("SELECT 1 FROM changes WHERE version = ? AND sequence = ?", (claimed, sequence)).get
    if follows or claimed == (first := tree.place_at(cell, sequence).version):
        return claimed
    # Pruning drops a thread's marks, and the places that were at one keep its version.
    version, at = cell.run(
        "SELECT version, sequence FROM changes WHERE version <= ? ORDER BY version DESC LIMIT 1", (claimed,)
    ).get or (0, 0)
    if not (may_lack_marks and max(first, version) < claimed and at <= sequence):
        raise _refuse(f"{what} has the kv_version {claimed}, which is not on its branch")
    # Versions go on from the highest that is left, and this place must have none of the new ones.
    is_passed = cell.run("SELECT 1 FROM changes WHERE version > ? LIMIT 1", (claimed,)).get
    return claimed if is_passed else tree.place_at(cell, sequence, later_changes=True).version


def _hang_runs(cell: CellState, may_lack_marks: bool) -> None:
    # In order, since a run's parent lies in an earlier run.
    for first, parent, version in _rows(cell, "runs", "first, parent_sequence, parent_version", 0):
        cell.run(
            "UPDATE runs SET parent_version = ?, base_version = ? WHERE first = ?",
            (
                _version_at(cell, parent, version, f"event {first}", may_lack_marks),
                tree.last_version_before(cell, first),
                first,
            ),
        )


def _name_branches(cell: CellState) -> None:
    cell.run(
        "UPDATE runs SET branch_id = '' WHERE tip IS NULL"
        " OR tip NOT IN (SELECT parent_sequence FROM runs WHERE first > 0)"
    )
    for first, tip, branch_id in _rows(cell, "runs", "first, tip, branch_id", -1):
        if branch_id is not None:
            leaf = cell.header.event_sequence if tip is None else tip
            shown = cell.run("SELECT id FROM shown_branches WHERE tip = ?", (leaf,)).get
            cell.run("UPDATE runs SET branch_id = ? WHERE first = ?", (shown or cell.new_id(), first))


def _compare_kv(cell: CellState) -> None:
    """`kv` only shows what `kv_history` makes. Somebody who edited it should hear that this has no effect."""
    shown_keys = cell.run("SELECT count(*) FROM shown_kv").get
    for key, version, value in changes.items(cell, KV):
        shown = cell.run("SELECT value FROM shown_kv WHERE key = ?", (key,)).get
        if shown is None or (shown != value and jsontext.canonical(shown) != jsontext.canonical(value)):
            raise _refuse(f"kv does not agree with version {version} of kv_history")
        shown_keys -= 1
    if shown_keys:
        raise _refuse("kv has a key that kv_history does not give it")
