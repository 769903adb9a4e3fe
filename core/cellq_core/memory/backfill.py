"""Giving vectors to memories that were stored without them, or with another model's."""

import msgspec

from cellq_core.commands.memory import ReadBacklog, StoreVectors
from cellq_core.embedding.embedder import Embedder
from cellq_core.memory.shapes import Backlog
from cellq_core.sender import Sender

_BACKLOG = msgspec.json.Decoder(Backlog)


async def read_backlog(sender: Sender, workspace: str, cell: str, read: ReadBacklog) -> Backlog:
    return _BACKLOG.decode(await sender.send(workspace, cell, read))


async def embed_backlog(embedder: Embedder, backlog: Backlog, space: str, seconds: float) -> StoreVectors:
    """The command that stores the vectors of one batch."""
    embeddings = await embedder.embed([memory.content for memory in backlog.memories], seconds)
    pairs = zip(backlog.memories, embeddings, strict=True)
    return StoreVectors(space, [(memory.id, memory.stamp, embedding) for memory, embedding in pairs])
