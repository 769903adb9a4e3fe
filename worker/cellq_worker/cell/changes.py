"""Keyed state in the history: a key's value is its last change on the active branch.

KV is one `kind` of it, and a thread's marks another. Versions are counted over the whole cell and every
branch, so none comes twice.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cellq_worker.cell import costs, paths
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.state import ROW_BYTES, CellState

KV = "kv"


class _Queries(NamedTuple):
    get: str
    version: str
    all: str


def _queries(*tables: str) -> _Queries:
    """For a branch whose changes are listed in these tables."""

    def across(best: str, column: str, where: str) -> str:
        each = [f"SELECT {best}({column}) AS found FROM {table} WHERE kind = ?1 {where}" for table in tables]
        return f"(SELECT {best}(found) FROM ({' UNION ALL '.join(each)}))" if each[1:] else f"({each[0]})"

    live = f"FROM changes WHERE version = {across('max', 'entry', 'AND key = ?2')} AND value IS NOT NULL"
    # Steps from key to key, so that the cost does not grow with the number of their versions.
    every = f"""
        WITH RECURSIVE keys (name) AS (
          SELECT {across("min", "key", "")}
          UNION ALL
          SELECT {across("min", "key", "AND key > name")} FROM keys WHERE name IS NOT NULL)
        SELECT name, version, value FROM keys
        CROSS JOIN changes ON version = {across("max", "entry", "AND key = name")}"""
    return _Queries(f"SELECT version, value {live}", f"SELECT version {live}", every)


_ON_PATH, _ON_TAIL = _queries("on_path"), _queries("on_path", paths.TAIL_ENTRIES)


def _sql(cell: CellState) -> _Queries:
    return _ON_PATH if cell.header.tail is None else _ON_TAIL


def get(cell: CellState, kind: str, key: str) -> tuple[int, bytes] | None:
    """The key's version and value."""
    found: tuple[int, bytes] | None = cell.run(_sql(cell).get, (kind, key)).get
    return found


def version_of(cell: CellState, kind: str, key: str) -> int:
    """0 for a key that is absent."""
    return int(cell.run(_sql(cell).version, (kind, key)).get or 0)


def last_after(cell: CellState, kind: str, sequence: int) -> int:
    """The version of the last change of this kind that directly follows the event, or 0."""
    found = cell.run("SELECT max(version) FROM changes WHERE sequence = ? AND kind = ?", (sequence, kind)).get
    return int(found or 0)


def items(cell: CellState, kind: str) -> Iterator[tuple[str, int, bytes]]:
    """Every key in order, with its version and value."""
    for row in cell.db.execute(_sql(cell).all, (kind,)):
        cell.spend(costs.ROW_READ)
        if row[2] is not None:
            yield row


def history(cell: CellState, kind: str) -> Iterator[bytes]:
    """Every value that a change of this kind has had on the active branch."""
    tables = ["on_path"] if cell.header.tail is None else ["on_path", paths.TAIL_ENTRIES]
    entries = " UNION ".join(f"SELECT entry FROM {table} WHERE kind = ?1" for table in tables)
    rows = cell.db.execute(
        f"SELECT value FROM changes WHERE version IN ({entries}) AND value IS NOT NULL", (kind,)
    )
    return (value for (value,) in rows)


def of_every_branch(cell: CellState, kind: str) -> Iterator[tuple[int, int, bytes]]:
    """Each change of this kind that has a value, in order: its version, its run, and that value."""
    return cell.db.execute(
        "SELECT version, (SELECT max(first) FROM runs WHERE first <= sequence), value FROM changes"
        " WHERE kind = ? AND value IS NOT NULL ORDER BY version",
        (kind,),
    )


def forget(cell: CellState, kind: str, versions: list[int]) -> None:
    """Take these changes out of the history, as if they had not been made."""
    among, bound = "IN (SELECT value FROM json_each(?2))", (kind, encode(versions).decode())
    for table in ["on_path", "on_tail"] if cell.header.has_tails else ["on_path"]:
        cell.run(f"DELETE FROM {table} WHERE kind = ?1 AND entry {among}", bound)
    gone = cell.run(f"DELETE FROM changes WHERE kind = ?1 AND version {among} RETURNING key, value", bound)
    cell.grow(-sum(size_of(key, value) for key, value in gone))


def size_of(key: str, value: bytes | None) -> int:
    return ROW_BYTES + len(key.encode()) + len(value or b"")


def put(cell: CellState, kind: str, key: str, value: bytes | None) -> int:
    """Set the key, or with None remove it, and return the version. The caller has checked for room."""
    header = cell.header
    version = header.head_version = header.last_version = header.last_version + 1
    cell.run(
        "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)",
        (version, header.event_sequence, kind, key, cell.now, value),
    )
    paths.of_head(cell).add_entry(kind, key, version)
    cell.grow(size_of(key, value))
    return version
