"""The real world of a tenure: Redis, the bucket, Litestream and the clock."""

import asyncio
import logging
import math
import shutil
import time
from contextlib import suppress
from functools import partial

import apsw

from cellq_core.positions import ms_of, position_at
from cellq_worker import metrics, scripts
from cellq_worker.protocol.lease import Lease
from cellq_worker.protocol.ledger import Command
from cellq_worker.protocol.tenure import Deposed, Opened, Restored, Round, Setback, Stopped, setbacks
from cellq_worker.shard.backups import Backups
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.index import Index
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.losses import Losses
from cellq_worker.shard.reads import Reads
from cellq_worker.shard.replicas import Replicas
from cellq_worker.shard.services import Services, in_thread
from cellq_worker.shard.upkeep import Upkeep
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import REFUSAL_SECONDS, Bucket, BucketRefusal
from cellq_worker.storage.queued import QueuedCells
from cellq_worker.storage.rebuild import rebuild_catalog

log = logging.getLogger(__name__)

_UPKEEP_SECONDS = 1
# A round starts early when the log has grown by this part of its limit.
_EARLY_ROUND_PART = 8
# The parts of its period for which a round that nobody waits for may itself wait: for the replicas of cells
# that have grown, and for a pulse that another shard makes.
_SYNC_PART = 0.3
_SEAL_PART = 0.125
_BACKUP_SECONDS = 1
_HANDOVER_SECONDS = 3
_NOT_OPENED = {"lost": "the lease is not held", "unpaired": "Redis has not recorded the pulse"}

_setbacks = partial(setbacks, OSError, apsw.Error)


def highest_claim(bucket: Bucket, shard: int, above: int = 0) -> int:
    return layout.highest_number(bucket.objects(layout.claims(shard), after=layout.claim(shard, above)))


def _short_catalog(watermark: int, trimmed: int) -> Stopped:
    return Stopped(f"its catalog ends at position {watermark}, but its log was trimmed to {trimmed}")


class Owner:
    def __init__(
        self, services: Services, number: int, holder: str, epoch: int, lease: Lease, accept_loss: bool
    ) -> None:
        self.shard = Shard(services, number, holder, epoch, lease, self)
        self.tenure = self.shard.tenure
        self.catalogs = Catalogs(self.shard)
        self.replicas = Replicas(self.shard, self.catalogs)
        self.index = Index(self.shard, self.catalogs)
        self.reads = Reads(self.shard, Backups(self.shard, self.replicas, self.next_round), self.index)
        self.upkeep = Upkeep(self.shard, self.catalogs, self.replicas, self.index)
        self.losses = Losses(self.shard)
        self.has_catalog = False
        self.deposed = False
        self.setback = self.upkeep_failure = ""
        self.stopped = ""
        self.confirmed_ms = 0
        self._services, self._accept_loss = services, accept_loss
        self._news = asyncio.Event()
        self._round_wanted = self._is_early = False
        # What waits for the next round, and for those that have begun and are not confirmed.
        self._round_awaited: asyncio.Event | None = None
        self._under_way: list[asyncio.Event] = []
        self._answered: dict[str, tuple[int, int | None]] = {}
        self._round_at = math.inf
        self._round_began = self._upkeep_at = 0.0
        self._setbacks = 0
        # The run of Redis in which this owner last opened the log.
        self._opened_in = ""

    def wake(self) -> None:
        self._news.set()

    def want_round(self) -> None:
        self._round_wanted = True
        self.wake()

    async def next_round(self) -> None:
        """Return once a round that begins after this call is confirmed."""
        self._round_awaited = awaited = self._round_awaited or asyncio.Event()
        self.want_round()
        await awaited.wait()

    def cursor_moved(self) -> None:
        self.reads.cursor_moved()
        grown = self.shard.unconfirmed_bytes > self._services.backlog_bytes // _EARLY_ROUND_PART
        if grown or not self.tenure.answering or self._round_at == math.inf:
            self._round_wanted |= grown
            self.wake()

    async def pause(self, seconds: float) -> None:
        """Wait for news, or for so long."""
        if not self.deposed:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._news.wait()
        self._news.clear()
        if self.deposed:
            raise Deposed("another worker holds the lease")

    async def close(self) -> None:
        self.tenure.redis_changed()
        await self.index.close()
        await self.replicas.close()
        for slot in list(self.shard.slots.values()):
            await slot.close()
        self.shard.queues.close()
        if self.has_catalog:
            self.has_catalog = False
            await self.catalogs.close()
        await asyncio.to_thread(shutil.rmtree, self.shard.directory, ignore_errors=True)

    # The rest is `World`.

    async def check_bucket(self) -> int:
        await self._services.look()
        return self._services.pairing.strays

    async def seal(self) -> None:
        last = self._services.pairing.newest
        until = time.monotonic() + _SEAL_PART * self._services.settings.round_seconds
        while self._has_time(until) and not (self._is_early or self._round_wanted):
            await self.pause(until - time.monotonic())
        async with self._services.sealing:
            await self._services.pairing.seal(last)

    async def record_loss(self, watermark: int) -> None:
        with _setbacks():
            await self.losses.record(watermark, self._services.pairing.newest.safe_ms)

    async def claim(self, epoch: int) -> bool:
        # The claim names its holder, so a PUT that took effect unseen is recognised when it is tried again.
        path, holder = layout.claim(self.shard.number, epoch), self.shard.holder.encode()
        with _setbacks():
            return await asyncio.to_thread(self._services.bucket.create, path, holder) == holder

    async def has_higher_claim(self, epoch: int) -> bool:
        with _setbacks():
            return (
                await asyncio.to_thread(highest_claim, self._services.bucket, self.shard.number, epoch)
                > epoch
            )

    async def restore_catalog(self) -> Restored:
        services, shard = self._services, self.shard
        with _setbacks():
            shard.directory.mkdir(exist_ok=True)
            path = shard.new_path("catalog")
            trimmed = await scripts.trimmed_to(services.connection, shard.number)
            await self.losses.load()
            if self._accept_loss:
                await self.losses.record_accepted(trimmed)
                catalog = await rebuild_catalog(
                    services.restorer, services.bucket, shard.number, trimmed, path
                )
            else:
                catalog = await services.restorer.catalog(shard.number, path)
            shard.queues.cells = await in_thread(QueuedCells, catalog.path)
            shard.use_catalog(catalog)
            self.has_catalog = True
            restored, self._answered = await in_thread(catalog.restored), await in_thread(catalog.answered)
        # Opening the log checks this too, but by then the short catalog would hide one that is put back.
        if restored.watermark < trimmed:
            raise _short_catalog(restored.watermark, trimmed)
        return restored

    def resume(self) -> None:
        answered, self._answered = self._answered, {}
        self.catalogs.due = {name: due_ms for name, (_, due_ms) in answered.items() if due_ms is not None}
        self.shard.resume({name: position for name, (position, _) in answered.items()})

    def needs_epoch(self) -> bool:
        return self.catalogs.needs_epoch()

    async def open_log(self, cursor: int, floor: int) -> Opened:
        limit_bytes = self._services.backlog_bytes
        share_bytes = int(limit_bytes * self._services.settings.workspace_share)
        # New entries get a later time than any before, by which a stream tells them from lost ones.
        floor = position_at(ms_of(floor) + 1)
        with _setbacks():
            connection = self._services.connection
            bounds, reopens = (limit_bytes, share_bytes), connection.run == self._opened_in
            outcome, position = await scripts.open_log(
                connection, self.shard.number, self.shard.holder, cursor, floor, *bounds, reopens
            )
            if outcome == "damaged":
                # The cursor may have passed a gap, so only what was trimmed is known to be whole.
                trimmed = await scripts.trimmed_to(connection, self.shard.number)
                await self.record_loss(max(trimmed, self.tenure.ledger.confirmed))
        if outcome == "trimmed":
            raise _short_catalog(cursor, position)
        if outcome in _NOT_OPENED:
            raise Setback(_NOT_OPENED[outcome])
        self.reads.forget_early()
        self._services.log_opened.set()
        self._opened_in = connection.run
        return Opened(connection.run, position, whole=outcome != "doubted")

    def apply(self, name: str, command: Command) -> None:
        self.shard.apply(name, command)

    async def read_up_to(self, position: int) -> None:
        while self.tenure.cursor < position and self.tenure.run is not None:
            await self.pause(_UPKEEP_SECONDS)

    async def wait_for_round(self) -> None:
        period = self._services.settings.round_seconds
        while self.tenure.run is not None and not self.tenure.leaving:
            now = time.monotonic()
            changed = self.tenure.cursor > self.tenure.ledger.confirmed or self._has_news()
            if changed and self._round_at == math.inf:
                # Each shard has its own phase, which spreads a worker's rounds over the period.
                phase = period * self.shard.number / self._services.shards
                self._round_at = now + period - (now + phase) % period
                self._upkeep_at = min(self._upkeep_at, now + _UPKEEP_SECONDS)
            # Upkeep comes first, or rounds that follow each other without a pause would starve it.
            if now >= self._upkeep_at:
                await self._keep_up()
                idle = not changed and self._services.clock.now_ms() - self.confirmed_ms > period * 1000
                idle = idle and not self.tenure.ledger.accounts
                self._upkeep_at = time.monotonic() + max(period / 3 if idle else 0, _UPKEEP_SECONDS)
            if self._round_wanted or time.monotonic() >= self._round_at:
                return
            await self.pause(min(self._round_at, self._upkeep_at) - time.monotonic())

    async def _keep_up(self) -> None:
        """A failure here must not stop rounds: trimming is what frees a Redis too full to take a job."""
        await self._services.turns.line_up()
        try:
            with _setbacks():
                if await self.upkeep.run():
                    self._round_wanted = True
            self.upkeep_failure = ""
        except Setback as setback:
            if str(setback) not in self.upkeep_failure:
                log.warning("upkeep failed", extra={"shard": self.shard.number, "cause": str(setback)})
            self.upkeep_failure = f"upkeep failed: {setback}"

    def _has_news(self) -> bool:
        return self.catalogs.has_news() or self.catalogs.has_changed_cells()

    def note_outlines(self) -> None:
        self._round_began = time.monotonic()
        self._is_early = self._round_wanted
        self._round_wanted, self.shard.unconfirmed_bytes = False, 0
        if self._round_awaited:
            self._under_way.append(self._round_awaited)
            self._round_awaited = None
        self.catalogs.note_outlines()

    async def sync_cells(self) -> None:
        if self.tenure.leaving and self.tenure.answering:
            await self.index.hand_over(_HANDOVER_SECONDS)
        until = time.monotonic() + _SYNC_PART * self._services.settings.round_seconds
        syncs = self.replicas.start_grown() if self.tenure.answering and not self.tenure.leaving else []
        if self._under_way:
            # Backups that come together share a round.
            until, syncs = time.monotonic() + _BACKUP_SECONDS, self.replicas.hurried()
        while self._has_time(until, bool(self._under_way)) and (
            syncs := [sync for sync in syncs if not sync.done()]
        ):
            await asyncio.wait(syncs, timeout=min(until - time.monotonic(), 0.1))

    def _has_time(self, until: float, even_if_awaited: bool = False) -> bool:
        awaited = (self._round_awaited or self._under_way) and not even_if_awaited
        return self.tenure.answering and not (awaited or self.tenure.leaving) and time.monotonic() < until

    async def write_catalog(self, round: Round) -> None:
        with _setbacks():
            await self.catalogs.write(round)

    async def trim(self, run: str, watermark: int) -> bool:
        with _setbacks():
            connection = self._services.connection
            return connection.run == run and await scripts.trim(
                connection, self.shard.number, self.shard.holder, watermark
            )

    def confirmed(self, round: Round) -> None:
        metrics.ROUND_SECONDS.observe(time.monotonic() - self._round_began)
        self.confirmed_ms = self._services.clock.now_ms()
        self.setback, self._setbacks, self._round_at = "", 0, math.inf
        self.catalogs.confirmed()
        self.upkeep.confirmed()
        while self._under_way:
            self._under_way.pop().set()

    def started_answering(self) -> None:
        self._services.outbox.publish(self.shard, self._services.channels.served, b"%d" % self.shard.number)
        self.index.start()
        log.info("serving shard", extra={"shard": self.shard.number, "epoch": self.tenure.epoch})

    async def release(self) -> None:
        with suppress(OSError):
            await scripts.release(
                self._services.connection, self.shard.number, self.shard.holder, self.tenure.epoch
            )

    async def back_off(self, setback: Setback) -> None:
        if str(setback) != self.setback:
            log.warning("shard held up", extra={"shard": self.shard.number, "cause": str(setback)})
        self.setback = str(setback)
        self._setbacks += 1
        self._round_at = time.monotonic()
        longest = REFUSAL_SECONDS if isinstance(setback.__cause__, BucketRefusal) else 1
        await asyncio.sleep(min(0.025 * 2 ** min(self._setbacks, 10), longest))
        await self.pause(0)
