"""A cell's file on its worker: fetching, opening, committing, closing and removing it."""

import asyncio
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import apsw

from cellq_worker.cell import BadCellFile, CellFile, Outline
from cellq_worker.protocol.slot import File, SlotState
from cellq_worker.shard.pool import Member
from cellq_worker.shard.services import Services, in_thread
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import Registration

T = TypeVar("T")

_QUICK_WAL_BYTES = 2 * 2**20


class LocalFile:
    """Its slot sees to it that one caller at a time uses it."""

    __slots__ = ("_has_wal", "_member", "_services", "_state", "open", "path", "registration", "scrubbed")

    def __init__(self, services: Services, member: Member, state: SlotState) -> None:
        self.path: Path | None = None
        self.open: CellFile | None = None
        self.registration: Registration | None = None
        # The file holds no byte that was erased at or below this position.
        self.scrubbed = 0
        self._has_wal = False
        self._services, self._member, self._state = services, member, state

    def size_bytes(self) -> int:
        return _size_of(f"{self.path}") + self._wal_bytes() if self.path else 0

    @property
    def has_long_wal(self) -> bool:
        return self._wal_bytes() > _QUICK_WAL_BYTES

    async def fetch(self, path: Path, row: ReplicaRow | None) -> None:
        """Restore the cell's replica, or with none make room for an empty file."""
        if row:
            async with self._services.restores:
                await self._services.restorer.cell(row, path)
        else:
            path.parent.mkdir()
        self.adopt(path, self._state.covered, row.scrubbed if row else 0)

    def adopt(self, path: Path, position: int, scrubbed: int) -> None:
        """Use another file from now on, and remove the present one."""
        self.discard()
        self.path, self.scrubbed = path, scrubbed
        self._state.fetched(position)
        self._services.pool.closed(self._member, 0)

    async def connect(self, workspace: str, cell_id: str, shared: bool, known: Outline | None) -> CellFile:
        assert self.path
        self._services.pool.make_room()
        shared = shared or self.registration is not None or self._state.borrowers > 0
        connect = partial(CellFile, self.path, workspace, cell_id, shared, known)
        return self._opened(await self._beside_if_long(connect), shared)

    def share(self, workspace: str, cell_id: str, known: Outline | None) -> CellFile:
        """Let others open the file too. It is open and committed."""
        assert self.open
        if self._state.file is File.SHARED:
            return self.open
        path = self.open.path
        self.close()
        return self._opened(CellFile(path, workspace, cell_id, True, known), True)

    def _opened(self, file: CellFile, shared: bool) -> CellFile:
        if file.position < self._state.committed:
            file.close()
            raise BadCellFile("the local file has lost what was committed to it")
        self.open, self._has_wal = file, shared
        self._state.opened(file.position, shared)
        self._services.pool.opened(self._member)
        return file

    async def checkpoint(self) -> None:
        """Move the WAL into the file, which is committed. Never while Litestream has it."""
        if self.open and not self.registration:
            with suppress(apsw.Error):
                await self._beside_if_long(self.open.checkpoint)

    def close(self) -> None:
        if (file := self.open) is not None:
            self.open = None
            self._state.closed()
            with suppress(apsw.Error):
                file.close()
            self._services.pool.closed(self._member, self.size_bytes())

    def discard(self) -> None:
        self.close()
        self._services.pool.forget(self._member)
        if self.path:
            self._services.spawn(_remove(self._services, self.path, self.registration))
        self.path = None
        self.set_registration(None, watched=False)
        self._state.discarded()

    def set_registration(self, registration: Registration | None, watched: bool) -> None:
        """A `watched` one outlasts its sync."""
        self.registration, watching = registration, self._services.pool.watched
        watching.add(self._member) if watched else watching.discard(self._member)

    def _wal_bytes(self) -> int:
        return _size_of(f"{self.path}-wal") if self._has_wal else 0

    async def _beside_if_long(self, work: Callable[[], T]) -> T:
        """Do work that goes over the whole WAL, in a thread if that is long."""
        return await in_thread(work) if self.has_long_wal else work()


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


async def _remove(services: Services, path: Path, registration: Registration | None) -> None:
    if registration:
        await services.daemon.unregister(registration)
    await asyncio.to_thread(shutil.rmtree, path.parent, ignore_errors=True)
