"""The job queues, as a shard's owner fills them."""

import asyncio
from typing import Any

import msgspec
import redis
from rq import Queue

from cellq_core.redis.address import Address
from cellq_core.redis.connection import RedisFailure
from cellq_worker.jobs.chores import MODELS, UPKEEP, enabled_chores
from cellq_worker.storage.changes import ReplicaRow

QUEUES = UPKEEP, MODELS
# A job that waits this long is dropped, so that queues stay short while no `cellq jobs` runs.
_WAIT_SECONDS = 900
_RUN_SECONDS = 3600


class Msgpack:
    """RQ's default serializer is pickle, which would let whoever can write to Redis run any code."""

    @staticmethod
    def dumps(value: Any, /) -> bytes:
        return msgspec.msgpack.encode(value)

    @staticmethod
    def loads(data: bytes, /) -> Any:
        return msgspec.msgpack.decode(data)


class Jobs:
    def __init__(self, address: Address) -> None:
        connection = address.blocking_client()
        self._queues = {name: Queue(name, connection=connection, serializer=Msgpack) for name in QUEUES}

    async def _enqueue(self, queue: str, function: str, *arguments: object) -> None:
        try:
            await asyncio.to_thread(
                self._queues[queue].enqueue_call,
                f"cellq_worker.jobs.{function}",
                arguments,
                description=function,
                timeout=_RUN_SECONDS,
                ttl=_WAIT_SECONDS,
                result_ttl=0,
                failure_ttl=60,
            )
        except redis.RedisError as error:
            raise RedisFailure(f"a job could not be queued: {error}") from None

    async def sweep(self, shard: int, paths: list[str]) -> None:
        await self._enqueue(UPKEEP, "garbage.sweep", shard, paths)

    async def drill(self, row: ReplicaRow) -> None:
        await self._enqueue(UPKEEP, "drills.drill", tuple(row))

    async def run_chore(self, chore: str, cells: list[tuple[str, str]]) -> None:
        await self._enqueue(enabled_chores()[chore].queue, "chores.run", chore, cells)
