"""Routes on memory branches. Wherever one is named, its id or its name will do."""

from typing import cast, get_args

from msgspec import Struct, field

from cellq_core.api.forms import MayBeEmpty
from cellq_core.api.memory.commands import Strategy
from cellq_core.api.memory.shapes import Diff, MemoryBranch, Merged, Synced
from cellq_core.errors import InvalidRequest
from cellq_gateway.call import Call
from cellq_gateway.routes.memory.api import branches_of, either, session_route

_BRANCH = "/branches/{branch}"


class BranchBody(Struct):
    name: str
    parent: str | None = field(default=None, name="from")


class DiffQuery(Struct):
    # Axonio's clients send it empty for the trunk.
    target: MayBeEmpty = ""
    caller_id: str | None = None


class MergeBody(Struct):
    target: str | None = None
    target_id: str | None = None
    strategy: str | None = None


@session_route("POST", "/branches", "branch:write", answers=MemoryBranch)
async def create_memory_branch(call: Call, body: BranchBody) -> MemoryBranch:
    """Fork a branch, by default from the trunk."""
    return await branches_of(call).create(body.name, body.parent or "", call.idempotency_key)


@session_route("GET", "/branches", "branch:read", answers=list[MemoryBranch])
async def list_memory_branches(call: Call) -> list[MemoryBranch]:
    """List the trunk and the other branches, oldest first."""
    return await branches_of(call).all()


@session_route("GET", "/branches/by-name/{branch}", "branch:read", answers=MemoryBranch)
async def get_memory_branch_by_name(call: Call) -> MemoryBranch:
    """Describe the branch of this name."""
    return await get_memory_branch(call)


@session_route("GET", _BRANCH, "branch:read", answers=MemoryBranch)
async def get_memory_branch(call: Call) -> MemoryBranch:
    """Describe a branch, given its id or name. `/branches/trunk` is the trunk."""
    return await branches_of(call).find(call.params["branch"])


@session_route("DELETE", _BRANCH, "branch:write", status=204)
async def delete_memory_branch(call: Call) -> bytes:
    """Erase a branch. Those that were forked from it stay."""
    await branches_of(call).delete(call.params["branch"], call.idempotency_key)
    return b""


@session_route("GET", f"{_BRANCH}/diff", "branch:read", answers=Diff)
async def diff_memory_branch(call: Call, query: DiffQuery) -> bytes:
    """Compare a branch with the target, by default the trunk, and say what a merge would do."""
    return await branches_of(call).diff(call.params["branch"], query.target, query.caller_id)


@session_route("POST", f"{_BRANCH}/merge", "branch:write", answers=Merged)
async def merge_memory_branch(call: Call, body: MergeBody) -> Merged:
    """Merge a branch into the target, by default the trunk."""
    strategy = (body.strategy or "").lower() or None
    if strategy not in (None, *get_args(Strategy)):
        raise InvalidRequest(f"A merge's strategy is one of {', '.join(get_args(Strategy))}, or none.")
    target = either(target=body.target, target_id=body.target_id)
    return await branches_of(call).merge(
        call.params["branch"], target, cast(Strategy | None, strategy), call.idempotency_key
    )


@session_route("POST", "/sync", "memory:write", answers=Synced)
async def sync_memories(call: Call) -> Synced:
    """Answer once the bucket alone holds every branch. `pushed` counts their memories."""
    return await branches_of(call).back_up()
