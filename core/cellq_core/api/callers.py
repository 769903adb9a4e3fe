"""Deleting all that a workspace holds of one end user."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct

from cellq_core import limits
from cellq_core.api.base import Asked, Steps, Write, check_filter, declare
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.documents import KIND
from cellq_core.api.listing import CellFilter, all_of, forks_of
from cellq_core.api.memory.directory import ListBranches
from cellq_core.api.memory.errors import BranchNotFound
from cellq_core.api.memory.names import DIRECTORY, branch_cell
from cellq_core.api.memory.shapes import MemoryBranch
from cellq_core.api.shapes import ForkOrigin
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.identity import WORKSPACE_CELL, check_key, new_key

_AT_ONCE = 32
# A fork or a merge may copy what a pass has not reached to where it has been.
_MOST_PASSES = 4


class DeletedCaller(Struct):
    """A memory counts once for each branch that had it."""

    cells: list[str] = []
    store_items: int = 0
    memories: int = 0


class ForgetCaller(Write, tag="forget_caller"):
    """Deletes the cell if it is the caller's, and what it holds of theirs. Answers `DeletedCaller`."""

    audit = "forget_caller"
    caller_id: str
    now: bool = False
    # For a branch of memories: the caller's cells, whose summaries may be there under no name.
    sessions: list[str] = []
    # Whether to erase their items from the stores in the cell's trash too.
    trashed_stores: bool = False


class GiveCaller(Write, tag="give_caller"):
    """Gives the cell that was created at that time an owner, unless it has one. Answers `Done`.

    That cell may be in the trash.
    """

    caller_id: str
    created_at: str


class _Found(Struct):
    """A cell in a listing, live or in the trash."""

    id: str
    caller_id: str | None
    created_at: str
    forked_from: ForkOrigin | None
    deleted_at: datetime | None = None

    def was_live_at(self, time: str) -> bool:
        moment = datetime.fromisoformat(time.upper())
        return datetime.fromisoformat(self.created_at.upper()) <= moment <= (self.deleted_at or moment)


async def _everywhere(asked: Asked, wanted: CellFilter) -> list[_Found]:
    """The trash is listed twice, so that no cell is missed by going into it, or out of it, meanwhile."""
    where = asked.sender, asked.workspace, wanted, _Found
    found = [each for deleted in (True, False, True) for each in await all_of(*where, deleted=deleted)]
    return list({(each.id, each.deleted_at): each for each in found}.values())


async def _unowned_forks(asked: Asked, parents: list[_Found]) -> list[_Found]:
    """Ids are used again, so a fork is a cell's only if it was made in that cell's life."""
    lives: dict[str, list[_Found]] = {}
    for parent in parents:
        lives.setdefault(parent.id, []).append(parent)
    return [
        fork
        for wanted in forks_of(list(lives))
        for fork in await _everywhere(asked, wanted)
        if fork.forked_from and not fork.caller_id
        if any(each.was_live_at(fork.created_at) for each in lives.get(fork.forked_from.cell_id, ()))
    ]


class CallerForgotten(Write, tag="caller_forgotten"):
    """Answers `report`, and so leaves a receipt for a repeat."""

    request_digest: bytes
    report: DeletedCaller

    def request(self) -> object:
        return "caller_forgotten", self.request_digest


@declare("delete_caller", "DELETE", "/api/v1/callers/{caller_id}", DeletedCaller, slow=True)
class DeleteCaller(Steps):
    """Delete an end user's cells of every kind, store items, and memories on every branch."""

    caller_id: str
    now: bool = False

    def check(self) -> None:
        check_filter("caller_id", self.caller_id)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        key = new_key() if asked.key is None else check_key(asked.key)
        done = CallerForgotten(ForgetCaller(self.caller_id, self.now).fingerprint(), DeletedCaller())
        send, workspace = asked.sender.send, asked.workspace
        if result := await send(workspace, WORKSPACE_CELL, FindReceipt(key, done.fingerprint())):
            yield result
            return
        try:
            for _ in range(_MOST_PASSES):
                if not await self._pass(asked, done.report):
                    break
            result = await send(workspace, WORKSPACE_CELL, done, key)
        except (BacklogFull, OutcomeUnknown, Unavailable) as error:
            raise OutcomeUnknown(f"Some of the caller's data may be left; ask again. {error}", key) from None
        yield result

    async def _pass(self, asked: Asked, report: DeletedCaller) -> bool:
        """Returns whether it found anything."""
        sender, workspace, turns = asked.sender, asked.workspace, asyncio.Semaphore(_AT_ONCE)
        before = len(report.cells), report.store_items, report.memories

        async def give(fork: _Found) -> None:
            async with turns:
                await sender.send(workspace, fork.id, GiveCaller(self.caller_id, fork.created_at))

        async def forget(cell: str, sessions: list[str]) -> None:
            async with turns:
                with suppress(BranchNotFound):
                    op = ForgetCaller(self.caller_id, self.now, sessions, trashed_stores=True)
                    found = msgspec.json.decode(await sender.send(workspace, cell, op), type=DeletedCaller)
                    report.cells += found.cells
                    report.store_items += found.store_items
                    report.memories += found.memories

        theirs = parents = await _everywhere(asked, CellFilter("*", caller_id=self.caller_id))
        # Forks get their owner before anything goes, so a call that is cut short finds them again.
        while parents := await _unowned_forks(asked, parents):
            await asyncio.gather(*map(give, parents))
            theirs = [*theirs, *parents]
        # The id of a cell in the trash may be another user's by now, and so may the summary under it.
        sessions, most = [each.id for each in theirs if not each.deleted_at], limits.BATCH_EVENTS
        parts = [sessions[at : at + most] for at in range(0, len(sessions) or 1, most)]
        # Memories go first: once the cells have gone, nothing says which summaries were theirs.
        listed = await sender.send(workspace, DIRECTORY, ListBranches(with_reserved=True))
        branches = [branch_cell(each.id) for each in msgspec.json.decode(listed, type=list[MemoryBranch])]
        await asyncio.gather(*(forget(branch, part) for branch in branches for part in parts))
        targets = dict.fromkeys(each.id for each in (*theirs, *await _everywhere(asked, CellFilter(KIND))))
        await asyncio.gather(*(forget(cell, []) for cell in targets))
        return before != (len(report.cells), report.store_items, report.memories)
