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

from cellq_core import names
from cellq_core.address import Address
from cellq_core.errors import BacklogFull, CellqError, OutcomeUnknown, Unavailable, error_for
from cellq_core.link import Argument, Link, LinkError, RedisError, Script
from cellq_core.parcel import Parcel
from cellq_core.probes import Probes
from cellq_core.wire import Fetch, Spooled, decode_replies, encode

log = logging.getLogger(__name__)

_SEND = Script("cellq_core", "send")
_BATCH_MESSAGES = 1000
_BATCH_BYTES = 4 * 2**20
_TICK_SECONDS = 0.1
_LONGEST_TIMED_SECONDS = 2.0
MOVED = "The shard moved to another worker while its result was being fetched."
_FULL = {
    "f": "The shard's backlog is full, because the bucket is not keeping up; see `cellq status`.",
    "m": "Redis has reached its memory limit.",
    "w": "This workspace has used its share of the shard's backlog.",
    "p": "The cell is parked or cannot be replicated, and has all the commands it may; see `cellq status`.",
}


class WritesRefused(Unavailable):
    """The cluster takes no writes until an operator acts, so trying again at once is of no use."""


class Courier:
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
        self._links: tuple[Link, Link] | None = None
        self._connected = asyncio.Event()
        self._trouble = "Redis has not answered"
        self._parcels: dict[int, Parcel] = {}
        self._queue: deque[Parcel] = deque()
        # Writes to a closed log wait here with all later ones to that shard, so that they keep their order.
        self._held: dict[int | None, list[Parcel]] = {}
        self._probes = Probes(self.id, self.channels, self.tokens, self.deliver, self._resend_lost)
        self._sending = False
        self._ticking: asyncio.TimerHandle | None = None
        self._doubt = asyncio.Event()
        self._task = self._loop.create_task(self._stay_connected())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._trouble = "the client was closed"
        for parcel in list(self._parcels.values()):
            self._give_up(parcel)
        if self._ticking:
            self._ticking.cancel()
        await asyncio.sleep(0)

    async def links(self, deadline: float) -> tuple[Link, Link]:
        """The link for commands and the one for subscriptions, once both are up."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while self._links is None and not self._task.done():
                    await self._connected.wait()
        if self._links is None:
            raise Unavailable(f"Nothing was sent: {self._trouble}.")
        return self._links

    def deliver(self, parcel: Parcel) -> None:
        self._parcels[parcel.token] = parcel
        self._queue.append(parcel)
        if self._ticking is None:
            self._ticking = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._wake()

    def give_back(self, spooled: Spooled) -> None:
        """Tell a worker that its result will not be fetched, or that its mark has arrived."""
        if self._links:
            message = encode(Fetch(self.id, 0, spooled.handle, spooled.size_bytes))
            self._links[0].tell("PUBLISH", self.channels.inbox(spooled.worker), message)

    def _wake(self) -> None:
        if not self._sending:
            self._sending = True
            self._loop.call_soon(self._send_batch)

    def _send_batch(self) -> None:
        batch: list[tuple[Parcel, bool]] = []
        indexes: dict[int | None, int] = {None: 0}
        keys = [names.CLUSTER]
        arguments: list[Argument] = []
        size = 0
        while self._links and self._queue and len(batch) < _BATCH_MESSAGES and size < _BATCH_BYTES:
            parcel = self._queue.popleft()
            if parcel.future.done():
                continue
            shard = parcel.shard
            if shard in self._held and parcel.key:
                self._held[shard].append(parcel)
                continue
            if shard is not None and shard not in indexes:
                indexes[shard] = len(keys) + 1
                keys += names.state(shard), names.log(shard)
            arguments += indexes[shard], parcel.channel, parcel.target, parcel.message
            size += len(parcel.message)
            batch.append((parcel, parcel.maybe_logged))
            parcel.maybe_logged = True
        self._sending = bool(batch)
        if self._links and batch:
            link = self._links[0]
            call = link.script(_SEND, keys, link.run, *arguments)
            call.add_done_callback(lambda call: self._batch_returned(batch, call))

    def _batch_returned(self, batch: list[tuple[Parcel, bool]], call: "asyncio.Future[bytes]") -> None:
        if error := call.exception():
            self._trouble = f"Redis failed ({error})"
            # Redis gives these before a script has written anything.
            untouched = isinstance(error, RedisError) and str(error).startswith(("NOSCRIPT", "LOADING"))
            for parcel, sent_before in reversed(batch):
                parcel.maybe_logged = sent_before or not untouched
                self._queue.appendleft(parcel)
            self._doubt.set()
            self._loop.call_later(_TICK_SECONDS, self._send_batch)
            return
        now, answer = self._loop.time(), call.result().decode(errors="replace")
        outcomes, refusal = answer[: len(batch)], answer[len(batch) :]
        for (parcel, sent_before), outcome in zip(batch, outcomes, strict=True):
            parcel.refusal = refusal if outcome == "r" else ""
            if outcome == "s":
                parcel.queued, parcel.overdue_at = False, now + parcel.patience_seconds
                if not parcel.wants_reply:
                    self._settle(parcel, b"")
            else:
                parcel.maybe_logged = sent_before
                self._turned_away(parcel, outcome, now)
        self._send_batch()

    def _turned_away(self, parcel: Parcel, outcome: str, now: float) -> None:
        if outcome == "c":
            self._held.setdefault(parcel.shard, []).append(parcel)
            self._doubt.set()
        elif outcome == "r" and not parcel.maybe_logged:
            self._settle(parcel, WritesRefused(parcel.refusal))
        elif outcome in _FULL and not parcel.maybe_logged:
            self._settle(parcel, BacklogFull(_FULL[outcome]))
        elif parcel.shard is None:
            self._settle(parcel, Unavailable("The worker that held the result has stopped."))
        else:
            # A request that nobody heard is looked into soon, and a repeat that found no room in due course.
            seconds = 2 * _TICK_SECONDS if outcome == "n" else parcel.patience_seconds
            parcel.queued, parcel.overdue_at = False, now + seconds

    def _settle(self, parcel: Parcel, result: bytes | Spooled | CellqError) -> None:
        self._parcels.pop(parcel.token, None)
        if parcel.future.done():
            return
        if isinstance(result, CellqError):
            parcel.future.set_exception(result)
        else:
            parcel.future.set_result(result)

    def _give_up(self, parcel: Parcel) -> None:
        cause = self._trouble or f"no worker answered for shard {parcel.shard} in time; see `cellq status`"
        if not parcel.key:
            self._settle(parcel, Unavailable(f"The request got no answer: {cause}."))
        elif parcel.refusal:
            self._settle(parcel, OutcomeUnknown(f"The write may still apply. {parcel.refusal}", parcel.key))
        elif parcel.maybe_logged:
            self._settle(parcel, OutcomeUnknown(f"The write may still apply: {cause}.", parcel.key))
        else:
            self._settle(parcel, Unavailable(f"The write was not sent: {cause}."))

    def _tick(self) -> None:
        now = self._loop.time()
        overdue: set[int | str] = set()
        for parcel in list(self._parcels.values()):
            if parcel.future.done() or now >= parcel.deadline:
                self._give_up(parcel)
            elif not parcel.queued and now >= parcel.overdue_at:
                self._doubt.set()
                if parcel.timed:
                    parcel.patience_seconds = min(2 * parcel.patience_seconds, _LONGEST_TIMED_SECONDS)
                    self._resend(parcel)
                else:
                    overdue.add(parcel.destination)
        self._probes.look_into(overdue, self._parcels.values())
        for held in self._held.values():
            self._queue.extendleft(reversed(held))
        self._held.clear()
        if self._links is None:
            self._queue = deque(parcel for parcel in self._queue if not parcel.future.done())
        self._ticking = self._loop.call_later(_TICK_SECONDS, self._tick) if self._parcels else None
        if self._queue:
            self._wake()

    def _resend(self, parcel: Parcel) -> None:
        parcel.queued = True
        parcel.resends += 1
        self._queue.append(parcel)

    def _resend_lost(self, parcel: Parcel) -> None:
        # What is lost again and again, by a worker with a full disk say, is sent ever more rarely.
        parcel.patience_seconds *= 2
        self._resend(parcel)
        self._wake()

    def _after_gap(self, shard: int | None) -> None:
        for parcel in self._parcels.values():
            if not parcel.queued and shard in (None, parcel.shard):
                self._resend(parcel)
        self._wake()
        self.on_gap(shard)

    def _on_new_owner(self, shard: int) -> None:
        self.new_owners[shard] += 1
        # The old owner may hang, and would keep whoever fetches from it waiting until the deadline.
        for parcel in [parcel for parcel in self._parcels.values() if parcel.origin == shard]:
            self._settle(parcel, Unavailable(MOVED))
        self._after_gap(shard)

    def _on_message(self, channel: bytes, data: bytes) -> None:
        if channel == self._inbox:
            for reply in decode_replies(data):
                parcel = self._parcels.get(reply.token)
                if parcel is None or parcel.future.done():
                    if isinstance(reply.body, Spooled):
                        self.give_back(reply.body)
                elif reply.code and isinstance(reply.body, bytes):
                    self._settle(parcel, error_for(reply.code, reply.body.decode()))
                else:
                    self._settle(parcel, reply.body)
        elif channel == self.channels.served.encode():
            self._on_new_owner(int(data))
        else:
            self.on_live(channel, data)

    async def _stay_connected(self) -> None:
        while True:
            links: list[Link] = []
            try:
                links.append(await Link.connect(self._address))
                links.append(await Link.connect(self._address, self._on_message))
                await self._use(*links)
            except LinkError as error:
                if self._trouble != str(error):
                    log.warning("no connection to Redis", extra={"cause": str(error)})
                self._trouble = str(error)
            finally:
                self._links = None
                self._connected.clear()
                for link in links:
                    link.close()
            await asyncio.sleep(_TICK_SECONDS)

    async def _use(self, commands: Link, subscriptions: Link) -> None:
        await subscriptions.call("SUBSCRIBE", self._inbox)
        await subscriptions.call("SUBSCRIBE", self.channels.served)
        while not (shards := await commands.call("HGET", names.CLUSTER, "shards")):
            self._trouble = "no worker has started on this Redis"
            await asyncio.sleep(_TICK_SECONDS / 2)
        if commands.run != subscriptions.run:
            raise LinkError("Redis changed while connecting")
        self.shards, self._trouble, self._links = int(shards), "", (commands, subscriptions)
        self._connected.set()
        self._after_gap(None)
        for link in self._links:
            link.closed.add_done_callback(lambda _: self._doubt.set())
        while True:
            await self._doubt.wait()
            self._doubt.clear()
            await commands.verify()
            await subscriptions.verify()
            self._trouble = ""
            await asyncio.sleep(2 * _TICK_SECONDS)
