"""A cell's place on its worker: its local file, and what waits for it.

While the file is open and nothing waits, a command applies at once. Anything else (a restore, a seed, a lock
that Litestream holds, a failure) starts the slot's own task, so other cells carry on.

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
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Protocol

import apsw
import msgspec

from cellq_core.commands import op_decoder
from cellq_core.commands.base import SeededWrite, Write
from cellq_core.errors import Unavailable
from cellq_core.wire import COMMAND_VERSION, Envelope, decode_envelope
from cellq_worker.cell import Applied, BadCellFile, CellFile, Summary
from cellq_worker.litestream import Registration
from cellq_worker.protocol.tenure import Command
from cellq_worker.shard.services import Services, in_thread
from cellq_worker.storage.catalog import Row
from cellq_worker.storage.restores import DamagedReplica

log = logging.getLogger(__name__)

_BUSY_SECONDS = 0.002
_LONGEST_RETRY_SECONDS = 5
_BYTES_A_TURN = 256 * 2**10
_decode_op = op_decoder().decode


class UnknownCommand(Exception):
    def __str__(self) -> str:
        return "a command is newer than this worker: upgrade cellq"


class Host(Protocol):
    """The shard, as its slots see it."""

    services: Services
    slots: dict[str, "Slot"]
    parked: dict[str, "Slot"]

    def new_path(self, name: str) -> Path:
        """A file in a directory that does not exist yet, and never has."""

    def held(self, name: str) -> list[Command]: ...

    def changed(self, slot: "Slot") -> None: ...

    def applied(self, slot: "Slot", envelope: Envelope, applied: Applied) -> None: ...


class Waiter(NamedTuple):
    """Waits until the cell has applied `position`, and then gets its file, or why it cannot."""

    position: int
    then: Callable[[CellFile | Unavailable], None]


def _write_in(envelope: Envelope) -> Write:
    try:
        op = _decode_op(envelope.op)
    except msgspec.DecodeError:
        raise UnknownCommand from None
    if envelope.version > COMMAND_VERSION or not isinstance(op, Write):
        raise UnknownCommand
    return op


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
        self._summary: Summary | None = None
        self._failures = 0
        self._waiters: deque[Waiter] | None = None
        self._task: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._retry: asyncio.Event | None = None

    @property
    def in_use(self) -> bool:
        """Whether a thread, or a restore, has the file."""
        return self._lock.locked()

    @property
    def caught_up(self) -> bool:
        return self._last_held() <= self.position

    def summary(self) -> Summary | None:
        return self.file.summary() if self.file and not self.in_use else self._summary

    def size_bytes(self) -> int:
        size = 0
        for path in (self.path, Path(f"{self.path}-wal")) if self.path else ():
            with suppress(OSError):
                size += path.stat().st_size
        return size

    def write(self, position: int, envelope: Envelope) -> None:
        if (file := self.file) is not None and self._task is None and not self._lock.locked():
            if position <= self.position:
                return
            try:
                op = _write_in(envelope)
                if not isinstance(op, SeededWrite):
                    self._took(position, envelope, file.apply(position, envelope.key, envelope.digest, op))
                    return
            except apsw.BusyError:
                pass
            except Exception as error:
                self._fail(error, position)
        self.wake()

    def idle_file(self) -> CellFile | None:
        """The file, if it can be read now."""
        if self.file is None or self._task is not None or self._lock.locked():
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
                self.file.commit()
            except Exception as error:
                self.reopen(error)
                return False
            self.committed, self._summary = self.position, self.file.summary()
        return True

    def reopen(self, error: Exception) -> None:
        """Drop what is uncommitted, and apply it again."""
        self._fail(error, 0)
        self.wake()

    def shelve(self) -> None:
        if not self.in_use and self.commit():
            self._close()

    def evict(self) -> bool:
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
        file = CellFile(self.path, self.workspace, self.id)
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

    def _last_held(self) -> int:
        held = self._host.held(self.name)
        return held[-1][0] if held else 0

    def _took(self, position: int, envelope: Envelope, applied: Applied) -> None:
        self.position = position
        self._touch(self)
        self._host.applied(self, envelope, applied)
        if self.syncing:
            self.commit()

    async def _work(self) -> None:
        try:
            while not await self._try_to_catch_up():
                self._retry = asyncio.Event()
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        min(0.05 * 2 ** min(self._failures, 10), _LONGEST_RETRY_SECONDS)
                    ):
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
                continue
            held = self._host.held(self.name)
            at = bisect_right(held, self.position, key=itemgetter(0))
            if at == len(held):
                return True
            position, message = held[at]
            # What comes before a command that failed is kept, so that it need not be applied at every try.
            if position == self.failed_at and not self.commit():
                raise self.failure or OSError("the commit failed")
            await self._apply(file, position, decode_envelope(message))
            budget_bytes -= len(message)
        if self.file is None and self.failure:
            raise self.failure
        return False

    async def _apply(self, file: CellFile, position: int, envelope: Envelope) -> None:
        try:
            op = _write_in(envelope)
            if isinstance(op, SeededWrite) and file.needs_seed(position, envelope.key, op):
                if self.commit():
                    await self._apply_seeded(file, position, envelope, op)
            else:
                self._took(position, envelope, file.apply(position, envelope.key, envelope.digest, op))
        except Exception:
            self.failed_at = position
            raise

    async def _apply_seeded(self, file: CellFile, position: int, envelope: Envelope, op: SeededWrite) -> None:
        assert self.path is not None
        seed = self.path.with_name("seed")
        async with self._lock:
            try:
                await in_thread(self._services.seeds.fetch, self.name, op.seed, seed)
                applied = await in_thread(file.apply, position, envelope.key, envelope.digest, op, seed)
            finally:
                seed.unlink(missing_ok=True)
        self._took(position, envelope, applied)
        self.commit()

    def _fail(self, error: Exception, position: int) -> None:
        if repr(error) != repr(self.failure):
            expected = isinstance(error, OSError | apsw.Error | DamagedReplica | BadCellFile | UnknownCommand)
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


async def _remove(services: Services, path: Path, registration: Registration | None) -> None:
    if registration:
        await services.daemon.unregister(registration)
    await asyncio.to_thread(shutil.rmtree, path.parent, ignore_errors=True)
