"""The one way to run a command, for the gateway, the direct client and the jobs alike.

A result is the JSON of the HTTP response, as bytes. A refusal is raised.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from types import TracebackType
from typing import Self

from msgspec import Raw

from cellq_core import limits
from cellq_core.address import parse_address
from cellq_core.commands.base import Op, Read, ShardOp, Write
from cellq_core.courier import Courier, Parcel
from cellq_core.errors import BacklogFull, OutcomeUnknown, TooLarge, Unavailable
from cellq_core.identity import cell_name, check_key, new_key, shard_of
from cellq_core.link import Link
from cellq_core.live import LiveChannels
from cellq_core.wire import COMMAND_VERSION, Envelope, Fetch, Spooled, digest_of, encode

# A result up to this size is fetched whole, so that it can be asked for again if its worker goes away.
_WHOLE_BYTES = 4 * 2**20
# Redis drops a subscriber that falls 32 MB behind, so few pieces are on their way at once.
_PIECES_AT_ONCE = 4
# Room for a command's own fields beside the largest request.
_MESSAGE_BYTES = limits.REQUEST_BYTES + 2**16


class Sender:
    """Belongs to the event loop that it was made on. It connects, and reconnects, by itself."""

    def __init__(self, redis_url: str, request_seconds: float = 20) -> None:
        self.request_seconds = request_seconds
        self._loop = asyncio.get_running_loop()
        self._courier = Courier(parse_address(redis_url))
        self._pieces = asyncio.Semaphore(_PIECES_AT_ONCE)
        self.live = LiveChannels(self._courier)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()

    async def close(self) -> None:
        await self._courier.close()

    async def link(self, seconds: float | None = None) -> Link:
        """The current connection, for plain Redis commands. Raises `Unavailable` if none comes in time."""
        return (await self._courier.links(self._deadline(seconds)))[0]

    async def shards(self, seconds: float | None = None) -> int:
        if not self._courier.shards:
            await self.link(seconds)
        return self._courier.shards

    async def send(
        self,
        workspace: str,
        cell: str,
        op: Write | Read,
        key: str | None = None,
        seconds: float | None = None,
    ) -> bytes:
        """Run a command on a cell. `key` is a write's idempotency key; without one, it gets a fresh one."""
        if isinstance(op, Write):
            key = new_key() if key is None else check_key(key)
        if not self._courier.shards:
            await self.link(seconds)
        deadline = self._deadline(seconds)
        post = partial(self._post, workspace, cell, None, op, key, deadline)
        result = await post()
        if isinstance(result, bytes):
            return result
        try:
            return await self._collect(result, post, deadline)
        except (Unavailable, BacklogFull) as error:
            if isinstance(op, Write) and key:
                raise OutcomeUnknown(f"The write's result was lost on its way. {error}", key) from None
            raise

    async def enqueue(self, workspace: str, cell: str, op: Write, key: str | None = None) -> str:
        """Return a write's key once the log holds it. Writes keep the order in which their calls began."""
        key = new_key() if key is None else check_key(key)
        await self.shards()
        await self._post(workspace, cell, None, op, key, self._deadline(None), wants_reply=False)
        return key

    async def stream(self, workspace: str, cell: str, op: Read) -> AsyncIterator[bytes]:
        """Run a read whose result may be of any size, and yield it in pieces. A refusal comes first."""
        await self.shards()
        deadline = self._deadline(10 * self.request_seconds if op.slow else None)
        post = partial(self._post, workspace, cell, None, op, None, deadline)
        result = await post()
        if isinstance(result, bytes) or result.size_bytes <= _WHOLE_BYTES:
            yield await self._collect(result, post, deadline)
        else:
            async for piece in self._fetch(result):
                yield piece

    async def ask(self, shard: int, workspace: str, op: ShardOp, seconds: float | None = None) -> bytes:
        """Put a request to a shard's owner."""
        deadline = self._deadline(seconds)
        post = partial(self._post, workspace, "", shard, op, None, deadline)
        return await self._collect(await post(), post, deadline)

    def _deadline(self, seconds: float | None) -> float:
        return self._loop.time() + (seconds or self.request_seconds)

    def _post(
        self,
        workspace: str,
        cell: str,
        shard: int | None,
        op: Op,
        key: str | None,
        deadline: float,
        wants_reply: bool = True,
    ) -> "asyncio.Future[bytes | Spooled]":
        op.check()
        body = encode(op)
        if len(body) > _MESSAGE_BYTES:
            raise TooLarge(f"The request is over {limits.REQUEST_BYTES // 2**20} MiB.")
        courier = self._courier
        name = cell_name(workspace, cell)
        if shard is None:
            shard = shard_of(name, courier.shards)
        token = next(courier.tokens)
        envelope = Envelope(
            COMMAND_VERSION, workspace, cell, courier.id if wants_reply else "", token, Raw(body)
        )
        if isinstance(op, Write) and key:
            envelope.key, envelope.digest = key, digest_of(op)
            channel, target = "", f"{workspace}\0{name}"
        else:
            channel, target = courier.channels.requests(shard), ""
        future: asyncio.Future[bytes | Spooled] = self._loop.create_future()
        message = encode(envelope)
        courier.deliver(
            Parcel(token, shard, channel, target, message, future, deadline, envelope.key, wants_reply)
        )
        return future

    async def _collect(
        self, result: bytes | Spooled, post: Callable[[], Awaitable[bytes | Spooled]], deadline: float
    ) -> bytes:
        """A result's bytes, fetched if it was spooled. If its worker has lost it, `post` asks again."""
        while isinstance(result, Spooled):
            try:
                return b"".join([piece async for piece in self._fetch(result)])
            except Unavailable:
                if self._loop.time() >= deadline:
                    raise
            result = await post()
        return result

    async def _fetch(self, spooled: Spooled) -> AsyncIterator[bytes]:
        courier = self._courier
        offset = 0
        while offset < spooled.size_bytes:
            async with self._pieces:
                token = next(courier.tokens)
                message = encode(Fetch(courier.id, token, spooled.handle, offset))
                future: asyncio.Future[bytes | Spooled] = self._loop.create_future()
                channel = courier.channels.inbox(spooled.worker)
                courier.deliver(Parcel(token, None, channel, "", message, future, self._deadline(None)))
                piece = await future
            assert isinstance(piece, bytes)
            offset += len(piece)
            yield piece
