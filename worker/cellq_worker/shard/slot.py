"""A cell's place on its worker: its local file, and what waits for it.

While the file is open and nothing waits, a command applies at once. Anything else (a restore, a command that
has to apply `apart`, a lock that Litestream holds, a failure) starts the slot's own task, so other cells
carry on.

A slot keeps no queue of writes. The tenure holds every command above the cell's confirmed row, and the next
one to apply is the first above the file's position. So recovering from any failure is closing the file, which
drops what was not committed, and opening it again. A command that keeps failing *parks* the cell: it is never
skipped.
"""

import asyncio
import logging
import math
import shutil
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeVar

import apsw

from cellq_core.errors import Unavailable
from cellq_core.wire import Envelope, decode_envelope
from cellq_worker.cell import Applied, BadCellFile, CellFile, Costly, Summary
from cellq_worker.litestream import Registration
from cellq_worker.protocol.tenure import Command
from cellq_worker.runners.pool import Deadly
from cellq_worker.runners.work import UnknownCommand, apply_quickly
from cellq_worker.shard.apart import BATCH_COMMANDS, apply_apart
from cellq_worker.shard.services import Services, in_thread
from cellq_worker.storage.catalog import Row
from cellq_worker.storage.restores import DamagedReplica

log = logging.getLogger(__name__)

T = TypeVar("T")

_BUSY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 5
_LONGEST_DEADLY_RETRY_SECONDS = 60
_BYTES_A_TURN = 256 * 2**10
_QUICK_WAL_BYTES = 2 * 2**20
_EXPECTED = OSError, apsw.Error, DamagedReplica, BadCellFile, UnknownCommand, Deadly


class Host(Protocol):
    """The shard, as its slots see it."""

    services: Services
    slots: dict[str, "Slot"]
    parked: dict[str, "Slot"]
    # Commands up to this position are inherited.
    inherited_to: int

    def new_path(self, name: str) -> Path:
        """A file in a directory that does not exist yet, and never has."""

    def held(self, name: str) -> list[Command]: ...

    def changed(self, slot: "Slot") -> None: ...

    def applied(self, slot: "Slot", envelope: Envelope, applied: Applied, body: IO[bytes] | None) -> None: ...


class Waiter(NamedTuple):
    """Waits until the cell has applied `position`, and then gets its file, or why it cannot."""

    position: int
    then: Callable[[CellFile | Unavailable], None]


class Slot:
    def __init__(self, host: Host, name: str, workspace: str, cell_id: str, row: Row | None) -> None:
        self.name, self.workspace, self.id = name, workspace, cell_id
        # The row of the latest sync, and the latest that a round has confirmed.
        self.row = self.confirmed_row = row
        self.path: Path | None = None
        self.file: CellFile | None = None
        self.position = self.committed = row.position if row else 0
        # The local file holds no byte that was erased at or below this position.
        self.scrubbed = row.scrubbed if row else 0
        self.registration: Registration | None = None
        self.synced_at = -math.inf
        # Litestream needs the write lock during a sync, so meanwhile each command commits at once.
        self.syncing = False
        self.needs_new_prefix = False
        self.readers = 0
        self.failure: Exception | None = None
        self.failed_at = 0
        self._host, self._services = host, host.services
        self._touch = host.services.pool.open.move_to_end
        self._turns = host.services.turns
        self._summary: Summary | None = None
        self._failures = 0
        self._waiters: deque[Waiter] | None = None
        self._task: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._retry: asyncio.Event | None = None

    @property
    def in_use(self) -> bool:
        """Whether a runner, a thread or a restore has the file."""
        return self._lock.locked()

    @property
    def caught_up(self) -> bool:
        return self._last_held() <= self.position

    def summary(self) -> Summary | None:
        return self.file.summary() if self.file and not self.in_use else self._summary

    def size_bytes(self) -> int:
        return _size_of(self.path) + self._wal_bytes() if self.path else 0

    def write(self, position: int, envelope: Envelope) -> None:
        if (file := self.file) is not None and self._task is None and not self._lock.locked():
            if position <= self.position:
                return
            try:
                if position > self._host.inherited_to and not self._turns.over():
                    self._took(position, envelope, apply_quickly(file, position, envelope))
                    return
            except (apsw.BusyError, Costly):
                pass
            except Exception as error:
                self._fail(error, position)
        self.wake()

    def idle_file(self) -> CellFile | None:
        """The file, if it can be read now."""
        if self.file is None or self._task is not None or self._lock.locked() or self._turns.over():
            return None
        self._touch(self)
        return self.file

    def when_ready(self, then: Callable[[CellFile | Unavailable], None]) -> None:
        """Call `then` once the cell has applied every command that is held for it now."""
        if self._failures > 1:
            then(self._unavailable())
        else:
            self._waiters = self._waiters or deque()
            self._waiters.append(Waiter(self._last_held(), then))
        self.wake()

    def wake(self) -> None:
        if self._task is None:
            self._task = self._services.spawn(self._work())

    def retry(self) -> None:
        self._failures = 0
        if self._retry:
            self._retry.set()
        self.wake()

    def commit(self) -> bool:
        """Returns whether the file on disk now holds all that was applied."""
        if self.file is not None and self.position != self.committed:
            try:
                self.file.commit(quick=True)
            except Exception as error:
                self.reopen(error)
                return False
            self.committed, self._summary = self.position, self.file.summary()
        return True

    async def checkpoint(self) -> None:
        """Move the WAL into the file, unless that is in use. Never while Litestream has the file."""
        if self.in_use:
            return
        async with self._lock:
            with suppress(apsw.Error):
                if self.commit() and self.file:
                    await self._beside_if_long(self.file.checkpoint)

    def reopen(self, error: Exception) -> None:
        """Drop what is uncommitted, and apply it again."""
        self._fail(error, 0)
        self.wake()

    def shelve(self) -> None:
        if not self.in_use and self.commit():
            self._close()

    def evict(self) -> bool:
        """Returns whether this slot is off the worker now."""
        if self._host.slots.get(self.name) is not self:
            return True
        unconfirmed = self.row is not self.confirmed_row or self.position != (
            self.row.position if self.row else 0
        )
        busy = self._task or self.in_use or self.syncing or self.readers or self.needs_new_prefix
        if unconfirmed or busy or self._host.held(self.name):
            return False
        self.discard()
        self._host.slots.pop(self.name, None)
        self._host.parked.pop(self.name, None)
        return True

    def discard(self) -> None:
        """Forget the local file. The cell starts again from its row, and the commands held above it."""
        self.adopt(None, self.row.position if self.row else 0)
        self.scrubbed = self.row.scrubbed if self.row else 0

    def adopt(self, path: Path | None, position: int) -> None:
        """Use another file from now on, and remove the present one."""
        self._close()
        self._services.pool.forget(self)
        self._services.pool.registered.discard(self)
        if self.path:
            self._services.spawn(_remove(self._services, self.path, self.registration))
        self.path, self.registration = path, None
        self.position = self.committed = position

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keep commands and reads off the file."""
        async with self._lock:
            yield

    async def open(self) -> CellFile:
        """Restore the cell if need be, and open it. The caller has paused the slot."""
        if self.file is not None:
            return self.file
        if self.path is None:
            path = self._host.new_path(self.name)
            if self.row:
                async with self._services.restores:
                    await self._services.restorer.cell(self.row, path)
            else:
                path.parent.mkdir()
            self.path = path
        self._services.pool.make_room()
        file = await self._beside_if_long(partial(CellFile, self.path, self.workspace, self.id))
        if file.position < self.committed:
            file.close()
            raise BadCellFile("the local file has lost what was committed to it")
        self.file, self._summary = file, file.summary()
        self.position = self.committed = file.position
        self._services.pool.opened(self)
        if self.position > (self.row.position if self.row else 0):
            self._host.changed(self)
        return file

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        self.discard()

    def _close(self) -> None:
        if self.file is not None:
            file, self.file, self.position = self.file, None, self.committed
            with suppress(apsw.Error):
                file.close()
            self._services.pool.closed(self, self.size_bytes())

    def _wal_bytes(self) -> int:
        return _size_of(Path(f"{self.path}-wal"))

    async def _beside_if_long(self, work: Callable[[], T]) -> T:
        """Do work that goes over the whole WAL, in a thread if that is long."""
        return work() if self._wal_bytes() <= _QUICK_WAL_BYTES else await in_thread(work)

    def _last_held(self) -> int:
        held = self._host.held(self.name)
        return held[-1][0] if held else 0

    def _took(
        self, position: int, envelope: Envelope, applied: Applied, body: IO[bytes] | None = None
    ) -> None:
        self.position = position
        self._touch(self)
        self._host.applied(self, envelope, applied, body)
        if self.syncing:
            self.commit()

    async def _work(self) -> None:
        try:
            while not await self._try_to_catch_up():
                self._retry = asyncio.Event()
                deadly = isinstance(self.failure, Deadly)
                longest_seconds = _LONGEST_DEADLY_RETRY_SECONDS if deadly else _LONGEST_RETRY_SECONDS
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(0.05 * 2 ** min(self._failures, 12), longest_seconds)):
                        await self._retry.wait()
                if self._failures > 1 and self.caught_up:
                    return
            self.failure, self.failed_at, self._failures, self._retry = None, 0, 0, None
            self._host.parked.pop(self.name, None)
        finally:
            self._task = None

    async def _try_to_catch_up(self) -> bool:
        while True:
            try:
                await self._turns.wait()
                async with self._lock:
                    await self.open()
                if await self._apply_some():
                    return True
                await asyncio.sleep(0)
            except apsw.BusyError:
                await asyncio.sleep(_BUSY_SECONDS)
            except Exception as error:
                self._fail(error, self.failed_at)
                return False

    async def _apply_some(self) -> bool:
        """Apply held commands for one turn of the event loop. Returns whether nothing is left."""
        budget_bytes = _BYTES_A_TURN
        while (file := self.file) is not None and budget_bytes > 0:
            if self._waiters and self._waiters[0].position <= self.position:
                self._waiters.popleft().then(file)
                budget_bytes = 0 if self._turns.over() else budget_bytes
                continue
            held = self._host.held(self.name)
            at = bisect_right(held, self.position, key=itemgetter(0))
            if at == len(held):
                return True
            position, message = held[at]
            # What comes before a command that failed is kept, so that it need not be applied at every try.
            if position == self.failed_at and not self.commit():
                raise self.failure or OSError("the commit failed")
            await self._apply(file, held, at)
            budget_bytes = 0 if self._turns.over() else budget_bytes - len(message)
        if self.file is None and self.failure:
            raise self.failure
        return False

    async def _apply(self, file: CellFile, held: list[Command], at: int) -> None:
        """Apply the command at this index, and perhaps some after it."""
        position, message = held[at]
        inherited = position <= self._host.inherited_to
        try:
            with suppress(Costly):
                if not inherited:
                    envelope = decode_envelope(message)
                    return self._took(position, envelope, apply_quickly(file, position, envelope))
            if self.commit():
                await self._apply_apart(file, inherited)
        except Exception:
            self.failed_at = position
            raise

    async def _apply_apart(self, file: CellFile, inherited: bool) -> None:
        async with self._lock:
            # A scrub or a repair may have had the lock first.
            held = self._host.held(self.name)
            at = bisect_right(held, self.position, key=itemgetter(0))
            if file is not self.file or not (commands := held[at : at + BATCH_COMMANDS]):
                return
            outcomes = await apply_apart(self._services, self.name, file, commands, inherited)
        for outcome in outcomes:
            self._took(*outcome)
        self.commit()

    def _fail(self, error: Exception, position: int) -> None:
        if repr(error) != repr(self.failure):
            expected = isinstance(error, _EXPECTED)
            details = {"cell": self.name, "cause": str(error) if expected else type(error).__name__}
            log.warning("cell parked", extra=details, exc_info=None if expected else error)
        self._close()
        if isinstance(error, BadCellFile | apsw.CorruptError | apsw.NotADBError | apsw.CantOpenError):
            self.discard()
        self.failure, self.failed_at = error, position
        self._failures += 1
        self._host.parked[self.name] = self
        while self._failures > 1 and self._waiters:
            self._waiters.popleft().then(self._unavailable())

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"The cell is parked ({self.failure}); see `cellq status`.")


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


async def _remove(services: Services, path: Path, registration: Registration | None) -> None:
    if registration:
        await services.daemon.unregister(registration)
    await asyncio.to_thread(shutil.rmtree, path.parent, ignore_errors=True)
