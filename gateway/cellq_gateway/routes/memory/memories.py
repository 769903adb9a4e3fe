"""Routes that write, read and search memories."""

from collections.abc import AsyncIterator
from uuid import uuid4

from msgspec import Struct

from cellq_core.api.forms import MayBeEmpty, Members, Metadata
from cellq_core.api.listing import bound_ms
from cellq_core.api.memory import names
from cellq_core.api.memory.commands import (
    DEFAULT_TYPE,
    DeleteMemories,
    DeleteMemory,
    EditMemory,
    Filter,
    GetMemory,
    ListMemories,
    NewMemory,
    Remember,
    SearchMemories,
    check_content,
    check_memory_id,
)
from cellq_core.api.memory.shapes import Deleted, Hit, Memory, Remembered, Updated
from cellq_core.embedding.embedder import Embedder
from cellq_core.memory.searching import add_meaning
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
    caller_id: str | None = None
    occurred_at: str | None = None
    ttl_seconds: int | None = None


class ContentBody(Struct):
    content: str


class CallerQuery(OnBranch, kw_only=True):
    caller_id: str | None = None


class CorrectionQuery(CallerQuery, kw_only=True):
    expected_version: str | None = None


class FilterQuery(CallerQuery, kw_only=True):
    type: str | None = None
    tag: list[str] = []
    session_id: str | None = None
    agent_id: str | None = None
    metadata: Members = {}
    since: str | None = None
    until: str | None = None

    def filter(self) -> Filter:
        agent_id = names.agent_id(self.agent_id) if self.agent_id else None
        times = bound_ms("since", self.since), bound_ms("until", self.until)
        return Filter(
            self.type, self.tag or None, self.session_id, agent_id, self.caller_id, self.metadata, *times
        )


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
        caller_id=body.caller_id,
        occurred_ms=bound_ms("occurred_at", body.occurred_at),
        ttl_seconds=body.ttl_seconds,
    )
    memory.check()
    await enter(call, query)
    memory.embedding = await call.gateway.state(Embedder).embed_if_prompt(memory.content)
    return memory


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
    if query.semantic:
        await add_meaning(
            search, call.gateway.state(Embedder), call.gateway.sender, call.workspace, call.cell
        )
    return call.read_pieces(search)


@session_route("GET", _MEMORY, "memory:read", answers=Memory)
async def get_memory(call: Call, query: CallerQuery) -> bytes:
    """Read a memory."""
    await enter(call, query)
    return await call.read(GetMemory(check_memory_id(call.params["memory_id"]), query.caller_id))


@session_route("PATCH", _MEMORY, "memory:write", answers=Updated)
async def edit_memory(call: Call, query: CorrectionQuery, body: ContentBody) -> bytes:
    """Replace a memory's content, and erase the old one."""
    edit = EditMemory(
        check_memory_id(call.params["memory_id"]),
        check_content(body.content),
        caller_id=query.caller_id,
        expected_version=query.expected_version,
        own_only=True,
    )
    await enter(call, query)
    edit.embedding = await call.gateway.state(Embedder).embed_if_prompt(edit.content)
    return await call.write(edit)


@session_route("DELETE", _MEMORY, "memory:write", status=204)
async def delete_memory(call: Call, query: CorrectionQuery) -> bytes:
    """Erase a memory from the branch."""
    await enter(call, query)
    memory_id = check_memory_id(call.params["memory_id"])
    return await call.write(
        DeleteMemory(memory_id, query.caller_id, expected_version=query.expected_version, own_only=True)
    )


@session_route("DELETE", "/memories", "memory:write", answers=Deleted)
async def delete_memories(call: Call, query: FilterQuery) -> bytes:
    """Erase the branch's memories that fit a filter. With `caller_id` those are that caller's alone."""
    await enter(call, query)
    return await call.write(DeleteMemories(query.filter()))
