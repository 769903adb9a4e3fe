"""From a snapshot: a new cluster in an empty bucket, or one cell's export. And a check of all its files."""

import asyncio
import secrets
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from cellq_core.api.keys import ApiKey
from cellq_core.errors import CellNotFound, SetupError
from cellq_core.identity import cell_name, shard_of
from cellq_core.positions import now_ms
from cellq_worker import cluster
from cellq_worker.cell import BadCellFile, CellFile, check_file, read_identity
from cellq_worker.cell.handlers import deletion
from cellq_worker.cell.round_trip import check_round_trip, write_export
from cellq_worker.protocol.tenure import Round
from cellq_worker.scratch import scratch_folder
from cellq_worker.snapshots.archive import Archive, DamagedFile, Snapshot, cell_in
from cellq_worker.snapshots.erasures import LaterErasures
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import Bucket, check_create_only
from cellq_worker.storage.catalog import Catalog, report_unlisted
from cellq_worker.storage.changes import Changes, ReplicaRow
from cellq_worker.storage.listings import Entry
from cellq_worker.storage.litestream import Daemon
from cellq_worker.stored import Progress, for_each

_CELLS_A_WRITE = 1000


class Keys(NamedTuple):
    """What became of the snapshot's keys that were valid when it was taken."""

    kept: list[ApiKey]
    revoked: list[ApiKey]


@asynccontextmanager
async def _fetched(archive: Archive, stored: str, scratch: Path) -> AsyncIterator[tuple[Path, str, str]]:
    """A cell's file, with its workspace and id."""
    path = scratch / cell_in(stored)[0] / "db"

    def fetch() -> tuple[Path, str, str]:
        path.parent.mkdir()
        with path.open("wb") as file:
            archive.unpack(stored, file)
        check_file(path, *(identity := read_identity(path)))
        return path, *identity

    try:
        yield await asyncio.to_thread(fetch)
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)


async def check(archive: Archive, snapshot: Snapshot, progress: Progress) -> list[str]:
    """What is wrong with its files. A damaged one is removed, so that the next snapshot copies its cell."""
    problems: list[str] = []

    def check_cell(path: Path, workspace: str, cell_id: str) -> None:
        try:
            with closing(CellFile(path, workspace, cell_id, shared=False)) as file:
                check_round_trip(file)
        except BadCellFile as error:
            problems.append(
                f"The cell {cell_id!r} of the workspace {workspace!r} cannot be restored. {error}"
            )

    async def check_one(stored: str) -> None:
        try:
            async with _fetched(archive, stored, scratch) as fetched:
                await asyncio.to_thread(check_cell, *fetched)
        except (DamagedFile, BadCellFile) as error:
            problems.append(str(error))
            await asyncio.to_thread(archive.holds, stored)

    with scratch_folder() as scratch:
        await for_each(await asyncio.to_thread(archive.files_of, snapshot), check_one, progress)
    return problems


@asynccontextmanager
async def exported(
    archive: Archive, snapshot: Snapshot, workspace: str, cell_id: str, erasures: LaterErasures | None
) -> AsyncIterator[Path]:
    name = cell_name(workspace, cell_id)

    def file_in(each: Snapshot) -> str | None:
        return next((path for path in archive.files_of(each) if cell_in(path)[0] == name), None)

    if (stored := file_in(snapshot)) is None:
        last = next(filter(file_in, reversed(archive.snapshots())), None)
        advice = (
            f"the last that has it is --at {last.time}" if last else "nor has any other; check --workspace"
        )
        raise CellNotFound(f"The snapshot of {snapshot.time} has no such cell: {advice}.")
    with scratch_folder() as scratch:
        async with _fetched(archive, stored, scratch) as (path, _, _):
            if erasures and (await erasures.repeat(path, workspace, cell_id)).has_deleted:
                raise CellNotFound(
                    "That cell's caller has been deleted since the snapshot: if that was a mistake, "
                    "bring the cell back with --with-erased."
                )
            with closing(CellFile(path, workspace, cell_id)) as file:
                write_export(file, document := scratch / "export.json", now_ms())
            yield document


class _Restore:
    def __init__(
        self, archive: Archive, target: Bucket, daemon: Daemon, scratch: Path, erasures: LaterErasures | None
    ) -> None:
        self._archive, self._target, self._daemon, self._scratch = archive, target, daemon, scratch
        self._erasures, self._stamps = erasures, count(1)

    async def _upload(self, path: Path, prefix: str) -> int:
        registration = await self._daemon.register(path, prefix, brief=True)
        try:
            return await self._daemon.sync(registration, path.stat().st_size)
        finally:
            await self._daemon.unregister(registration)

    async def shard(self, number: int, files: list[str], progress: Progress) -> None:
        """What a restore that was cut short has left is under a lower epoch, and so becomes garbage."""
        target = self._target
        epoch = 1 + layout.highest_number(await asyncio.to_thread(target.objects, layout.claims(number)))
        await asyncio.to_thread(target.create, layout.claim(number, epoch), b"restored")
        (path := self._scratch / f"catalog.{number}" / "db").parent.mkdir()
        changes, highest = Changes(), 0

        async def replicate(stored: str) -> None:
            name = cell_in(stored)[0]
            async with _fetched(self._archive, stored, self._scratch) as (file_path, workspace, cell_id):
                if self._erasures:
                    await self._erasures.repeat(file_path, workspace, cell_id)
                with closing(CellFile(file_path, workspace, cell_id)) as file:
                    file.amend(deletion.resume, now_ms())
                    header = (outline := file.outline()).header
                    file.end_on_first_page()
                txid = await self._upload(file_path, prefix := layout.replica(number, name, epoch, 1))
            replica = prefix, txid, header.position, header.erased_position, None, header.incarnation
            changes.rows[name] = ReplicaRow(name, workspace, cell_id, *replica), header.position + 1
            changes.outlines[name] = Entry(outline, next(self._stamps)), None

        with closing(Catalog(path, number)) as catalog:
            for at in range(0, len(files), _CELLS_A_WRITE):
                await for_each(files[at : at + _CELLS_A_WRITE], replicate, progress)
                highest = max(highest, *(row.position for row, _ in changes.rows.values()))
                report_unlisted(catalog.write(Round(epoch, highest, highest, {}), changes, now_ms()))
                changes = Changes()
            await self._upload(path, layout.catalog(number, epoch))
        await asyncio.to_thread(target.create, layout.founded(number), b"founded")


def _begin(target: Bucket, plan: bytes) -> None:
    is_used = target.exists(layout.CLUSTER) or target.exists(layout.ARCHIVE)
    if is_used or (
        not target.exists(layout.RESTORING) and (target.prefixes("shards/") or target.objects(layout.PULSES))
    ):
        raise SetupError("The bucket to restore into is in use: name an empty one, or a new prefix.")
    check_create_only(target)
    if (begun := target.create(layout.RESTORING, plan)) != plan:
        raise SetupError(
            f"Another restore into that bucket was cut short: finish it with `{begun.decode()}`, or empty it."
        )


def _restore_keys(
    archive: Archive, snapshot: Snapshot, target: Bucket, source: Bucket | None, keep: bool
) -> Keys:
    """A key may have been revoked since, and only the old cluster's bucket can say that it was not."""
    later, is_known = [each.access for each in archive.snapshots()], False
    with suppress(OSError, SetupError):
        if source and (record := cluster.read_record(source)) and record.id == archive.cluster_id():
            later.append(cluster.read_access(source))
            is_known = True
    revoked = {path for access in later for path in access if path.startswith(layout.REVOKED)}
    keys = Keys([], [])
    for path, data in snapshot.access.items():
        if path.startswith(layout.KEYS):
            key = msgspec.json.decode(data, type=ApiKey)
            is_kept = (is_known or keep) and layout.REVOKED + key.id not in revoked
            cluster.store_key(target, key)
            if not is_kept:
                cluster.store_revocation(target, key.id)
            if layout.REVOKED + key.id not in snapshot.access:
                (keys.kept if is_kept else keys.revoked).append(key)
    return keys


async def restore(
    archive: Archive,
    snapshot: Snapshot,
    target: Bucket,
    *,
    litestream: str,
    shards: int,
    source: Bucket | None,
    keep_keys: bool,
    erasures: LaterErasures | None,
    progress: Progress,
) -> Keys:
    """The cluster's record is written last, and no worker starts on the bucket without it."""
    by_shard: dict[int, list[str]] = {number: [] for number in range(shards)}
    for stored in await asyncio.to_thread(archive.files_of, snapshot):
        by_shard[shard_of(cell_in(stored)[0], shards)].append(stored)
    plan = f"--at {snapshot.time} --shards {shards}{'' if erasures else ' --with-erased'}"
    await asyncio.to_thread(_begin, target, plan.encode())
    left = {
        n: files
        for n, files in by_shard.items()
        if not await asyncio.to_thread(target.exists, layout.founded(n))
    }
    done, total = count(1), sum(map(len, left.values()))
    with scratch_folder() as scratch:
        daemon = Daemon(litestream, target, scratch)
        try:
            work = _Restore(archive, target, daemon, scratch, erasures)
            for number, files in left.items():
                await work.shard(number, files, lambda *_: progress(next(done), total))
        finally:
            daemon.stop()
    keys = await asyncio.to_thread(_restore_keys, archive, snapshot, target, source, keep_keys)
    record = cluster.Record(cluster.BUCKET_VERSION, secrets.token_hex(8), shards, secrets.token_hex(32))
    await asyncio.to_thread(target.create, layout.CLUSTER, msgspec.json.encode(record))
    await asyncio.to_thread(target.delete, layout.RESTORING)
    return keys
