"""The `with` block of a lock, blocking and async."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import TypedDict

from cellq import background
from cellq.cell.hold import GRANTED, HELD, Hold, default_holder, next_wait
from cellq.transports.call import Call
from cellq.transports.connection import Connection
from cellq_core import limits
from cellq_core.api.base import check_seconds
from cellq_core.api.cells import Create
from cellq_core.api.locks import TTL_SECONDS, LockCell
from cellq_core.errors import CellLocked
from cellq_core.identity import new_key


class LockOptions(TypedDict, total=False):
    ttl_seconds: float
    holder: str | None
    # None, the default, waits for as long as it takes.
    wait_seconds: float | None


def deadline_after(wait_seconds: float | None) -> float:
    check_seconds("wait_seconds", wait_seconds or 0, limits.TTL_SECONDS)
    return math.inf if wait_seconds is None else monotonic() + wait_seconds


async def acquire(
    connection: Connection,
    cell_id: str,
    create: Create | None = None,
    *,
    ttl_seconds: float = TTL_SECONDS,
    holder: str | None = None,
    wait_seconds: float | None = None,
) -> Hold:
    until = deadline_after(wait_seconds)
    while True:
        request = LockCell(ttl_seconds, holder or default_holder(), next_wait(until), create)
        try:
            return Hold(
                connection,
                cell_id,
                await connection.run(Call(cell_id, request, GRANTED, new_key())),
                ttl_seconds,
            )
        except CellLocked:
            if monotonic() >= until:
                raise


class Block:
    """Gets a hold on entry, keeps it, and releases it on exit. A loss interrupts an async block at once."""

    def __init__(self, get: Callable[[], Awaitable[Hold]]) -> None:
        self._get = get
        self._hold: Hold | None = None
        self._interruption: asyncio.Timeout | None = None

    async def _begin(self, on_loss: Callable[[], None] = lambda: None) -> Hold:
        if self._hold and not self._hold.has_ended:
            raise RuntimeError("This lock's block is open already; call `lock()` for each `with`.")
        hold = await self._get()
        # An adapter's lock inside a job on the same cell is the job's.
        self._is_own = HELD.get().get(hold.cell_id) is not hold
        if self._is_own:
            await hold.keep(on_loss)
        return hold

    def _open(self, hold: Hold) -> Hold:
        self._hold, self._outer = hold, HELD.get()
        HELD.set({**self._outer, hold.cell_id: hold})
        return hold

    async def _close(self, hold: Hold, failure: BaseException | None) -> None:
        if self._is_own:
            await hold.release(failure)

    def _leave(self) -> Hold:
        hold, self._hold = self._hold, None
        assert hold
        HELD.set(self._outer)
        return hold

    def _enter(self) -> Hold:
        return self._open(background.run(self._begin()))

    def __exit__(self, kind: object, failure: BaseException | None, trace: object) -> None:
        background.run(self._close(self._leave(), failure))

    async def _aenter(self) -> Hold:
        interruption = asyncio.timeout(None)

        def interrupt() -> None:
            with suppress(RuntimeError):
                interruption.reschedule(0)

        hold = await self._begin(interrupt)
        self._interruption = await interruption.__aenter__()
        return self._open(hold)

    async def __aexit__(
        self, kind: type[BaseException] | None, failure: BaseException | None, trace: object
    ) -> None:
        hold = self._leave()
        assert self._interruption
        try:
            await self._interruption.__aexit__(kind, failure, None)
        except TimeoutError:
            failure = None
        await self._close(hold, failure)
