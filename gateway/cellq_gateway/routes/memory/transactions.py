"""Routes that stage memories and commit them together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from uuid import uuid4

from pydantic import Field

from cellq_core.api.memory.commands import TRANSACTION_SECONDS, Begin, CommitStaged, Rollback, Stage
from cellq_core.api.memory.shapes import Begun, Committed, RolledBack, Staged
from cellq_core.settings import EnvSettings
from cellq_gateway.call import Call
from cellq_gateway.gateway import Gateway
from cellq_gateway.routes.memory.api import OnBranch, enter, session_route
from cellq_gateway.routes.memory.memories import MemoryBody, new_memory


class TransactionSettings(EnvSettings):
    # How long a transaction may go unused before it is rolled back.
    transaction_seconds: float = Field(default=TRANSACTION_SECONDS, gt=0, le=30 * 86_400)


@asynccontextmanager
async def lifespan(gateway: Gateway) -> AsyncIterator[TransactionSettings]:
    yield TransactionSettings()


@session_route("POST", "/tx", "memory:write", answers=Begun)
async def begin_transaction(call: Call, query: OnBranch) -> bytes:
    """Begin a transaction. Its other calls name the same branch."""
    await enter(call, query)
    idle_ms = int(1000 * call.gateway.state(TransactionSettings).transaction_seconds)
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
