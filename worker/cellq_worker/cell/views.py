"""Looking at a cell's committed state from a connection that cannot write, in any thread."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from hashlib import blake2b
from pathlib import Path

import apsw
import msgspec

from cellq_core.api.base import Read
from cellq_core.errors import CellNotFound
from cellq_core.positions import ms_of
from cellq_worker.cell import receipts, registry, schema
from cellq_worker.cell.schema import BadCellFile
from cellq_worker.cell.state import NOT_FOUND, SWEEP_PART, CellState, read_header


def read_view(
    path: Path, workspace: str, cell_id: str, op: Read, now_ms: int
) -> Generator[bytes, None, None]:
    registry.discover()
    with closing(schema.open_reader(path)) as db:
        yield from _chunks(registry.read(CellState(db, path, workspace, cell_id), op, now_ms))


def read_missing(workspace: str, cell_id: str, op: Read) -> bytes:
    """The answer for a cell that has no file."""
    registry.discover()
    if registry.READERS[type(op)].needs_cell:
        raise CellNotFound(NOT_FOUND)
    with closing(schema.open_empty()) as db:
        return b"".join(_chunks(registry.read(CellState(db, Path(), workspace, cell_id), op, 0)))


def _chunks(result: registry.Result) -> Iterator[bytes]:
    return iter((result,)) if isinstance(result, bytes) else result


@contextmanager
def _inspect(path: Path) -> Iterator[apsw.Connection]:
    # With no WAL, nobody has the file open, and reading it as immutable leaves no files beside it.
    immutable = not path.with_name(f"{path.name}-wal").exists()
    try:
        with closing(schema.open_reader(path, immutable=immutable)) as db:
            yield db
    except (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, apsw.CantOpenError) as error:
        raise BadCellFile(f"The cell's file cannot be read: {error}.") from None


def check_file(path: Path, workspace: str, cell_id: str) -> int:
    """Check a file's integrity, identity and format, and return its position."""
    with _inspect(path) as db:
        if (problem := db.execute("PRAGMA integrity_check(1)").get) != "ok":
            raise BadCellFile(f"The cell's file is damaged: {' '.join(str(problem).split())}.")
        return CellState(db, path, workspace, cell_id).header.position


def read_identity(path: Path) -> tuple[str, str]:
    """The workspace and id of the cell that a file holds, or held."""
    with _inspect(path) as db:
        header, _ = read_header(db)
    if header is None:
        raise BadCellFile("The cell's file is empty, and does not say whose it is.")
    return header.workspace, header.cell_id


def content_digest(path: Path) -> str:
    """Equal for files that were given the same commands, however they were committed or vacuumed."""
    digest = blake2b(digest_size=16)
    with _inspect(path) as db:
        header, _ = read_header(db)
        oldest = receipts.oldest_position(ms_of(header.position if header else 0))
        conditions = {"header": f"part != {SWEEP_PART}", "receipts": f"position >= {oldest}"}
        conditions["quotes"] = f"last >= {oldest}"
        for table in schema.table_names(db):
            keys = db.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", (table,))
            order = ", ".join(f'"{name}"' for (name,) in keys) or "rowid"
            for row in db.execute(
                f'SELECT * FROM "{table}" WHERE {conditions.get(table, 1)} ORDER BY {order}'
            ):
                digest.update(msgspec.msgpack.encode((table, row)))
    return digest.hexdigest()
