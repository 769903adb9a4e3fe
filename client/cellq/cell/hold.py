"""A lock that this process holds: renewing it, knowing when it is lost, and releasing it."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from types import MappingProxyType

from cellq.models import LockInfo, field_reader, nothing
from cellq.transports.call import Call
from cellq.transports.connection import Connection
from cellq_core.api.locks import ReleaseLock, Renew
from cellq_core.errors import CellqError, LockLost
from cellq_core.identity import new_key

# By cell id, the locks of the `with` blocks that the running code is in. Adapters' writes use them.
HELD: ContextVar[Mapping[str, "Hold"]] = ContextVar("cellq_held", default=MappingProxyType({}))
GRANTED = field_reader("lock", LockInfo)
# No single request waits longer, so that a proxy does not cut it.
_REQUEST_WAIT_SECONDS = 20
_RENEWALS_A_TTL = 3
_RETRY_SECONDS = 0.1


def default_holder() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def next_wait(until: float) -> float:
    return min(max(until - monotonic(), 0), _REQUEST_WAIT_SECONDS)


class Hold:
    """The server decides whether a write is in time. This only lets its holder stop sooner."""

    def __init__(self, connection: Connection, cell_id: str, lock: LockInfo, ttl_seconds: float) -> None:
        self.connection, self.cell_id, self.lock = connection, cell_id, lock
        self.is_job = self.has_ended = False
        self._ttl_seconds, self._renewed_at = ttl_seconds, monotonic()
        self._loss = ""
        self._renewing: asyncio.Task[None] | None = None

    def check(self) -> None:
        """Raise `LockLost` if the lock has gone while it was wanted."""
        if not (self.has_ended or self._loss) and monotonic() >= self._renewed_at + self._ttl_seconds:
            self._loss = "It could not be renewed in time."
        if self._loss and not self.has_ended:
            raise LockLost(f"The lock of the cell {self.cell_id!r} is lost. {self._loss}")

    async def keep(self, on_loss: Callable[[], None] = lambda: None) -> None:
        self.check()
        self._renewing = self.connection.channel().spawn(self._renew(on_loss))

    async def _renew(self, on_loss: Callable[[], None]) -> None:
        pause_seconds = self._ttl_seconds / _RENEWALS_A_TTL
        while not self._loss:
            await asyncio.sleep(
                max(self._renewed_at + pause_seconds - monotonic(), min(pause_seconds, _RETRY_SECONDS))
            )
            sent_at = monotonic()
            try:
                async with asyncio.timeout(self._renewed_at + self._ttl_seconds - sent_at):
                    call = Call(self.cell_id, Renew(self.lock.token), GRANTED, new_key())
                    self.lock, self._renewed_at = await self.connection.run(call), sent_at
            except LockLost:
                self._loss = "It has expired, been released or been preempted, or the cell was deleted."
            except (TimeoutError, CellqError):
                with suppress(LockLost):
                    self.check()
            if self.has_ended:
                return
        on_loss()

    def end(self) -> None:
        self.has_ended = True
        if self._renewing:
            self._renewing.get_loop().call_soon_threadsafe(self._renewing.cancel)

    async def release(self, failure: BaseException | None) -> None:
        """After a `failure`, that is what the caller has to hear, and wake-ups are delivered again."""
        if self.has_ended:
            return
        try:
            try:
                self.check()
            finally:
                self.end()
            call = Call(self.cell_id, ReleaseLock(self.lock.token, failure is None), nothing, new_key())
            await self.connection.run(call)
        except CellqError:
            if failure is None:
                raise
