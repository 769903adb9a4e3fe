"""Routes that carry a whole cell out and in. The gateway never parses an export: its worker does."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct

from cellq_core import operations
from cellq_core.commands.cells import Export
from cellq_core.errors import InvalidRequest
from cellq_core.shapes import CellResult
from cellq_gateway.call import IDEMPOTENT, Call
from cellq_gateway.routing import CELL, route

_PIECE_BYTES = 4 * 2**20
# An uploaded part is staged in pieces, and its name is theirs joined by this.
_JOINER = ","


class ExportResult(Struct):
    export: dict[str, Any]


class StagedPart(Struct):
    part: str


class FinishBody(Struct):
    parts: list[str]


async def _stage(call: Call, data: bytes) -> list[str]:
    if not data:
        raise InvalidRequest("The body is empty; send an export document, or a part of one.")
    return [
        await operations.stage_part(
            call.gateway.sender, call.workspace, call.cell, data[at : at + _PIECE_BYTES]
        )
        for at in range(0, len(data), _PIECE_BYTES)
    ]


async def _finish(call: Call, pieces: list[str]) -> bytes:
    sender = call.gateway.sender
    return await operations.import_parts(sender, call.workspace, call.cell, pieces, call.idempotency_key)


@route("GET", f"{CELL}/export", needs="read", answers=ExportResult)
async def export_cell(call: Call) -> AsyncIterator[bytes]:
    """Give a cell as one document, which an import takes without loss."""
    return call.read_pieces(Export())


@route("POST", f"{CELL}/import", needs="write", answers=CellResult, status=201, headers=IDEMPOTENT)
async def import_cell(call: Call, body: bytes) -> bytes:
    """Create a cell from an export document of up to 16 MiB."""
    return await _finish(call, await _stage(call, body.removeprefix(BOM_UTF8)))


@route("POST", f"{CELL}/import/parts", needs="write", answers=StagedPart, status=201)
async def stage_import_part(call: Call, body: bytes) -> StagedPart:
    """Upload a part of a larger export document, which may be cut anywhere."""
    return StagedPart(_JOINER.join(await _stage(call, body)))


@route("POST", f"{CELL}/import/finish", needs="write", answers=CellResult, status=201, headers=IDEMPOTENT)
async def finish_import(call: Call, body: FinishBody) -> bytes:
    """Create a cell from uploaded parts, in the order given."""
    return await _finish(call, [piece for part in body.parts for piece in part.split(_JOINER)])
