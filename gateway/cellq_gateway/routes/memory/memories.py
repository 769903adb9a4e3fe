"""Routes that write, read and search memories."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from uuid import uuid4

from msgspec import Struct

from cellq_core.api.forms import MayBeEmpty, Metadata
from cellq_core.api.memory import names
from cellq_core.api.memory.commands import (
    DEFAULT_TYPE,
    DeleteMemory,
    EditMemory,
    Filter,
    GetMemory,
    ListMemories,
    NewMemory,
    ReadBacklog,
    Remember,
    SearchMemories,
    StoreVectors,
    check_content,
    check_memory_id,
)
from cellq_core.api.memory.shapes import Hit, Memory, Remembered, Updated
from cellq_core.embedding.embedder import Embedder, required
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.memory import backfill
from cellq_gateway.call import Call
from cellq_gateway.routes.memory.api import OnBranch, either, enter, session_route

_MEMORY = "/memories/{memory_id}"


class MemoryBody(Struct):
    content: str
    type: str | None = None
    # Axonio's command line spells `type` so.
    memory_type: str | None = None
    tags: list[str] | None = None
    metadata: Metadata = b"{}"
    session_id: str | None = None


class ContentBody(Struct):
    content: str


class FilterQuery(OnBranch, kw_only=True):
    type: str | None = None
    tag: list[str] = []
    session_id: str | None = None
    agent_id: str | None = None

    def filter(self) -> Filter:
        agent_id = names.agent_id(self.agent_id) if self.agent_id else None
        return Filter(self.type, self.tag or None, self.session_id, agent_id)


class MemoriesQuery(FilterQuery):
    limit: int = 0
    offset: int = 0


class SearchQuery(FilterQuery):
    q: MayBeEmpty
    top_k: int = 10
    semantic: bool = False


async def new_memory(call: Call, query: OnBranch, body: MemoryBody) -> NewMemory:
    """Enter the branch, and make the body a memory, with its vectors if they come promptly."""
    memory = NewMemory(
        str(uuid4()),
        body.content,
        either(type=body.type, memory_type=body.memory_type) or DEFAULT_TYPE,
        body.tags or [],
        body.metadata,
        call.checked.agent_id,
        body.session_id or None,
    )
    memory.check()
    await enter(call, query)
    memory.embedding = await call.gateway.state(Embedder).embed_if_prompt(memory.content)
    return memory


async def _catch_up(call: Call, space: str) -> None:
    """Embed a few memories that are waiting, so that this search sees them. Many are left to the job."""
    sender = call.gateway.sender
    backlog = await backfill.read_backlog(
        sender, call.workspace, call.cell, ReadBacklog(space, all_or_none=True)
    )
    write, seconds = StoreVectors(space), sender.request_seconds / 2
    # The search has its query's vector, so it goes on whatever becomes of these.
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(seconds):
            write = await backfill.embed_backlog(call.gateway.state(Embedder), backlog, space, seconds)
    if write.vectors or write.refused or backlog.space not in ("", space):
        # A full log stops writes, and is no reason to stop a search.
        with suppress(BacklogFull, OutcomeUnknown):
            await sender.send(call.workspace, call.cell, write)


@session_route("POST", "/memories", "memory:write", answers=Remembered)
async def remember(call: Call, query: OnBranch, body: MemoryBody) -> bytes:
    """Store a memory."""
    return await call.write(Remember(await new_memory(call, query, body)))


@session_route("GET", "/memories", "memory:read", answers=list[Memory])
async def list_memories(call: Call, query: MemoriesQuery) -> AsyncIterator[bytes]:
    """List memories, newest first; without `limit`, all of them."""
    await enter(call, query)
    return call.read_pieces(ListMemories(query.filter(), query.limit or None, query.offset))


@session_route("GET", "/memories/search", "memory:read", answers=list[Hit])
async def search_memories(call: Call, query: SearchQuery) -> AsyncIterator[bytes]:
    """Search by keywords, or with `semantic` by meaning and keywords together."""
    search = SearchMemories(query.q, query.top_k, query.filter())
    search.check()
    await enter(call, query)
    if query.semantic and query.q.strip():
        embedder = call.gateway.state(Embedder)
        [result] = await embedder.embed_each([query.q], call.gateway.settings.request_seconds, query=True)
        search.embedding = required(result, "this query")
        await _catch_up(call, search.embedding.space)
    return call.read_pieces(search)


@session_route("GET", _MEMORY, "memory:read", answers=Memory)
async def get_memory(call: Call, query: OnBranch) -> bytes:
    """Read a memory."""
    await enter(call, query)
    return await call.read(GetMemory(check_memory_id(call.params["memory_id"])))


@session_route("PATCH", _MEMORY, "memory:write", answers=Updated)
async def edit_memory(call: Call, query: OnBranch, body: ContentBody) -> bytes:
    """Replace a memory's content, and erase the old one."""
    edit = EditMemory(check_memory_id(call.params["memory_id"]), check_content(body.content))
    await enter(call, query)
    edit.embedding = await call.gateway.state(Embedder).embed_if_prompt(edit.content)
    return await call.write(edit)


@session_route("DELETE", _MEMORY, "memory:write", status=204)
async def delete_memory(call: Call, query: OnBranch) -> bytes:
    """Erase a memory from the branch."""
    await enter(call, query)
    return await call.write(DeleteMemory(check_memory_id(call.params["memory_id"])))
