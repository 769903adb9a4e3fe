"""Places in a cell's history: marking them, going back to them, and copying the cell up to one."""

from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import CELL, Asked, Read, Request, Steps, Write, check_count, declare, recast
from cellq_core.api.cells import Expire, new_cell
from cellq_core.api.preemption import IfLocked, as_asked, if_locked
from cellq_core.api.seeds import NO_SEED, SeededWrite, SeedRead, copy
from cellq_core.api.shapes import BranchesResult, CellResult, CheckpointResult, CheckpointsResult, Restored
from cellq_core.errors import InvalidRequest
from cellq_core.identity import beside, check_text


class Point(Struct, omit_defaults=True):
    """A place in a cell's history. With nothing set, the head."""

    sequence: int | None = None
    event_id: str | None = None
    checkpoint_id: str | None = None
    branch_id: str | None = None

    def check(self) -> None:
        ids = {"event_id": self.event_id, "checkpoint_id": self.checkpoint_id, "branch_id": self.branch_id}
        if sum(part is not None for part in (self.sequence, *ids.values())) > 1:
            raise InvalidRequest("Give at most one of sequence, event_id, checkpoint_id and branch_id.")
        check_count("sequence", self.sequence)
        for name, given in ids.items():
            check_text(name, given or "", limits.ID_BYTES)


def undo_id(sequence: int, event_id: str) -> str:
    """The checkpoint id of the head that a `rewound` event left. It needs no row, and no listing has it."""
    return f"undo-{sequence}-{event_id}"


class MakeCheckpoint(Write, tag="checkpoint"):
    label: str = "manual"
    # See `adoption`.
    adopt: bool = False

    def check(self) -> None:
        check_text("label", self.label, limits.TEXT_BYTES)

    def request(self) -> object:
        return replace(self, adopt=False)


@declare("make_checkpoint", "POST", f"{CELL}/checkpoints", CheckpointResult, status=201)
class CheckpointCell(Request):
    """Name the cell's present state."""

    label: str = "manual"

    def command(self) -> MakeCheckpoint:
        return MakeCheckpoint(self.label, adopt=True)


@declare("get_checkpoints", "GET", f"{CELL}/checkpoints", CheckpointsResult)
class ReadCheckpoints(Read, tag="read_checkpoints"):
    """List a cell's checkpoints."""


@declare("get_branches", "GET", f"{CELL}/branches", BranchesResult)
class ReadBranches(Read, tag="read_branches"):
    """List a cell's branches."""


class Restore(Write, tag="restore"):
    audit = "restore"
    point: Point
    expected_sequence: int | None = None
    adopt: bool = False
    if_locked: IfLocked = None
    revised: bool = False

    def request(self) -> object:
        return replace(self, adopt=False, revised=False, if_locked=as_asked(self.if_locked))

    def check(self) -> None:
        self.point.check()
        if self.point == Point():
            raise InvalidRequest("A restore needs a checkpoint_id, a sequence or a branch_id.")
        check_count("expected_sequence", self.expected_sequence)


@declare("restore_cell", "POST", f"{CELL}/restore", Restored)
class RestoreCell(Request):
    """Go back to a checkpoint, a sequence or a branch. What came after stays, and the answer names it."""

    checkpoint_id: str | None = None
    sequence: int | None = None
    expected_sequence: int | None = None
    branch_id: str | None = None
    preempt: bool = False

    def command(self) -> Restore:
        point, guard = recast(self, Point), if_locked(self.preempt)
        return Restore(point, self.expected_sequence, adopt=True, if_locked=guard, revised=True)


class ReadForkSeed(SeedRead, tag="read_fork_seed"):
    point: Point

    def check(self) -> None:
        self.point.check()


class Fork(SeededWrite, tag="fork"):
    """Creates the cell from a seed of `source`."""

    source: str
    point: Point
    name: str | None = None

    def check(self) -> None:
        self.point.check()
        check_text("name", self.name or "", limits.TEXT_BYTES)

    def request(self) -> object:
        return "fork", self.source, self.point, self.name


@declare("fork_cell", "POST", f"{CELL}/fork", CellResult, status=201)
class ForkCell(Point, Steps):
    """Copy a cell's history up to a point into a new cell."""

    id: str | None = None
    name: str | None = None

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        (child, key), point = new_cell(self.id, asked.key), recast(self, Point)
        if self.id is None:
            child = beside(asked.cell, child)
        if asked.fence is not None:
            # The lock is this cell's, and a fork writes only to another.
            await asked.write(Expire(), None)
        write = Fork(asked.cell, point, self.name, seed=NO_SEED)
        yield await copy(
            asked.sender, asked.workspace, asked.cell, ReadForkSeed(point, target=child), write, key
        )
