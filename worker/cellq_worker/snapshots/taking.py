"""Taking a snapshot, and removing old ones.

Every owner is asked at once for its *cut*: the position that it has read to, which it gives once the bucket
holds that. Each cell is then copied as it was at its shard's cut. Only one that has since been given a new
replica, so that its earlier state is gone, is copied as of that replica.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from cellq_core.api.shard import Cut, ReadCut
from cellq_core.errors import SetupError, Unavailable
from cellq_core.positions import now_ms, rfc3339
from cellq_core.redis import names
from cellq_core.redis.sender import Sender
from cellq_worker.cell import CellFile, check_file, trash
from cellq_worker.cluster import read_access
from cellq_worker.settings import WorkerSettings
from cellq_worker.snapshots import marks
from cellq_worker.snapshots.archive import Archive, DamagedFile, Snapshot, Stale, cell_in
from cellq_worker.storage.bucket import BucketError, BucketRefusal
from cellq_worker.storage.opening import open_bucket
from cellq_worker.stored import Progress, StoredCell, StoredShard, for_each, stored_cluster

T = TypeVar("T")

# How long an outage of a bucket or a shard is waited out.
_PATIENCE_SECONDS = 90


async def _patiently(work: Callable[[], Awaitable[T]]) -> T:
    until = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return await work()
        except (BucketError, Unavailable) as error:
            if isinstance(error, BucketRefusal) or time.monotonic() > until:
                raise
            await asyncio.sleep(1)


def _in_thread(work: Callable[..., T], *arguments: object) -> Awaitable[T]:
    return _patiently(partial(asyncio.to_thread, work, *arguments))


class _Copier:
    def __init__(self, archive: Archive, cuts: list[Cut]) -> None:
        self.files: dict[str, str] = {}
        self.stale: list[Stale] = []
        self.copied_cells = self.copied_bytes = 0
        self._archive, self._cuts = archive, cuts
        self._there: dict[tuple[str, int], str] = {}
        self._last: dict[str, str] = {}

    def look_at_archive(self) -> None:
        self._there = {cell_in(path): path for path in self._archive.files()}
        for snapshot in self._archive.snapshots()[-1:]:
            with suppress(DamagedFile):
                self._last = {cell_in(path)[0]: path for path in self._archive.files_of(snapshot)}

    async def copy(self, each: tuple[StoredShard, str]) -> None:
        shard, name = each
        if (cell := shard.find(name)) is None:
            return
        try:
            if path := await _patiently(partial(self._file_of, shard, name, cell)):
                self.files[name] = path
        except (BucketError, Unavailable):
            raise
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise
            # One bad cell must not leave all the others without a copy.
            self.stale.append(Stale(cell.workspace, cell.id, str(error) or type(error).__name__))
            if (last := self._last.get(name)) and cell_in(last) in self._there:
                self.files[name] = last
        else:
            if name in self._cuts[shard.number].deadly:
                self.stale.append(
                    Stale(cell.workspace, cell.id, "it is parked, and the commands that wait are left out")
                )

    async def _file_of(self, shard: StoredShard, name: str, cell: StoredCell) -> str | None:
        cut = self._cuts[shard.number]
        up_to = cut.deadly.get(name, cut.position)

        def position_of(cell: StoredCell) -> int:
            return max([cell.row.position if cell.row else 0, *(at for at in cell.positions if at <= up_to)])

        position, row = position_of(cell), cell.row
        is_tombstone = row is not None and not row.created and position == row.position
        if not position or (is_tombstone and not shard.has_chore(name, "file_summary")):
            return None
        # What a snapshot that was cut short has left may not have been read back.
        path = self._there.get((name, position))
        if path and (path == self._last.get(name) or await asyncio.to_thread(self._archive.holds, path)):
            return path
        added = await shard.rebuild(
            name, lambda _: up_to, lambda cell, file: self._add(name, position_of(cell), cell, file)
        )
        if added:
            self.copied_cells, self.copied_bytes = self.copied_cells + 1, self.copied_bytes + added[1]
        return added[0] if added else None

    def _add(self, name: str, position: int, cell: StoredCell, file: CellFile) -> tuple[str, int] | None:
        """The copy has neither the trash nor any byte that was erased."""
        header = file.outline().header
        # A tombstone may still have to take its summary out of the memories.
        if not (header.incarnation or header.summary_changed):
            return None
        file.amend(lambda state: trash.purge(state, lambda _: True), 0)
        file.vacuum_into(copy := file.path.with_name("copy"))
        check_file(copy, cell.workspace, cell.id)
        return self._archive.add_file(name, position, copy)


async def _cut(sender: Sender, shard: int) -> Cut:
    return msgspec.json.decode(await _patiently(lambda: sender.ask(shard, "", ReadCut())), type=Cut)


async def take(settings: WorkerSettings, archive: Archive, progress: Progress) -> Snapshot:
    bucket = open_bucket(settings.bucket_url)
    async with (
        stored_cluster(settings) as (record, shards),
        Sender(settings.redis_url, settings.request_seconds) as sender,
    ):
        await _in_thread(archive.dedicate_to, record.id)
        await sender.shards()
        async with marks.marked(archive.bucket, "taking"):
            while await _in_thread(marks.is_running, archive.bucket, "sweeping"):
                await asyncio.sleep(1)
            began_ms = now_ms()
            cuts = await asyncio.gather(*(_cut(sender, shard) for shard in range(await sender.shards())))

            async def load(shard: StoredShard) -> None:
                if damage := await _patiently(shard.load):
                    raise Unavailable(f"Shard {shard.number} cannot be copied, since {damage.reason}.")
                if cuts[0].cluster_id != record.id or shard.watermark < cuts[shard.number].position:
                    raise SetupError(
                        "The bucket is not the one that this Redis's cluster writes to: check both."
                    )

            await for_each(shards, load)
            copier = _Copier(archive, cuts)
            await _in_thread(copier.look_at_archive)
            cells = [(shard, name) for shard in shards for name in shard.names()]
            # Live cells go first, since theirs are the replicas that are soon replaced.
            cells.sort(key=lambda each: not each[0].is_carried(each[1]))
            await for_each(cells, copier.copy, progress)
            files, when = set(copier.files.values()), rfc3339(began_ms)
            counts = len(files), copier.copied_cells, copier.copied_bytes
            listing = await _in_thread(archive.add_listing, when, files)
            snapshot = Snapshot(
                when, record.shards, *counts, copier.stale, listing, await _in_thread(read_access, bucket)
            )
            if not files <= await _in_thread(archive.files):
                raise Unavailable(
                    "Some of the snapshot's files were removed while it was taken: run it again."
                )
            await _in_thread(archive.finish, snapshot)
        with suppress(OSError, Unavailable):
            await (await sender.connection(1)).call("SET", names.SNAPSHOT, when)
    return snapshot


async def prune(archive: Archive, keep: int) -> int:
    """Keep the latest snapshots, and the latest whole one. Returns how many went.

    Their files stay for the next time if another snapshot is being taken.
    """
    taken = await asyncio.to_thread(archive.snapshots)
    whole = [each for each in taken if not each.stale][-1:]
    old = [each for each in taken[:-keep] if each not in whole]
    for snapshot in old:
        await asyncio.to_thread(archive.remove, snapshot)
    async with marks.marked(archive.bucket, "sweeping") as has_held:

        async def delete(path: str) -> None:
            await asyncio.to_thread(lambda: has_held() and archive.bucket.delete(path))

        if not await asyncio.to_thread(marks.is_running, archive.bucket, "taking"):
            await for_each(await asyncio.to_thread(archive.unused), delete)
    return len(old)
