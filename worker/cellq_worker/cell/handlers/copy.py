"""A cell's own file, for people who want to query it with SQLite."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import apsw
from msgspec.structs import replace

from cellq_core.api.transfer import ReadFile
from cellq_worker.cell import schema, trash
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import DESCRIPTION_PART, HEADER_PART, CellState, write_part

_CHUNK_BYTES = 2**20
# Receipts hold other callers' idempotency keys, and outlive a deletion. A reader has no right to them.
_WITHOUT_RECEIPTS = """
PRAGMA secure_delete = ON; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
DELETE FROM receipts; DROP TABLE IF EXISTS quotes"""


@reads(ReadFile, shows_thread=True)
def read_file(cell: CellState, op: ReadFile) -> Iterator[bytes]:
    """A vacuumed copy has live rows only, and so no erased byte."""
    assert cell.db.readonly("main"), "A file is copied from a read-only view."
    with TemporaryDirectory(dir=cell.path.parent, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "copy")
        cell.db.execute("COMMIT; VACUUM INTO ?", (schema.uri(path, "mode=rwc"),))
        with closing(apsw.Connection(str(path))) as db:
            db.execute(_WITHOUT_RECEIPTS).fetchall()
            copy = CellState(db, path, cell.header.workspace, cell.id)
            header = replace(copy.header)
            trash.purge(copy, lambda _: True)
            # A split page keeps stale bytes of its rows. Only emptying the table overwrites all of them.
            db.execute("DELETE FROM header")
            write_part(db, HEADER_PART, header)
            write_part(db, DESCRIPTION_PART, copy.description)
            db.execute("PRAGMA incremental_vacuum").fetchall()
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")
