"""The chores of memory cells: embedding, finding owners, and clearing away what has had its time."""

from contextlib import suppress
from functools import cache

import msgspec

from cellq_core.api.cells import GetCell
from cellq_core.api.memory.commands import DropAbandoned, ExpireMemories, GiveOwners, ReadBacklog, ReadUnknown
from cellq_core.api.memory.shapes import Deleted
from cellq_core.api.shapes import CellResult
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import CellNotFound, Unavailable
from cellq_core.json import jsontext
from cellq_core.memory import backfill
from cellq_core.memory.branches import Branches
from cellq_core.redis.sender import Sender
from cellq_worker.jobs.chores import MODELS, chore

_MODEL_SECONDS = 120
_CELL = msgspec.json.Decoder(CellResult)


@cache
def _embedder() -> Embedder:
    return Embedder(ModelSettings())


@chore("embed", MODELS)
async def embed(sender: Sender, workspace: str, cell: str) -> None:
    space = (await _embedder().sample(_MODEL_SECONDS)).space
    # Memories that the model broke on stay at the head of the backlog, for the next time that the chore runs.
    passed_over = 0
    while True:
        backlog = await backfill.read_backlog(sender, workspace, cell, ReadBacklog(space, offset=passed_over))
        if backlog.space not in ("", space):
            # Going on would undo the gateways' work, as they would this job's, without end.
            raise Unavailable("Jobs and gateways have different embedding models; give both the same.")
        if not backlog.memories:
            return
        write = await backfill.embed_backlog(_embedder(), backlog, space, _MODEL_SECONDS)
        passed_over += len(backlog.memories) - len(write.vectors) - len(write.refused)
        if write.vectors or write.refused:
            await sender.send(workspace, cell, write)


@chore("abandon")
async def drop_abandoned_transactions(sender: Sender, workspace: str, cell: str) -> None:
    await sender.send(workspace, cell, DropAbandoned())


@chore("collect")
async def collect_branches(sender: Sender, workspace: str, cell: str) -> None:
    await Branches(sender, workspace).collect()


@chore("expire_memories")
async def expire_memories(sender: Sender, workspace: str, cell: str) -> None:
    while msgspec.json.decode(await sender.send(workspace, cell, ExpireMemories()), type=Deleted).deleted:
        pass


@chore("give_owners")
async def give_owners(sender: Sender, workspace: str, cell: str) -> None:
    """A summary whose cell has gone stays unknown, and so out of every caller's sight."""
    after = ""
    while True:
        sessions = msgspec.json.decode(await sender.send(workspace, cell, ReadUnknown(after)), type=list[str])
        callers = {}
        for session in sessions:
            with suppress(CellNotFound):
                shown = jsontext.decode(_CELL, await sender.send(workspace, session, GetCell()))
                callers[session] = shown.cell.caller_id or None
        await sender.send(workspace, cell, GiveOwners(callers, is_last=not sessions))
        if not sessions:
            return
        after = sessions[-1]
