"""The trash: a deleted cell's tables are renamed, and stay in its file until they are *purged*.

So nothing is copied, the id is free at once, and no handler sees what is there. How long that lasts is a
setting, and so comes in the commands that depend on it. An id may have several *copies* in the trash, which
their times of deletion tell apart.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from cellq_core.api.shapes import Cause
from cellq_core.errors import CellNotFound
from cellq_worker.cell import schema
from cellq_worker.cell.state import CellState, Trashed

NOT_FOUND = "The trash has no such cell."

# An id that is used and deleted over and over must not fill its file.
_MOST_TRASHED = 4
# Where the live cell's tables are while a copy is open.
_LIVE = f"{schema.TRASH}live/"


def _prefix(trashed: Trashed) -> str:
    return f"{schema.TRASH}{trashed.header.position}/"


def _tables(cell: CellState, prefix: str) -> list[str]:
    return [name for name in schema.table_names(cell.db) if name.startswith(prefix)]


def _set_aside(cell: CellState, prefix: str) -> None:
    """Rename the cell's content, and leave empty tables in its place."""
    run, names = cell.run, schema.content_names(cell.db)
    listed = f"FROM main.sqlite_schema WHERE sql NOT NULL AND tbl_name IN ({', '.join('?' * len(names))})"
    made: list[tuple[str, str, str, str]] = list(run(f"SELECT type, name, tbl_name, sql {listed}", names))
    # An index cannot be renamed, so it is made again.
    run(f"CREATE TABLE \"{prefix}\" AS SELECT sql {listed} AND type = 'index'", names)
    run("".join(f'DROP INDEX "{name}";' for kind, name, _, _ in made if kind == "index"))
    run("".join(f'ALTER TABLE "{name}" RENAME TO "{prefix}{name}";' for name in names))
    in_order = sorted(made, key=lambda each: each[0] != "table")
    run("".join(f"{sql};" for _, _, table, sql in in_order if table in schema.CONTENT_TABLES))


def _bring_back(cell: CellState, prefix: str) -> None:
    """Put content that was set aside in the place of the empty tables."""
    indexes = "".join(f"{sql};" for (sql,) in cell.run(f'SELECT sql FROM "{prefix}"'))
    cell.run("".join(f'DROP TABLE "{name}";' for name in (prefix, *schema.content_names(cell.db))))
    for name in _tables(cell, prefix):
        cell.run(f'ALTER TABLE "{name}" RENAME TO "{name.removeprefix(prefix)}"')
    cell.run(indexes)


def find(cell: CellState, deleted_ms: int | None) -> Trashed:
    """The copy that was deleted at that time, or with None the latest."""
    for each in reversed(cell.description.trash):
        if deleted_ms in (None, each.deleted_ms):
            return each
    raise CellNotFound(NOT_FOUND)


def put(cell: CellState, deleted_ms: int, cause: Cause) -> None:
    """Set the cell's content aside. The caller then empties its header and description."""
    held = cell.description.trash
    while any(each.deleted_ms == deleted_ms for each in held):
        deleted_ms += 1
    header = replace(cell.header, has_quotes=False)
    trashed = Trashed(deleted_ms, header, replace(cell.description, trash=()), cause)
    # The receipts that showed these are being scrubbed.
    cell.run("DROP TABLE IF EXISTS quotes")
    _set_aside(cell, _prefix(trashed))
    cell.run(f"PRAGMA main.user_version = {schema.SECOND_FORMAT_VERSION}")
    cell.description = replace(cell.description, trash=(*held, trashed))


def take(cell: CellState, trashed: Trashed) -> None:
    """Put this copy's content in the place of a tombstone's."""
    _bring_back(cell, _prefix(trashed))
    rest = tuple(each for each in cell.description.trash if each is not trashed)
    cell.description = replace(cell.description, trash=rest)


def note_change(cell: CellState) -> None:
    """Have listings show the trash afresh, which for a tombstone they do only after a deletion."""
    if not cell.header.incarnation:
        cell.header.deleted_position = cell.header.position


def amend(cell: CellState, change: Callable[[Trashed], Trashed]) -> None:
    """Change what is known of each copy."""
    if (changed := tuple(map(change, cell.description.trash))) != cell.description.trash:
        cell.description = replace(cell.description, trash=changed)
        note_change(cell)


@contextmanager
def opened(cell: CellState, trashed: Trashed) -> Iterator[None]:
    """Make a copy stand as the cell, so that a handler can erase from it. A refusal needs a savepoint."""
    header, about, prefix = cell.header, cell.description, _prefix(trashed)
    _set_aside(cell, _LIVE)
    _bring_back(cell, prefix)
    cell.header = replace(trashed.header, position=header.position)
    # It may be here because its time was up.
    cell.description = replace(trashed.description, expires_ms=None, idle_seconds=None)
    yield
    _set_aside(cell, prefix)
    _bring_back(cell, _LIVE)
    was = trashed.description
    changed = replace(
        trashed,
        header=replace(cell.header, position=trashed.header.position, written_ms=trashed.header.written_ms),
        description=replace(cell.description, expires_ms=was.expires_ms, idle_seconds=was.idle_seconds),
    )
    header.erased_position = max(header.erased_position, cell.header.erased_position)
    cell.header, cell.description = header, about
    amend(cell, lambda each: changed if each is trashed else each)


def purge(cell: CellState, is_due: Callable[[Trashed], bool]) -> int:
    """Erase these from the trash, and count them."""
    header, held = cell.header, cell.description.trash
    if due := [each for each in held if is_due(each)]:
        cell.run("".join(f'DROP TABLE "{name}";' for each in due for name in _tables(cell, _prefix(each))))
        cell.description = replace(cell.description, trash=tuple(each for each in held if not is_due(each)))
        header.erased_position = header.purged_position = header.position
    return len(due)


def trim(cell: CellState) -> None:
    too_many = cell.description.trash[:-_MOST_TRASHED]
    purge(cell, lambda each: each in too_many)
