"""How much a worker may publish to a sender that has not yet received what went before.

Redis drops a subscriber that falls 32 MB behind, or 8 MB for a minute, and pub/sub does not push back. So a
worker counts what it publishes to each sender, and now and then adds a *mark* with that count, which the
sender returns. The difference is still on its way, and has to fit the sender's *window*. A mark that is lost
does no harm, since the next one covers it.
"""

import time
from dataclasses import dataclass

from cellq_core.redis.wire import Reply, Spooled

# What all workers together may have on its way to one sender. Each gets the part that it has of the shards.
WINDOW_BYTES = 6 * 2**20
_LEAST_BYTES = 32 * 2**10
_MARKS_A_WINDOW = 4
_MARK_AGAIN_SECONDS = 0.1
_IDLE_SECONDS = 60


@dataclass(slots=True)
class _Window:
    sent_bytes: int = 0
    marked_bytes: int = 0
    received_bytes: int = 0
    marked_at: float = 0
    used: bool = True


class Windows:
    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._size_bytes = _LEAST_BYTES
        self._windows: dict[str, _Window] = {}
        self._swept_at = time.monotonic()

    def keep_up(self, share: float) -> None:
        """Take the part of the shards that the worker has now, and forget senders that have gone quiet."""
        self._size_bytes = max(int(WINDOW_BYTES * share), _LEAST_BYTES)
        if time.monotonic() - self._swept_at > _IDLE_SECONDS:
            self._swept_at = time.monotonic()
            self._windows = {sender: window for sender, window in self._windows.items() if window.used}
            for window in self._windows.values():
                window.used = False

    def has_room(self, sender: str, size_bytes: int) -> bool:
        window = self._window(sender)
        return window.sent_bytes - window.received_bytes + size_bytes <= self._size_bytes

    def sent(self, sender: str, size_bytes: int) -> Reply | None:
        """Count bytes. Returns the mark to publish after them, if one is due."""
        window = self._window(sender)
        window.sent_bytes += size_bytes
        due = window.sent_bytes - window.marked_bytes >= self._size_bytes // _MARKS_A_WINDOW
        return self._mark(window) if due else None

    def held_back(self, sender: str) -> Reply | None:
        """Note that something did not fit. Returns a mark if that may be for want of one."""
        window = self._window(sender)
        stale = time.monotonic() - window.marked_at > _MARK_AGAIN_SECONDS
        return self._mark(window) if stale and window.received_bytes < window.sent_bytes else None

    def received(self, sender: str, count_bytes: int) -> None:
        if (window := self._windows.get(sender)) and window.received_bytes < count_bytes <= window.sent_bytes:
            window.received_bytes = count_bytes

    def _window(self, sender: str) -> _Window:
        if (window := self._windows.get(sender)) is None:
            window = self._windows[sender] = _Window()
        window.used = True
        return window

    def _mark(self, window: _Window) -> Reply:
        window.marked_bytes, window.marked_at = window.sent_bytes, time.monotonic()
        return Reply(0, Spooled(self._worker, "", window.sent_bytes))
