"""Memories, as the client returns them."""

from datetime import datetime
from typing import Any

from cellq.models import reader
from cellq_core.api.memory.shapes import MemoryFields


class MemoryRecord(MemoryFields[datetime, Any]):
    pass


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
