"""The one way to run a command, for the gateway, the direct client and the jobs alike.

A result is the JSON of the HTTP response, as bytes. A refusal is raised.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing
from functools import partial
from types import TracebackType
from typing import Self

from msgspec import Raw

from cellq_core import limits, tracing
from cellq_core.api.adoption import Adopt, NotAdopted
from cellq_core.api.base import Op, Read, ShardOp, Write
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.shard import Control
from cellq_core.errors import BacklogFull, OutcomeUnknown, Refused, TooLarge, Unavailable
from cellq_core.identity import cell_name, check_key, new_key, shard_of
from cellq_core.logs import REQUESTER
from cellq_core.redis.address import parse_address
from cellq_core.redis.budget import Budget
from cellq_core.redis.connection import RedisConnection
from cellq_core.redis.delivery import MOVED, Delivery
from cellq_core.redis.desk import Desk, Ticket
from cellq_core.redis.live import Listener, LiveChannels
from cellq_core.redis.outgoing import Outgoing
from cellq_core.redis.wire import COMMAND_VERSION, PIECE_BYTES, Envelope, Fetch, Origin, Spooled, encode

# A result up to this size is fetched whole, so that it can be asked for again if its worker goes away.
_WHOLE_BYTES = 4 * 2**20
# Redis drops a subscriber that falls 32 MB behind, so only so much is on its way at once: of pieces to this
# sender, where small ones do not wait behind large ones, and of large requests to workers.
_LARGE_BYTES = 64 * 2**10
_SMALL_PIECES_BYTES = 2**20
_LARGE_PIECES_BYTES = 4 * 2**20
_LARGE_REQUESTS_BYTES = 16 * 2**20
# A write that is sent with no time to hear its result could only have an unknown outcome.
_LEAST_SECONDS = 1
# Room for a command's own fields beside the largest request.
_MESSAGE_BYTES = limits.REQUEST_BYTES + 2**16


class Sender:
    """Belongs to the event loop that it was made on. It connects, and reconnects, by itself."""

    def __init__(self, redis_url: str, request_seconds: float = 20) -> None:
        self.request_seconds = request_seconds
        self._loop = asyncio.get_running_loop()
        self._delivery = Delivery(parse_address(redis_url))
        self._small_pieces = Budget(_SMALL_PIECES_BYTES, "results")
        self._large_pieces = Budget(_LARGE_PIECES_BYTES, "results")
        self._large_requests = Budget(_LARGE_REQUESTS_BYTES, "large requests")
        self._live = LiveChannels(self._delivery)
        self._desks: dict[tuple[str, str], Desk] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()

    async def close(self) -> None:
        for task in (tasks := [desk.task for desk in self._desks.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._delivery.close()

    def notices(self, name: str, news: asyncio.Event | None = None) -> AbstractAsyncContextManager[Listener]:
        """Listen to the channel of a cell, or with `news` to one that every shard publishes on."""
        return self._live.listen(name, self.request_seconds, news)

    def line_up(self, workspace: str, queue: str, claim: str) -> AbstractContextManager[Ticket]:
        key = workspace, queue
        if not (desk := self._desks.get(key)) or not desk.is_open:
            desk = self._desks[key] = Desk(self, workspace, queue)
            desk.task.add_done_callback(lambda _: self._desks.get(key) is desk and self._desks.pop(key))
        return desk.line_up(claim)

    async def connection(self, seconds: float | None = None) -> RedisConnection:
        """The current connection, for plain Redis commands. Raises `Unavailable` if none comes in time."""
        return (await self._delivery.connections(self._deadline(seconds)))[0]

    async def shards(self, seconds: float | None = None) -> int:
        if not self._delivery.shards:
            await self.connection(seconds)
        return self._delivery.shards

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
        if not self._delivery.shards:
            await self.connection(seconds)
        deadline = self._deadline(seconds)
        post = partial(self._post, workspace, cell, None, op, key, deadline)
        try:
            result = await post()
        except NotAdopted:
            result = await self._adopt(workspace, cell, post)
        if isinstance(result, bytes):
            return result
        try:
            return await self._collect(result, post, self._shard_of(workspace, cell), deadline)
        except (Unavailable, BacklogFull) as error:
            if isinstance(op, Write) and key:
                raise OutcomeUnknown(f"The write's result was lost on its way. {error}", key) from None
            raise

    async def send_again(self, workspace: str, cell: str, op: Write, key: str) -> bytes:
        """Run a write that may be in the log already. It is logged only if its cell has no result for it."""
        op.check()
        deadline = self._deadline(None)
        try:
            if result := await self.send(workspace, cell, FindReceipt(check_key(key), op.fingerprint())):
                return result
        except Unavailable:
            raise
        except Refused:
            pass  # Only the write itself tells its own refusal from that of a result which is gone.
        return await self.send(workspace, cell, op, key, max(deadline - self._loop.time(), _LEAST_SECONDS))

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
        try:
            result = await post()
        except NotAdopted:
            result = await self._adopt(workspace, cell, post)
        if isinstance(result, bytes) or result.size_bytes <= _WHOLE_BYTES:
            yield await self._collect(result, post, self._shard_of(workspace, cell), deadline)
        else:
            async with aclosing(self._fetch(result, deadline)) as pieces:
                async for piece in pieces:
                    yield piece

    async def ask(self, shard: int, workspace: str, op: ShardOp, seconds: float | None = None) -> bytes:
        """Put a request to a shard's owner."""
        deadline = self._deadline(seconds)
        post = partial(self._post, workspace, "", shard, op, None, deadline)
        return await self._collect(await post(), post, shard, deadline)

    async def _adopt(
        self, workspace: str, cell: str, post: Callable[[], Awaitable[bytes | Spooled]]
    ) -> bytes | Spooled:
        """Make a thread readable, and then read it."""
        try:
            await self.send(workspace, cell, Adopt())
        except OutcomeUnknown as error:
            raise Unavailable(f"The thread is being made readable. {error}") from None
        return await post()

    def _shard_of(self, workspace: str, cell: str) -> int:
        return shard_of(cell_name(workspace, cell), self._delivery.shards)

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
    ) -> Awaitable[bytes | Spooled]:
        op.check()
        body = encode(op)
        if len(body) > _MESSAGE_BYTES:
            raise TooLarge(f"The request is over {limits.REQUEST_BYTES // 2**20} MiB.")
        delivery = self._delivery
        name = cell_name(workspace, cell)
        if shard is None:
            shard = shard_of(name, delivery.shards)
        token = next(delivery.tokens)
        envelope = Envelope(
            COMMAND_VERSION, workspace, cell, delivery.id if wants_reply else "", token, Raw(body)
        )
        if isinstance(op, Write) and key:
            envelope.key, envelope.digest = key, op.fingerprint()
            channel, target = "", f"{workspace}\0{name}"
        else:
            channel, target = delivery.channels.requests(shard), ""
        if (traceparent := tracing.traceparent()) or op.audit:
            requester = REQUESTER.get()
            envelope.origin = Origin(requester.request_id, requester.key_id, traceparent)
        future: asyncio.Future[bytes | Spooled] = self._loop.create_future()
        message = encode(envelope)
        # An owner that does not serve its shard answers an operator, but no probe.
        timed = isinstance(op, Control)
        outgoing = Outgoing(
            token, shard, channel, target, message, future, deadline, envelope.key, wants_reply, timed
        )
        if channel and len(message) > _LARGE_BYTES:
            return self._deliver_in_turn(outgoing)
        delivery.deliver(outgoing)
        return future

    async def _deliver_in_turn(self, outgoing: Outgoing) -> bytes | Spooled:
        async with self._large_requests.take(len(outgoing.message), outgoing.deadline):
            self._delivery.deliver(outgoing)
            return await outgoing.future

    async def _collect(
        self,
        result: bytes | Spooled,
        post: Callable[[], Awaitable[bytes | Spooled]],
        shard: int,
        deadline: float,
    ) -> bytes:
        """A result's bytes, fetched if it was spooled. If its worker has lost it, `post` asks again."""
        while isinstance(result, Spooled):
            try:
                return b"".join([piece async for piece in self._fetch(result, deadline, shard)])
            except Unavailable:
                if self._loop.time() >= deadline:
                    raise
            result = await post()
        return result

    async def _fetch(
        self, spooled: Spooled, deadline: float, origin: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The deadline is for the first piece's turn. With `origin`, a new owner of that shard ends it."""
        delivery = self._delivery
        channel, offset = delivery.channels.inbox(spooled.worker), 0
        owners = 0 if origin is None else delivery.new_owners[origin]
        try:
            while offset < spooled.size_bytes:
                size_bytes = min(spooled.size_bytes - offset, PIECE_BYTES)
                budget = self._large_pieces if size_bytes > _LARGE_BYTES else self._small_pieces
                async with budget.take(size_bytes, None if offset else deadline):
                    if origin is not None and delivery.new_owners[origin] != owners:
                        raise Unavailable(MOVED)
                    token = next(delivery.tokens)
                    message = encode(Fetch(delivery.id, token, spooled.handle, offset))
                    future: asyncio.Future[bytes | Spooled] = self._loop.create_future()
                    delivery.deliver(
                        Outgoing(
                            token, None, channel, "", message, future, self._deadline(None), origin=origin
                        )
                    )
                    piece = await future
                assert isinstance(piece, bytes)
                offset += len(piece)
                yield piece
        finally:
            if offset < spooled.size_bytes:
                delivery.give_back(spooled)
