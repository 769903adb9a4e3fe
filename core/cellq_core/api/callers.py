"""Deleting all that a workspace holds of one end user."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from cellq_core import limits
from cellq_core.api.base import Asked, Steps, Write, check_filter, declare
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.documents import KIND
from cellq_core.api.listing import CellFilter, ListCells, each_id
from cellq_core.api.memory.directory import ListBranches
from cellq_core.api.memory.errors import BranchNotFound
from cellq_core.api.memory.names import DIRECTORY, branch_cell
from cellq_core.api.memory.shapes import MemoryBranch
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

        async def ids(wanted: CellFilter, *, deleted: bool = False) -> list[str]:
            request = ListCells(wanted, 0, order="deleted" if deleted else "created")
            return [each async for page in each_id(sender, workspace, request) for each in page]

        async def forget(cell: str, sessions: list[str]) -> None:
            async with turns:
                with suppress(BranchNotFound):
                    answer = await sender.send(
                        workspace, cell, ForgetCaller(self.caller_id, self.now, sessions)
                    )
                    found = msgspec.json.decode(answer, type=DeletedCaller)
                    report.cells += found.cells
                    report.store_items += found.store_items
                    report.memories += found.memories

        theirs = CellFilter("*", caller_id=self.caller_id)
        cells, trashed = await ids(theirs), await ids(theirs, deleted=True)
        sessions, most = [*dict.fromkeys((*cells, *trashed))], limits.BATCH_EVENTS
        parts = [sessions[at : at + most] for at in range(0, len(sessions) or 1, most)]
        # Memories go first: once the cells have gone, nothing says which summaries were theirs.
        listed = await sender.send(workspace, DIRECTORY, ListBranches())
        branches = [branch_cell(each.id) for each in msgspec.json.decode(listed, type=list[MemoryBranch])]
        await asyncio.gather(*(forget(branch, part) for branch in branches for part in parts))
        targets = dict.fromkeys((*(sessions if self.now else cells), *await ids(CellFilter(KIND))))
        await asyncio.gather(*(forget(cell, []) for cell in targets))
        return before != (len(report.cells), report.store_items, report.memories)
