"""Export documents to and from files, a piece at a time. Files are read and written beside the loop."""

import asyncio
import codecs
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from pathlib import Path
from typing import IO

from cellq.models import field_reader, nothing
from cellq.transports.call import Call
from cellq.transports.connection import Connection
from cellq_core.api.transfer import Export, FinishImport, ReadFile, UploadPart
from cellq_core.errors import InvalidRequest
from cellq_core.exports import exported_id
from cellq_core.identity import check_id

File = str | os.PathLike[str] | IO[bytes]
# Called with the number of bytes moved so far.
Progress = Callable[[int], object]

PART_BYTES = 4 * 2**20

_READS = {"json": Export(), "sqlite": ReadFile()}
_PART = field_reader("part", str)


@contextmanager
def _writing(file: File) -> Iterator[IO[bytes]]:
    """A path gets the whole document or keeps what it had."""
    if not isinstance(file, str | os.PathLike):
        yield file
    elif os.path.exists(file) and not os.path.isfile(file):
        with open(file, "wb") as device:
            yield device
    else:
        path = Path(file).resolve()
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".cellq-export-")
        try:
            with open(handle, "wb") as output:
                yield output
            if path.exists():
                shutil.copymode(path, draft)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


async def export_to(
    connection: Connection, cell: str, file: File, format: str, progress: Progress | None
) -> int:
    if format not in _READS:
        raise InvalidRequest(f"The format is 'json' or 'sqlite', not {format!r}.")
    channel = connection.channel()
    await channel.queue.settle(cell)
    size_bytes = 0
    with _writing(file) as output:
        async with aclosing(channel.transport.export(cell, _READS[format])) as pieces:
            async for piece in pieces:
                await asyncio.to_thread(output.write, piece)
                size_bytes += len(piece)
                if progress:
                    progress(size_bytes)
    return size_bytes


async def import_from(
    connection: Connection, cell: str | None, file: File, key: str, progress: Progress | None
) -> str:
    """Returns the new cell's id, which by default is the one in the document."""
    parts: list[str] = []
    with open(file, "rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as source:
        target = check_id(await asyncio.to_thread(_id_in, source) if cell is None else cell)
        data = await asyncio.to_thread(source.read, PART_BYTES)
        size_bytes, data = len(data), data.removeprefix(codecs.BOM_UTF8)
        if not data:
            raise InvalidRequest("The export document is empty.")
        while data:
            parts.append(await connection.run(Call(target, UploadPart(data), _PART)))
            if progress:
                progress(size_bytes)
            data = await asyncio.to_thread(source.read, PART_BYTES)
            size_bytes += len(data)
    await connection.run(Call(target, FinishImport(parts), nothing, key))
    return target


def _id_in(source: IO[bytes]) -> str:
    if not source.seekable():
        raise InvalidRequest("To import from a file that cannot seek, give the new cell's id.")
    start = source.tell()
    if (cell := exported_id(source)) is None:
        raise InvalidRequest("This is not an export document: it has no meta.id and events.")
    source.seek(start)
    return cell
