"""The JSON that commands answer with. A worker writes it; gateway and client pass it on or read it.

`Raw` fields hold a user's JSON exactly as it was sent. The client gives times and JSON as Python values, so
the fields of a shape that has either are generic.
"""

from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Raw, Struct, UnsetType

from cellq_core.transcript.turn import Role

Outcome = Literal["open", "success", "failure", "aborted"]
WakeState = Literal["scheduled", "due", "running", "failed"]
# Why a cell is in the trash. `caller` and then `ttl` come before the others, even if they came true later.
Cause = Literal["deleted", "ttl", "idle", "caller"]
Time = TypeVar("Time")
Value = TypeVar("Value")


class ForkOrigin(Struct):
    cell_id: str
    sequence: int


class CellFields(Struct, Generic[Time, Value]):
    id: str
    name: str
    status: Literal["active", "terminated"]
    event_sequence: int
    created_at: Time
    updated_at: Time
    metadata: Value
    kind: str
    caller_id: str | None
    outcome: Outcome
    summary: str | None
    ended_at: Time | None
    expires_at: Time | None
    compaction_boundary: int | None
    forked_from: ForkOrigin | None
    size_bytes: int
    idle_seconds: int | None = None


class Cell(CellFields[str, Raw]):
    pass


class TrashedCell(Cell, kw_only=True):
    """A cell as it was when it was deleted, or expired."""

    deleted_at: str
    undelete_until: str
    cause: Cause


class TrashedForkFields(Struct, Generic[Time]):
    id: str
    deleted_at: Time


class TrashedFork(TrashedForkFields[str]):
    pass


class TrashPage(Struct):
    cells: list[TrashedCell]
    next_cursor: str | None


class EventFields(Struct, Generic[Time, Value], gc=False):
    sequence: int
    id: str
    cell_id: str
    turn_id: str | None
    event_type: str
    payload: Value
    created_at: Time
    parent_sequence: int | None


class Event(EventFields[str, Raw]):
    pass


class TurnCall(Struct):
    id: str | None
    name: str
    arguments: str


class TurnResult(Struct):
    id: str | None
    name: str | None
    text: str
    failed: bool


class TurnAttachment(Struct):
    kind: str
    media_type: str | None
    name: str | None


class Turn(Struct):
    """What an event says, whichever framework stored it."""

    sequence: int
    event_id: str
    role: Role
    name: str | None
    text: str
    reasoning: str
    calls: list[TurnCall]
    results: list[TurnResult]
    attachments: list[TurnAttachment]


class TurnPage(Struct):
    turns: list[Turn]
    has_more: bool
    caller_id: str | UnsetType | None = UNSET


class MessageFields(Struct, Generic[Time, Value]):
    id: str
    role: str
    content: Value
    created_at: Time
    sequence: int
    name: str | None = None
    tool_call_id: str | None = None


class Message(MessageFields[str, Raw], omit_defaults=True):
    pass


class CheckpointFields(Struct, Generic[Time]):
    id: str
    cell_id: str
    sequence: int
    label: str
    created_at: Time


class Checkpoint(CheckpointFields[str]):
    pass


class Branch(Struct):
    id: str
    head_sequence: int
    active: bool


class CellResult(Struct):
    cell: Cell


class ChangeFields(Struct, Generic[Value]):
    cell_id: str
    deleted: bool
    cell: Value | None


class Change(ChangeFields[Cell]):
    pass


class ChangePage(Struct):
    changes: list[Change]
    cursor: str


class HitFields(Struct, Generic[Time]):
    cell_id: str
    sequence: int
    snippet: str
    event_type: str
    role: Role
    created_at: Time


class Hit(HitFields[str]):
    """An event that a search found. The snippet is plain text, and the role is that of the event's turn."""


class HitPage(Struct):
    hits: list[Hit]
    next_cursor: str | None
    # Cells that could not be read, and may have hits too. Left out if there are none.
    unread_cells: list[str] = []


class CellHitPage(Struct):
    hits: list[Hit]
    has_more: bool


class CellPage(Struct):
    cells: list[Cell]
    next_cursor: str | None


class EventResult(Struct):
    event: Event


class EventsResult(Struct):
    events: list[Event]


class EventPage(Struct):
    events: list[Event]
    has_more: bool
    caller_id: str | UnsetType | None = UNSET


class MessagesResult(Struct):
    messages: list[Message]


class ContextResult(Struct):
    messages: list[Raw]
    system: str | list[Raw] | UnsetType = UNSET


class KvResult(Struct):
    kv: dict[str, Raw]


class KvValue(Struct):
    key: str
    value: Raw
    version: int


class KvWritten(Struct):
    status: Literal["ok"]
    version: int


class CheckpointResult(Struct):
    checkpoint: Checkpoint


class CheckpointsResult(Struct):
    checkpoints: list[Checkpoint]


class Restored(Struct):
    status: Literal["restored"]
    target_sequence: int
    undo_checkpoint_id: str


class BranchesResult(Struct):
    branches: list[Branch]


class LockFields(Struct, Generic[Time]):
    token: str
    holder: str | None
    expires_at: Time


class Lock(LockFields[str]):
    pass


class LockResult(Struct):
    lock: Lock


class HolderFields(Struct, Generic[Time]):
    """A lock as others see it. `queue` is the one that its cell was taken from, if any."""

    holder: str | None
    expires_at: Time
    queue: str | None


class Holder(HolderFields[str]):
    pass


class HolderResult(Struct):
    lock: Holder | None


class TakenFields(Struct, Generic[Value]):
    cell_id: str
    lock: Value
    attempt: int


class Taken(TakenFields[Lock]):
    pass


class WakeFields(Struct, Generic[Time]):
    id: str
    queue: str
    at: Time


class Wake(WakeFields[str]):
    pass


class WakeResult(Struct):
    wake: Wake


class ListedWake(Wake):
    state: WakeState
    attempts: int


class WakesResult(Struct):
    wakes: list[ListedWake]


class Queue(Struct):
    """Each of its cells counts once: as running, or else as due, failed or scheduled, in that order."""

    queue: str
    due: int = 0
    scheduled: int = 0
    running: int = 0
    failed: int = 0
    oldest_wait_seconds: float = 0


class QueueDetail(Queue):
    failed_cells: list[str] = []


class QueuePage(Struct):
    queues: list[Queue]
    has_more: bool


class Redacted(Struct):
    """`forks` has a fork in the trash only if no later cell has taken its id. `trashed_forks` has all."""

    forks: list[str]
    trashed_forks: list[TrashedFork]


class Done(Struct):
    status: str


class Queued(Struct):
    status: Literal["queued"]
    idempotency_key: str


class IssuedToken(Struct):
    token: str
    expires_at: str


class ExportResult(Struct):
    export: dict[str, Any]


class StagedPart(Struct):
    part: str
