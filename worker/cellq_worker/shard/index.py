"""A shard's index, which says which of its cells may match a search. It is made behind the replies.

It is never wrong, only slow: a search first has it take in what has changed, and a cell whose events it
still lacks is *owed*, and a candidate for every search. That is so after a takeover, a redaction or a copy,
and for what an earlier release stored. Owed cells are read from their commands if the ledger has those, and
otherwise from their files.

So a cell that the index fails to take in is not parked: it stays owed, and searches still find its events.
A batch that fails is read again from files, one cell at a time, which singles that cell out.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import apsw

from cellq_core.api.search import SearchCell
from cellq_core.errors import Unavailable
from cellq_worker.cell.handling import Appended
from cellq_worker.cell.state import Header
from cellq_worker.containment import is_cells_fault
from cellq_worker.protocol.tenure import Setback
from cellq_worker.runners import indexing
from cellq_worker.runners.pool import Deadly
from cellq_worker.search.query import parse_query
from cellq_worker.search.reach import BadSegment, Reach
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.index_files import IndexFiles
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.slot import Slot
from cellq_worker.shard.unindexed import Pending
from cellq_worker.storage.bucket import REFUSAL_SECONDS, BucketRefusal
from cellq_worker.storage.restores import DamagedReplica

log = logging.getLogger(__name__)

_SAVE_ROUNDS = 12
_CELLS_A_BATCH = 256
_COMMANDS_BYTES = 2**20
_RETRY_SECONDS = 2
_EXPECTED = OSError, apsw.Error, Setback, Deadly, BadSegment, DamagedReplica


class Index:
    def __init__(self, shard: Shard, catalogs: Catalogs) -> None:
        self.files = IndexFiles(shard, catalogs)
        # By cell, the position that it must be read up to. The last come first.
        self.owed: dict[str, int] = {}
        # The cells that it has failed to take in, and why. No batch includes them.
        self._refused: dict[str, str] = {}
        self._failure, self._retry_seconds = "", _RETRY_SECONDS
        # Why each of its loops keeps failing.
        self.failures: dict[object, str] = {}
        self._shard, self._services, self._unindexed = shard, shard.services, shard.unindexed
        self._loaded, self._owes = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[object]] = []
        self._save_at = self._scrub_at = math.inf

    @property
    def problems(self) -> list[str]:
        named = ((self._shard.describe(name), cause) for name, cause in self._refused.items())
        return [
            f"every search opens the cell {cell}, which cannot be indexed: {cause}" for cell, cause in named
        ]

    def start(self) -> None:
        steps = () if self._tasks else (self._keep_up, self._catch_up)
        self._tasks += (self._services.spawn(self._repeat(step)) for step in steps)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def candidates(self, search: SearchCell) -> set[str]:
        """The names of all cells with a hit, in any workspace, and of some others."""
        if not (query := parse_query(search.q)).terms:
            return set()
        await _until(self._loaded, self._services.settings.request_seconds / 2)
        async with self.files.lock:
            if self._loaded.is_set():
                await self._try(self._take_in)
            if self._loaded.is_set() and self.owed:
                # Far cheaper than making the file of each.
                await self._try(self._read_commands)
            if not self._loaded.is_set():
                raise Unavailable(f"Shard {self._shard.number} is still loading its index.")
            try:
                found = await self.files.matching(query, search.event_type)
            except BadSegment as error:
                self._fail(error)
                raise Unavailable(f"Shard {self._shard.number} is loading its index again.") from None
            return found.union(self.owed)

    async def hand_over(self, seconds: float) -> None:
        """Save, so that the next owner need open no cell."""
        if self._loaded.is_set():
            self._tasks.append(saving := self._services.spawn(self._try(self._save)))
            await asyncio.wait([saving], timeout=seconds)

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            if await self._try(step):
                self.failures.pop(step, None)
            else:
                self.failures[step] = f"indexing failed: {self._failure}"
                await asyncio.sleep(self._retry_seconds)

    async def _try(self, step: Callable[[], Awaitable[object]]) -> bool:
        try:
            await step()
        except Exception as error:
            self._fail(error)
            return False
        return True

    def _fail(self, error: Exception) -> None:
        if (cause := _cause(error)) != self._failure:
            details = {"shard": self._shard.number, "cause": cause}
            log.warning(
                "indexing failed", extra=details, exc_info=None if isinstance(error, _EXPECTED) else error
            )
        self._failure = cause
        self._retry_seconds = REFUSAL_SECONDS if isinstance(error, BucketRefusal) else _RETRY_SECONDS
        if isinstance(error, BadSegment):
            self._loaded.clear()
            self._unindexed.news.set()

    async def _keep_up(self) -> None:
        if not self._loaded.is_set():
            await self._load()
        now, settings, files = time.monotonic(), self._services.settings, self.files
        if files.floors:
            self._scrub_at = min(self._scrub_at, now + settings.erase_step_seconds)
        if self._unindexed.cells or not files.is_saved:
            seconds = min(_SAVE_ROUNDS * settings.round_seconds, settings.erase_step_seconds)
            self._save_at = min(self._save_at, now + seconds)
        if now >= self._scrub_at:
            await files.scrub()
            self._save_at, self._scrub_at = now, math.inf
        if now >= self._save_at:
            await self._save()
            self._save_at, self._failure = math.inf, ""
        elif self._unindexed.has_batch:
            async with files.lock:
                await self._take_in()
        else:
            self._unindexed.news.clear()
            due = min(self._save_at, self._scrub_at)
            await _until(self._unindexed.news, None if due == math.inf else due - now)

    async def _save(self) -> None:
        async with self.files.lock:
            await self._take_in()
        await self.files.save()

    async def _load(self) -> None:
        """Fetch the segments, and find what the cells have that they lack, or no longer have."""
        files = self.files
        async with files.lock:
            reaches = await files.load()
        owed = []
        for digit in "0123456789abcdef":
            async with self._services.turns.in_background():
                for name, position, sequence in self._shard.listing.current().lengths(digit):
                    reach = reaches.pop(name, None)
                    if not reach or reach.sequence != sequence or reach.position < position:
                        owed.append((position, name))
        files.floors |= {name: reach.born + 1 for name, reach in reaches.items()}
        self.owed, self._refused = {name: 0 for _, name in sorted(owed)}, {}
        self._failure = ""
        self._loaded.set()
        self._owes.set()

    def _span(self, name: str, header: Header, reach: Reach | None) -> tuple[Reach, Reach]:
        """From where to where the cell has to be read. Entries that it has outlived are made void."""
        floors = self.files.floors
        floor = max(header.incarnation, header.erased_position, header.deleted_position, floors.get(name, 0))
        if reach and reach.born >= floor and reach.sequence <= header.event_sequence:
            return reach, Reach(reach.born, header.event_sequence, header.position)
        if reach:
            floor = floors[name] = max(floor, reach.born + 1)
            self._unindexed.news.set()
        born = max(floor, header.position)
        return Reach(born, 0, 0), Reach(born, header.event_sequence, header.position)

    async def _take_in(self) -> None:
        """Index the changed cells from the events that they were given. The others are then owed."""
        headers, size_bytes, changed = {}, self._unindexed.size_bytes, self._unindexed.take()
        for name, pending in changed.items():
            self.owed.pop(name, None)
            self.owed[name] = pending.slot.state.answered
            if header := _header_of(pending.slot):
                headers[name] = header
        try:
            reaches, cells = await self.files.reaches(list(headers)), {}
            for name, header in headers.items():
                start, goal = self._span(name, header, reaches.get(name))
                if not goal.sequence or start == goal:
                    self._settle(name)
                elif name in self._refused:
                    continue
                elif (events := _events_after(start, header, changed[name])) is not None:
                    cells[name] = goal, events
            if cells:
                await self.files.add(cells, size_bytes, indexing.from_events, cells)
                self.files.remember({name: goal for name, (goal, _) in cells.items()})
            for name in cells:
                del self.owed[name]
        finally:
            if self.owed:
                self._owes.set()

    def _settle(self, name: str) -> None:
        self.owed.pop(name, None)
        self._refused.pop(name, None)

    async def _catch_up(self) -> None:
        await self._owes.wait()
        await self._loaded.wait()
        async with self.files.lock:
            if not (count := min(len(self.owed), _CELLS_A_BATCH)):
                self._owes.clear()
                return
            rest = await self._read_commands()
        for name in rest:
            if name in self.owed and (slot := self._shard.known_slot(name)):
                async with self._services.index_reads:
                    await self._try(partial(self._read_file, slot))
                self._unindexed.news.set()
            else:
                self._settle(name)
        # Those that cannot be read now go to the back.
        if stuck := {name: self.owed.pop(name) for name in rest if name in self.owed}:
            self.owed = stuck | self.owed
        self._unindexed.news.set()
        if len(stuck) == count:
            self._owes.clear()
            await _until(self._owes, self._services.settings.round_seconds)
            self._owes.set()

    async def _read_commands(self) -> list[str]:
        """Index a batch of the owed cells. Returns those of them that need their files."""
        names = list(islice(reversed(self.owed), _CELLS_A_BATCH))
        shard, reaches = self._shard, await self.files.reaches(names)
        cells, rest, room_bytes = {}, [], _COMMANDS_BYTES
        for name in names:
            await self._services.turns.wait()
            if room_bytes < 0:
                break
            rest.append(name)
            slot = shard.known_slot(name) if shard.ledger.last(name) and name not in self._refused else None
            if not slot or not (header := _header_of(slot)):
                continue
            start, goal = self._span(name, header, reaches.get(name))
            after = start.position or header.incarnation - 1
            is_plain = not header.thread and header.erased_position <= after + 1
            if is_plain and after >= slot.state.covered and shard.ledger.size_of(name) <= 4 * _COMMANDS_BYTES:
                messages = [
                    message for at, message in shard.commands_after(name, after) if at <= goal.position
                ]
                cells[name] = goal, messages, goal.sequence - start.sequence
                room_bytes -= sum(map(len, messages))
        done: set[str] = set()
        try:
            if cells:
                # They may be what killed the last owner, so never in a thread.
                done.update(await self.files.add(cells, indexing.PART_BYTES, indexing.from_commands, cells))
        except Exception as error:
            if isinstance(error, BadSegment) or not is_cells_fault(error):
                raise
            self._fail(error)
        for name in done:
            del self.owed[name]
        return [name for name in rest if name not in done]

    async def _read_file(self, slot: Slot) -> None:
        was_away, name = slot.local.path is None, slot.name
        with slot.lent():
            await slot.prefetch()
            is_ready = await slot.ready()
            while is_ready:
                async with slot.paused:
                    file = await slot.open_shared()
                    header = file.outline().header
                async with self.files.lock:
                    if header.position < self.owed.get(name, math.inf):
                        break
                    start, goal = self._span(name, header, (await self.files.reaches([name])).get(name))
                    reached: Reach | None = goal
                    if goal.sequence:
                        reached = await self._add_file(name, header.size_bytes, file.path, start, goal)
                    if reached is None:
                        self.files.floors[name] = start.born + 1
                    elif reached == goal:
                        self._settle(name)
                        break
        if was_away and not self._shard.ledger.last(name):
            slot.evict()

    async def _add_file(
        self, name: str, size_bytes: int, path: Path, start: Reach, goal: Reach
    ) -> Reach | None:
        try:
            return await self.files.add([name], size_bytes, indexing.from_file, path, name, start, goal)
        except Exception as error:
            if is_cells_fault(error) and not isinstance(error, BadSegment):
                self._refused[name] = _cause(error)
            raise


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, _EXPECTED) else type(error).__name__


async def _until(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _header_of(slot: Slot) -> Header | None:
    """As of the cell's last answer, if that is known without its file."""
    outline = slot.outline() and slot.answered_outline()
    return outline.header if outline else None


def _events_after(start: Reach, header: Header, pending: Pending) -> list[Appended] | None:
    """None unless they are all there, and none may have been erased."""
    if not start.position and pending.since < max(header.erased_position, header.deleted_position):
        return None
    events = pending.events
    if pending.since <= start.position:
        events = [event for event in events if event[0] > start.sequence]
    wanted = range(start.sequence + 1, header.event_sequence + 1)
    return events if len(events) == len(wanted) and [*map(itemgetter(0), events)] == [*wanted] else None
