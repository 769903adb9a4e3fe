"""The transport that puts commands straight onto Redis. The sender resends; only a full backlog is left."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any

from cellq.calls import Call, check
from cellq.transport import SLOW_FACTOR, Attempts, Page, Target
from cellq_core.commands.base import Op
from cellq_core.commands.cells import Export
from cellq_core.commands.history import Append
from cellq_core.commands.streams import Bookmark
from cellq_core.errors import BacklogFull, InvalidRequest
from cellq_core.follow import follow
from cellq_core.sender import Sender


class DirectTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._workspace = target.workspace
        self._loop = asyncio.get_running_loop()
        self._sender = Sender(target.url, target.timeout_seconds)
        self._reached = False

    async def _reach(self) -> None:
        await self._sender.shards(self._target.connect_seconds)
        self._reached = True

    async def run(self, call: Call[Any]) -> bytes:
        command = call.direct
        if type(command) is Append and command.expected_sequence is command.parent_sequence is None:
            pass  # It holds only text, which the sender checks.
        elif isinstance(command, Op):
            check(command)
        elif command is None:
            raise InvalidRequest("This works only over HTTP; give the client the gateway's http:// address.")
        if not self._reached:
            await self._reach()
        seconds = self._target.timeout_seconds * (SLOW_FACTOR if call.slow else 1)
        try:
            return await self._attempt(call, seconds)
        except BacklogFull as error:
            attempts = Attempts(call.key, self._loop.time() + seconds)
            await attempts.pause(error)
        while True:
            try:
                return await self._attempt(call, attempts.seconds_left())
            except BacklogFull as error:
                await attempts.pause(error)

    def _attempt(self, call: Call[Any], seconds: float) -> Awaitable[bytes]:
        if isinstance(call.direct, Op):
            return self._sender.send(self._workspace, call.cell, call.direct, call.key, seconds)
        assert call.direct is not None
        return call.direct(self._sender, self._workspace)

    async def export(self, cell: str) -> AsyncGenerator[bytes, None]:
        await self._reach()
        async for piece in self._sender.stream(self._workspace, cell, Export()):
            yield piece

    async def follow(self, cell: str, start: Bookmark) -> AsyncGenerator[Page, None]:
        await self._reach()
        async with aclosing(follow(self._sender, self._workspace, cell, start)) as pages:
            async for page in pages:
                events = [bytes(event.data) for event in page.events]
                yield Page(page.event_sequence, page.incarnation, events, page.since_id)

    async def close(self) -> None:
        await self._sender.close()
