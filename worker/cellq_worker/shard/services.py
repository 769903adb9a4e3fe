"""What all of a worker's shards share."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import ModelSettings
from cellq_core.redis.connection import RedisConnection, RedisFailure
from cellq_core.redis.names import Channels
from cellq_worker.clock import Clock
from cellq_worker.jobs.queue import Jobs
from cellq_worker.outbox import Outbox
from cellq_worker.protocol.pulse import Pairing
from cellq_worker.runners.pool import Runners
from cellq_worker.settings import WorkerSettings
from cellq_worker.shard.pool import Pool
from cellq_worker.shard.turns import Turns
from cellq_worker.spool import Spool
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.litestream import Daemon
from cellq_worker.storage.restores import Restorer
from cellq_worker.storage.seeds import Seeds

T = TypeVar("T")


@dataclass
class Services:
    worker: str
    settings: WorkerSettings
    cluster_id: str
    shards: int
    # The most bytes that one shard's log may hold.
    backlog_bytes: int
    directory: Path
    channels: Channels
    bucket: Bucket
    pairing: Pairing
    daemon: Daemon
    restorer: Restorer
    seeds: Seeds
    spool: Spool
    pool: Pool
    outbox: Outbox
    jobs: Jobs
    runners: Runners
    # Work beside the shard loops takes turns, so that it cannot crowd them out.
    syncs: asyncio.Semaphore
    slow_syncs: asyncio.Semaphore
    restores: asyncio.Semaphore
    views: asyncio.Semaphore
    index_reads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    # It loads its model only when a direct client first asks.
    embedder: Embedder = field(default_factory=lambda: Embedder(ModelSettings()))
    clock: Clock = field(default_factory=Clock)
    turns: Turns = field(default_factory=Turns)
    # Set when a shard's log may have become readable.
    log_opened: asyncio.Event = field(default_factory=asyncio.Event)
    # Set once the worker has had a connection to Redis.
    connected: asyncio.Event = field(default_factory=asyncio.Event)
    # Rounds that end together share one pulse.
    sealing: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Why Redis must take no writes, or nothing.
    refusal: str = ""
    tasks: set["asyncio.Task[Any]"] = field(default_factory=set)
    _looked_at: float = -math.inf

    @property
    def connection(self) -> RedisConnection:
        if self.outbox.connection is None:
            raise RedisFailure("there is no connection to Redis")
        return self.outbox.connection

    async def look(self, seconds: float = 0) -> None:
        """Raise `Setback` unless the bucket has shown itself to be this log's, within so many seconds."""
        now = time.monotonic()
        if self.pairing.trouble or now >= self._looked_at + seconds:
            await self.pairing.look()
            self._looked_at = now

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """`asyncio.to_thread` for work on an open file: a cancelled caller waits, and may then close it."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        future.exception()
        raise
