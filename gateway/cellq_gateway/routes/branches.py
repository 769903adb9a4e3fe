"""Routes that mark places in a cell's history and go back to them."""

from collections.abc import AsyncIterator

from msgspec import Struct

from cellq_core.commands.cells import Point
from cellq_core.commands.history import MakeCheckpoint, ReadBranches, ReadCheckpoints, Restore
from cellq_core.shapes import BranchesResult, CheckpointResult, CheckpointsResult, Restored
from cellq_gateway.call import IDEMPOTENT, Call
from cellq_gateway.routing import CELL, route


class CheckpointBody(Struct):
    label: str | None = None


class RestoreBody(Struct):
    checkpoint_id: str | None = None
    sequence: int | None = None
    expected_sequence: int | None = None


@route("POST", f"{CELL}/checkpoints", needs="write", answers=CheckpointResult, status=201, headers=IDEMPOTENT)
async def make_checkpoint(call: Call, body: CheckpointBody) -> bytes:
    """Name the cell's present state."""
    return await call.write(MakeCheckpoint() if body.label is None else MakeCheckpoint(body.label))


@route("GET", f"{CELL}/checkpoints", needs="read", answers=CheckpointsResult)
async def get_checkpoints(call: Call) -> AsyncIterator[bytes]:
    """List a cell's checkpoints."""
    return call.read_pieces(ReadCheckpoints())


@route("POST", f"{CELL}/restore", needs="write", answers=Restored, headers=IDEMPOTENT)
async def restore_cell(call: Call, body: RestoreBody) -> bytes:
    """Go back to a checkpoint or a sequence. What came after stays, on another branch."""
    point = Point(sequence=body.sequence, checkpoint_id=body.checkpoint_id)
    return await call.write(Restore(point, body.expected_sequence))


@route("GET", f"{CELL}/branches", needs="read", answers=BranchesResult)
async def get_branches(call: Call) -> AsyncIterator[bytes]:
    """List a cell's branches."""
    return call.read_pieces(ReadBranches())
