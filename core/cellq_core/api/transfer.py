"""Carrying a whole cell out and in. Only its worker ever parses an export."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from hashlib import blake2b
from typing import ClassVar

import msgspec

from cellq_core import limits
from cellq_core.api.base import CELL, Asked, Read, ShardOp, Steps, check_count, declare
from cellq_core.api.forms import Upload
from cellq_core.api.seeds import NO_SEED, SeededWrite, send_seeded
from cellq_core.api.shapes import CellResult, ExportResult, StagedPart
from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext

_PIECE_BYTES = 4 * 2**20
# An uploaded part is staged in pieces, and its name is theirs joined by this.
_JOINER = ","


@declare("export_cell", "GET", f"{CELL}/export", ExportResult, slow=True)
class Export(Read, tag="export"):
    """Give a cell as one document, which an import takes without loss."""

    slow: ClassVar[bool] = True


@declare("export_file", "GET", f"{CELL}/file", bytes, slow=True, media_type="application/vnd.sqlite3")
class ReadFile(Read, tag="read_file"):
    """Give a copy of the cell's SQLite file."""

    slow: ClassVar[bool] = True


class StagePart(ShardOp, tag="stage_part"):
    """Stores part of a seed for the cell `target`. Answers the part's name, as plain text."""

    target: str
    data: bytes


class SealSeed(ShardOp, tag="seal_seed"):
    """Answers the `Seed` made of these parts, if the bucket holds them all."""

    target: str
    parts: list[str]

    def check(self) -> None:
        check_count("number of parts", len(self.parts), 1, limits.BATCH_EVENTS)


class Import(SeededWrite, tag="import"):
    """Creates the cell from an export document, whose hash is `digest`."""

    audit = "import"
    digest: bytes
    # Whether a cell that had only its id for a name gets its new id for one.
    renames: bool = False
    # See `adoption`. It also takes the exports that 0.2.0 wrote and refused.
    revised: bool = False

    def request(self) -> object:
        return "import", self.digest


async def stage(asked: Asked, data: bytes) -> str:
    """Store the next part of an export document, and return its name."""
    if not data:
        raise InvalidRequest("The body is empty; send an export document, or a part of one.")
    pieces = (StagePart(asked.cell, data[at : at + _PIECE_BYTES]) for at in range(0, len(data), _PIECE_BYTES))
    return _JOINER.join([(await asked.ask_owner(piece)).decode() for piece in pieces])


async def finish(asked: Asked, parts: list[str]) -> bytes:
    pieces = [piece for part in parts for piece in part.split(_JOINER)]
    # A piece's name ends in the hash of its bytes, so the same document staged again is the same request.
    digest = blake2b(jsontext.dumps([piece.rpartition("-")[2] for piece in pieces]), digest_size=16).digest()
    sender, workspace, cell, key, *_ = asked
    write = Import(digest, renames=True, revised=True, seed=NO_SEED).under(asked.fence)
    seal = SealSeed(cell, pieces)
    return await send_seeded(sender, workspace, cell, write, key, lambda: asked.ask_owner(seal))


@declare("import_cell", "POST", f"{CELL}/import", CellResult, status=201)
class ImportCell(Steps):
    """Create a cell from an export document of up to 16 MiB."""

    document: Upload

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        yield await finish(asked, [await stage(asked, self.document.removeprefix(BOM_UTF8))])


@declare("stage_import_part", "POST", f"{CELL}/import/parts", StagedPart, status=201, keyed=False)
class UploadPart(Steps):
    """Upload a part of a larger export document, which may be cut anywhere."""

    data: Upload

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        yield msgspec.json.encode(StagedPart(await stage(asked, self.data)))


@declare("finish_import", "POST", f"{CELL}/import/finish", CellResult, status=201, slow=True)
class FinishImport(Steps):
    """Create a cell from uploaded parts, in the order given."""

    parts: list[str]

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        yield await finish(asked, self.parts)
