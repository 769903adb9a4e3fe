"""Requests that stay out of the log, but are ordered by it.

A request carries the log's last position when it was sent. It waits until the shard has read that far, and
then until its cell has applied what was held for it. So it sees every write queued before it.

A read is tried on the loop, under an allowance. One that is slow, costly or large is read from a read-only
view by a runner. So are those that senders repeat when a worker has died, since one of them may have killed
it.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any, TypeVar

import apsw
import msgspec

from cellq_core.api.base import Op, Read
from cellq_core.api.cells import Backup, GetCell
from cellq_core.api.changes import ListChanges
from cellq_core.api.delivery import ReadPending
from cellq_core.api.documents import ReadDocuments, SearchDocuments
from cellq_core.api.embeddings import Embed
from cellq_core.api.events import ReadEvents
from cellq_core.api.listing import ListCells
from cellq_core.api.memory.commands import ReadTransactionTime, SearchMemories
from cellq_core.api.queues import CountQueues, Offer
from cellq_core.api.retention import CountCells
from cellq_core.api.search import ListCandidates
from cellq_core.api.seeds import SeedRead
from cellq_core.api.shard import Ping, ReadCut
from cellq_core.api.streams import ReadStream
from cellq_core.api.transfer import SealSeed, StagePart
from cellq_core.api.trash import ReadTrashTime
from cellq_core.embedding import by_worker
from cellq_core.errors import CellqError, TooLarge, Unavailable
from cellq_core.identity import cell_name
from cellq_core.redis.wire import Envelope, Spooled
from cellq_worker.cell import BadCellFile, CellFile, Costly, read_missing, read_view
from cellq_worker.cell.costs import QUICK_MESSAGE_BYTES
from cellq_worker.cell.recent import read_recent
from cellq_worker.protocol.tenure import Setback
from cellq_worker.runners.pool import Deadly, OutOfMemory
from cellq_worker.shard import across
from cellq_worker.shard.backups import Backups
from cellq_worker.shard.index import Index
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.pending import answer_probe
from cellq_worker.shard.slot import Slot
from cellq_worker.spool import INLINE_BYTES
from cellq_worker.storage.seeds import INLINE_SEED_BYTES

log = logging.getLogger(__name__)

# Senders repeat what is unanswered as soon as a new owner answers.
_DOUBT_SECONDS = 2
# A sender waits this many times the request time for a slow read.
_SLOW_READ_PATIENCE = 10
_SMALL_SEARCH_BYTES = 32 * 2**10

R = TypeVar("R", bound=Read)
# A way to answer a read. It is told why the cell cannot be read, if so, and whether the read is doubted.
_Way = Callable[[Slot, Envelope, R, Unavailable | None, bool], None]


def as_refusal(error: Exception) -> CellqError:
    """What to tell the sender of a request that changes no cell."""
    if isinstance(error, CellqError):
        return error
    if isinstance(error, OutOfMemory):
        return TooLarge(f"The read was stopped: {error}.")
    if isinstance(error, OSError | apsw.Error | Deadly | Setback):
        return Unavailable(f"The worker could not answer: {str(error).rstrip('.')}.")
    log.error("a request failed", exc_info=error)
    return Unavailable(f"The worker could not answer: it logged a {type(error).__name__}.")


def _if_small(result: bytes | Iterator[bytes]) -> bytes | None:
    if isinstance(result, bytes):
        return result
    chunks, size = [], 0
    for chunk in result:
        chunks.append(chunk)
        size += len(chunk)
        if size > INLINE_BYTES:
            return None
    return b"".join(chunks)


def _if_quick(file: CellFile, envelope: Envelope, op: Read, now_ms: int) -> bytes | None:
    if len(envelope.op) > QUICK_MESSAGE_BYTES or file.is_slow(op):
        return None
    try:
        return _if_small(file.read(op, now_ms, quick=True))
    except Costly:
        return None


def _wants_cache(op: Read) -> bool:
    """Whether it is a search by meaning that cannot take much memory, as a long list of queries could."""
    if (
        isinstance(op, ReadDocuments)
        and len(op.queries) == 1
        and isinstance(only := op.queries[0], SearchDocuments)
    ):
        return only.vector is not None and len(only.vector) + len(only.filter) <= _SMALL_SEARCH_BYTES
    return isinstance(op, SearchMemories)


class Reads:
    def __init__(self, shard: Shard, backups: Backups, index: Index) -> None:
        self._shard, self._services, self._backups, self._index = shard, shard.services, backups, index
        self._now_ms = shard.clock_ms
        self._early: list[tuple[int, Envelope, Op]] = []
        # Requests under way, so that one sent again does not start the work again.
        self._started: set[tuple[str, int]] = set()
        self._doubt_until: float | None = None
        # The cells that have had a read kill a runner. All their reads are doubted.
        self._deadly: set[str] = set()

    def take(self, position: int, envelope: Envelope, op: Op) -> None:
        if not self._shard.tenure.answering or (envelope.sender, envelope.token) in self._started:
            return
        if position > self._shard.tenure.cursor:
            self._early.append((position, envelope, op))
            return
        try:
            if isinstance(op, Read):
                self._read(envelope, op)
            else:
                self._ask_shard(envelope, op)
        except Exception as error:
            self._shard.refuse(envelope, as_refusal(error))

    def cursor_moved(self) -> None:
        if self._early:
            early, self._early = self._early, []
            for request in early:
                self.take(*request)

    def forget_early(self) -> None:
        """Positions from another run of Redis may never come. Their senders ask again."""
        self._early.clear()

    def _read(self, envelope: Envelope, op: Read) -> None:
        shard = self._shard
        name = cell_name(envelope.workspace, envelope.cell)
        if type(op) is ReadStream:
            shard.watch(name, envelope.sender)
            op.lost_ms = shard.lost_ms
        doubted = self._doubts(name)
        if (slot := shard.known_slot(name)) is None:
            asked = GetCell() if isinstance(op, Backup) else op
            shard.reply(envelope, read_missing(envelope.workspace, envelope.cell, asked))
        elif slot.is_readable():
            self._read_file(slot, envelope, op, None, doubted)
        elif type(op) is not ReadEvents:
            self._read_later(self._read_file, slot, envelope, op, doubted)
        elif slot.is_level():
            self._read_events(slot, envelope, op, None, doubted)
        else:
            self._read_later(self._read_events, slot, envelope, op, doubted, needs_file=False)

    def _read_later(
        self, read: _Way[R], slot: Slot, envelope: Envelope, op: R, doubted: bool, needs_file: bool = True
    ) -> None:
        self._started.add((envelope.sender, envelope.token))
        slot.when_ready(lambda refusal: read(slot, envelope, op, refusal, doubted), needs_file)

    def _read_events(
        self, slot: Slot, envelope: Envelope, op: ReadEvents, refusal: Unavailable | None, doubted: bool
    ) -> None:
        """A page that needs no file is too small to have killed a worker, so it is never doubted."""
        self._started.discard((envelope.sender, envelope.token))
        try:
            if refusal or (outline := slot.answered_outline()) is None:
                raise refusal or Costly
            appends = self._shard.plain_appends(slot)
            self._shard.reply(envelope, read_recent(outline, op, self._now_ms(), appends))
        except Costly:
            self._read_later(self._read_file, slot, envelope, op, doubted)
        except Exception as error:
            self._shard.refuse(envelope, as_refusal(error))

    def _doubts(self, name: str) -> bool:
        if not self._shard.after_death:
            return name in self._deadly
        self._doubt_until = self._doubt_until or time.monotonic() + _DOUBT_SECONDS
        return time.monotonic() < self._doubt_until or name in self._deadly

    def _read_file(
        self, slot: Slot, envelope: Envelope, op: Read, refusal: Unavailable | None, doubted: bool
    ) -> None:
        self._started.discard((envelope.sender, envelope.token))
        try:
            if refusal or (file := slot.local.open) is None:
                raise refusal or Unavailable("The cell's file is not open.")
            if isinstance(op, Backup):
                _if_small(file.read(GetCell(), self._now_ms()))
                self._beside(envelope, self._backups.back_up(slot, op.evict))
            elif not doubted and (body := _if_quick(file, envelope, op, self._now_ms())) is not None:
                self._shard.reply(envelope, body)
            else:
                path = slot.share().path
                slot.state.lend()
                self._beside(envelope, self._read_view(slot, path, envelope, op, doubted))
        except apsw.BusyError:
            asyncio.get_running_loop().call_later(0.002, self.take, 0, envelope, op)
        except Exception as error:
            if isinstance(error, apsw.Error | BadCellFile):
                # SQLite may have rolled back the open transaction.
                slot.reopen(error)
            self._shard.refuse(envelope, as_refusal(error))

    def _beside(self, envelope: Envelope, work: Coroutine[Any, Any, bytes | Spooled | None]) -> None:
        async def answer() -> None:
            try:
                if (body := await work) is not None:
                    self._shard.reply(envelope, body)
            except Exception as error:
                self._shard.refuse(envelope, as_refusal(error))
            finally:
                self._started.discard((envelope.sender, envelope.token))

        self._started.add((envelope.sender, envelope.token))
        self._services.spawn(answer())

    async def _read_view(
        self, slot: Slot, path: Path, envelope: Envelope, op: Read, doubted: bool
    ) -> bytes | Spooled | None:
        services = self._services
        try:
            async with services.views:
                file = await self._fill(path, slot, op, doubted)
        except Exception as error:
            if isinstance(error, Deadly) and doubted:
                self._deadly.add(slot.name)
            if slot.local.path == path and not isinstance(error, apsw.BusyError):
                raise
            # The file was locked for a moment, or a scrub replaced it.
            asyncio.get_running_loop().call_later(0.002, self.take, 0, envelope, op)
            return None
        finally:
            slot.state.take_back()
        if not isinstance(op, SeedRead):
            return services.spool.offer(file)
        with closing(file):
            if file.seek(0, os.SEEK_END) > INLINE_SEED_BYTES:
                await services.pairing.look()
            file.seek(0)
            target = cell_name(slot.workspace, op.target)
            seed = await asyncio.to_thread(services.seeds.store, target, file, self._now_ms())
        return msgspec.json.encode(seed)

    async def _fill(self, path: Path, slot: Slot, op: Read, doubted: bool) -> IO[bytes]:
        services, arguments = self._services, (path, slot.workspace, slot.id, op, self._now_ms())
        if _wants_cache(op) and not doubted:
            # The cache of vectors is in this process.
            return await asyncio.to_thread(services.spool.fill, read_view(*arguments))
        try:
            async with asyncio.timeout(_SLOW_READ_PATIENCE * services.settings.request_seconds):
                return (await services.runners.run(services.spool.fill, read_view, *arguments))[0]
        except TimeoutError:
            raise TooLarge("The read took longer than any sender waits; ask for less at once.") from None

    def _ask_shard(self, envelope: Envelope, op: Op) -> None:
        seeds = self._services.seeds
        match op:
            case Ping():
                self._shard.reply(envelope, b"")
            case ReadPending():
                early = ((waiting.sender, waiting.token) for _, waiting, _ in self._early)
                answer_probe(self._shard, envelope, op, [*self._started, *early])
            case ListCells():
                self._beside(envelope, across.list_cells(self._shard, envelope.workspace, op))
            case ReadCut():
                self._beside(envelope, self._backups.cut(self._shard.tenure.cursor))
            case Embed():
                seconds = self._services.settings.request_seconds
                self._beside(envelope, by_worker.answer(self._services.embedder, op, seconds))
            case CountCells():
                self._beside(envelope, across.count_cells(self._shard, envelope.workspace, op))
            case ReadTrashTime():
                self._shard.reply(envelope, b"%d" % self._services.settings.trash_ms)
            case ReadTransactionTime():
                self._shard.reply(envelope, b"%d" % self._services.settings.transaction_ms)
            case ListChanges():
                self._beside(envelope, across.list_changes(self._shard, envelope.workspace, op))
            case ListCandidates():
                self._beside(
                    envelope, across.list_candidates(self._shard, self._index, envelope.workspace, op)
                )
            case Offer():
                self._shard.reply(
                    envelope, msgspec.json.encode(self._shard.queues.offer(envelope.workspace, op))
                )
            case CountQueues():
                self._beside(envelope, across.count_queues(self._shard, envelope.workspace, op))
            case StagePart(target, data):
                self._beside(envelope, self._stage(cell_name(envelope.workspace, target), data))
            case SealSeed(target, parts):
                name = cell_name(envelope.workspace, target)
                self._beside(
                    envelope, asyncio.to_thread(lambda: msgspec.json.encode(seeds.seal(name, parts)))
                )
            case _:
                raise Unavailable("A write was sent as a read.")

    async def _stage(self, name: str, data: bytes) -> bytes:
        await self._services.pairing.look()
        return (await asyncio.to_thread(self._services.seeds.stage, name, data, self._now_ms())).encode()
