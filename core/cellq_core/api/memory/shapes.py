"""The JSON that memory commands and routes answer with. Some ids have two names, as clients differ."""

from typing import Generic, Literal

from msgspec import Raw, Struct

from cellq_core.api.shapes import Time, Value

# Whether a memory can be found by its meaning: it has vectors, will get them, or the model will not take it.
IndexState = Literal["indexed", "waiting", "refused"]


class MemoryFields(Struct, Generic[Time, Value]):
    id: str
    content: str
    memory_type: str
    tags: list[str]
    metadata: Value
    agent_id: str | None
    session_id: str | None
    created_at: Time
    updated_at: Time
    index_state: IndexState
    caller_id: str | None
    occurred_at: Time | None
    expires_at: Time | None
    # It changes when the content does.
    version: str


class Memory(MemoryFields[str, Raw]):
    pass


class HitMetadata(Struct):
    memory_id: str
    memory_type: str
    tags: list[str]
    metadata: Raw


class Hit(MemoryFields[str, HitMetadata]):
    score: float


class Remembered(Struct):
    memory_id: str
    id: str
    # Whether it has its vectors yet. Its words are always indexed.
    indexed: bool


class Updated(Struct):
    updated: bool
    memory_id: str


class Deleted(Struct):
    deleted: int


class Begun(Struct):
    tx_id: str


class Staged(Struct):
    staged: bool
    memory_id: str


class Committed(Struct):
    committed: bool


class RolledBack(Struct):
    rolled_back: bool


class MemoryBranch(Struct):
    id: str
    branch_id: str
    name: str
    # The trunk has neither.
    parent_id: str | None = None
    created_at: str | None = None


class DiffStats(Struct):
    added: int
    removed: int
    modified: int
    unchanged: int
    total_entities: int


class EntityDiff(Struct):
    id: str
    kind: Literal["added", "removed", "modified"]
    # What a merge with no strategy would do to the target's.
    merge: Literal["add", "update", "delete", "keep", "conflict"] = "keep"


class Diff(Struct):
    stats: DiffStats
    divergence_score: float
    entity_diffs: list[EntityDiff]


class MergeConflict(Struct):
    """A memory that both sides changed, and what each did to it."""

    id: str
    branch: Literal["modified", "deleted"]
    target: Literal["modified", "deleted"]


class Merged(Struct):
    """`conflicts` are those left open; a strategy that settles them lists them in `resolved`."""

    success: bool
    applied: int
    skipped: int
    conflicts: list[MergeConflict]
    resolved: list[MergeConflict]
    duration_ms: int = 0


class Synced(Struct):
    pushed: int
    pulled: int
    conflicts: int
    duration_ms: int


class MemorySession(Struct):
    id: str
    session_id: str
    agent_id: str
    role: str
    scopes: list[str]
    token: str
    expires_at: str


class Unembedded(Struct, array_like=True):
    id: str
    # The revision that was read. Vectors for an older one are not kept.
    stamp: int
    content: str


class Backlog(Struct):
    """`space` is the one that the branch wants, or empty if it has never had a vector."""

    space: str
    memories: list[Unembedded]
