"""Erasing from a snapshot's cell what has since been redacted, or deleted with its caller.

`cellq_core.api.erasures` keeps the records of that. They are read from the cluster if it is still there, or
else from the latest snapshot. Other deletions are not repeated: undoing those is what a snapshot is for.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from cellq_core import cluster
from cellq_core.api.erasures import ERASURES_CELL, Erasure, Erasures, erasures_in, read_erasures
from cellq_core.api.events import ReadEvents
from cellq_core.errors import SetupError, Unavailable
from cellq_core.identity import cell_name, shard_of
from cellq_core.positions import now_ms
from cellq_core.redis import names
from cellq_core.redis.sender import Sender
from cellq_worker.cell import CellFile
from cellq_worker.cell.erasing_again import Repeated, erase_again
from cellq_worker.scratch import scratch_folder
from cellq_worker.settings import WorkerSettings
from cellq_worker.snapshots.archive import Archive, DamagedFile, cell_in
from cellq_worker.storage.opening import is_missing_folder
from cellq_worker.stored import DAMAGE, StoredShard, stored_cluster

# Takes a workspace.
_Source = Callable[[str], Awaitable[list[Erasure]]]
_UNREADABLE = *DAMAGE, DamagedFile, OSError, SetupError, Unavailable


def _read_file(file: CellFile) -> list[Erasure]:
    page = file.read(ReadEvents(limit=-1), now_ms())
    return erasures_in(page if isinstance(page, bytes) else b"".join(page))


def _read_archive(archive: Archive, files: dict[str, str], workspace: str) -> list[Erasure]:
    if (stored := files.get(cell_name(workspace, ERASURES_CELL))) is None:
        return []
    with scratch_folder() as scratch:
        with (scratch / "db").open("wb") as target:
            archive.unpack(stored, target)
        with closing(CellFile(scratch / "db", workspace, ERASURES_CELL, shared=False)) as file:
            return _read_file(file)


async def _read_bucket(shards: list[StoredShard], workspace: str) -> list[Erasure]:
    name = cell_name(workspace, ERASURES_CELL)
    shard = shards[shard_of(name, len(shards))]
    if not shard.watermark and (damage := await shard.load()):
        raise Unavailable(damage.reason)
    found = await shard.rebuild(name, lambda _: shard.watermark, lambda _, file: _read_file(file))
    return found or []


class LaterErasures:
    """What a restore knows of them, and what it has done about them."""

    def __init__(self, sources: dict[_Source, str | None], known_until: str) -> None:
        """Each source has the time up to which it is complete, or None for the present."""
        self.cells = 0
        # The workspace and id of each cell that has an event which could not be redacted again.
        self.unredacted: list[tuple[str, str]] = []
        self._sources, self._earliest = sources, known_until
        self._known_until: list[str] = []
        self._by_workspace: dict[str, Erasures] = {}
        self._reading = asyncio.Lock()

    @property
    def known_until(self) -> str | None:
        """The time after which an erasure may have been missed, if any."""
        return min(self._known_until, default=None)

    async def _of(self, workspace: str) -> Erasures:
        async with self._reading:
            if workspace not in self._by_workspace:
                found, known_until = [], self._earliest
                for read, complete_until in self._sources.items():
                    with suppress(*_UNREADABLE):
                        found += await read(workspace)
                        if complete_until is None:
                            break
                        known_until = max(known_until, complete_until)
                else:
                    self._known_until.append(known_until)
                self._by_workspace[workspace] = Erasures(found)
            return self._by_workspace[workspace]

    async def repeat(self, path: Path, workspace: str, cell_id: str) -> Repeated:
        """Change the cell's file, which must not be open, so that no erased byte stays in it."""
        outcome = await asyncio.to_thread(_repeat, await self._of(workspace), path, workspace, cell_id)
        self.cells += outcome.has_erased
        self.unredacted += [(workspace, cell_id)] if outcome.has_failed else []
        return outcome


def _repeat(erasures: Erasures, path: Path, workspace: str, cell_id: str) -> Repeated:
    outcome, clean = Repeated(), path.with_name("clean")
    if erasures:
        with closing(CellFile(path, workspace, cell_id, shared=False)) as file:
            file.amend(partial(erase_again, erasures, outcome), now_ms())
            if outcome.has_erased:
                file.vacuum_into(clean)
    if outcome.has_erased:
        for old in path.parent.glob(f"{path.name}*"):
            old.unlink()
        clean.rename(path)
    return outcome


@asynccontextmanager
async def later_erasures(
    archive: Archive, since: str, redis_url: str | None, bucket_url: str | None
) -> AsyncIterator[LaterErasures]:
    """Since a snapshot's time. The URLs are those of a cluster that may be gone, or be another."""
    cluster_id, latest = (
        await asyncio.to_thread(archive.cluster_id),
        await asyncio.to_thread(archive.at, None),
    )
    sources: dict[_Source, str | None] = {}
    async with AsyncExitStack() as stack:
        with suppress(*_UNREADABLE):
            if redis_url:
                sender = await stack.enter_async_context(Sender(redis_url))
                await cluster.check_ready(sender)
                its_id = await (await sender.connection(1)).call("HGET", names.CLUSTER, "id")
                sources[partial(read_erasures, sender)] = None if its_id == cluster_id.encode() else since
        with suppress(*_UNREADABLE):
            if bucket_url and not is_missing_folder(bucket_url):
                opened = stored_cluster(WorkerSettings(bucket_url=bucket_url))
                record, shards = await stack.enter_async_context(opened)
                sources[partial(_read_bucket, shards)] = None if record.id == cluster_id else since
        with suppress(*_UNREADABLE):
            files = {cell_in(path)[0]: path for path in await asyncio.to_thread(archive.files_of, latest)}
            sources[lambda workspace: asyncio.to_thread(_read_archive, archive, files, workspace)] = (
                latest.time
            )
        yield LaterErasures(sources, since)
