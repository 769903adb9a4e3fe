"""Subscriptions to cells' live events. Any message may be lost, and `follow` reads what is missing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cellq_core.identity import shard_of
from cellq_core.redis.connection import RedisConnection, RedisFailure
from cellq_core.redis.delivery import Delivery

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

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._listeners: dict[bytes, set[Listener]] = {}
        self._subscribed: dict[bytes, RedisConnection] = {}
        delivery.on_live, delivery.on_gap = self._on_live, self._on_gap

    @asynccontextmanager
    async def listen(self, name: str) -> AsyncIterator[Listener]:
        channel, listener = self._delivery.channels.live(name).encode(), Listener(name)
        self._listeners.setdefault(channel, set()).add(listener)
        try:
            yield listener
        finally:
            self._listeners[channel].remove(listener)
            if not self._listeners[channel]:
                del self._listeners[channel]
                if connection := self._subscribed.pop(channel, None):
                    connection.tell("UNSUBSCRIBE", channel)

    async def subscribe(self, listener: Listener, deadline: float) -> None:
        """Make sure that the current connection carries the listener's channel."""
        channel = self._delivery.channels.live(listener.name).encode()
        _, connection = await self._delivery.connections(deadline)
        if self._subscribed.get(channel) is not connection:
            self._subscribed[channel] = connection
            # If the connection breaks, its successor reports a gap, and the listener comes here again.
            with suppress(RedisFailure):
                await connection.call("SUBSCRIBE", channel)

    def _on_live(self, channel: bytes, message: bytes) -> None:
        for listener in self._listeners.get(channel, ()):
            listener.put(message)

    def _on_gap(self, shard: int | None) -> None:
        for listeners in self._listeners.values():
            for listener in listeners:
                if shard in (None, shard_of(listener.name, self._delivery.shards)):
                    listener.miss()
