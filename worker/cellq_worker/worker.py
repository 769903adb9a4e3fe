"""A worker's connections to Redis: one for its commands, one that reads the logs, and one for requests."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

import msgspec

from cellq_core.api import op_decoder
from cellq_core.api.shard import Control
from cellq_core.errors import Unavailable
from cellq_core.positions import ms_of, position_of, stream_id_of
from cellq_core.redis import names
from cellq_core.redis.address import Address
from cellq_core.redis.connection import RedisConnection, RedisFailure, refuse_if_unfit
from cellq_core.redis.wire import decode_envelope, decode_fetch
from cellq_worker import cluster, metrics
from cellq_worker.heap import Heap
from cellq_worker.leases import Leases
from cellq_worker.protocol.lease import BEATS_PER_LEASE, Watch
from cellq_worker.protocol.tenure import Setback
from cellq_worker.redis_check import durability_fault
from cellq_worker.shard import control
from cellq_worker.shard.owner import Owner
from cellq_worker.shard.services import Services

log = logging.getLogger(__name__)

_ENTRIES_A_READ = 256
# A read of the logs names its shards, so it has to end now and then for a new one to join.
_BLOCK_MS = 200
_BYTES_A_TURN = 128 * 2**10
_MESSAGES_A_TURN = 8
_RETELL_SECONDS = 60
_decode_op = op_decoder().decode


class Worker:
    def __init__(self, services: Services, address: Address, record: cluster.Record, leases: Leases) -> None:
        self._services, self._address, self._record, self._leases = services, address, record, leases
        self._inbox = services.channels.inbox(services.worker).encode()
        self._shard_of = {services.channels.requests(n).encode(): n for n in range(services.shards)}
        self._log_keys = [names.log(shard).encode() for shard in range(services.shards)]
        self._messages: deque[tuple[bytes, bytes]] = deque()
        self._heap = Heap()
        self._controls: set[tuple[str, int]] = set()

    async def run(self) -> None:
        """Stay connected until cancelled. Raises `SetupError` if Redis turns out to be another cluster's."""
        trouble, told_at = "", 0.0
        while True:
            connections: list[RedisConnection] = []
            try:
                for on_message in (None, None, self._on_message):
                    connections.append(await RedisConnection.connect(self._address, on_message))
                await self._use(*connections)
            except RedisFailure as error:
                if not self._services.pairing.has_joined:
                    refuse_if_unfit(self._address, error)
                if str(error) != trouble or time.monotonic() > told_at + _RETELL_SECONDS:
                    log.warning("no connection to Redis", extra={"cause": str(error)})
                    trouble, told_at = str(error), time.monotonic()
            finally:
                self._services.outbox.connection = None
                for connection in connections:
                    connection.close()
            await asyncio.sleep(0.05)

    async def _use(self, commands: RedisConnection, logs: RedisConnection, requests: RedisConnection) -> None:
        if not commands.run == logs.run == requests.run:
            raise RedisFailure("Redis changed while connecting")
        await requests.call("SUBSCRIBE", self._inbox)
        await self._check_durability(commands)
        self._services.outbox.connection = commands
        self._services.connected.set()
        unloaded = asyncio.Event()
        loops = (
            self._beat(commands, requests, unloaded),
            self._read_logs(logs),
            self._verify(commands, requests),
            self._load_cluster(commands, unloaded),
        )
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.wait(
                [*tasks, commands.closed, logs.closed, requests.closed], return_when="FIRST_COMPLETED"
            )
        finally:
            for task in tasks:
                task.cancel()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        raise next(
            (o for o in outcomes if isinstance(o, Exception)),
            RedisFailure("the connection to Redis was lost"),
        )

    async def _beat(
        self, commands: RedisConnection, requests: RedisConnection, unloaded: asyncio.Event
    ) -> None:
        leases, lease_seconds = self._leases, self._services.settings.lease_seconds
        watch = Watch(lease_seconds)
        subscribed: set[int] = set()
        while True:
            leases.hurry.clear()
            if not await leases.beat(commands, watch):
                unloaded.set()
            for shard in subscribed ^ leases.owners.keys():
                verb = "UNSUBSCRIBE" if shard in subscribed else "SUBSCRIBE"
                await requests.call(verb, self._services.channels.requests(shard))
                subscribed ^= {shard}
            self._services.spool.drop_idle()
            self._services.outbox.windows.keep_up(len(leases.owners) / self._services.shards)
            self._services.pool.trim_disk()
            self._heap.note_backlog(sum(owner.shard.unconfirmed_bytes for owner in leases.owners.values()))
            with suppress(TimeoutError):
                async with asyncio.timeout(lease_seconds / BEATS_PER_LEASE):
                    await leases.hurry.wait()
            await asyncio.sleep(0.01)

    async def _verify(self, commands: RedisConnection, requests: RedisConnection) -> None:
        while True:
            await asyncio.sleep(self._services.settings.lease_seconds / 3)
            await commands.verify()
            await requests.call("PING")
            await self._check_durability(commands)

    async def _check_durability(self, connection: RedisConnection) -> None:
        """The heartbeat passes a fault on to the senders. On a new run, that is before any log opens."""
        services = self._services
        fault = await durability_fault(
            connection, services.refusal, services.settings.redis_durability_external
        )
        if fault != services.refusal:
            services.refusal = fault
            self._leases.hurry.set()
            if fault:
                log.error("writes are refused", extra={"cause": fault})
                # Not left to the heartbeat: by the time that a status shows the fault, it is in force.
                if services.pairing.has_joined:
                    await connection.call("HSET", names.CLUSTER, "refusal", fault)
            else:
                log.warning("writes are taken again")

    async def _load_cluster(self, connection: RedisConnection, unloaded: asyncio.Event) -> None:
        while await unloaded.wait():
            try:
                await self._services.pairing.look()
                await cluster.load_into_redis(self._services.bucket, connection, self._record)
            except RedisFailure:
                raise
            except (OSError, Setback) as error:
                log.warning("cannot load the API keys", extra={"cause": str(error)})
                await asyncio.sleep(1)
            unloaded.clear()

    async def _read_logs(self, connection: RedisConnection) -> None:
        services, owners = self._services, self._leases.owners
        while True:
            readable = {
                self._log_keys[n]: owner
                for n, owner in owners.items()
                if owner.tenure.may_read(connection.run)
            }
            if not readable:
                services.log_opened.clear()
                await services.log_opened.wait()
                continue
            cursors = [stream_id_of(owner.tenure.cursor) for owner in readable.values()]
            batch = await connection.call(
                "XREAD", "COUNT", _ENTRIES_A_READ, "BLOCK", _BLOCK_MS, "STREAMS", *readable, *cursors
            )
            if batch:
                await self._take(connection.run, readable, batch)

    async def _take(
        self, run: str, owners: dict[bytes, Owner], batch: list[tuple[bytes, list[tuple[bytes, list[bytes]]]]]
    ) -> None:
        budget_bytes, count = _BYTES_A_TURN, 0
        for key, entries in batch:
            owner = owners[key]
            for stream_id, fields in entries:
                if not owner.tenure.may_read(run):
                    break
                owner.shard.take(stream_id, fields)
                budget_bytes -= len(fields[1])
                if budget_bytes < 0:
                    budget_bytes = _BYTES_A_TURN
                    await asyncio.sleep(0)
            count += len(entries)
            owner.cursor_moved()
        self._services.outbox.flush()
        metrics.COMMANDS.inc(count)
        metrics.APPLY_SECONDS.observe(time.time() - ms_of(position_of(batch[0][1][0][0])) / 1000)

    def _on_message(self, channel: bytes, data: bytes) -> None:
        if not self._messages:
            asyncio.get_running_loop().call_soon(self._take_messages)
        self._messages.append((channel, data))

    def _take_messages(self) -> None:
        """A few at a turn, so that their answers leave while the next are worked on."""
        messages = [self._messages.popleft() for _ in range(min(len(self._messages), _MESSAGES_A_TURN))]
        if self._messages:
            asyncio.get_running_loop().call_soon(self._take_messages)
        for message in messages:
            self._take_message(*message)
        self._services.outbox.flush()

    def _take_message(self, channel: bytes, data: bytes) -> None:
        services = self._services
        try:
            if channel == self._inbox:
                services.outbox.take(decode_fetch(data))
            elif owner := self._leases.owners.get(self._shard_of[channel]):
                self._on_request(owner, data)
        except (ValueError, OSError) as error:
            log.warning("a request was dropped", extra={"cause": type(error).__name__})

    def _on_request(self, owner: Owner, data: bytes) -> None:
        last_id, _, message = data.partition(b" ")
        envelope = decode_envelope(message)
        if envelope.origin:
            envelope.origin.taken_ns = time.time_ns()
        try:
            op = _decode_op(envelope.op)
        except msgspec.DecodeError:
            owner.shard.refuse(envelope, Unavailable("The request is newer than the worker: upgrade cellq."))
            return
        if not isinstance(op, Control):
            owner.reads.take(position_of(last_id), envelope, op)
        elif (request := (envelope.sender, envelope.token)) not in self._controls:
            shard = owner.shard.number
            self._controls.add(request)
            task = self._services.spawn(
                control.answer(
                    owner, envelope, op, lambda accept_loss: self._leases.restart(shard, accept_loss)
                )
            )
            task.add_done_callback(lambda _: self._controls.discard(request))
