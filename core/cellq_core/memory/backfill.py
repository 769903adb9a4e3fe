"""Giving vectors to memories that were stored without them, or with another model's."""

import logging

import msgspec

from cellq_core.api.memory.commands import Embedding, ReadBacklog, StoreVectors
from cellq_core.api.memory.shapes import Backlog
from cellq_core.embedding.embedder import Embeds
from cellq_core.errors import Unavailable
from cellq_core.redis.sender import Sender

log = logging.getLogger(__name__)

_BACKLOG = msgspec.json.Decoder(Backlog)


async def read_backlog(sender: Sender, workspace: str, cell: str, read: ReadBacklog) -> Backlog:
    return _BACKLOG.decode(await sender.send(workspace, cell, read))


async def embed_backlog(embedder: Embeds, backlog: Backlog, space: str, seconds: float) -> StoreVectors:
    """The command that settles one batch. A memory that the model broke on is left out, and waits on."""
    results = await embedder.embed_each([memory.content for memory in backlog.memories], seconds)
    write = StoreVectors(space)
    for memory, result in zip(backlog.memories, results, strict=True):
        if isinstance(result, Embedding):
            if result.space != space:
                raise Unavailable("The embedding model changed while it was in use.")
            write.vectors.append((memory.id, memory.stamp, result))
            continue
        details = {"memory": memory.id, "cause": str(result), "for_good": result.for_good}
        log.warning("a memory got no vectors, and is found by its words only", extra=details)
        if result.for_good:
            write.refused.append((memory.id, memory.stamp))
    return write
