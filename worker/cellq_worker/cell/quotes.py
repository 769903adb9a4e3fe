"""Long values that receipts show, kept once for all the receipts in a row that show them.

Closing a cell takes a few bytes, and answers with up to 4 MiB of metadata. A copy in each receipt would let
small commands fill the disk. A *quote* is what a field held from the position `first` to the position `last`.
"""

from collections.abc import Callable, Mapping

from cellq_worker.cell.state import CellState

_SCHEMA = """
CREATE TABLE IF NOT EXISTS quotes (
  field TEXT, first INTEGER, last INTEGER, value BLOB, PRIMARY KEY (field, first));
CREATE INDEX IF NOT EXISTS quotes_by_age ON quotes (last);
"""
_LATEST = "rowid = (SELECT rowid FROM quotes WHERE field = ?1 AND first <= ?2 ORDER BY first DESC LIMIT 1)"
_SWEEP_ROWS = 1024
_SWEEP_BYTES = 8 * 2**20


def keep(cell: CellState, values: Mapping[str, bytes], oldest: int) -> None:
    """Quote for the command at hand. A quote that ended before `oldest` may be swept, so none goes on."""
    if not cell.header.has_quotes:
        cell.run(_SCHEMA)
        cell.header.has_quotes = True
    for field, value in values.items():
        row = field, cell.header.position, value
        cell.run(f"UPDATE quotes SET last = ?2 WHERE {_LATEST} AND last >= ?4 AND value = ?3", (*row, oldest))
        if not cell.db.changes():
            cell.run("INSERT INTO quotes VALUES (?1, ?2, ?2, ?3)", row)


def find(cell: CellState, field: str, position: int) -> bytes:
    value: bytes = cell.run(f"SELECT value FROM quotes WHERE {_LATEST}", (field, position)).get
    cell.spend(len(value))
    return value


def rewrite(cell: CellState, field: str, change: Callable[[bytes], bytes]) -> None:
    if cell.header.has_quotes:
        for (rowid,) in cell.run("SELECT rowid FROM quotes WHERE field = ?", (field,)).fetchall():
            value = cell.run("SELECT value FROM quotes WHERE rowid = ?", (rowid,)).get
            if (changed := change(value)) != value:
                cell.run("UPDATE quotes SET value = ? WHERE rowid = ?", (changed, rowid))


def sweep(cell: CellState, oldest: int) -> None:
    """Remove some of the quotes that ended before `oldest`."""
    if not cell.header.has_quotes:
        return
    room_bytes = _SWEEP_BYTES
    expired = cell.run(
        "SELECT rowid, length(value) FROM quotes WHERE last < ? LIMIT ?", (oldest, _SWEEP_ROWS)
    )
    rows: list[tuple[int, int]] = list(expired)
    for rowid, size_bytes in rows:
        cell.run("DELETE FROM quotes WHERE rowid = ?", (rowid,))
        if (room_bytes := room_bytes - size_bytes) < 0:
            return
