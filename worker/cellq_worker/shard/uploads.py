"""Making one cell's replica: catch its file up, scrub it if need be, have Litestream sync it, and check that.

Registering a file uploads all of it, and staying registered costs memory and some CPU. So a cell is
registered just for its sync, unless it grows so fast that it is worth *watching*.
"""

import asyncio
import shutil
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

import apsw

from cellq_worker.cell import Outline
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.services import in_thread
from cellq_worker.shard.slot import Slot
from cellq_worker.storage import layout
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import LitestreamError, Registration
from cellq_worker.storage.replica_check import BadReplica

# A restore reads every file of a prefix, so a long one is replaced by a single upload to a new prefix.
_FILES_A_CELL = 64
_CELL_BYTES_A_FILE = 2**20
# A smaller file is scrubbed at its next sync. A larger one waits, so that one rewrite serves many erasures.
_SCRUB_AT_ONCE_BYTES = 2**20
_LARGE_BYTES = 4 * 2**20


class Uploads:
    def __init__(self, shard: Shard, catalogs: Catalogs) -> None:
        # The cells that stay registered, and until when.
        self.watched: dict[str, float] = {}
        self._shard, self._services, self._catalogs = shard, shard.services, catalogs
        self._serial = 0
        # By cell, the prefix that Litestream has been given, from before it may write there until its row.
        self._begun: dict[str, str] = {}

    async def upload(self, slot: Slot, scrub_ms: int, afresh: bool, is_live: bool = True) -> None:
        """Replicate as much as the cell's file can take. What it has erased is scrubbed from `scrub_ms` on.

        With `afresh` it goes to a new prefix, even if it has not changed. The caller has lent the slot.
        """
        local, was_open = slot.local, slot.state.is_open
        # A parked cell may still have something before the command that it waits at.
        if not await slot.ready() and local.path is None:
            raise slot.failure or OSError("the cell is parked")
        watch = is_live and self._may_watch(slot)
        if (old := local.registration) and (
            afresh or not old.alive or old.txid > _FILES_A_CELL + local.size_bytes() // _CELL_BYTES_A_FILE
        ):
            await self._unregister(slot)
        async with slot.paused:
            path, outline, unscrubbed_ms = await self._prepare(slot, scrub_ms)
            row, scrubbed = slot.row, local.scrubbed
            if row and (outline.position, scrubbed) == (row.position, row.scrubbed) and not afresh:
                return
            self._catalogs.require_storable(slot, outline)
            if not (was_open or watch):
                local.close()
        try:
            with slot.syncing():
                registration, txid = await self._sync(slot, path, watch)
        finally:
            self._begun.pop(slot.name, None)
        replica = registration.prefix, txid, outline.position, scrubbed, unscrubbed_ms
        row = ReplicaRow(slot.name, slot.workspace, slot.id, *replica, outline.header.incarnation)
        self._catalogs.add_row(slot, row, outline, is_live)
        if slot in self._services.pool.watched:
            self.watched[slot.name] = (
                time.monotonic() + self._shard.pacing.watched_ms(local.size_bytes()) / 1000
            )
        else:
            await self._unregister(slot)

    def _may_watch(self, slot: Slot) -> bool:
        pool = self._services.pool
        # The last places are kept for large cells, which save the most.
        places = pool.most_watched if slot.local.size_bytes() >= _LARGE_BYTES else pool.most_watched * 7 // 8
        return len(pool.watched) < places and self._shard.pacing.is_worth_watching(
            slot.name, self._shard.clock_ms()
        )

    async def _prepare(self, slot: Slot, scrub_ms: int) -> tuple[Path, Outline, int | None]:
        """The committed file, its outline, and when to scrub what it still holds that was erased."""
        try:
            file = await slot.open_shared()
            header = (outline := file.outline()).header
            erased = header.erased_position > slot.local.scrubbed
            small = slot.local.size_bytes() <= _SCRUB_AT_ONCE_BYTES
            at_once = small or header.must_be_scrubbed(slot.local.scrubbed)
            file.end_on_first_page()
        except apsw.BusyError:
            raise
        except Exception as error:
            slot.reopen(error)
            raise
        if not erased or not (at_once or scrub_ms <= self._shard.clock_ms()):
            return file.path, outline, scrub_ms if erased else None
        # The new file has none of the bytes that free pages and the WAL still hold.
        path = self._shard.new_path(slot.name)
        path.parent.mkdir()
        try:
            await in_thread(file.vacuum_into, path)
        except BaseException:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise
        slot.local.adopt(path, outline.position, header.erased_position)
        return await self._prepare(slot, scrub_ms)

    async def _sync(self, slot: Slot, path: Path, watch: bool) -> tuple[Registration, int]:
        local = slot.local
        registration = local.registration or await self._register(slot, path, watch)
        try:
            txid = await self._services.daemon.sync(registration, local.size_bytes())
        except (apsw.CorruptError, apsw.NotADBError) as error:
            # The cell starts again from its last replica.
            async with slot.paused:
                if local.path == path:
                    slot.reopen(error)
            raise
        except (LitestreamError, BadReplica):
            # After a timeout the upload may be under way, and the next try joins it. After an error
            # nothing is, and a failed prefix is not worth trusting.
            await self._unregister(slot)
            raise
        if local.path != path:
            raise LitestreamError("the cell's file was replaced")
        return registration, txid

    async def _register(self, slot: Slot, path: Path, watch: bool) -> Registration:
        daemon, shard, local = self._services.daemon, self._shard, slot.local
        self._serial += 1
        prefix = layout.replica(shard.number, slot.name, shard.tenure.epoch, self._serial)
        self._begun[slot.name] = prefix
        local.set_registration(None, watch)
        registering = self._services.spawn(daemon.register(path, prefix, brief=not watch))
        try:
            registration = await asyncio.shield(registering)
            if local.path != path:
                raise LitestreamError("the cell's file was replaced")
        except BaseException:
            local.set_registration(None, watched=False)
            self._services.spawn(self._undo(registering))
            raise
        local.set_registration(registration, watch)
        return registration

    async def _undo(self, registering: Awaitable[Registration]) -> None:
        with suppress(OSError):
            await self._services.daemon.unregister(await registering)

    async def _unregister(self, slot: Slot) -> None:
        self.watched.pop(slot.name, None)
        if registration := slot.local.registration:
            with slot.syncing():
                await self._services.daemon.unregister(registration)
            if slot.local.registration is registration:
                slot.local.set_registration(None, watched=False)
            await slot.checkpoint()

    def overwatched(self) -> list[str]:
        """The watched cells that have not grown for a while, or that have lost their registration."""
        now, slots = time.monotonic(), self._shard.slots
        return [
            name
            for name, until in self.watched.items()
            if until < now or name not in slots or not slots[name].local.registration
        ]

    async def stop_watching(self, name: str) -> None:
        self.watched.pop(name, None)
        if slot := self._shard.slots.get(name):
            await self._unregister(slot)

    def prefixes_under_way(self) -> set[str]:
        registrations = (slot.local.registration for slot in self._shard.slots.values())
        return {*self._begun.values(), *(each.prefix for each in registrations if each)}

    async def abort_abandoned(self) -> None:
        """Erase what uploads that were cut short have left. A higher epoch's are a successor's."""
        shard, bucket = self._shard, self._services.bucket
        epoch, serial, under_way = shard.tenure.epoch, self._serial, self.prefixes_under_way()

        def abandoned_cell(path: str) -> bool:
            prefix = path.rsplit("/", 2)[0] + "/"
            replica = layout.parse_replica(prefix)
            if replica is None or replica[1] > epoch or prefix in under_way:
                return False
            # One may have begun since.
            return not (replica[1] == epoch and serial < replica[2] <= self._serial)

        def abandoned_catalog(path: str) -> bool:
            return path < layout.catalog(shard.number, epoch)

        await asyncio.to_thread(bucket.abort_uploads, layout.replicas(shard.number), abandoned_cell)
        await asyncio.to_thread(bucket.abort_uploads, layout.shard_root(shard.number), abandoned_catalog)
