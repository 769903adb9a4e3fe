"""Keyed state in the history: a key's value is its last change on the active branch.

KV is one `kind` of it. Versions are counted over the whole cell and every branch, so none comes twice.
"""

from collections.abc import Iterator

from cellq_worker.cell.state import ROW_BYTES, Cell

KV = "kv"

_LATEST = "(SELECT max(entry) FROM on_path WHERE kind = ?1 AND key = {key})"
_GET = f"SELECT version, value FROM changes WHERE version = {_LATEST.format(key='?2')} AND value IS NOT NULL"
_VERSION = _GET.replace("version, value", "version")
# Steps from key to key, so that the cost does not grow with the number of their versions.
_ALL = f"""
WITH RECURSIVE keys (name) AS (
  SELECT min(key) FROM on_path WHERE kind = ?1
  UNION ALL
  SELECT (SELECT min(key) FROM on_path WHERE kind = ?1 AND key > name) FROM keys WHERE name IS NOT NULL)
SELECT name, version, value FROM keys CROSS JOIN changes ON version = {_LATEST.format(key="name")}
WHERE value IS NOT NULL"""


def get(cell: Cell, kind: str, key: str) -> tuple[int, bytes] | None:
    """The key's version and value."""
    found: tuple[int, bytes] | None = cell.run(_GET, (kind, key)).get
    return found


def version_of(cell: Cell, kind: str, key: str) -> int:
    """0 for a key that is absent."""
    return int(cell.run(_VERSION, (kind, key)).get or 0)


def items(cell: Cell, kind: str) -> Iterator[tuple[str, int, bytes]]:
    """Every key in order, with its version and value."""
    yield from cell.db.execute(_ALL, (kind,))


def size_of(key: str, value: bytes | None) -> int:
    return ROW_BYTES + len(key.encode()) + len(value or b"")


def put(cell: Cell, kind: str, key: str, value: bytes | None) -> int:
    """Set the key, or with None remove it, and return the version. The caller has checked for room."""
    header = cell.header
    version = header.head_version = header.last_version = header.last_version + 1
    cell.run(
        "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)",
        (version, header.event_sequence, kind, key, cell.now, value),
    )
    cell.run("INSERT INTO on_path VALUES (?, ?, ?)", (kind, key, version))
    cell.grow(size_of(key, value))
    return version
