"""Taking due cells from a queue, one after another."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Self

from cellq import background
from cellq.cell import Locking
from cellq.cell.hold import Hold, default_holder, next_wait
from cellq.cell.locking import deadline_after
from cellq.models import Taken, reader
from cellq.transports.call import Call
from cellq.transports.connection import Connection
from cellq_core.api.locks import TTL_SECONDS
from cellq_core.api.queues import TakeCell
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.identity import new_key

_TAKEN = reader(Taken)
_RETRY_SECONDS = 0.5


class Job(Locking):
    """A cell that was due, and is now locked. Its block's end clears its wake-ups, unless that raises."""

    def __init__(self, connection: Connection, taken: Taken, ttl_seconds: float) -> None:
        self.cell_id, self.attempt, self.lock = taken.cell_id, taken.attempt, taken.lock
        hold = Hold(connection, taken.cell_id, taken.lock, ttl_seconds)
        hold.is_job = True
        super().__init__(lambda: asyncio.sleep(0, hold))

    def __repr__(self) -> str:
        return f"<Job {self.cell_id!r}, attempt {self.attempt}>"


async def take(
    connection: Connection,
    queue: str,
    *,
    ttl_seconds: float = TTL_SECONDS,
    holder: str | None = None,
    wait_seconds: float | None = None,
) -> Job | None:
    """With no end to its wait, it rides out any outage, until its client is closed."""
    until, key = deadline_after(wait_seconds), new_key()
    while True:
        request = TakeCell(ttl_seconds, holder or default_holder(), next_wait(until), queue=queue)
        try:
            if taken := await connection.run(
                Call("", request, lambda body: _TAKEN(body) if body else None, key)
            ):
                return Job(connection, taken, ttl_seconds)
        except (Unavailable, BacklogFull, OutcomeUnknown):
            if wait_seconds is not None:
                raise
            await asyncio.sleep(0 if connection.is_closed else _RETRY_SECONDS)
        if monotonic() >= until or connection.is_closed:
            return None


class Work:
    """For `for` and `async for`. A job is taken only when the loop asks for it."""

    def __init__(self, take_one: Callable[[], Awaitable[Job | None]]) -> None:
        self._take_one = take_one

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job:
        if (job := await self._take_one()) is None:
            raise StopAsyncIteration
        return job

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Job:
        try:
            return background.run(self.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None
