"""Memories, as the client returns them."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from cellq.models import reader
from cellq_core.memory.shapes import IndexState


class MemoryRecord(Struct):
    id: str
    content: str
    memory_type: str
    tags: list[str]
    metadata: Any
    agent_id: str | None
    session_id: str | None
    created_at: datetime
    updated_at: datetime
    index_state: IndexState


class MemoryHit(MemoryRecord):
    """`score` runs from 0 to 1, and compares the hits of one search only."""

    score: float


_HITS = reader(list[MemoryHit])


def read_hits(result: bytes) -> list[MemoryHit]:
    hits = _HITS(result)
    for hit in hits:
        # Over HTTP a hit wraps the memory's own metadata in a description of the memory.
        hit.metadata = hit.metadata["metadata"]
    return hits
