"""Leaves a cell's write lock free for half of the time, while Litestream syncs the cell.

Litestream needs the lock to checkpoint. It asks for a second, at most 0.1 s apart, and SQLite keeps no queue,
so commands that follow each other closely would shut it out. The WAL would then grow until the sync fails.
"""

import time

# Shorter work goes on without a rest, so only a cell that is written without a pause ever waits.
_LEAST_SECONDS = 0.005
_MOST_SECONDS = 0.11


class Rests:
    def __init__(self) -> None:
        self._until = 0.0

    def worked_since(self, began: float) -> None:
        now = time.monotonic()
        self._until = min(max(self._until, began) + 2 * (now - began), now + _MOST_SECONDS)

    def owed_seconds(self) -> float:
        seconds = self._until - time.monotonic()
        return seconds if seconds >= _LEAST_SECONDS else 0
