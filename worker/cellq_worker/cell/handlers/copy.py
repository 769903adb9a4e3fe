"""A cell's own file, for people who want to query it with SQLite."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import apsw

from cellq_core.api.transfer import ReadFile
from cellq_worker.cell import schema
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState

_CHUNK_BYTES = 2**20
# Receipts hold other callers' idempotency keys, and outlive a deletion. A reader has no right to them.
_WITHOUT_RECEIPTS = """
PRAGMA secure_delete = ON; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
DELETE FROM receipts; DROP TABLE IF EXISTS quotes; PRAGMA incremental_vacuum"""


@reads(ReadFile, shows_thread=True)
def read_file(cell: CellState, op: ReadFile) -> Iterator[bytes]:
    """A vacuumed copy has live rows only, and so no erased byte."""
    assert cell.db.readonly("main"), "A file is copied from a snapshot."
    with TemporaryDirectory(dir=cell.path.parent, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "copy")
        cell.db.execute("COMMIT; VACUUM INTO ?", (schema.uri(path, "mode=rwc"),))
        with closing(apsw.Connection(str(path))) as db:
            db.execute(_WITHOUT_RECEIPTS).fetchall()
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")
