"""A cell's place on its worker: its outline, its local file, and what waits for them.

`protocol.slot` decides each step, and this takes it. While nothing waits, a command is answered at once.
Anything else (a restore, a file that has to catch up, a command that has to apply `apart`, a lock that
Litestream holds, a failure) starts the slot's own task, so other cells carry on. A slot keeps no queue of
writes: they are in the shard's ledger.
"""

import asyncio
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import apsw

from cellq_core.errors import Unavailable
from cellq_core.redis.wire import Envelope, decode_envelope
from cellq_worker.cell import Applied, BadCellFile, CellFile, Costly, Outline
from cellq_worker.cell.duty import NO_DUTY, Duty
from cellq_worker.cell.outline import LastAppend
from cellq_worker.containment import CellFault, is_cells_fault
from cellq_worker.protocol.ledger import Command
from cellq_worker.protocol.slot import File, SlotState, Step, Work
from cellq_worker.runners.pool import Deadly
from cellq_worker.runners.work import UnknownCommand, apply_quickly, apply_to_outline
from cellq_worker.shard.apart import apply_apart, apply_apart_to_outline
from cellq_worker.shard.host import Host
from cellq_worker.shard.local_file import LocalFile
from cellq_worker.shard.rests import Rests
from cellq_worker.storage.catalog import Outlined
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.restores import DamagedReplica

log = logging.getLogger(__name__)

_BUSY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 5
_LONGEST_DEADLY_RETRY_SECONDS = 60
# A cell whose commands have taken runners this long gets a replica, so that no takeover repeats much more.
_SLOW_REPLAY_SECONDS = 2
_SHORT_BYTES = 64 * 2**10
_NO_FAULTS: Mapping[str, str] = {}
_EXPECTED = OSError, apsw.Error, DamagedReplica, BadCellFile, UnknownCommand, Deadly, CellFault
_DAMAGE = BadCellFile, apsw.CorruptError, apsw.NotADBError, apsw.CantOpenError


class Waiter(NamedTuple):
    """Waits until the cell has come to `position`, and is then told nothing, or why it cannot."""

    position: int
    needs_file: bool
    then: Callable[[Unavailable | None], None]


class Slot:
    def __init__(self, host: "Host[Slot]", name: str, row: ReplicaRow | None, outlined: Outlined) -> None:
        self.name, self.workspace, self.id = name, outlined.workspace, outlined.id
        # The row of the latest replica, and the latest that a round has confirmed.
        self.row = self.confirmed_row = row
        self.state = SlotState(row.position if row else 0, outlined.position, outlined.outline is not None)
        self.local = LocalFile(host.services, self, self.state)
        self.failure: Exception | None = None
        # The parts of the shard's work that fail for this cell, and why. They keep it parked.
        self.faults: Mapping[str, str] = _NO_FAULTS
        # The last command that should not be left to a replay: it has a seed, or it is slow.
        self.hard_to_replay = 0
        # Every command since this one is known to have been a short, plain append.
        self.plain_after = self.state.answered
        # The position of its last change that has a stamp, and that stamp; None until `listing` looks.
        self.stamped: tuple[int, int] | None = None
        # As the queues have it. No cell has an empty one, so that stands for unknown.
        self.duty: Duty | None = NO_DUTY
        self._host, self._services = host, host.services
        self._outline = outlined.outline
        self._last: LastAppend | None = None
        self._runner_seconds = 0.0
        # Only while Litestream syncs the cell.
        self._rests: Rests | None = None
        self._waiters: deque[Waiter] | None = None
        self._task: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._retry: asyncio.Event | None = None

    @property
    def paused(self) -> asyncio.Lock:
        """Holding this keeps commands and reads off the cell."""
        return self._lock

    def outline(self) -> Outline | None:
        """The cell's latest outline, which is behind only while it is paused or has failed."""
        if self.state.outlined != self.state.answered and not self._lock.locked():
            self._guard(self._read_outline)
        return self._outline

    def write(self, position: int, envelope: Envelope) -> None:
        step = self.state.on_command(position)
        if step is Step.NOTHING:
            return
        trusted = position > self._host.doubted_to
        if step is not Step.WAIT and trusted and not self._lock.locked() and not self._services.turns.over():
            try:
                if step is not Step.USE_FILE:
                    if self._try_outline(position, envelope):
                        return
                elif self._rests is None:
                    self._try_file(position, envelope)
                    return
                elif not self._rests.owed_seconds():
                    with self._giving_way():
                        self._try_file(position, envelope)
                    return
            except (apsw.BusyError, Costly):
                pass
            except Exception as error:
                self._fail(error, position)
        self.wake()

    def is_level(self) -> bool:
        """Whether a read need not wait for the cell's commands, or for its turn."""
        return self.state.work is Work.LEVEL and not self._services.turns.over()

    def is_readable(self) -> bool:
        """Whether the file can be read now."""
        if ready := self.state.file_is_level and not self._lock.locked() and self.is_level():
            self._services.pool.open.move_to_end(self)
        return ready

    def answered_outline(self) -> Outline | None:
        """The outline, if it has every command that was answered."""
        return self._outline if self.state.outlined == self.state.answered else None

    def when_ready(self, then: Callable[[Unavailable | None], None], needs_file: bool = True) -> None:
        """Call `then` once the cell, or its open file, has taken every command that has been read for it."""
        if self.state.work is Work.PARKED:
            then(self._unavailable())
        else:
            self._waiters = self._waiters or deque()
            self._waiters.append(Waiter(self._host.ledger.last(self.name), needs_file, then))
        self.wake()

    async def ready(self, needs_file: bool = True) -> bool:
        """`when_ready`, to await. False if the cell is parked."""
        outcome: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        self.when_ready(lambda refusal: None if outcome.done() else outcome.set_result(refusal), needs_file)
        return await outcome is None

    async def prefetch(self) -> None:
        """Restore the cell for background work. Writes go on meanwhile, and a failure does not park it."""
        if self.local.path is None and (row := self.row):
            path = self._host.new_path(self.name)
            async with self._services.restores:
                await self._services.restorer.cell(row, path)
            async with self._lock:
                if self.local.path is None and self.row is row:
                    self.local.adopt(path, self.state.covered, row.scrubbed)
                    return
            await asyncio.to_thread(shutil.rmtree, path.parent, ignore_errors=True)

    def wake(self) -> None:
        if self._task is None:
            self.state.woken()
            self._host.mark_work(self)
            self._task = self._services.spawn(self._work())

    def retry(self) -> None:
        self.state.retried()
        if self._retry:
            self._retry.set()
        self.wake()

    def reopen(self, error: Exception) -> None:
        """Drop what is uncommitted, and apply it again."""
        self._fail(error, 0)
        self.wake()

    def contain(self, part: str, step: Callable[["Slot"], object]) -> None:
        """Take a step of a part of the shard's work. If it fails, only this cell suffers."""
        try:
            step(self)
        except Exception as error:
            if not is_cells_fault(error):
                raise
            self.set_fault(part, error)
        else:
            if self.faults:
                self.set_fault(part, None)

    def set_fault(self, part: str, error: Exception | None) -> None:
        """Park the cell until that part works for it. Its writes still apply, as one may be the cure."""
        if error is not None:
            if part not in self.faults:
                log.error(f"the {part} failed for a cell", extra={"cell": self.name}, exc_info=error)
                self.faults = {**self.faults, part: f"the {part} fails for it with {type(error).__name__}"}
                self.wake()
            # Each part tries again with the changed cells.
            self._host.mark_changed(self)
        elif part in self.faults:
            self.faults = {other: cause for other, cause in self.faults.items() if other != part}
            self.retry()

    def require_no_fault(self) -> None:
        if self.faults:
            raise CellFault(", and ".join(self.faults.values()))

    # For whoever has paused the slot, or is called by it.

    async def open_shared(self) -> CellFile:
        return self.share() if self.local.open else await self._open(shared=True)

    async def _open(self, shared: bool) -> CellFile:
        local = self.local
        if local.path is None:
            await local.fetch(self._host.new_path(self.name), self.row)
        answered = self.state.answered
        file = await local.connect(self.workspace, self.id, shared, self._outline)
        if self.state.answered > answered:
            self.plain_after, self._last = self.state.answered, None
            self._host.mark_changed(self)
        return file

    def share(self) -> CellFile:
        """Commit the open file, and let others open it too."""
        self._commit()
        return self.local.share(self.workspace, self.id, self._outline)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Keep the cell on the worker, and its file shared, for a reader or a sync."""
        self.state.lend()
        try:
            yield
        finally:
            self.state.take_back()

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Litestream needs the write lock now and then, so meanwhile commands commit at once."""
        self._rests = Rests()
        if not self._lock.locked():
            self._guard(self._commit)
        try:
            yield
        finally:
            self._rests = None

    def replicated(self, row: ReplicaRow) -> int:
        """Take a new replica. Returns the lowest position of an outline that may stand beside it."""
        self.row, self._runner_seconds = row, 0
        return self.state.replicated(row.position, self._host.ledger.last(self.name))

    def confirm(self, row: ReplicaRow) -> None:
        self.confirmed_row = row
        if self.local.path is None:
            self.evict()

    def start_over(self, row: ReplicaRow | None) -> None:
        """Answer afresh all that the file lacks, since an operator has given up something before it."""
        self.row, self._outline, self._last = row, None, None
        self.confirmed_row = row and self.confirmed_row
        self.state.start_over(row.position if row else 0)
        self.plain_after, self.stamped = self.state.answered, (-1, 0)
        self._host.mark_changed(self)

    # For the pool and the rounds.

    def tidy(self) -> None:
        """Bound what an open file keeps in memory and in its WAL. Litestream would upload each commit."""
        local = self.local
        idle = local.open and not local.registration and not self._lock.locked()
        if idle and self._guard(self._commit) and local.has_long_wal:
            self._services.spawn(self.checkpoint())

    async def checkpoint(self) -> None:
        if not self._lock.locked():
            async with self._lock:
                if self._guard(self._commit):
                    await self.local.checkpoint()

    def shelve(self) -> None:
        if not self._lock.locked() and self._guard(self._commit):
            self.local.close()

    def evict(self) -> bool:
        """Returns whether the cell has no local file now."""
        if self._task or self._lock.locked() or self.state.borrowers:
            return False
        self.outline()
        self.local.discard()
        self._host.let_go(self)
        return True

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self.local.discard()

    def _guard(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            self.reopen(error)
            return False
        return True

    def _read_outline(self) -> None:
        if self.state.outlined != self.state.answered and self.state.file_is_level and self.local.open:
            self._outline = self.local.open.outline()
            self.state.outline_read()

    def _commit(self) -> None:
        if self.local.open and self.state.stored != self.state.committed:
            self.local.open.commit(quick=True)
            self.state.commit()
        self._read_outline()

    def _answer(self, envelope: Envelope, applied: Applied, body: IO[bytes] | None) -> None:
        position, self._last = self.state.answered, None
        is_settled = self._host.applied(self, envelope, applied, body)
        if not applied.plain or len(envelope.op) > _SHORT_BYTES:
            self.plain_after = position
        elif not is_settled and body is None:
            self._last = LastAppend(position, envelope.key, envelope.digest, applied)

    def _try_outline(self, position: int, envelope: Envelope) -> bool:
        assert self._outline
        try:
            repeated = self._last and self._last.repeat(
                self._outline, position, envelope.key, envelope.digest
            )
            self._outline, applied = repeated or apply_to_outline(self._outline, position, envelope)
        except Exception:
            # Whatever it was, the file meets it too, and that is where a cell is parked.
            self.state.outline_refused(position)
            return False
        self.state.outline_took(position)
        self._answer(envelope, applied, None)
        return True

    def _try_file(self, position: int, envelope: Envelope) -> None:
        assert self.local.open
        self._file_took(position, envelope, apply_quickly(self.local.open, position, envelope), None)

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        """Around writes to the file, which Litestream may be waiting for."""
        began = time.monotonic()
        yield
        if self._rests:
            self._commit()
            self._rests.worked_since(began)

    def _file_took(self, position: int, envelope: Envelope, applied: Applied, body: IO[bytes] | None) -> None:
        self._services.pool.open.move_to_end(self)
        if self.state.file_took(position):
            self._answer(envelope, applied, body)
        elif body:
            body.close()

    async def _work(self) -> None:
        state = self.state
        try:
            while not await self._try_to_catch_up():
                self._retry = asyncio.Event()
                deadly = isinstance(self.failure, Deadly)
                longest_seconds = _LONGEST_DEADLY_RETRY_SECONDS if deadly else _LONGEST_RETRY_SECONDS
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(0.05 * 2 ** min(state.failures, 12), longest_seconds)):
                        await self._retry.wait()
                if state.work is Work.PARKED and self._host.ledger.last(self.name) <= state.answered:
                    return
            self.failure = self._retry = None
            state.caught_up()
            self._host.mark_work(self)
        finally:
            self._task = None

    async def _try_to_catch_up(self) -> bool:
        while True:
            if self._rests and (seconds := self._rests.owed_seconds()):
                await asyncio.sleep(seconds)
            await self._services.turns.wait()
            try:
                async with self._lock:
                    if (outcome := await self._take_steps()) is not None:
                        return outcome
                await asyncio.sleep(0)
            except apsw.BusyError:
                await asyncio.sleep(_BUSY_SECONDS)
            except Exception as error:
                self._fail(error, self.state.failed_at)
                return False

    async def _take_steps(self) -> bool | None:
        """Work for one turn of the event loop. Returns whether the cell has caught up, or None for now."""
        state, failure = self.state, self.failure
        while not self._services.turns.over():
            if self.failure is not failure:
                return False
            waiter = self._waiters[0] if self._waiters else None
            wants_file = waiter is not None and waiter.needs_file
            reached = (state.stored if state.is_open else -1) if wants_file else state.answered
            step = state.next_step(self._host.ledger.last(self.name), wants_file)
            if step is Step.NOTHING and (self.faults or self.failure):
                self._require_recovery()
            if self._waiters and waiter and waiter.position <= reached:
                self._waiters.popleft().then(None)
                continue
            if step is Step.NOTHING:
                # What they waited for has been given up.
                while self._waiters:
                    self._waiters.popleft().then(self._unavailable())
                return True
            if step is Step.OPEN:
                await self._open(shared=False)
            elif step is Step.USE_OUTLINE:
                await self._feed_outline()
            else:
                with self._giving_way():
                    took_a_runner = await self._feed_file()
                # It had to wait, so whoever waits to pause the slot comes next.
                if took_a_runner:
                    break
        return None

    def _require_recovery(self) -> None:
        """All commands have applied, but what failed may have been something else."""
        self._commit()
        if self.local.open:
            self.local.open.outline()
        self.require_no_fault()

    async def _feed_outline(self) -> None:
        assert self._outline
        commands = self._host.next_commands(self.name, self.state.answered)
        if commands[0][0] > self._host.doubted_to:
            for position, message in commands:
                if not self._try_outline(position, decode_envelope(message)) or self._services.turns.over():
                    break
            return
        self._outline, results = await apply_apart_to_outline(self._services, self._outline, commands)
        for (position, message), applied in zip(commands, results, strict=False):
            self.state.outline_took(position)
            self._answer(decode_envelope(message), applied, None)
        if len(results) < len(commands):
            self.state.outline_refused(commands[len(results)][0])

    async def _feed_file(self) -> bool:
        """Give the file some of the commands that it lacks. Returns whether that took a runner."""
        state = self.state
        if not (commands := self._host.next_commands(self.name, state.stored)):
            raise DamagedReplica("the replica and the catalog together end before the cell's last answer")
        for at, (position, message) in enumerate(commands):
            # What comes before a command that failed is kept, so that it need not be applied at every try.
            if position == state.failed_at:
                self._commit()
            doubted = position <= self._host.doubted_to
            try:
                with suppress(Costly):
                    if not doubted:
                        self._try_file(position, decode_envelope(message))
                        if self._services.turns.over() or self._is_awaited(position):
                            break
                        continue
                await self._feed_runner(commands[at:], doubted)
            except Exception:
                state.blame(position)
                raise
            return True
        return False

    def _is_awaited(self, position: int) -> bool:
        return bool(self._waiters and self._waiters[0].position <= position)

    async def _feed_runner(self, commands: list[Command], doubted: bool) -> None:
        outcomes = await apply_apart(self._services, self.name, self.share(), commands, doubted)
        for outcome in outcomes:
            self._file_took(outcome.position, outcome.envelope, outcome.applied, outcome.body)
            self._runner_seconds += outcome.seconds
            if outcome.had_seed or self._runner_seconds > _SLOW_REPLAY_SECONDS:
                self.hard_to_replay = outcome.position
                self._host.mark_changed(self)
        self._commit()

    def _fail(self, error: Exception, position: int) -> None:
        if repr(error) != repr(self.failure):
            expected = isinstance(error, _EXPECTED)
            details = {"cell": self.name, "cause": str(error) if expected else type(error).__name__}
            log.warning("cell parked", extra=details, exc_info=None if expected else error)
        # A private file's journal is in memory, so a write that the disk failed may have left it torn.
        torn = self.state.file is File.PRIVATE and isinstance(error, apsw.FullError | apsw.IOError)
        self.local.discard() if torn or isinstance(error, _DAMAGE) else self.local.close()
        self.failure = error
        self.state.blame(position)
        self.state.failed()
        self._host.mark_work(self)
        while self.state.work is Work.PARKED and self._waiters:
            self._waiters.popleft().then(self._unavailable())

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"The cell is parked ({self.failure}); see `cellq status`.")
