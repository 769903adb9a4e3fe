"""Delivery: gets messages to Redis and their replies back, through lost messages and lost connections.

Everything that waits goes out in one script call, and the next call leaves when that one returns, so
batches grow with the load and a lone caller waits for nobody.

Pub/sub drops messages, so a message is sent again whenever it may have been lost: after a new connection,
when its shard gets a new owner, and when a probe finds it missing. It is never sent again only because its
worker is slow. A cell's receipts make a repeat safe for writes.

A write is *refused* only while no send of it can have reached the log. From then on the only answers are
the cell's own, and `OutcomeUnknown`.
"""

import asyncio
import logging
import os
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from cellq_core.errors import BacklogFull, CellqError, OutcomeUnknown, Unavailable, error_for
from cellq_core.positions import now_ms
from cellq_core.redis import names
from cellq_core.redis.address import Address
from cellq_core.redis.connection import Argument, RedisConnection, RedisError, RedisFailure, Script
from cellq_core.redis.outgoing import Outgoing
from cellq_core.redis.probes import Probes
from cellq_core.redis.wire import Fetch, Spooled, decode_replies, encode

log = logging.getLogger(__name__)

_SEND = Script("cellq_core.redis.clock", "cellq_core.redis.send")
_BATCH_MESSAGES = 1000
_BATCH_BYTES = 4 * 2**20
_TICK_SECONDS = 0.1
_LONGEST_TIMED_SECONDS = 2.0
MOVED = "The shard moved to another worker while its result was being fetched."
_FULL = {
    "f": "The shard's backlog is full, because the bucket is not keeping up; see `cellq status`.",
    "m": "Redis has reached its memory limit.",
    "w": "This workspace has used its share of the shard's backlog, or of what the shard may carry.",
    "p": "The cell is parked or cannot be replicated, and has all the commands it may; see `cellq status`.",
}
_WRONG_CLOCK = (
    "No write is logged while Redis's clock is over a minute from the workers' time and this machine's."
)


class WritesRefused(Unavailable):
    """The cluster takes no writes until an operator acts, so trying again at once is of no use."""


class Delivery:
    def __init__(self, address: Address) -> None:
        self.id = os.urandom(8).hex()
        self.channels = names.Channels(address.database)
        self.tokens = count(1)
        # The cluster's number of shards, or 0 before the first connection.
        self.shards = 0
        # How often each shard has announced a new owner.
        self.new_owners: Counter[int] = Counter()
        # Called with a shard that has a new owner, or with None when any message may have been missed.
        self.on_gap: Callable[[int | None], None] = lambda shard: None
        self.on_live: Callable[[bytes, bytes], None] = lambda channel, data: None
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._inbox = self.channels.inbox(self.id).encode()
        self._connections: tuple[RedisConnection, RedisConnection] | None = None
        self._connected = asyncio.Event()
        self._trouble = "Redis has not answered"
        self._waiting: dict[int, Outgoing] = {}
        self._queue: deque[Outgoing] = deque()
        # Writes to a closed log wait here with all later ones to that shard, so that they keep their order.
        self._held: dict[int | None, list[Outgoing]] = {}
        self._probes = Probes(self.id, self.channels, self.tokens, self.deliver, self._resend_lost)
        self._sending = False
        self._ticking: asyncio.TimerHandle | None = None
        self._doubt = asyncio.Event()
        self._task = self._loop.create_task(self._stay_connected())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._trouble = "the client was closed"
        for outgoing in list(self._waiting.values()):
            self._give_up(outgoing)
        if self._ticking:
            self._ticking.cancel()
        await asyncio.sleep(0)

    async def connections(self, deadline: float) -> tuple[RedisConnection, RedisConnection]:
        """The connection for commands and the one for subscriptions, once both are up."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while self._connections is None and not self._task.done():
                    await self._connected.wait()
        if self._connections is None:
            raise Unavailable(f"Nothing was sent: {self._trouble}.")
        return self._connections

    def deliver(self, outgoing: Outgoing) -> None:
        self._waiting[outgoing.token] = outgoing
        self._queue.append(outgoing)
        if self._ticking is None:
            self._ticking = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._wake()

    def give_back(self, spooled: Spooled) -> None:
        """Tell a worker that its result will not be fetched, or that its mark has arrived."""
        if self._connections:
            message = encode(Fetch(self.id, 0, spooled.handle, spooled.size_bytes))
            self._connections[0].tell("PUBLISH", self.channels.inbox(spooled.worker), message)

    def _wake(self) -> None:
        if not self._sending:
            self._sending = True
            self._loop.call_soon(self._send_batch)

    def _send_batch(self) -> None:
        batch: list[tuple[Outgoing, bool]] = []
        indexes: dict[int | None, int] = {None: 0}
        keys = [names.CLUSTER]
        arguments: list[Argument] = []
        size = 0
        while self._connections and self._queue and len(batch) < _BATCH_MESSAGES and size < _BATCH_BYTES:
            outgoing = self._queue.popleft()
            if outgoing.future.done():
                continue
            shard = outgoing.shard
            if shard in self._held and outgoing.key:
                self._held[shard].append(outgoing)
                continue
            if shard is not None and shard not in indexes:
                indexes[shard] = len(keys) + 1
                keys += names.state(shard), names.log(shard)
            arguments += indexes[shard], outgoing.channel, outgoing.target, outgoing.message
            size += len(outgoing.message)
            batch.append((outgoing, outgoing.maybe_logged))
            outgoing.maybe_logged = True
        self._sending = bool(batch)
        if self._connections and batch:
            connection = self._connections[0]
            call = connection.script(_SEND, keys, connection.run, now_ms(), *arguments)
            call.add_done_callback(lambda call: self._batch_returned(batch, call))

    def _batch_returned(self, batch: list[tuple[Outgoing, bool]], call: "asyncio.Future[bytes]") -> None:
        if error := call.exception():
            self._trouble = f"Redis failed ({error})"
            # Redis gives these before a script has written anything.
            untouched = isinstance(error, RedisError) and str(error).startswith(("NOSCRIPT", "LOADING"))
            for outgoing, sent_before in reversed(batch):
                outgoing.maybe_logged = sent_before or not untouched
                self._queue.appendleft(outgoing)
            self._doubt.set()
            self._loop.call_later(_TICK_SECONDS, self._send_batch)
            return
        now, answer = self._loop.time(), call.result().decode(errors="replace")
        outcomes, refusal = answer[: len(batch)], answer[len(batch) :]
        for (outgoing, sent_before), outcome in zip(batch, outcomes, strict=True):
            outgoing.refusal = refusal if outcome == "r" else ""
            if outcome == "s":
                outgoing.queued, outgoing.overdue_at = False, now + outgoing.patience_seconds
                if not outgoing.wants_reply:
                    self._settle(outgoing, b"")
            else:
                outgoing.maybe_logged = sent_before
                self._turned_away(outgoing, outcome, now)
        self._send_batch()

    def _turned_away(self, outgoing: Outgoing, outcome: str, now: float) -> None:
        if outcome == "c":
            self._held.setdefault(outgoing.shard, []).append(outgoing)
            self._doubt.set()
        elif outcome == "r" and not outgoing.maybe_logged:
            self._settle(outgoing, WritesRefused(outgoing.refusal))
        elif outcome == "t" and not outgoing.maybe_logged:
            self._settle(outgoing, Unavailable(_WRONG_CLOCK))
        elif outcome in _FULL and not outgoing.maybe_logged:
            self._settle(outgoing, BacklogFull(_FULL[outcome]))
        elif outgoing.shard is None:
            self._settle(outgoing, Unavailable("The worker that held the result has stopped."))
        else:
            # A request that nobody heard is looked into soon, and a repeat that found no room in due course.
            seconds = 2 * _TICK_SECONDS if outcome == "n" else outgoing.patience_seconds
            outgoing.queued, outgoing.overdue_at = False, now + seconds

    def _settle(self, outgoing: Outgoing, result: bytes | Spooled | CellqError) -> None:
        self._waiting.pop(outgoing.token, None)
        if outgoing.future.done():
            return
        if isinstance(result, CellqError):
            outgoing.future.set_exception(result)
        else:
            outgoing.future.set_result(result)

    def _give_up(self, outgoing: Outgoing) -> None:
        cause = self._trouble or f"no worker answered for shard {outgoing.shard} in time; see `cellq status`"
        if not outgoing.key:
            self._settle(outgoing, Unavailable(f"The request got no answer: {cause}."))
        elif outgoing.refusal:
            self._settle(
                outgoing, OutcomeUnknown(f"The write may still apply. {outgoing.refusal}", outgoing.key)
            )
        elif outgoing.maybe_logged:
            self._settle(outgoing, OutcomeUnknown(f"The write may still apply: {cause}.", outgoing.key))
        else:
            self._settle(outgoing, Unavailable(f"The write was not sent: {cause}."))

    def _tick(self) -> None:
        now = self._loop.time()
        overdue: set[int | str] = set()
        for outgoing in list(self._waiting.values()):
            if outgoing.future.done() or now >= outgoing.deadline:
                self._give_up(outgoing)
            elif not outgoing.queued and now >= outgoing.overdue_at:
                self._doubt.set()
                if outgoing.timed:
                    outgoing.patience_seconds = min(2 * outgoing.patience_seconds, _LONGEST_TIMED_SECONDS)
                    self._resend(outgoing)
                else:
                    overdue.add(outgoing.destination)
        self._probes.look_into(overdue, self._waiting.values())
        for held in self._held.values():
            self._queue.extendleft(reversed(held))
        self._held.clear()
        if self._connections is None:
            self._queue = deque(outgoing for outgoing in self._queue if not outgoing.future.done())
        self._ticking = self._loop.call_later(_TICK_SECONDS, self._tick) if self._waiting else None
        if self._queue:
            self._wake()

    def _resend(self, outgoing: Outgoing) -> None:
        outgoing.queued = True
        outgoing.resends += 1
        self._queue.append(outgoing)

    def _resend_lost(self, outgoing: Outgoing) -> None:
        # What is lost again and again, by a worker with a full disk say, is sent ever more rarely.
        outgoing.patience_seconds *= 2
        self._resend(outgoing)
        self._wake()

    def _after_gap(self, shard: int | None) -> None:
        for outgoing in self._waiting.values():
            if not outgoing.queued and shard in (None, outgoing.shard):
                self._resend(outgoing)
        self._wake()
        self.on_gap(shard)

    def _on_new_owner(self, shard: int) -> None:
        self.new_owners[shard] += 1
        # The old owner may hang, and would keep whoever fetches from it waiting until the deadline.
        for outgoing in [outgoing for outgoing in self._waiting.values() if outgoing.origin == shard]:
            self._settle(outgoing, Unavailable(MOVED))
        self._after_gap(shard)

    def _on_message(self, channel: bytes, data: bytes) -> None:
        if channel == self._inbox:
            for reply in decode_replies(data):
                outgoing = self._waiting.get(reply.token)
                if outgoing is None or outgoing.future.done():
                    if isinstance(reply.body, Spooled):
                        self.give_back(reply.body)
                elif reply.code and isinstance(reply.body, bytes):
                    self._settle(outgoing, error_for(reply.code, reply.body.decode()))
                else:
                    self._settle(outgoing, reply.body)
        elif channel == self.channels.served.encode():
            self._on_new_owner(int(data))
        else:
            self.on_live(channel, data)

    async def _stay_connected(self) -> None:
        while True:
            connections: list[RedisConnection] = []
            try:
                connections.append(await RedisConnection.connect(self._address))
                connections.append(await RedisConnection.connect(self._address, self._on_message))
                await self._use(*connections)
            except RedisFailure as error:
                if self._trouble != str(error):
                    log.warning("no connection to Redis", extra={"cause": str(error)})
                self._trouble = str(error)
            finally:
                self._connections = None
                self._connected.clear()
                for connection in connections:
                    connection.close()
            await asyncio.sleep(_TICK_SECONDS)

    async def _use(self, commands: RedisConnection, subscriptions: RedisConnection) -> None:
        await subscriptions.call("SUBSCRIBE", self._inbox)
        await subscriptions.call("SUBSCRIBE", self.channels.served)
        while not (shards := await commands.call("HGET", names.CLUSTER, "shards")):
            self._trouble = "no worker has started on this Redis"
            await asyncio.sleep(_TICK_SECONDS / 2)
        if commands.run != subscriptions.run:
            raise RedisFailure("Redis changed while connecting")
        self.shards, self._trouble, self._connections = int(shards), "", (commands, subscriptions)
        self._connected.set()
        self._after_gap(None)
        for connection in self._connections:
            connection.closed.add_done_callback(lambda _: self._doubt.set())
        while True:
            await self._doubt.wait()
            self._doubt.clear()
            await commands.verify()
            await subscriptions.verify()
            self._trouble = ""
            await asyncio.sleep(2 * _TICK_SECONDS)
