"""Shares the event loop between cells and all else. Each command on it is short, but they may be many."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TURN_SECONDS = 0.05


class Turns:
    """A *turn* is one pass of the event loop. Cells' work in it stops when it has lasted long enough."""

    def __init__(self) -> None:
        self._ends_at = 0.0
        self._line, self._background = asyncio.Lock(), asyncio.Lock()

    def over(self) -> bool:
        now = time.monotonic()
        if not self._ends_at:
            self._ends_at = now + _TURN_SECONDS
            asyncio.get_running_loop().call_soon(self._end)
        return now > self._ends_at

    async def wait(self) -> None:
        """Return when it is right to do one more piece of work. Those that wait go on one in each turn."""
        if self.over():
            await self.line_up()

    async def line_up(self) -> None:
        """Wait for a turn of one's own, as for work that all shards are asked to do at the same moment."""
        async with self._line:
            await asyncio.sleep(0)

    @asynccontextmanager
    async def in_background(self) -> AsyncIterator[None]:
        """For a piece of a long job. All such pieces together leave the loop free for half of the time."""
        async with self._background:
            began = time.monotonic()
            yield
            await asyncio.sleep(time.monotonic() - began)

    def _end(self) -> None:
        self._ends_at = 0.0
