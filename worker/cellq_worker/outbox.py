"""Results and live events on their way out: one script call a batch, and one message a sender in it.

The script checks the lease of every shard in the batch, so a worker that has lost a shard, or whose Redis
has changed, acknowledges nothing. What is dropped here is asked for again by its sender.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol

from cellq_core.link import Argument, Link
from cellq_core.names import Channels
from cellq_core.wire import Reply, encode
from cellq_worker import scripts

# Results leave before a long batch is finished, so that senders work while the worker does.
_BATCH_MESSAGES = 32
_BATCH_BYTES = 128 * 2**10
_LUA_BYTES = 48 * 2**10


class Fence(Protocol):
    """The shard that a message comes from."""

    state_key: str
    holder: str


class Outbox:
    def __init__(self, channels: Channels, on_fenced: Callable[[], None]) -> None:
        self.link: Link | None = None
        self._channels = channels
        self._on_fenced = on_fenced
        self._loop = asyncio.get_running_loop()
        self._fences: dict[str, str] = {}
        self._replies: dict[str, list[Reply]] = {}
        self._messages: list[Argument] = []
        self._size_bytes = self._count = 0

    def reply(self, fence: Fence, sender: str, reply: Reply, size_bytes: int) -> None:
        if (replies := self._replies.get(sender)) is None:
            self._replies[sender] = [reply]
        else:
            replies.append(reply)
        self._added(fence, size_bytes)

    def publish(self, fence: Fence, channel: str, message: bytes) -> None:
        self._messages += channel, message
        self._added(fence, len(message))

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
        if link := self.link:
            # Lua copies and hashes every byte that it is given, so a large batch goes out after the check.
            with_check, after_check = (messages, []) if self._size_bytes < _LUA_BYTES else ([], messages)
            call = scripts.publish(link, list(self._fences), list(self._fences.values()), with_check)
            call.add_done_callback(partial(self._checked, link, after_check))
        self._fences, self._replies, self._messages = {}, {}, []
        self._size_bytes = self._count = 0

    def _checked(self, link: Link, messages: list[Argument], call: "asyncio.Future[int]") -> None:
        if call.exception() or call.result():
            self._on_fenced()
            return
        for at in range(0, len(messages), 2):
            link.tell("PUBLISH", *messages[at : at + 2])

    def reply_unfenced(self, sender: str, reply: Reply) -> None:
        """For an answer that does not speak for a shard's cells."""
        if self.link:
            self.link.tell("PUBLISH", self._channels.inbox(sender), encode([reply]))
