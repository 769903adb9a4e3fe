"""Routes that stage memories and commit them together."""

from uuid import uuid4

from cellq_core.api.memory.commands import Begin, CommitStaged, Rollback, Stage
from cellq_core.api.memory.shapes import Begun, Committed, RolledBack, Staged
from cellq_gateway.call import Call
from cellq_gateway.routes.memory.api import OnBranch, enter, session_route
from cellq_gateway.routes.memory.memories import MemoryBody, new_memory


@session_route("POST", "/tx", "memory:write", answers=Begun)
async def begin_transaction(call: Call, query: OnBranch) -> bytes:
    """Begin a transaction. Its other calls name the same branch."""
    await enter(call, query)
    idle_ms = call.gateway.settings.transaction_ms
    return await call.write(Begin(idle_ms, transaction=str(uuid4()), agent_id=call.checked.agent_id))


@session_route("POST", "/tx/{tx_id}/memories", "memory:write", answers=Staged)
async def stage_memory(call: Call, query: OnBranch, body: MemoryBody) -> bytes:
    """Stage a memory, which nobody sees until the commit."""
    memory = await new_memory(call, query, body)
    return await call.write(Stage(memory, transaction=call.params["tx_id"], agent_id=call.checked.agent_id))


@session_route("POST", "/tx/{tx_id}/memories/typed", "memory:write", answers=Staged)
async def stage_typed_memory(call: Call, query: OnBranch, body: MemoryBody) -> bytes:
    """Stage a memory, as the path without `/typed` does."""
    return await stage_memory(call, query, body)


@session_route("POST", "/tx/{tx_id}/commit", "memory:write", answers=Committed)
async def commit_transaction(call: Call, query: OnBranch) -> bytes:
    """Store all of the staged memories at once."""
    await enter(call, query)
    return await call.write(CommitStaged.of(call.params["tx_id"], call.checked.agent_id))


@session_route("POST", "/tx/{tx_id}/rollback", "memory:write", answers=RolledBack)
async def roll_back_transaction(call: Call, query: OnBranch) -> bytes:
    """Erase the staged memories."""
    await enter(call, query)
    return await call.write(Rollback(transaction=call.params["tx_id"], agent_id=call.checked.agent_id))
