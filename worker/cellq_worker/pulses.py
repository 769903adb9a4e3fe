"""The real world of the pulse: objects in the bucket, and their record in Redis."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from cellq_core.redis import names
from cellq_core.redis.connection import RedisConnection, RedisFailure
from cellq_worker import scripts
from cellq_worker.protocol.pulse import Pulse, Record, Survey
from cellq_worker.protocol.tenure import Setback, setbacks
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import Bucket, check_create_only

log = logging.getLogger(__name__)

_RECORD_FIELDS = "pulse", "pulse_run", "pulse_server", "proposed", "proposed_run"
_decode = msgspec.json.Decoder(Pulse).decode


def _encode(pulse: Pulse | None) -> bytes:
    return msgspec.json.encode(pulse) if pulse else b""


class Pulses:
    """`connection` gives the present one to Redis, or raises `RedisFailure`."""

    def __init__(
        self, settings: WorkerSettings, shards: int, bucket: Bucket, connection: Callable[[], RedisConnection]
    ) -> None:
        self._settings, self._shards, self._bucket, self._link = settings, shards, bucket, connection
        self._pruning: asyncio.Future[Any] | None = None

    async def check_store(self) -> None:
        with setbacks(OSError):
            await asyncio.to_thread(check_create_only, self._bucket)

    def _read(self, number: int) -> Pulse | None:
        try:
            return _decode(self._bucket.get(layout.pulse(number)))
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise Setback(
                f"the bucket's {layout.pulse(number)} is damaged: put it back from a copy"
            ) from None

    async def read_pulse(self, number: int) -> Pulse | None:
        with setbacks(OSError):
            return await asyncio.to_thread(self._read, number)

    async def newest_pulse(self) -> Pulse | None:
        with setbacks(OSError):
            paths = await asyncio.to_thread(self._bucket.objects, layout.PULSES)
        if not (number := layout.highest_number(paths)):
            return None
        if pulse := await self.read_pulse(number):
            return pulse
        raise Setback("the bucket lists a pulse that it does not hold")

    async def create_pulse(self, pulse: Pulse) -> bool:
        data = _encode(pulse)
        with setbacks(OSError):
            return await asyncio.to_thread(self._bucket.create, layout.pulse(pulse.number), data) == data

    def prune(self, below: int) -> None:
        if self._pruning is None or self._pruning.done():
            self._pruning = asyncio.get_running_loop().run_in_executor(None, self._prune, below)

    def _prune(self, below: int) -> None:
        try:
            for path in self._bucket.objects(layout.PULSES):
                if path < layout.pulse(max(below, 0)):
                    self._bucket.delete(path)
        except OSError as error:
            log.warning("old pulses could not be removed", extra={"cause": str(error)})

    async def read_record(self) -> Record:
        with setbacks(OSError):
            connection = self._link()
            fields = await connection.call("HMGET", names.CLUSTER, *_RECORD_FIELDS)
        pulse, run, server, proposed, proposed_run = (field.decode() if field else "" for field in fields)
        # Only a server that fsyncs every write, and that was restarted and not replaced, has all it had.
        restarted = (
            not (connection.promoted or self._settings.redis_durability_external)
            and server == connection.master
        )
        current = run == connection.run
        recorded = _decode(pulse) if pulse else None
        return Record(
            connection.run,
            recorded,
            proposed,
            proposed_run == connection.run,
            current,
            not (current or restarted),
        )

    async def survey(self) -> Survey:
        with setbacks(OSError):
            return await scripts.survey(self._link(), self._shards, self._settings.lease_ms)

    def _link_to(self, run: str) -> RedisConnection:
        if (connection := self._link()).run != run:
            raise RedisFailure("Redis has changed")
        return connection

    async def propose(self, seen: Record, afresh: bool) -> str:
        with setbacks(OSError):
            connection = self._link_to(seen.run)
            return await scripts.propose(connection, self._shards, _encode(seen.pulse), self.token(), afresh)

    async def record(self, seen: Record, pulse: Pulse, lost_tail: bool) -> bool:
        shards_are = "whole" if pulse.mark == "whole" else "doubted" if lost_tail else ""
        with setbacks(OSError):
            return await scripts.record(
                self._link_to(seen.run),
                self._shards,
                _encode(seen.pulse),
                _encode(pulse),
                pulse.log,
                shards_are,
            )

    def token(self) -> str:
        return secrets.token_hex(8)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
