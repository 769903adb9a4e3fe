"""Requests to a shard's owner: listings, staged seeds, API keys, and the operator's tools."""

from typing import Literal

from msgspec import Raw, Struct

from cellq_core import limits
from cellq_core.access import ApiKey
from cellq_core.commands.base import ShardOp, check_count
from cellq_core.errors import InvalidRequest
from cellq_core.identity import check_text


class Ping(ShardOp, tag="ping"):
    """Answers no bytes, if the shard is being served."""


class CellFilter(Struct, omit_defaults=True):
    kind: str = "session"
    id_prefix: str | None = None
    caller_id: str | None = None
    outcome: str | None = None
    open_only: bool = False
    since_ms: int | None = None
    until_ms: int | None = None
    forked_from: str | None = None
    # Forks of these cells, and forks that know one of them as an earlier ancestor.
    descends_from: list[str] = []

    def check(self) -> None:
        for what in ("kind", "id_prefix", "caller_id", "forked_from"):
            check_text(what, getattr(self, what) or "", limits.ID_BYTES)
        if self.outcome not in (None, "open", "success", "failure", "aborted"):
            raise InvalidRequest("An outcome is open, success, failure or aborted.")


class Listed(Struct, array_like=True, gc=False):
    """A cell in a listing, behind the two fields that order it."""

    created: int
    name: str
    cell: Raw


class ListedPage(Struct):
    cells: list[Listed]
    has_more: bool


class ListCells(ShardOp, tag="list_cells"):
    """Answers a `ListedPage`, newest first, from below `after`. A large page stops short of `limit`."""

    filter: CellFilter
    limit: int
    after: tuple[int, str] | None = None

    def check(self) -> None:
        self.filter.check()
        check_count("cursor", self.after[0] if self.after else None)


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


class Control(ShardOp):
    """A request that the shard's holder answers even while it does not serve the shard."""


class AddKey(Control, tag="add_key"):
    """Answers no bytes, once the bucket holds the key."""

    key: ApiKey


class RevokeKey(Control, tag="revoke_key"):
    """Answers no bytes, once the bucket holds the revocation."""

    id: str


class ParkedCell(Struct):
    workspace: str
    id: str
    reason: str
    commands: int


class PossibleLoss(Struct):
    """Writes that were acknowledged between these two times may be missing."""

    since: str
    until: str


class ShardStatus(Struct):
    shard: int
    state: Literal["serving", "starting", "leaving", "stopped", "unowned"]
    owner: str | None = None
    epoch: int = 0
    cells: int = 0
    # Bytes in the log that no confirm round has trimmed, and the age of the oldest such command.
    backlog_bytes: int = 0
    replication_lag_seconds: float = 0
    # The commands that no cell's replica holds yet, and how many cells have some.
    carried_bytes: int = 0
    carried_cells: int = 0
    last_confirm_at: str | None = None
    parked: list[ParkedCell] = []
    pending_erasures: int = 0
    dead_letters: int = 0
    # Why the shard is stopped, or why its rounds, erasures or restore drills fail.
    problems: list[str] = []
    # Set until an operator acknowledges it.
    possible_loss: PossibleLoss | None = None


class ReadStatus(Control, tag="read_status"):
    """Answers `ShardStatus`."""


class AcknowledgeLoss(Control, tag="acknowledge_loss"):
    """Answers the `PossibleLoss` that is no longer reported, or null."""


class Repair(Control, tag="repair"):
    """Retries the parked cell `cell`, or with none the stopped shard. Answers a sentence, as plain text.

    With `accept_loss` it gives up what stands in the way, and the sentence says what that was.
    """

    cell: str | None = None
    accept_loss: bool = False
