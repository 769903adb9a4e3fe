"""Shares the event loop between cells and all else. Each command on it is short, but they may be many."""

import asyncio
import time

_TURN_SECONDS = 0.05


class Turns:
    """A *turn* is one pass of the event loop. Cells' work in it stops when it has lasted long enough."""

    def __init__(self) -> None:
        self._ends_at = 0.0
        self._line = asyncio.Lock()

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

    def _end(self) -> None:
        self._ends_at = 0.0
