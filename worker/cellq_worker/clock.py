"""The cluster's time, as a worker knows it.

Writes go by Redis's clock, which gives each log entry its time. Reads, timers and chores must agree with
them, so a worker follows that clock from one heartbeat to the next, whatever its own machine's says. While
Redis's clock is not believed (see `clock.lua`), the worker counts on from the last time that was.
"""

import logging
import time

from cellq_core.positions import now_ms

log = logging.getLogger(__name__)


def monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000


class Clock:
    def __init__(self) -> None:
        # What is wrong with Redis's clock, or nothing.
        self.problem = ""
        self._offset_ms = now_ms() - monotonic_ms()
        self._was_believed = False

    def now_ms(self) -> int:
        return monotonic_ms() + self._offset_ms

    def believed_ms(self) -> int:
        """The time, or 0 if it comes from a clock that nobody has yet agreed with."""
        return self.now_ms() if self._was_believed else 0

    def follow(self, redis_ms: int, is_believed: bool, asked_ms: int) -> None:
        """Redis read its clock between the monotonic time `asked_ms` and now."""
        problem = "" if is_believed else _describe(redis_ms - (self.believed_ms() or now_ms()))
        if problem and not self.problem:
            log.error("writes are refused", extra={"cause": problem})
        elif self.problem and not problem:
            log.warning("Redis's clock is believed again")
        # The earliest that it can be, so that no timer is early.
        least_ms = redis_ms - monotonic_ms()
        is_in_step = least_ms - 1 <= self._offset_ms <= redis_ms - asked_ms + 1
        if not is_in_step and (is_believed or not self._was_believed):
            self._offset_ms = least_ms
        self.problem, self._was_believed = problem, self._was_believed or is_believed


def _describe(ahead_ms: int) -> str:
    how = "ahead" if ahead_ms > 0 else "behind"
    return f"Redis's clock is {round(abs(ahead_ms) / 1000)} seconds {how}, so no write is logged"
