"""Writing a seed: a SQLite file that is attached to a view as the schema `seed`, filled, and read out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from cellq_worker.cell import schema
from cellq_worker.cell.state import DESCRIPTION_PART, HEADER_PART, CellState, Description, Header, write_part

_CHUNK_BYTES = 2**20
_SMALL_CELL_BYTES = 32 * 2**10


@contextmanager
def seed_file(cell: CellState) -> Iterator[IO[bytes]]:
    assert cell.db.readonly("main"), "A seed is read from a read-only view."
    with NamedTemporaryFile(dir=cell.path.parent, suffix=".seed") as file:
        cell.db.execute("ATTACH ? AS seed", (schema.uri(Path(file.name), "mode=rw"),))
        cell.db.execute(f"""
            PRAGMA seed.page_size = {1024 if cell.header.size_bytes < _SMALL_CELL_BYTES else 4096};
            PRAGMA seed.journal_mode = OFF;
            PRAGMA seed.application_id = {schema.APPLICATION_ID};
            PRAGMA seed.user_version = {schema.FORMAT_VERSION};
            CREATE TABLE seed.header (part INTEGER PRIMARY KEY, value);
        """).fetchall()
        yield file


def finish_seed(
    cell: CellState, file: IO[bytes], header: Header, description: Description
) -> Iterator[bytes]:
    """Ends the view's transaction, since only that completes the file."""
    write_part(cell.db, HEADER_PART, header, "seed")
    write_part(cell.db, DESCRIPTION_PART, description, "seed")
    cell.db.execute("COMMIT; DETACH seed")
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
