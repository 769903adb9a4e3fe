"""Which of a shard's cells get replicas, and in which order. It goes on apart from the rounds.

Cells that have grown, or that somebody waits for, go first. Those that are only quiet, or relieve a shard
that carries much, get part of the worker's lanes. A cell that cannot sync stays carried, and is tried again.
"""

import asyncio
import logging
import time
from contextlib import nullcontext

import apsw

from cellq_worker.cell import BadCellFile
from cellq_worker.containment import CellFault
from cellq_worker.protocol.tenure import Setback
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.uploads import Uploads
from cellq_worker.storage.bucket import BucketRefusal
from cellq_worker.storage.restores import DamagedReplica

log = logging.getLogger(__name__)

_EXPECTED = OSError, apsw.Error, BadCellFile, DamagedReplica, Setback, CellFault
# More quiet cells are taken on only while fewer than this many syncs wait.
_FEW_SYNCS = 64
# A failure keeps its lane for this long, so that many failing cells do not flood the bucket.
_FAILURE_SECONDS, _REFUSED_SECONDS = 0.1, 3
_LOOK_SECONDS = 1


class Replicas:
    def __init__(self, shard: Shard, catalogs: Catalogs) -> None:
        self.uploads = Uploads(shard, catalogs)
        # The cells whose last sync failed: why, and when to try again.
        self.failed: dict[str, tuple[str, float]] = {}
        self._shard, self._services, self._catalogs = shard, shard.services, catalogs
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # Those of them that wait in the slow lane.
        self._unhurried: set[str] = set()
        # The cells whose replica a drill has found damaged. Their local file is lent, so that it stays.
        self._renewals: set[str] = set()

    def __contains__(self, name: object) -> bool:
        """Whether it is no use to start the cell's sync now."""
        assert isinstance(name, str)
        return name in self._tasks or (name in self.failed and self.failed[name][1] > time.monotonic())

    @property
    def failure(self) -> str:
        for name, (cause, _) in self.failed.items():
            others = f", nor {len(self.failed) - 1} more" if len(self.failed) > 1 else ""
            return f"a cell could not be synced ({self._shard.describe(name)}){others}: {cause}"
        return ""

    def start(self, name: str, hurry: bool = True, is_live: bool = True) -> "asyncio.Task[None]":
        """Sync the cell, or join a sync that is under way. A live one is likely to be written again soon."""
        if hurry and name in self._unhurried:
            self._unhurried.remove(name)
            self._tasks.pop(name).cancel()
        if name not in self._tasks:
            self._unhurried.update(() if hurry else [name])
            self._tasks[name] = self._services.spawn(self._sync(name, hurry, is_live))
        return self._tasks[name]

    def start_grown(self) -> "list[asyncio.Task[None]]":
        return [
            self.start(name) for name in self._shard.pacing.grown(self.uploads.watched) if name not in self
        ]

    def hurried(self) -> "list[asyncio.Task[None]]":
        return [task for name, task in self._tasks.items() if name not in self._unhurried]

    def renew(self, name: str) -> None:
        if name not in self._renewals and (slot := self._shard.slots.get(name)) and slot.local.path:
            slot.state.lend()
            self._renewals.add(name)

    def keep_up(self) -> None:
        shard, now = self._shard, self._shard.clock_ms()
        due = [name for name, due_ms in self._catalogs.due.items() if due_ms <= now]
        for row in shard.catalog.rows_to_scrub(now):
            if (slot := shard.slots.get(row.name)) is None or (slot.row and slot.row.scrub_ms is not None):
                due.append(row.name)
        for name in (*due, *self._renewals, *self.failed):
            if name not in self:
                self.start(name, hurry=name not in self.failed)
        for name in shard.pacing.quiet(now, self) if len(self._tasks) < _FEW_SYNCS else ():
            self.start(name, hurry=False, is_live=False)
        for name in shard.pacing.relief(self._tasks, self.failed):
            self.start(name, hurry=False)
        for name in self.uploads.overwatched():
            self.stop_watching(name)

    def stop_watching(self, name: str) -> "asyncio.Task[None]":
        """Have Litestream let go of the cell, unless a sync is under way. Returns whichever it is."""
        if name not in self._tasks:
            self._tasks[name] = self._services.spawn(self._stop_watching(name))
        return self._tasks[name]

    async def close(self) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _stop_watching(self, name: str) -> None:
        try:
            await self.uploads.stop_watching(name)
        finally:
            del self._tasks[name]

    async def _sync(self, name: str, hurry: bool, is_live: bool) -> None:
        services = self._services
        try:
            async with nullcontext() if hurry else services.slow_syncs:
                self._unhurried.discard(name)
                async with services.syncs:
                    await self._try(name, is_live)
        finally:
            if self._tasks.get(name) is asyncio.current_task():
                del self._tasks[name]

    async def _try(self, name: str, is_live: bool) -> None:
        services, slot = self._services, None
        try:
            await services.look(_LOOK_SECONDS)
            if slot := self._shard.known_slot(name):
                afresh = name in self._renewals
                with slot.lent():
                    await self.uploads.upload(slot, self._catalogs.scrub_ms(slot), afresh, is_live)
                self._catalogs.synced(slot)
                if afresh:
                    self._renewals.remove(name)
                    slot.state.take_back()
            self.failed.pop(name, None)
        except Exception as error:
            expected = isinstance(error, _EXPECTED) or (slot is not None and error is slot.failure)
            cause = str(error) if expected else type(error).__name__
            if not self.failed:
                details = {"cell": name, "cause": cause}
                log.warning("a cell could not be synced", extra=details, exc_info=None if expected else error)
            self.failed[name] = cause, time.monotonic() + services.settings.round_seconds
            await asyncio.sleep(_REFUSED_SECONDS if isinstance(error, BucketRefusal) else _FAILURE_SECONDS)
