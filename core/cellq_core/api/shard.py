"""Requests to a shard's owner: API keys, and the operator's tools."""

from typing import Literal

from msgspec import Struct

from cellq_core.api.base import ShardOp
from cellq_core.api.keys import ApiKey
from cellq_core.api.queues import Counted


class Ping(ShardOp, tag="ping"):
    """Answers no bytes, if the shard is being served."""


class Cut(Struct):
    cluster_id: str
    position: int
    # The cells whose next command kills what runs it, each with the position before that.
    deadly: dict[str, int]


class ReadCut(ShardOp, tag="read_cut"):
    """Answers the `Cut` of all that is in the log, once the bucket holds it."""


class Control(ShardOp):
    """A request that the shard's holder answers even while it does not serve the shard."""


class AddKey(Control, tag="add_key"):
    """Answers no bytes, once the bucket holds the key."""

    audit = "add_key"
    key: ApiKey


class RevokeKey(Control, tag="revoke_key"):
    """Answers no bytes, once the bucket holds the revocation."""

    audit = "revoke_key"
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
    """A count is null while it is unknown: no owner answers, or the owner has not read its catalog yet.

    An empty `parked`, `queues` or `possible_loss` then means unknown too.
    """

    shard: int
    state: Literal["serving", "starting", "leaving", "stopped", "unowned"]
    owner: str | None = None
    epoch: int = 0
    cells: int | None = None
    # Bytes in the log that no confirm round has trimmed, and the age of the oldest such command.
    backlog_bytes: int = 0
    replication_lag_seconds: float = 0
    # The commands that no cell's replica holds yet, and how many cells have some.
    carried_bytes: int | None = None
    carried_cells: int | None = None
    last_confirm_at: str | None = None
    parked: list[ParkedCell] = []
    pending_erasures: int | None = None
    # Cells that every search has to open, until the index has caught up with them.
    unindexed_cells: int | None = None
    queues: list[Counted] = []
    dead_letters: int | None = None
    # Why the shard is stopped, or why its rounds or background jobs fail.
    problems: list[str] = []
    # Set until an operator acknowledges it.
    possible_loss: PossibleLoss | None = None
    # The cluster's.
    last_snapshot_at: str | None = None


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
