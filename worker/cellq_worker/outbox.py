"""Results and live events on their way out: one script call a batch, and one message a sender in it.

The script checks the lease of every shard in the batch, so a worker that has lost a shard, or whose Redis
has changed, acknowledges nothing. What is dropped here, its sender's next probe finds missing.

Nothing large is published faster than its sender receives it (see `windows`), or than Redis does, since the
heartbeat shares that link. A result that has no room is spooled, for its sender to fetch at its own pace.
Live events that have none are only announced, and streams then read them.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from cellq_core.redis.connection import Argument, RedisConnection
from cellq_core.redis.names import Channels
from cellq_core.redis.wire import Fetch, LiveEvents, Reply, encode
from cellq_worker import scripts
from cellq_worker.spool import INLINE_BYTES, Spool
from cellq_worker.windows import Windows

# Results leave before a long batch is finished, so that senders work while the worker does.
_BATCH_MESSAGES = 32
_BATCH_BYTES = 128 * 2**10
_LUA_BYTES = 48 * 2**10
# A result up to this size is always published: a gateway that is full of requests waits for 8 MiB of them.
_SMALL_BYTES = 2 * 2**10
# How much of large batches, and of fetched pieces, may be on its way to Redis.
_BATCHES_ON_LINK_BYTES = 6 * 2**20
_PIECES_ON_LINK_BYTES = 2 * 2**20


class Fence(Protocol):
    """The shard that a message comes from."""

    state_key: str
    holder: str


class Outbox:
    def __init__(self, channels: Channels, spool: Spool, on_fenced: Callable[[], None]) -> None:
        self.connection: RedisConnection | None = None
        self.windows = Windows(spool.worker)
        self._channels, self._spool = channels, spool
        self._on_fenced = on_fenced
        self._loop = asyncio.get_running_loop()
        self._fences: dict[str, str] = {}
        self._replies: dict[str, list[Reply]] = {}
        self._messages: list[Argument] = []
        # Messages that must not overtake any before them.
        self._last: list[Argument] = []
        self._size_bytes = self._count = 0
        self._fetches: deque[Fetch] = deque()
        self._batch_bytes_on_link = self._piece_bytes_on_link = 0

    def reply(self, fence: Fence, sender: str, reply: Reply, size_bytes: int) -> None:
        large = size_bytes > _SMALL_BYTES and not reply.code
        if large and (size_bytes > INLINE_BYTES or not self._make_room((sender,), size_bytes)):
            assert isinstance(reply.body, bytes)
            try:
                reply, size_bytes = Reply(reply.token, self._spool.keep(reply.body)), 0
            except OSError:
                self._added(fence, 0)
                return  # The disk is full. The sender asks again.
        if (replies := self._replies.get(sender)) is None:
            self._replies[sender] = [reply]
        else:
            replies.append(reply)
        self._added(fence, size_bytes)

    def reply_last(self, fence: Fence, sender: str, reply: Reply) -> None:
        """Give a small reply that arrives after all that were given before it."""
        self._add_last(sender, reply)
        self._added(fence, 0)

    def publish(self, fence: Fence, channel: str, message: bytes) -> None:
        self._messages += channel, message
        self._added(fence, len(message))

    def publish_live(self, fence: Fence, channel: str, live: LiveEvents, watchers: Collection[str]) -> None:
        message = encode(live)
        if live.events and not self._make_room(watchers, len(message)):
            message = encode(replace(live, events=[]))
        self.publish(fence, channel, message)

    def _make_room(self, senders: Collection[str], size_bytes: int) -> bool:
        """Count a message against these senders' windows, if it fits them all."""
        windows = self.windows
        full = [sender for sender in senders if not windows.has_room(sender, size_bytes)]
        for sender in full:
            self._add_last(sender, windows.held_back(sender))
        if full or self._batch_bytes_on_link > _BATCHES_ON_LINK_BYTES:
            return False
        for sender in senders:
            self._add_last(sender, windows.sent(sender, size_bytes))
        return True

    def _add_last(self, sender: str, reply: Reply | None) -> None:
        if reply:
            self._last += self._channels.inbox(sender), encode([reply])

    def _added(self, fence: Fence, size_bytes: int) -> None:
        if not self._fences:
            self._loop.call_soon(self.flush)
        self._fences[fence.state_key] = fence.holder
        self._size_bytes += size_bytes
        self._count += 1
        if self._size_bytes > _BATCH_BYTES or self._count >= _BATCH_MESSAGES:
            self.flush()

    def flush(self) -> None:
        if not self._fences:
            return
        messages: list[Argument] = []
        for sender, replies in self._replies.items():
            messages += self._channels.inbox(sender), encode(replies)
        messages += self._messages
        if connection := self.connection:
            # Lua copies and hashes every byte that it is given, so a large batch goes out after the check.
            large_bytes = self._size_bytes if self._size_bytes >= _LUA_BYTES else 0
            with_check, after_check = ([], messages + self._last) if large_bytes else (messages, self._last)
            self._batch_bytes_on_link += large_bytes
            call = scripts.publish(connection, list(self._fences), list(self._fences.values()), with_check)
            call.add_done_callback(partial(self._checked, connection, after_check, large_bytes))
        self._fences, self._replies, self._messages, self._last = {}, {}, [], []
        self._size_bytes = self._count = 0

    def _checked(
        self,
        connection: RedisConnection,
        messages: list[Argument],
        size_bytes: int,
        call: "asyncio.Future[Any]",
    ) -> None:
        if call.exception() or call.result():
            self._on_fenced()
        else:
            for at in range(0, len(messages), 2):
                call = connection.call("PUBLISH", *messages[at : at + 2])
                call.add_done_callback(asyncio.Future.exception)
        if size_bytes:
            call.add_done_callback(partial(self._batch_left, size_bytes))

    def _batch_left(self, size_bytes: int, _: object) -> None:
        self._batch_bytes_on_link -= size_bytes

    def reply_unfenced(self, sender: str, reply: Reply) -> None:
        """For an answer that does not speak for a shard's cells."""
        if self.connection:
            self.connection.tell("PUBLISH", self._channels.inbox(sender), encode([reply]))

    def take(self, fetch: Fetch) -> None:
        """Take a message from the worker's inbox."""
        if fetch.token:
            self._fetches.append(fetch)
            self._send_pieces()
        elif fetch.handle:
            self._spool.drop(fetch.handle)
        else:
            self.windows.received(fetch.sender, fetch.offset)

    def _send_pieces(self) -> None:
        while self._fetches and self._piece_bytes_on_link < _PIECES_ON_LINK_BYTES:
            fetch = self._fetches.popleft()
            if not self.connection:
                continue
            piece = self._spool.piece(fetch)
            assert isinstance(piece.body, bytes)
            size_bytes = len(piece.body)
            mark = self.windows.sent(fetch.sender, size_bytes)
            self._piece_bytes_on_link += size_bytes
            message = encode([piece, mark] if mark else [piece])
            call = self.connection.call("PUBLISH", self._channels.inbox(fetch.sender), message)
            call.add_done_callback(partial(self._piece_left, size_bytes))

    def _piece_left(self, size_bytes: int, call: "asyncio.Future[Any]") -> None:
        call.exception()
        self._piece_bytes_on_link -= size_bytes
        self._send_pieces()
