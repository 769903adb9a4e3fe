"""A workspace's changes, one after another, from a cursor that can be saved."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from cellq import background
from cellq.models import Change, ChangeList
from cellq.transports.call import Call
from cellq.transports.connection import Connection
from cellq_core.errors import Unavailable

_WAIT_SECONDS = 20
_RETRY_SECONDS = 0.5

# Takes a cursor, and how long to wait.
Asking = Callable[[str, float], Call[ChangeList]]


class Feed:
    """For `for` and `async for`. Save `cursor` after handling a change; resuming from it may repeat some."""

    def __init__(self, connection: Connection, ask: Asking, cursor: str, follow: bool) -> None:
        self.cursor = cursor
        self._connection, self._ask, self._follows = connection, ask, follow
        self._page: deque[Change] = deque()
        self._next_cursor = cursor

    async def open(self) -> Self:
        await self._read(0)
        return self

    async def _read(self, wait_seconds: float) -> None:
        page = await self._connection.run(self._ask(self.cursor, wait_seconds))
        self._page, self._next_cursor = deque(page), page.cursor
        if not page:
            self.cursor = page.cursor

    def _take(self) -> Change:
        change = self._page.popleft()
        if not self._page:
            self.cursor = self._next_cursor
        return change

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        while not self._page and not self._connection.is_closed:
            try:
                await self._read(_WAIT_SECONDS if self._follows else 0)
            except Unavailable:
                if not self._follows:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
            if not self._follows:
                break
        if not self._page:
            raise StopAsyncIteration
        return self._take()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Change:
        try:
            return self._take() if self._page else background.run(self.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None
