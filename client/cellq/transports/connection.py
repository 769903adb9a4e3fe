"""A client's way to its server, from any event loop.

Sockets belong to a loop, so a connection keeps a channel for each loop that uses it, made on first use.
That one rule lets a client be built outside a loop, serve several, and carry on in a forked child.
"""

import asyncio
import logging
import os
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from opentelemetry.trace import SpanKind

from cellq.transports.base import Target, Transport
from cellq.transports.call import Call, HttpRequest
from cellq.transports.direct import DirectTransport
from cellq.transports.enqueued import EventQueue
from cellq.transports.http import GatewayTransport
from cellq_core import tracing
from cellq_core.api.cells import Delete, Reopen
from cellq_core.api.locks import ReleaseLock, Renew
from cellq_core.api.redaction import RedactCell
from cellq_core.errors import Unavailable
from cellq_core.redis.address import is_redis_url

T = TypeVar("T")

log = logging.getLogger("cellq")


def _open_transport(target: Target) -> Transport:
    return DirectTransport(target) if is_redis_url(target.url) else GatewayTransport(target)


def _builds_on_history(call: Call[Any]) -> bool:
    """Whether a call would leave a hole where enqueued events are missing."""
    return call.key is not None and not isinstance(call.request, Reopen | RedactCell | Delete | ReleaseLock)


class Channel:
    """A transport and its queue of events, on one loop. It closes when told to, or when the loop ends."""

    def __init__(self, target: Target, failures: dict[str, Exception]) -> None:
        self.transport = _open_transport(target)
        self.queue = EventQueue(self.transport, failures)
        self._target = target
        self._process = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self.keeper = self._loop.create_task(self._keep())

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run work that ends with the channel."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel_soon(self, task: "asyncio.Task[None]") -> None:
        """Safe from any thread, and from the garbage collector."""
        self._call_soon(task.cancel)

    def close_soon(self) -> None:
        """Safe from any thread, and from the garbage collector."""
        self._call_soon(self._closing.set)

    def _call_soon(self, action: Callable[[], object]) -> None:
        if self._process == os.getpid():
            with suppress(RuntimeError):  # The loop has ended, and the channel with it.
                self._loop.call_soon_threadsafe(action)

    async def _keep(self) -> None:
        try:
            await self._closing.wait()
            await self.queue.settle()
        except asyncio.CancelledError:
            # The loop is ending and has cancelled the transport's tasks too, but it waits for this one.
            if self.queue.lanes:
                ended, self.transport = self.transport, _open_transport(self._target)
                await self.queue.move_to(self.transport)
                await ended.close()
        try:
            await self.queue.finish()
            # They stay, so that the client's next loop does not write past them.
            for failure in list(self.queue.failures.values()):
                log.error("Enqueued events failed, and no flush was there to report it.", exc_info=failure)
            await self._let_go()
        except asyncio.CancelledError:
            # The loop began to end while the channel was closing, as when `main` drops its client.
            await self._let_go()

    async def _let_go(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.transport.close()


def _close_soon(channels: dict[asyncio.AbstractEventLoop, Channel]) -> None:
    for channel in list(channels.values()):
        channel.close_soon()


class Connection:
    """Closes by itself once no client, handle, stream or call refers to it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._channels: dict[asyncio.AbstractEventLoop, Channel] = {}
        # By process, since what was enqueued stays with the parent of a fork.
        self._failures: dict[int, dict[str, Exception]] = {}
        self.is_closed = False
        weakref.finalize(self, _close_soon, self._channels).atexit = False

    def channel(self) -> Channel:
        if self.is_closed:
            raise Unavailable("The client is closed.")
        loop = asyncio.get_running_loop()
        channel = self._channels.get(loop)
        if channel is None:
            channel = self._channels[loop] = Channel(self.target, self._failures.setdefault(os.getpid(), {}))
            channel.keeper.add_done_callback(partial(self._channels.pop, loop))
        return channel

    async def run(self, call: Call[T]) -> T:
        channel = self.channel()
        queue = channel.queue
        if (call.cell in queue.lanes or call.cell in queue.failures) and not isinstance(call.request, Renew):
            await (queue.make_way(call.cell) if _builds_on_history(call) else queue.settle(call.cell))
        if not tracing.is_on():
            return call.read(await channel.transport.run(call))
        request = call.request
        name = request.method if isinstance(request, HttpRequest) else request.operation.name
        with tracing.span(f"cellq {name}", SpanKind.CLIENT) as span:
            span.set_attributes({"cellq.cell.id": call.cell} if call.cell else {})
            return call.read(await channel.transport.run(call))

    async def close(self) -> None:
        """Store what is enqueued, raising if that fails, and let go of everything."""
        channel = self._channels.get(asyncio.get_running_loop())
        if not self.is_closed and self._failures.get(os.getpid()):
            channel = self.channel()
        self.is_closed = True
        try:
            if channel:
                await channel.queue.flush()
        finally:
            _close_soon(self._channels)
            if channel and not channel.queue.lanes:
                await asyncio.wait([channel.keeper])
