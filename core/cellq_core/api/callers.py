"""Deleting all that a workspace holds of one end user."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from cellq_core import limits
from cellq_core.api.base import Asked, Read, Steps, Write, check_filter, declare
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.documents import KIND
from cellq_core.api.erasures import record_caller
from cellq_core.api.listing import CellFilter, all_of, forks_of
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
    # Whether to erase their items from the stores in the cell's trash too.
    trashed_stores: bool = False


class Life(Struct, array_like=True):
    """One of the cells that have had an id."""

    cell_id: str
    born_ms: int
    deleted_ms: int | None


_LIVES = msgspec.json.Decoder(list[Life])


class ReadLives(Read, tag="read_lives"):
    """Answers a `Life` for each of the id's cells, live or in the trash, that is the caller's."""

    caller_id: str


class GiveCaller(Write, tag="give_caller"):
    """Gives the caller those of the id's cells that have no owner, and descend from one of `lives`.

    Answers whether there were any.
    """

    caller_id: str
    lives: list[Life]


class _Found(Struct, frozen=True):
    """A cell in a listing, live or in the trash."""

    id: str
    caller_id: str | None
    deleted_at: str | None = None


async def _everywhere(asked: Asked, wanted: CellFilter) -> list[_Found]:
    """The trash is listed twice, so that no cell is missed by going into it, or out of it, meanwhile."""
    where = asked.sender, asked.workspace, wanted, _Found
    found = [each for deleted in (True, False, True) for each in await all_of(*where, deleted=deleted)]
    return list(dict.fromkeys(found))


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
        deletion = _Deletion(asked, self, done.report)
        try:
            for _ in range(_MOST_PASSES):
                if not await deletion.make_pass():
                    break
            await record_caller(asked, self.caller_id, sorted(deletion.cells), key)
            result = await send(workspace, WORKSPACE_CELL, done, key)
        except (BacklogFull, OutcomeUnknown, Unavailable) as error:
            raise OutcomeUnknown(f"Some of the caller's data may be left; ask again. {error}", key) from None
        yield result


class _Deletion:
    """One run of a `DeleteCaller`, which adds what it finds to `report`."""

    def __init__(self, asked: Asked, request: DeleteCaller, report: DeletedCaller) -> None:
        self._asked, self._caller_id, self._now, self._report = asked, request.caller_id, request.now, report
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # The ids of the caller's cells, with those that were in the trash already.
        self.cells: set[str] = set()

    async def make_pass(self) -> bool:
        """Returns whether it found anything."""
        report = self._report
        before = len(report.cells), report.store_items, report.memories
        theirs = await self._own_cells()
        self.cells.update(each.id for each in theirs)
        # The id of a cell in the trash may be another user's by now, and so may the summary under it.
        sessions, most = [each.id for each in theirs if not each.deleted_at], limits.BATCH_EVENTS
        parts = [sessions[at : at + most] for at in range(0, len(sessions) or 1, most)]
        # Memories go first: once the cells have gone, nothing says which summaries were theirs.
        listed = await self._send(DIRECTORY, ListBranches(with_reserved=True))
        branches = [branch_cell(each.id) for each in msgspec.json.decode(listed, type=list[MemoryBranch])]
        await asyncio.gather(*(self._forget(branch, part) for branch in branches for part in parts))
        stores = await _everywhere(self._asked, CellFilter(KIND))
        targets = dict.fromkeys(each.id for each in (*theirs, *stores))
        await asyncio.gather(*(self._forget(cell, []) for cell in targets))
        return before != (len(report.cells), report.store_items, report.memories)

    async def _own_cells(self) -> list[_Found]:
        """Forks get their owner before anything goes, so a call that is cut short finds them again."""
        while True:
            theirs = await _everywhere(self._asked, CellFilter("*", caller_id=self._caller_id))
            filters = forks_of(sorted({each.id for each in theirs}))
            if not any([await self._give_forks(wanted) for wanted in filters]):
                return theirs

    async def _give_forks(self, wanted: CellFilter) -> bool:
        """Returns whether any got the caller."""
        if not (forks := {each.id for each in await _everywhere(self._asked, wanted) if not each.caller_id}):
            return False
        read = (self._send(parent, ReadLives(self._caller_id)) for parent in wanted.descends_from)
        lives = [life for answer in await asyncio.gather(*read) for life in _LIVES.decode(answer)]
        give = GiveCaller(self._caller_id, lives)
        return b"true" in await asyncio.gather(*(self._send(fork, give) for fork in forks))

    async def _forget(self, cell: str, sessions: list[str]) -> None:
        op = ForgetCaller(self._caller_id, self._now, sessions, trashed_stores=True)
        with suppress(BranchNotFound):
            found = msgspec.json.decode(await self._send(cell, op), type=DeletedCaller)
            self._report.cells += found.cells
            self._report.store_items += found.store_items
            self._report.memories += found.memories

    async def _send(self, cell: str, op: Read | Write) -> bytes:
        async with self._turns:
            return await self._asked.sender.send(self._asked.workspace, cell, op)
