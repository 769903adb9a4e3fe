"""The index of the active branch: the path, and the tails that save it from swinging to and fro.

A *track* lists a chain of runs, each with the place at which the chain leaves it, and the changes and
landmarks along them. The path is the track that starts at the root. Two branches that are written in turn
grow by a run at each turn, so moving the path from one to the other would cost more every time.

A *tail* is a track that starts further down, and stays in the file when the head leaves it. It is numbered by
its first run, and no run is in two tails. While the head is on a tail, the path leads to that first run, and
may go on along the tail but never off it. So the active branch is the path before the tail's number, and then
the tail. Coming back to a tail moves the path only between the points at which the branches part.

Few cells need tails, so a file gets their tables, and the format that has them, with its first.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cellq_core import limits
from cellq_worker.cell import costs, schema
from cellq_worker.cell.state import CellState

_SCHEMA = f"""
CREATE TABLE tail_runs (
  first INTEGER PRIMARY KEY, last_sequence INTEGER, base_version INTEGER, last_version INTEGER, tail INTEGER);
CREATE INDEX runs_by_tail ON tail_runs (tail, first);
CREATE TABLE on_tail (
  kind TEXT, key TEXT, entry INTEGER, tail INTEGER, PRIMARY KEY (tail, kind, key, entry)) WITHOUT ROWID;
PRAGMA main.user_version = {schema.SECOND_FORMAT_VERSION};
"""
_HEAD_TAIL = "tail = (SELECT tail FROM tail_runs WHERE first = (SELECT max(first) FROM tail_runs))"
# The head's tail, in the forms of `path` and `on_path`. The head is in the newest run.
TAIL_RUNS = f"(SELECT * FROM tail_runs WHERE {_HEAD_TAIL})"
TAIL_ENTRIES = f"(SELECT * FROM on_tail WHERE {_HEAD_TAIL})"

_LANDMARKS_BETWEEN = """
SELECT event_type, '', sequence FROM main.events INDEXED BY landmarks
WHERE (event_type = 'system_message' OR event_type = 'compaction') AND sequence > ?1 AND sequence <= ?2"""
_CHANGES_BETWEEN = "SELECT kind, key, version FROM main.changes WHERE version > ?1 AND version <= ?2"


class Place(NamedTuple):
    sequence: int
    version: int


class Stretch(NamedTuple):
    """A run, as far as a branch follows it."""

    first: int
    base_version: int
    end: Place


class Track:
    """The path, or with a number that tail."""

    def __init__(self, cell: CellState, tail: int | None = None) -> None:
        self._cell, self.tail = cell, tail
        self._runs, self._entries = ("path", "on_path") if tail is None else ("tail_runs", "on_tail")
        # A condition that picks the track's rows, and what their values end in.
        self._own, self._mark = ("1", "") if tail is None else (f"tail = {tail}", f", {tail}")

    def end_of(self, first: int) -> Place | None:
        end = self._cell.run(
            f"SELECT last_sequence, last_version FROM {self._runs} WHERE first = ? AND {self._own}", (first,)
        ).get
        return Place(*end) if end else None

    def end_at(self, end: Place) -> None:
        """Say where the track leaves its last run, which adds and removes no entry."""
        self._cell.run(
            f"UPDATE {self._runs} SET last_sequence = ?, last_version = ?"
            f" WHERE first = (SELECT max(first) FROM {self._runs} WHERE {self._own})",
            end,
        )

    def put(self, stretch: Stretch) -> None:
        first, base_version, end = stretch
        self._cell.run(
            f"INSERT OR REPLACE INTO {self._runs} VALUES (?, ?, ?, ?{self._mark})",
            (first, end.sequence, base_version, end.version),
        )

    def add_entry(self, kind: str, key: str, entry: int) -> None:
        statement = f"INSERT INTO {self._entries} VALUES (?, ?, ?{self._mark})"
        self._cell.insert_later(statement, [(kind, key, entry)], len(key))

    def follow(self, route: list[Stretch]) -> None:
        """End in these stretches, the newest first. The last is of a run that the track has, if any."""
        cell, later = self._cell, f"FROM {self._runs} WHERE first > ? AND {self._own}"
        for first, sequence, base, version, *_ in cell.db.execute(f"SELECT * {later}", (route[-1].first,)):
            cell.spend(2 * costs.ROW_WRITTEN)
            self._shift(base, Place(sequence, version), Place(first - 1, 0))
        cell.run(f"DELETE {later}", (route[-1].first,))
        for stretch in route:
            self._shift(
                stretch.base_version, self.end_of(stretch.first) or Place(stretch.first - 1, 0), stretch.end
            )
            self.put(stretch)

    def last_on_path(self) -> Place | None:
        """The furthest place of this tail that the path reaches too."""
        rows = self._cell.db.execute(
            "SELECT first, last_sequence, last_version FROM path WHERE first >= ? ORDER BY first DESC",
            (self.tail,),
        )
        for first, sequence, version in rows:
            self._cell.spend(costs.ROW_READ)
            if end := self.end_of(first):
                return min(end, Place(sequence, version))
        return None

    def _shift(self, base_version: int, old: Place, new: Place) -> None:
        """Update the entries for a run that the track used to leave at `old` and now leaves at `new`."""
        cell = self._cell
        for entries, start, end in (
            (_LANDMARKS_BETWEEN, old.sequence, new.sequence),
            (_CHANGES_BETWEEN, max(old.version, base_version), max(new.version, base_version)),
        ):
            if start == end:
                continue
            between = min(start, end), max(start, end)
            if (most := cell.rows_past_allowance(costs.ROW_READ)) >= 0:
                count = cell.run(f"SELECT count(*) FROM ({entries} LIMIT ?3)", (*between, most)).get
                cell.spend(count * costs.ROW_READ)
            if start < end:
                cell.run(f"INSERT INTO {self._entries} SELECT *{self._mark} FROM ({entries})", between)
            else:
                listed = f"{self._own} AND (kind, key, entry) IN ({entries})"
                cell.run(f"DELETE FROM {self._entries} WHERE {listed}", between)


def of_head(cell: CellState) -> Track:
    return Track(cell, cell.header.tail)


def start_tail(cell: CellState, first: int) -> Track:
    if not cell.header.has_tails:
        cell.run(_SCHEMA)
        cell.header.has_tails = True
    return Track(cell, first)


def tail_with(cell: CellState, first: int) -> int | None:
    """The tail that has this run."""
    if not cell.header.has_tails:
        return None
    tail: int | None = cell.run("SELECT tail FROM tail_runs WHERE first = ?", (first,)).get
    return tail


def _parts(cell: CellState, first: int, last: int) -> list[tuple[str, int, int]]:
    """The tables that list the active branch's landmarks, each with its share of these sequences."""
    if (tail := cell.header.tail) is None:
        return [("on_path", first, last)]
    return [("on_path", first, min(last, tail - 1)), (TAIL_ENTRIES, max(first, tail), last)]


def landmarks(cell: CellState, kind: str, first: int, last: int) -> Iterator[int]:
    """The sequences of the active branch's landmarks of one kind, in order."""
    for table, *between in _parts(cell, first, last):
        for (sequence,) in cell.db.execute(
            f"SELECT entry FROM {table} WHERE kind = ? AND key = '' AND entry BETWEEN ? AND ? ORDER BY entry",
            (kind, *between),
        ):
            yield sequence


def last_landmark(cell: CellState, kind: str) -> int | None:
    found = (
        cell.run(f"SELECT max(entry) FROM {table} WHERE kind = ? AND key = ''", (kind,)).get
        for table, _, _ in _parts(cell, 1, limits.INTEGER)
    )
    return max(filter(None, found), default=None)
