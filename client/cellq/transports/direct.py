"""The transport that puts commands straight onto Redis. The sender resends; only a full backlog is left."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Any

from cellq.transports.base import SLOW_FACTOR, Attempts, Page, Target
from cellq.transports.call import Call, HttpRequest, check_types
from cellq_core.api.base import Asked, GatewayRequest, Read, Request, Steps, Write
from cellq_core.api.events import AppendEvent, AppendEvents
from cellq_core.api.streams import Bookmark
from cellq_core.errors import BacklogFull, InvalidRequest
from cellq_core.redis.follow import follow
from cellq_core.redis.sender import Sender

_APPENDS = AppendEvent, AppendEvents


async def _joined(pieces: AsyncIterator[bytes]) -> bytes:
    return b"".join([piece async for piece in pieces])


def _is_plain_append(request: Request) -> bool:
    if not isinstance(request, _APPENDS):
        return False
    options = request.expected_sequence, request.parent_sequence, request.wake, request.defaults
    return options == (None, None, None, None) and request.preempt is False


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
        request = call.request
        if isinstance(request, HttpRequest):
            is_slow = request.slow
        elif isinstance(request, GatewayRequest):
            raise InvalidRequest("This works only over HTTP; give the client the gateway's http:// address.")
        else:
            is_slow = request.operation.slow
            # The sender checks each command's values. A plain append holds only text, so that covers its
            # types.
            if not _is_plain_append(request):
                check_types(request)
        if not self._reached:
            await self._reach()
        seconds = self._target.timeout_seconds * (SLOW_FACTOR if is_slow else 1)
        try:
            return await self._attempt(call, request, seconds)
        except BacklogFull as error:
            attempts = Attempts(call.key, self._loop.time() + seconds)
            await attempts.pause(error)
        while True:
            try:
                return await self._attempt(call, request, attempts.seconds_left())
            except BacklogFull as error:
                await attempts.pause(error)

    def _attempt(self, call: Call[Any], request: Request | HttpRequest, seconds: float) -> Awaitable[bytes]:
        if isinstance(request, HttpRequest):
            assert request.direct
            return request.direct(self._sender, self._workspace, call.key)
        if isinstance(request, Steps):
            request.check()
            return _joined(
                request.run(Asked(self._sender, self._workspace, call.cell, call.key, fence=call.fence))
            )
        command = request.command()
        if call.fence is not None and isinstance(command, Write):
            command = command.under(call.fence)
        return self._sender.send(self._workspace, call.cell, command, call.key, seconds)

    async def export(self, cell: str, read: Read) -> AsyncGenerator[bytes, None]:
        await self._reach()
        async for piece in self._sender.stream(self._workspace, cell, read):
            yield piece

    async def follow(self, cell: str, start: Bookmark, event_types: list[str]) -> AsyncGenerator[Page, None]:
        await self._reach()
        async with aclosing(follow(self._sender, self._workspace, cell, start)) as pages:
            async for page in pages:
                events = [
                    bytes(e.data) for e in page.events if not event_types or e.event_type in event_types
                ]
                yield Page(page.event_sequence, page.incarnation, events, page.since_id)

    async def close(self) -> None:
        await self._sender.close()
