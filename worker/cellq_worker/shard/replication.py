"""The I/O of a confirm round: cells go to their replicas, and then the catalog goes to its own.

Registering a file uploads all of it, and staying registered costs memory and some CPU. So a cell is
registered just for its sync, unless it changes round after round, or is large and busy.

A replica that fails its check gets no row, so the catalog carries its commands until a new one passes.
"""

import asyncio
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from pathlib import Path

import apsw

from cellq_core.positions import ms_of, now_ms
from cellq_worker.cell import BadCellFile, Summary
from cellq_worker.litestream import LitestreamError, Registration
from cellq_worker.protocol.tenure import Round
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.services import in_thread
from cellq_worker.shard.slot import Slot
from cellq_worker.storage import layout
from cellq_worker.storage.catalog import Catalog, Changes, Row
from cellq_worker.storage.replica_check import BadReplica
from cellq_worker.storage.restores import DamagedReplica

log = logging.getLogger(__name__)

_LARGE_BYTES = 192 * 2**10
_IDLE_ROUNDS = 3
# A restore reads every file of a prefix, so a long one is replaced by a single upload to a new prefix.
_FILES_A_CATALOG = 256
_FILES_A_CELL = 64
_CELL_BYTES_A_FILE = 2**20
# A smaller file is scrubbed at its next sync. A larger one waits, so that one rewrite serves many erasures.
_SCRUB_AT_ONCE_BYTES = 2**20
_LONGEST_WAIT_SECONDS = 30
_CELL_FAILURES = OSError, apsw.Error, BadCellFile, DamagedReplica


class Replication:
    def __init__(self, shard: Shard) -> None:
        self.changes = Changes()
        self.catalog_wants_rewrite = False
        self.failure = ""
        self._shard, self._services = shard, shard.services
        self._serials = count(1)
        self._registration: Registration | None = None
        # The epoch whose prefix the present catalog file was given to.
        self._catalog_epoch = 0
        self._founded = False
        self._bad_catalogs = 0
        self._written: dict[str, Row] = {}
        self._kept: list[Slot] = []

    async def sync_cells(self, first: set[Slot], time_is_up: Callable[[], bool]) -> dict[str, int]:
        """Sync `first`, and then the others from the longest waiting, for as long as there is time."""
        self.failure = ""
        slots = deque(sorted(self._shard.ahead.values(), key=lambda slot: slot not in first))
        lanes = [self._sync_in_turn(slots, lambda slot: slot in first or not time_is_up()) for _ in range(8)]
        for error in filter(None, await asyncio.gather(*lanes, return_exceptions=True)):
            raise error
        return {name: row.position for name, (row, _) in self.changes.rows.items()}

    async def _sync_in_turn(self, slots: deque[Slot], wanted: Callable[[Slot], bool]) -> None:
        while slots:
            slot = slots.popleft()
            try:
                async with self._services.syncs:
                    if not wanted(slot):
                        return
                    await self._sync(slot)
            except _CELL_FAILURES as error:
                if not self.failure:
                    log.warning("a cell could not be synced", extra={"cell": slot.name, "cause": str(error)})
                self.failure = f"a cell could not be synced: {error}"
                self._shard.ahead[slot.name] = slot
                # The catalog carries the commands of a cell that cannot sync, unless the bucket is at fault.
                await asyncio.to_thread(self._services.bucket.exists, layout.CLUSTER)
            finally:
                slot.syncing = False

    async def _sync(self, slot: Slot) -> None:
        if self._shard.slots.get(slot.name) is not slot:
            self._shard.ahead.pop(slot.name, None)
            return
        if slot.in_use or slot.path is None or (summary := slot.summary()) is None:
            return
        slot.syncing = True
        if (due_ms := self._scrub_ms(slot, summary)) is not None and due_ms <= now_ms():
            await self._scrub(slot)
        size_bytes = slot.size_bytes()
        if (old := slot.registration) and (
            not old.alive
            or slot.needs_new_prefix
            or old.txid > _FILES_A_CELL + size_bytes // _CELL_BYTES_A_FILE
        ):
            await self.unregister(slot)
        if (
            slot.in_use
            or not slot.commit()
            or (summary := slot.summary()) is None
            or (path := slot.path) is None
        ):
            return
        position, scrubbed, scrub_ms = slot.position, slot.scrubbed, self._scrub_ms(slot, summary)
        del self._shard.ahead[slot.name]
        if slot.file:
            slot.file.end_on_first_page()
        registration = slot.registration or await self._register(slot, path, size_bytes)
        try:
            txid = await self._services.daemon.sync(registration, size_bytes)
        except (apsw.CorruptError, apsw.NotADBError) as error:
            # The cell starts again from its last replica.
            async with slot.paused():
                if slot.path == path:
                    slot.reopen(error)
            raise
        except (LitestreamError, BadReplica):
            # After a timeout the upload may be under way, and the next round joins it. After an error
            # nothing is, and a failed prefix is not worth trusting.
            await self.unregister(slot)
            raise
        if slot.path != path:
            raise LitestreamError("the cell's file was replaced")
        replica = registration.prefix, txid, position
        slot.row = row = Row(
            slot.name, slot.workspace, slot.id, *replica, scrubbed, scrub_ms, summary.incarnation
        )
        self.changes.rows[slot.name] = row, summary
        self.changes.forgotten.discard(slot.name)
        slot.synced_at = time.monotonic()
        if slot not in self._services.pool.registered:
            await self.unregister(slot)

    async def _register(self, slot: Slot, path: Path, size_bytes: int) -> Registration:
        daemon, pool = self._services.daemon, self._services.pool
        prefix = layout.replica(self._shard.number, slot.name, self._shard.tenure.epoch, next(self._serials))
        if keep := self._is_worth_keeping(slot, size_bytes):
            pool.registered.add(slot)
        try:
            registration = await daemon.register(path, prefix, brief=not keep)
            if slot.path != path:
                await daemon.unregister(registration)
                raise LitestreamError("the cell's file was replaced")
        except BaseException:
            pool.registered.discard(slot)
            raise
        slot.registration, slot.needs_new_prefix = registration, False
        if keep and slot not in self._kept:
            self._kept.append(slot)
        return registration

    def _scrub_ms(self, slot: Slot, summary: Summary) -> int | None:
        if summary.erased_position <= slot.scrubbed:
            return None
        if not summary.incarnation or slot.size_bytes() <= _SCRUB_AT_ONCE_BYTES:
            return 0
        if slot.row and slot.row.scrub_ms is not None:
            return slot.row.scrub_ms
        return now_ms() + int(self._services.settings.erase_step_seconds * 1000)

    async def _scrub(self, slot: Slot) -> None:
        """Rewrite the cell into a new file, with none of the bytes that free pages and the WAL still hold."""
        async with slot.paused():
            file = await slot.open()
            if not slot.commit():
                return
            path = self._shard.new_path(slot.name)
            path.parent.mkdir()
            try:
                await in_thread(file.vacuum_into, path)
            except BaseException:
                shutil.rmtree(path.parent, ignore_errors=True)
                raise
            slot.scrubbed = file.summary().erased_position
            slot.adopt(path, slot.position)
            await slot.open()

    def _is_worth_keeping(self, slot: Slot, size_bytes: int) -> bool:
        pool, large = self._services.pool, size_bytes >= _LARGE_BYTES
        just_written = now_ms() - ms_of(slot.position) < self._services.settings.round_seconds * 1000 / 2
        busy = not self._is_idle(slot) or (large and just_written)
        # The last places are kept for large cells, which save the most.
        places = pool.most_registered if large else pool.most_registered * 7 // 8
        return busy and len(pool.registered) < places

    def _is_idle(self, slot: Slot) -> bool:
        return time.monotonic() - slot.synced_at > _IDLE_ROUNDS * self._services.settings.round_seconds

    async def unregister(self, slot: Slot) -> None:
        if registration := slot.registration:
            await self._services.daemon.unregister(registration)
            slot.registration = None
            self._services.pool.registered.discard(slot)
            await slot.checkpoint()

    async def unregister_idle(self) -> None:
        self._kept = [slot for slot in self._kept if slot.registration]
        for slot in self._kept:
            if self._is_idle(slot) and slot.name not in self._shard.ahead:
                await self.unregister(slot)

    def prefixes_in_use(self) -> set[str]:
        registered = (slot.registration.prefix for slot in self._shard.slots.values() if slot.registration)
        unwritten = (row.prefix for row, _ in self.changes.rows.values())
        return {*self._shard.catalog.prefixes(), *registered, *unwritten}

    async def abort_abandoned_uploads(self) -> None:
        """Erase what uploads that were cut short have left. A higher epoch's are a successor's."""
        shard, bucket = self._shard, self._services.bucket
        epoch = shard.tenure.epoch
        under_way = {slot.registration.prefix for slot in shard.slots.values() if slot.registration}

        def abandoned_cell(path: str) -> bool:
            prefix = path.rsplit("/", 2)[0] + "/"
            replica = layout.parse_replica(prefix)
            return replica is not None and replica[1] <= epoch and prefix not in under_way

        def abandoned_catalog(path: str) -> bool:
            return path < layout.catalog(shard.number, epoch)

        await asyncio.to_thread(bucket.abort_uploads, layout.replicas(shard.number), abandoned_cell)
        await asyncio.to_thread(bucket.abort_uploads, layout.shard_root(shard.number), abandoned_catalog)

    def needs_epoch(self) -> bool:
        if self._catalog_epoch != self._shard.tenure.epoch:
            return False
        registration = self._registration
        worn = registration is None or not registration.alive or registration.txid > _FILES_A_CATALOG
        return worn or self.catalog_wants_rewrite

    async def write_catalog(self, round: Round) -> None:
        shard, daemon = self._shard, self._services.daemon
        if round.epoch != self._catalog_epoch:
            await self._rewrite_catalog()
        await self._write_changes(round)
        if round.epoch != self._catalog_epoch:
            self._catalog_epoch = round.epoch
            self._registration = await daemon.register(
                shard.catalog.path, layout.catalog(shard.number, round.epoch)
            )
        await self._sync_catalog()
        if not self._founded:
            await asyncio.to_thread(self._services.bucket.create, layout.founded(shard.number), b"founded")
            self._founded = True

    async def _write_changes(self, round: Round) -> None:
        shard, catalog = self._shard, self._shard.catalog
        changes, self.changes = self.changes, Changes(swept=set(self.changes.swept))
        # A tombstone that has been used again since the survey keeps its row.
        changes.forgotten = {n for n in changes.forgotten if not (n in shard.slots and shard.slots[n].row)}
        catalog.forgetting = changes.forgotten
        try:
            await in_thread(catalog.write, round, changes, now_ms())
        except BaseException:
            self.changes.put_back(changes)
            raise
        finally:
            catalog.forgetting = set()
        self.changes.swept -= changes.swept
        self._written |= {name: row for name, (row, _) in changes.rows.items()}
        shard.rows_written(list(changes.rows))

    async def _sync_catalog(self) -> None:
        if (registration := self._registration) is None:
            raise LitestreamError("the catalog is not registered")
        try:
            await self._services.daemon.sync(registration, self._shard.catalog.size_bytes())
        except (BadReplica, apsw.CorruptError):
            # The next round writes a new epoch. Until then a successor would restore this one, to its end.
            self._registration = None
            await self._services.daemon.unregister(registration)
            await asyncio.to_thread(registration.check.discard_unchecked)
            # Each try leaves a claim for good.
            await asyncio.sleep(min(self._bad_catalogs**2, _LONGEST_WAIT_SECONDS))
            self._bad_catalogs += 1
            raise
        self._bad_catalogs = 0

    async def _rewrite_catalog(self) -> None:
        """Each epoch's catalog is a new file, which also leaves behind what was erased from the last."""
        old, path = self._shard.catalog, self._shard.new_path("catalog")
        path.parent.mkdir()
        try:
            await in_thread(old.vacuum_into, path)
            self._shard.use_catalog(Catalog(path, self._shard.number))
        except BaseException:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise
        self.catalog_wants_rewrite = False
        if self._catalog_epoch:
            self.changes.garbage.add(layout.catalog(self._shard.number, self._catalog_epoch))
        await self._drop_catalog(old)

    async def _drop_catalog(self, catalog: Catalog) -> None:
        if registration := self._registration:
            self._registration = None
            await self._services.daemon.unregister(registration)
        catalog.close()
        await asyncio.to_thread(shutil.rmtree, catalog.path.parent, ignore_errors=True)

    def confirmed(self) -> None:
        for name, row in self._written.items():
            if slot := self._shard.slots.get(name):
                slot.confirmed_row = row
        self._written.clear()

    async def close(self) -> None:
        await self._drop_catalog(self._shard.catalog)
