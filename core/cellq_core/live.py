"""Subscriptions to cells' live events. Any message may be lost, and `follow` reads what is missing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cellq_core.courier import Courier
from cellq_core.identity import shard_of
from cellq_core.link import Link, LinkError

# A listener that falls this far behind drops what it holds, and reads instead.
_BUFFER_BYTES = 256 * 2**10


class Listener:
    def __init__(self, name: str) -> None:
        self.name = name
        self.messages: deque[bytes] = deque()
        # Set when a message may have been lost.
        self.missed = True
        self.news = asyncio.Event()
        self._buffered_bytes = 0

    def put(self, message: bytes) -> None:
        self._buffered_bytes += len(message)
        if self._buffered_bytes > _BUFFER_BYTES:
            self.miss()
        else:
            self.messages.append(message)
            self.news.set()

    def take(self) -> bytes:
        message = self.messages.popleft()
        self._buffered_bytes -= len(message)
        return message

    def miss(self) -> None:
        self.messages.clear()
        self._buffered_bytes = 0
        self.missed = True
        self.news.set()


class LiveChannels:
    """All listeners of one sender. Those of one cell share a subscription."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._listeners: dict[bytes, set[Listener]] = {}
        self._subscribed: dict[bytes, Link] = {}
        courier.on_live, courier.on_gap = self._on_live, self._on_gap

    @asynccontextmanager
    async def listen(self, name: str) -> AsyncIterator[Listener]:
        channel, listener = self._courier.channels.live(name).encode(), Listener(name)
        self._listeners.setdefault(channel, set()).add(listener)
        try:
            yield listener
        finally:
            self._listeners[channel].remove(listener)
            if not self._listeners[channel]:
                del self._listeners[channel]
                if link := self._subscribed.pop(channel, None):
                    link.tell("UNSUBSCRIBE", channel)

    async def subscribe(self, listener: Listener, deadline: float) -> None:
        """Make sure that the current connection carries the listener's channel."""
        channel = self._courier.channels.live(listener.name).encode()
        _, link = await self._courier.links(deadline)
        if self._subscribed.get(channel) is not link:
            self._subscribed[channel] = link
            # If the link breaks, its successor reports a gap, and the listener comes here again.
            with suppress(LinkError):
                await link.call("SUBSCRIBE", channel)

    def _on_live(self, channel: bytes, message: bytes) -> None:
        for listener in self._listeners.get(channel, ()):
            listener.put(message)

    def _on_gap(self, shard: int | None) -> None:
        for listeners in self._listeners.values():
            for listener in listeners:
                if shard in (None, shard_of(listener.name, self._courier.shards)):
                    listener.miss()
