"""Results and live events on their way out: one script call a batch, and one message a sender in it.

The script checks the lease of every shard in the batch, so a worker that has lost a shard, or whose Redis
has changed, acknowledges nothing. What is dropped here is asked for again by its sender.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from cellq_core.link import Argument, Link
from cellq_core.names import Channels
from cellq_core.wire import Reply, encode
from cellq_worker import scripts

_BATCH_BYTES = 2**20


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
        self._size_bytes = 0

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
        if self._size_bytes > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._fences:
            return
        messages: list[Argument] = []
        for sender, replies in self._replies.items():
            messages += self._channels.inbox(sender), encode(replies)
        messages += self._messages
        if self.link:
            call = scripts.publish(self.link, list(self._fences), list(self._fences.values()), messages)
            call.add_done_callback(self._published)
        self._fences, self._replies, self._messages, self._size_bytes = {}, {}, [], 0

    def _published(self, call: "asyncio.Future[int]") -> None:
        if call.exception() or call.result():
            self._on_fenced()

    def reply_unfenced(self, sender: str, reply: Reply) -> None:
        """For an answer that does not speak for a shard's cells."""
        if self.link:
            call = self.link.call("PUBLISH", self._channels.inbox(sender), encode([reply]))
            call.add_done_callback(asyncio.Future.exception)
