"""The JSON that commands answer with. A worker writes it; gateway and client pass it on or read it.

`Raw` fields hold a user's JSON exactly as it was sent.
"""

from typing import Literal

from msgspec import Raw, Struct

Outcome = Literal["open", "success", "failure", "aborted"]


class ForkOrigin(Struct):
    cell_id: str
    sequence: int


class Cell(Struct):
    id: str
    name: str
    status: Literal["active", "terminated"]
    event_sequence: int
    created_at: str
    updated_at: str
    metadata: Raw
    kind: str
    caller_id: str | None
    outcome: Outcome
    summary: str | None
    ended_at: str | None
    expires_at: str | None
    compaction_boundary: int | None
    forked_from: ForkOrigin | None
    size_bytes: int


class Event(Struct, gc=False):
    sequence: int
    id: str
    cell_id: str
    turn_id: str | None
    event_type: str
    payload: Raw
    created_at: str
    parent_sequence: int | None


class Message(Struct, omit_defaults=True):
    id: str
    role: str
    content: Raw
    created_at: str
    name: str | None = None
    tool_call_id: str | None = None


class Checkpoint(Struct):
    id: str
    cell_id: str
    sequence: int
    label: str
    created_at: str


class Branch(Struct):
    id: str
    head_sequence: int
    active: bool


class CellResult(Struct):
    cell: Cell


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


class MessagesResult(Struct):
    messages: list[Message]


class ContextResult(Struct):
    messages: list[Raw]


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


class BranchesResult(Struct):
    branches: list[Branch]


class Redacted(Struct):
    forks: list[str]


class Done(Struct):
    status: str
