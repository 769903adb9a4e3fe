"""Subscriptions to cells' live events, and to notices. Any message may be lost, so listeners also read."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cellq_core.identity import shard_of
from cellq_core.redis.connection import RedisConnection, RedisFailure
from cellq_core.redis.delivery import Delivery

# A listener reads this often regardless, and a worker publishes for three times as long after that.
REREAD_SECONDS = 15
# A listener that falls this far behind drops what it holds, and reads instead.
_BUFFER_BYTES = 256 * 2**10


class Listener:
    def __init__(
        self, channels: "LiveChannels", name: str, seconds: float, shared: asyncio.Event | None
    ) -> None:
        """One with a `shared` event hears from every shard, and any other from that of its name."""
        self.name, self.hears_all = name, shared is not None
        self._channels, self._seconds = channels, seconds
        self.messages: deque[bytes] = deque()
        # Set when a message may have been lost.
        self.missed = True
        self.news = shared or asyncio.Event()
        self._buffered_bytes = 0

    async def subscribe(self) -> None:
        self.missed = False
        await self._channels.subscribe(self, asyncio.get_running_loop().time() + self._seconds)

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
    async def listen(
        self, name: str, seconds: float, shared: asyncio.Event | None
    ) -> AsyncIterator[Listener]:
        channel, listener = self._delivery.channels.live(name).encode(), Listener(self, name, seconds, shared)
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
                if listener.hears_all or shard in (None, shard_of(listener.name, self._delivery.shards)):
                    listener.miss()
