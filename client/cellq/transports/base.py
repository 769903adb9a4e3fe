"""What a transport is, and the rule for trying again that both follow.

A call is repeated, with the same key, until its deadline. While no attempt can have reached the log, the
last refusal is the answer. Once one may have, only the cell's own result is; anything else is
`OutcomeUnknown`.
"""

import asyncio
import random
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol

from cellq.transports.call import Call
from cellq_core.api.base import Read
from cellq_core.api.streams import Bookmark
from cellq_core.errors import CellqError, OutcomeUnknown

SLOW_FACTOR = 10
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Target:
    url: str = field(repr=False)
    api_key: str | None = field(repr=False)
    workspace: str
    timeout_seconds: float
    # How long to wait for a server that has never answered.
    connect_seconds: float


@dataclass(slots=True)
class Page:
    """Part of a stream: events as JSON. A stream that asked for live events alone began after `start`."""

    start: int
    incarnation: int
    events: list[bytes]
    # The id of the event that the stream began after.
    start_id: str | None = None


class Transport(Protocol):
    """Belongs to the event loop that it was made on."""

    async def run(self, call: Call[Any]) -> bytes: ...

    def export(self, cell: str, read: Read) -> AsyncGenerator[bytes, None]:
        """Yield a slow read's result in pieces."""

    def follow(self, cell: str, start: Bookmark, event_types: list[str]) -> AsyncGenerator[Page, None]:
        """Yield a page at once, then more. Ends when the cell is deleted; raises `Unavailable` if cut.

        If there are `event_types`, pages have only events of those.
        """

    async def close(self) -> None: ...


class Attempts:
    """The attempts at one call."""

    def __init__(self, key: str | None, deadline: float) -> None:
        self.key = key
        self.deadline = deadline
        self.maybe_applied = False
        self._pause_seconds = _FIRST_PAUSE_SECONDS

    def seconds_left(self) -> float:
        return max(self.deadline - asyncio.get_running_loop().time(), _FIRST_PAUSE_SECONDS)

    def verdict(self, error: CellqError) -> CellqError:
        """What to raise, if the last attempt ended in `error` and that is not the cell's own result."""
        if not self.maybe_applied:
            return error
        known = isinstance(error, OutcomeUnknown)
        unknown = OutcomeUnknown(
            str(error) if known else f"The write may still apply. {error}", self.key or ""
        )
        unknown.__notes__ = getattr(error, "__notes__", [])
        return unknown

    async def pause(self, error: CellqError, least_seconds: float = 0) -> None:
        """Wait until the next attempt is due, or raise if there is no time for one."""
        # The jitter keeps a fleet that lost its server from coming back in step.
        seconds = max(least_seconds, self._pause_seconds * random.uniform(0.5, 1))
        if seconds >= self.seconds_left() - _FIRST_PAUSE_SECONDS:
            raise self.verdict(error) from None
        self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(seconds)
