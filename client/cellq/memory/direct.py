"""What the gateway's memory routes do, for a client that goes straight onto Redis."""

from collections.abc import Awaitable, Callable

import msgspec

from cellq.transports.call import Direct
from cellq_core.api.base import Asked, Read, Write
from cellq_core.api.memory.commands import (
    Begin,
    EditMemory,
    ReadTransactionTime,
    Remember,
    SearchMemories,
    Stage,
)
from cellq_core.embedding.by_worker import ByWorker
from cellq_core.memory.branches import Branches
from cellq_core.memory.searching import add_meaning
from cellq_core.redis.sender import Sender
from cellq_core.settings import TransactionSettings


async def _transaction_ms(asked: Asked) -> int:
    """The client's own setting, as a gateway would use its own; without one, the workers'."""
    own = TransactionSettings()
    return own.transaction_ms if own.model_fields_set else int(await asked.ask_owner(ReadTransactionTime()))


def on_branch(branch: str, op: Write | Read, *, semantic: bool = False) -> Direct:
    async def run(sender: Sender, workspace: str, key: str | None) -> bytes:
        cell, model = await Branches(sender, workspace).cell(branch), ByWorker(sender, workspace)
        if isinstance(op, Remember | Stage):
            op.memory.embedding = await model.embed_if_prompt(op.memory.content)
        elif isinstance(op, EditMemory):
            op.embedding = await model.embed_if_prompt(op.content)
        elif isinstance(op, Begin):
            op.idle_ms = await _transaction_ms(Asked(sender, workspace, cell, None))
        elif isinstance(op, SearchMemories) and semantic:
            await add_meaning(op, model, sender, workspace, cell)
        return await sender.send(workspace, cell, op, key)

    return run


def on_branches(work: Callable[[Branches, str | None], Awaitable[object]]) -> Direct:
    async def run(sender: Sender, workspace: str, key: str | None) -> bytes:
        result = await work(Branches(sender, workspace), key)
        return result if isinstance(result, bytes) else msgspec.json.encode(result)

    return run
