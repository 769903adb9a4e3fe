"""The trash: a deleted cell's tables are renamed, and stay in its file until they are *purged*.

So nothing is copied, the id is free at once, and no handler sees what is there. How long that lasts is a
setting, and so comes in the commands that depend on it.
"""

from collections.abc import Callable

from msgspec.structs import replace

from cellq_worker.cell import schema
from cellq_worker.cell.state import CellState, Trashed

# An id that is used and deleted over and over must not fill its file.
_MOST_TRASHED = 4


def _prefix(trashed: Trashed) -> str:
    return f"{schema.TRASH}{trashed.header.position}/"


def _tables(cell: CellState, trashed: Trashed) -> list[str]:
    return [name for name in schema.table_names(cell.db) if name.startswith(_prefix(trashed))]


def put(cell: CellState, deleted_ms: int) -> None:
    """Set the cell's content aside. The caller then empties its header and description."""
    trashed = Trashed(deleted_ms, replace(cell.header), replace(cell.description, trash=()))
    prefix, run = _prefix(trashed), cell.run
    # The receipts that showed these are being scrubbed.
    run("DROP TABLE IF EXISTS quotes")
    trashed.header.has_quotes = False
    names = schema.content_names(cell.db)
    listed = f"FROM main.sqlite_schema WHERE sql NOT NULL AND tbl_name IN ({', '.join('?' * len(names))})"
    made: list[tuple[str, str, str, str]] = list(run(f"SELECT type, name, tbl_name, sql {listed}", names))
    # An index cannot be renamed, so it is made again.
    run(f"CREATE TABLE \"{prefix}\" AS SELECT sql {listed} AND type = 'index'", names)
    run("".join(f'DROP INDEX "{name}";' for kind, name, _, _ in made if kind == "index"))
    run("".join(f'ALTER TABLE "{name}" RENAME TO "{prefix}{name}";' for name in names))
    in_order = sorted(made, key=lambda each: each[0] != "table")
    run("".join(f"{sql};" for _, _, table, sql in in_order if table in schema.CONTENT_TABLES))
    run(f"PRAGMA main.user_version = {schema.LATEST_FORMAT_VERSION}")
    cell.description = replace(cell.description, trash=(*cell.description.trash, trashed))
    too_many = cell.description.trash[:-_MOST_TRASHED]
    purge(cell, lambda each: each in too_many)


def take(cell: CellState) -> Trashed:
    """Put the content that was deleted last in the place of a tombstone's."""
    *rest, trashed = cell.description.trash
    prefix = _prefix(trashed)
    indexes = "".join(f"{sql};" for (sql,) in cell.run(f'SELECT sql FROM "{prefix}"'))
    cell.run("".join(f'DROP TABLE "{name}";' for name in (prefix, *schema.content_names(cell.db))))
    for name in _tables(cell, trashed):
        cell.run(f'ALTER TABLE "{name}" RENAME TO "{name.removeprefix(prefix)}"')
    cell.run(indexes)
    cell.description = replace(cell.description, trash=tuple(rest))
    return trashed


def purge(cell: CellState, is_due: Callable[[Trashed], bool]) -> int:
    """Erase these from the trash, and count them."""
    header, held = cell.header, cell.description.trash
    if due := [each for each in held if is_due(each)]:
        cell.run("".join(f'DROP TABLE "{name}";' for each in due for name in _tables(cell, each)))
        cell.description = replace(cell.description, trash=tuple(each for each in held if not is_due(each)))
        header.erased_position = header.purged_position = header.position
    return len(due)
