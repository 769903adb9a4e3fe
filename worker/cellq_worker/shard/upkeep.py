"""What an owner does between rounds: it finds garbage, drives erasure, and keeps the jobs supplied.

Only the owner names garbage, in its catalog, and jobs get it only after a confirmed round. Whatever Redis
loses of their queues is found again here.

An erasure goes through three steps. The cell is *scrubbed* into a new file under a new prefix. Then the shard
is *purged*: its catalog is rewritten under a new epoch, and its log trimmed. Then a job sweeps the old
prefixes away and has Redis rewrite its AOF.
"""

import asyncio
import secrets
import time
from collections.abc import Hashable
from itertools import islice

from cellq_core import limits
from cellq_core.positions import ms_of, position_at
from cellq_core.redis import names
from cellq_worker import scripts
from cellq_worker.jobs.chores import enabled_chores
from cellq_worker.jobs.garbage import AOF
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.index import Index
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.replicas import Replicas
from cellq_worker.storage import layout
from cellq_worker.storage.seeds import part_in

_CELLS_A_JOB = 100
_PATHS_A_JOB = 2000
_LONGEST_RETRY_SECONDS = 900


class Retries:
    """Says when work that was handed to a job, and is still not done, should be handed over again."""

    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self._first_seconds, self._longest_seconds = first_seconds, longest_seconds
        self._handed: dict[Hashable, tuple[float, float]] = {}

    def is_due(self, work: Hashable) -> bool:
        now = time.monotonic()
        due_at, seconds = self._handed.get(work, (now, self._first_seconds))
        if now >= due_at:
            self._handed[work] = now + seconds, min(2 * seconds, self._longest_seconds)
        return now >= due_at

    def forget_all(self) -> None:
        self._handed.clear()

    def forget_old(self) -> None:
        cutoff = time.monotonic() - self._first_seconds
        self._handed = {work: times for work, times in self._handed.items() if times[0] > cutoff}


class Upkeep:
    def __init__(self, shard: Shard, catalogs: Catalogs, replicas: Replicas, index: Index) -> None:
        self._shard, self._services = shard, shard.services
        self._catalogs, self._replicas, self._index = catalogs, replicas, index
        settings = shard.services.settings
        step = settings.erase_step_seconds
        self._retries = Retries(min(30, 2 * step), min(_LONGEST_RETRY_SECONDS, 2 * step))
        # Garbage of confirmed rounds that no job has yet reported gone.
        self._garbage: dict[str, int] = {}
        self._survey_at = 0.0
        self._drill_at = (
            time.monotonic() + settings.drill_seconds * (1 + shard.number) / shard.services.shards
        )

    def confirmed(self) -> None:
        swept = self._catalogs.changes.swept
        self._garbage = {path: n for path, n in self._shard.catalog.garbage().items() if path not in swept}

    def pending_erasures(self) -> int:
        shard = self._shard
        cells = {row.name for row in shard.catalog.rows_to_scrub(limits.INTEGER)}
        cells |= self._catalogs.due.keys() - shard.slots.keys()
        cells |= shard.listing.current().with_trash()
        for name, slot in list(shard.slots.items()):
            outline, row = slot.outline(), slot.confirmed_row
            if (
                outline.header.erased_position > (row.scrubbed if row else 0)
                if outline
                else name in self._catalogs.due
            ):
                cells.add(name)
        swept = self._catalogs.changes.swept
        unswept = {path: count for path, count in shard.catalog.garbage().items() if path not in swept}
        count = len(cells) + shard.catalog.scrubbed()[0] + sum(unswept.values())
        return count or int(self._index.files.holds_erased(unswept))

    async def run(self) -> bool:
        """Returns whether a round is needed now."""
        self._shard.forget_old_watches()
        self._retries.forget_old()
        self._replicas.keep_up()
        try:
            await self._hand_over_chores()
            await self._hand_over_garbage()
        except OSError:
            # What was about to be handed over must not wait as if it had been.
            self._retries.forget_all()
            raise
        wanted = False
        scrubbed_cells, since_ms = self._shard.catalog.scrubbed()
        purge_ms = since_ms + self._services.settings.erase_step_seconds * 1000
        purge = scrubbed_cells and self._shard.clock_ms() >= purge_ms
        if purge or time.monotonic() >= self._survey_at:
            wanted |= await self._survey()
        if purge and await self._tick():
            wanted = True
            self._catalogs.want_rewrite()
            self._catalogs.changes.purge = f"{AOF}{secrets.token_hex(8)}"
        if time.monotonic() >= self._drill_at:
            await self._drill()
        return wanted

    async def _tick(self) -> int:
        """Bring the cursor up to the present, and return it; or 0 if the log does not move."""
        shard, services = self._shard, self._services
        position = await scripts.tick(services.connection, services.clock, shard.number, shard.holder)
        for _ in range(100):
            if shard.tenure.cursor >= position:
                return position
            await asyncio.sleep(0.01)
        return 0

    async def _survey(self) -> bool:
        """Name as garbage what no row needs: lower catalogs, abandoned uploads, old seeds and tombstones."""
        shard, bucket, changes = self._shard, self._services.bucket, self._catalogs.changes
        self._survey_at = time.monotonic() + min(30, self._services.settings.survey_seconds)
        catalogs = await asyncio.to_thread(bucket.prefixes, layout.shard_root(shard.number))
        replicas = await asyncio.to_thread(bucket.prefixes, layout.replicas(shard.number))
        seeds = await asyncio.to_thread(bucket.objects, layout.seeds(shard.number))
        segments = await asyncio.to_thread(bucket.objects, layout.segments(shard.number))
        in_use = self._catalogs.prefixes_in_use() | self._replicas.uploads.prefixes_under_way()
        epoch = shard.tenure.epoch
        # A higher epoch's prefixes are a successor's. This owner is then about to learn that it is deposed.
        found = {p for p in catalogs if (part := layout.last_part(p)).isdecimal() and int(part) < epoch}
        found |= {p for p in replicas if p not in in_use and (r := layout.parse_replica(p)) and r[1] <= epoch}
        unused = set(segments) - self._index.files.copies_in_use()
        found |= {path for path in unused if 0 < (layout.segment_epoch(path) or 0) <= epoch}
        found |= await self._expired_seeds(seeds)
        await self._forget_tombstones()
        changes.garbage |= found - self._garbage.keys()
        changes.swept -= changes.garbage
        await self._heal_failed_drills()
        await self._replicas.uploads.abort_abandoned()
        self._survey_at = time.monotonic() + self._services.settings.survey_seconds
        return bool(changes.garbage or changes.forgotten)

    async def _expired_seeds(self, paths: list[str]) -> set[str]:
        now_ms = self._shard.clock_ms()
        parts = {path: found for path in paths if (found := part_in(path)) and found[1] < now_ms}
        # Commands after the tick are too late for these seeds, and those before it are in the ledger or
        # covered.
        log_ms = ms_of(await self._tick()) if parts else 0
        expired = set()
        for path, (part, expires_ms) in parts.items():
            held = self._shard.commands_after(layout.last_part(path).partition(".")[0], 0)
            if expires_ms < log_ms and not any(part.encode() in message for _, message in held):
                expired.add(path)
        return expired

    async def _forget_tombstones(self) -> None:
        shard = self._shard
        if not shard.catalog.tombstones_below(position_at(self._shard.clock_ms() - limits.RECEIPT_MS)):
            return
        log_ms = ms_of(await self._tick())
        for row in shard.catalog.tombstones_below(position_at(log_ms - limits.RECEIPT_MS)):
            if slot := shard.slots.get(row.name):
                slot.evict()
            if not shard.ledger.last(row.name) and row.name not in shard.slots:
                self._catalogs.changes.forgotten.add(row.name)

    async def _hand_over_garbage(self) -> None:
        if not self._garbage:
            return
        for path in await self._services.connection.call("SPOP", names.swept(self._shard.number), 100_000):
            if self._garbage.pop(path.decode(), None) is not None:
                self._catalogs.changes.swept.add(path.decode())
        # The AOF's items come last, so that the erasures they stand for are complete when they are swept.
        due = [path for path in self._garbage if self._retries.is_due(path)]
        for at in range(0, len(due), _PATHS_A_JOB):
            await self._services.jobs.sweep(self._shard.number, due[at : at + _PATHS_A_JOB])

    async def _hand_over_chores(self) -> None:
        shard = self._shard
        # Cells that changed since their rows are asked directly, so that their chores need not wait a round.
        recent = [
            (slot, o.chores) for slot in list(shard.changed.values()) if (o := slot.outline()) and o.chores
        ]
        for chore, how in enabled_chores().items():
            now = self._shard.clock_ms() - how.wait_ms(self._services.settings)
            wanted = [(s.workspace, s.id, c[chore]) for s, c in recent if c.get(chore, now + 1) <= now]
            wanted += shard.catalog.due_chores(chore, now)
            due = (
                (workspace, cell)
                for workspace, cell, ms in wanted
                if self._retries.is_due((chore, workspace, cell, ms))
            )
            while cells := list(islice(due, _CELLS_A_JOB)):
                await self._services.jobs.run_chore(chore, cells)

    async def _drill(self) -> None:
        self._drill_at = time.monotonic() + self._services.settings.drill_seconds
        await self._heal_failed_drills()
        if row := self._shard.catalog.row_from(secrets.token_hex(16)):
            await self._services.jobs.drill(row)

    async def _heal_failed_drills(self) -> None:
        for prefix in await self.failed_drills():
            replica = layout.parse_replica(prefix)
            slot = self._shard.slots.get(replica[0]) if replica else None
            if slot and slot.row and slot.row.prefix == prefix:
                self._replicas.renew(slot.name)
            # The cause may have passed, and only a drill that succeeds ends the report.
            if replica and (row := self._shard.catalog.row(replica[0])):
                await self._services.jobs.drill(row)

    async def failed_drills(self) -> dict[str, str]:
        """What drills found wrong, by prefix. Reports on prefixes no longer in use are dropped."""
        connection, failed = self._services.connection, {}
        for prefix, cause in (await read_problems(self._shard)).items():
            if prefix.startswith(layout.replicas(self._shard.number)) and (
                replica := layout.parse_replica(prefix)
            ):
                row = self._shard.catalog.row(replica[0])
                if row and row.prefix == prefix:
                    failed[prefix] = cause
                else:
                    await connection.call("HDEL", names.PROBLEMS, prefix)
        return failed


async def read_problems(shard: Shard) -> dict[str, str]:
    found = await shard.services.connection.call("HGETALL", names.PROBLEMS)
    return {key.decode(): value.decode() for key, value in zip(found[::2], found[1::2], strict=True)}
