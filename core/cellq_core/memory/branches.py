"""Work on memory branches that takes several commands, each of which is safe to send again."""

import asyncio
from contextlib import suppress
from time import monotonic
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from cellq_core.api import seeds
from cellq_core.api.cells import Backup, Delete
from cellq_core.api.memory.commands import (
    CountMemories,
    ForkBranch,
    MergeBranch,
    PlantTrunk,
    ReadBranchSeed,
    ReadFingerprints,
    ReadPasts,
    Strategy,
)
from cellq_core.api.memory.directory import (
    CollectBranches,
    FindBranch,
    ListBranches,
    PublishBranch,
    ReserveBranch,
    RetireBranch,
)
from cellq_core.api.memory.names import DIRECTORY, TRUNK, TRUNK_ID, TRUNK_NAME, branch_cell, is_uuid
from cellq_core.api.memory.shapes import Diff, DiffStats, EntityDiff, MemoryBranch, Merged, Synced
from cellq_core.api.seeds import SeededWrite
from cellq_core.errors import CellNotFound, CellqError, InvalidRequest, NotFound, OutcomeUnknown, Unavailable
from cellq_core.identity import new_key
from cellq_core.memory.revisions import Past, judge
from cellq_core.redis.sender import Sender

_BRANCH = msgspec.json.Decoder(MemoryBranch)
_FINGERPRINTS = msgspec.json.Decoder(dict[str, str])
_PASTS = msgspec.json.Decoder(list[Past])
_BACKUPS_AT_ONCE = 16
_PASTS_AT_ONCE = 2000


class Branches:
    """One workspace's branches. A `reference` is an id or a name; an empty one means the trunk."""

    def __init__(self, sender: Sender, workspace: str) -> None:
        self._sender, self._workspace = sender, workspace

    async def find(self, reference: str) -> MemoryBranch:
        if reference in ("", TRUNK_NAME, TRUNK_ID):
            return MemoryBranch(TRUNK_ID, TRUNK_ID, TRUNK_NAME)
        return _BRANCH.decode(await self._sender.send(self._workspace, DIRECTORY, FindBranch(reference)))

    async def cell(self, reference: str) -> str:
        return branch_cell((await self.find(reference)).id)

    async def all(self, *, with_reserved: bool = False) -> list[MemoryBranch]:
        listed = await self._sender.send(self._workspace, DIRECTORY, ListBranches(with_reserved))
        return msgspec.json.decode(listed, type=list[MemoryBranch])

    async def create(self, name: str, parent: str, key: str | None) -> MemoryBranch:
        key = new_key() if key is None else key
        reserve = ReserveBranch(str(uuid4()), name, parent or TRUNK_NAME)
        branch = _BRANCH.decode(await self._sender.send(self._workspace, DIRECTORY, reserve, key))
        source = branch_cell(branch.parent_id or TRUNK_ID)
        try:
            # A repeat has been given the first reservation, and its id makes these steps repeats too.
            fork = ForkBranch(source, seed=seeds.NO_SEED)
            await self._copy(source, branch_cell(branch.id), fork, branch.id)
            await self._sender.send(self._workspace, DIRECTORY, PublishBranch(branch.id), branch.id)
        except OutcomeUnknown as error:
            raise OutcomeUnknown(str(error), key) from None
        return branch

    async def delete(self, reference: str, key: str | None) -> None:
        retired = await self._sender.send(self._workspace, DIRECTORY, RetireBranch(reference), key)
        # The branch is gone for callers. If its cell cannot be deleted now, a chore does it.
        with suppress(CellqError):
            await self._delete_cells([msgspec.json.decode(retired)])

    async def collect(self) -> None:
        """Finish the deletions, and undo the creations, that their senders left half done."""
        retired = await self._sender.send(self._workspace, DIRECTORY, CollectBranches())
        await self._delete_cells(msgspec.json.decode(retired))

    async def diff(self, reference: str, target: str, caller_id: str | None) -> bytes:
        """Answers `Diff`."""
        cells = await self.cell(reference), await self.cell(target)
        sides = [
            await self._sender.send(self._workspace, cell, ReadFingerprints(caller_id)) for cell in cells
        ]
        diff = await asyncio.to_thread(_compare, *sides)
        for at in range(0, len(diff.entity_diffs), _PASTS_AT_ONCE):
            changed = diff.entity_diffs[at : at + _PASTS_AT_ONCE]
            read = ReadPasts([each.id for each in changed])
            pasts = [_PASTS.decode(await self._sender.send(self._workspace, cell, read)) for cell in cells]
            for each, verdict in zip(changed, map(judge, *pasts), strict=True):
                if verdict.winner == "source":
                    each.merge = "delete" if not verdict.theirs else "update" if verdict.ours else "add"
                elif verdict.winner is None:
                    each.merge = "conflict"
        return msgspec.json.encode(diff)

    async def merge(self, reference: str, target: str, strategy: Strategy | None, key: str | None) -> Merged:
        began = monotonic()
        # An id is not looked up, so that a repeat finds its receipt even if the source has been deleted.
        source = branch_cell(reference.lower()) if is_uuid(reference) else await self.cell(reference)
        into = await self.cell(target)
        if source == into:
            raise InvalidRequest("A branch cannot be merged into itself.")
        merged = await self._copy(source, into, MergeBranch(source, strategy, seed=seeds.NO_SEED), key)
        return replace(msgspec.json.decode(merged, type=Merged), duration_ms=_ms_since(began))

    async def back_up(self) -> Synced:
        """Wait until the bucket alone holds every branch. `pushed` counts their memories."""
        began, turns = monotonic(), asyncio.Semaphore(_BACKUPS_AT_ONCE)

        async def back_up_one(cell: str) -> int:
            async with turns:
                try:
                    count = await self._sender.send(self._workspace, cell, CountMemories())
                    await self._sender.send(self._workspace, cell, Backup())
                except NotFound:
                    return 0
                return int(count)

        cells = [DIRECTORY, *(branch_cell(branch.id) for branch in await self.all())]
        return Synced(sum(await asyncio.gather(*map(back_up_one, cells))), 0, 0, _ms_since(began))

    async def _copy(self, source: str, target: str, write: SeededWrite, key: str | None) -> bytes:
        if source == TRUNK:
            try:
                await self._sender.send(self._workspace, TRUNK, PlantTrunk())
            except OutcomeUnknown as error:
                raise Unavailable(str(error)) from None
        read = ReadBranchSeed(target=target, for_fork=isinstance(write, ForkBranch))
        return await seeds.copy(self._sender, self._workspace, source, read, write, key)

    async def _delete_cells(self, ids: list[str]) -> None:
        for branch_id in ids:
            with suppress(CellNotFound):
                await self._sender.send(self._workspace, branch_cell(branch_id), Delete())
        await self._sender.send(self._workspace, DIRECTORY, CollectBranches(ids))


def _ms_since(began: float) -> int:
    return round(1000 * (monotonic() - began))


def _compare(of_branch: bytes, of_target: bytes) -> Diff:
    branch, target = _FINGERPRINTS.decode(of_branch), _FINGERPRINTS.decode(of_target)
    added = [EntityDiff(key, "added") for key in branch if key not in target]
    removed = [EntityDiff(key, "removed") for key in target if key not in branch]
    modified = [EntityDiff(key, "modified") for key, mark in branch.items() if target.get(key, mark) != mark]
    changed, total = added + removed + modified, len(target) + len(added)
    stats = DiffStats(len(added), len(removed), len(modified), total - len(changed), total)
    return Diff(stats, len(changed) / max(total, 1), changed)
