"""A bound on the bytes that are on their way at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cellq_core.errors import Unavailable


class Budget:
    """Callers take turns. One that needs more than the whole budget goes alone."""

    def __init__(self, most_bytes: int, what: str) -> None:
        self._most_bytes, self._what = most_bytes, what
        self._used_bytes = 0
        self._turn = asyncio.Lock()
        self._room = asyncio.Event()

    @asynccontextmanager
    async def take(self, size_bytes: int, deadline: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(deadline), self._turn:
                while self._used_bytes and self._used_bytes + size_bytes > self._most_bytes:
                    self._room.clear()
                    await self._room.wait()
        except TimeoutError:
            raise Unavailable(f"Other {self._what} filled the link to Redis until the deadline.") from None
        self._used_bytes += size_bytes
        try:
            yield
        finally:
            self._used_bytes -= size_bytes
            self._room.set()
