"""What a search by meaning needs first, from the gateway and the direct client alike."""

import asyncio
from contextlib import suppress

from cellq_core.api.memory.commands import ReadBacklog, SearchMemories, StoreVectors
from cellq_core.embedding.embedder import Embeds
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.memory import backfill
from cellq_core.redis.sender import Sender


async def add_meaning(
    search: SearchMemories, model: Embeds, sender: Sender, workspace: str, cell: str
) -> None:
    """Embed the query; and a few memories that are waiting, so that it sees them. Many are a job's."""
    if not search.text.strip():
        return
    search.embedding, search.ranks = await model.embed_query(search.text, sender.request_seconds)
    space = search.embedding.space
    backlog = await backfill.read_backlog(sender, workspace, cell, ReadBacklog(space, all_or_none=True))
    write, seconds = StoreVectors(space), sender.request_seconds / 2
    # The search has its query's vector, so it goes on whatever becomes of these.
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(seconds):
            write = await backfill.embed_backlog(model, backlog, space, seconds)
    if write.vectors or write.refused or backlog.space not in ("", space):
        # A full log stops writes, and is no reason to stop a search.
        with suppress(BacklogFull, OutcomeUnknown):
            await sender.send(workspace, cell, write)
