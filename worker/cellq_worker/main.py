"""`cellq worker`: checks its surroundings, serves shards, and hands them over when told to stop."""

import asyncio
import fcntl
import gc
import logging
import os
import secrets
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import uvloop

from cellq_core.errors import SetupError
from cellq_core.logs import configure_logging
from cellq_core.redis.address import Address, parse_address
from cellq_core.redis.connection import RedisConnection, RedisFailure, refuse_if_unfit
from cellq_core.redis.names import Channels
from cellq_core.tracing import configure_tracing
from cellq_worker import cluster, metrics
from cellq_worker.admission import mark_stop, stay_admitted
from cellq_worker.jobs.queue import Jobs
from cellq_worker.leases import Leases
from cellq_worker.outbox import Outbox
from cellq_worker.protocol.pulse import Pairing
from cellq_worker.pulses import Pulses
from cellq_worker.redis_check import check_redis
from cellq_worker.runners.pool import Runners
from cellq_worker.settings import WorkerSettings
from cellq_worker.shard.control import lag_seconds
from cellq_worker.shard.pool import Pool, raise_descriptor_limit
from cellq_worker.shard.services import Services
from cellq_worker.spool import Spool
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.litestream import Daemon, find_binary
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.restores import Restorer
from cellq_worker.storage.seeds import Seeds
from cellq_worker.worker import Worker

log = logging.getLogger(__name__)

# A worker that cannot hand over in this time just stops. The log still holds what the bucket does not.
_GRACE_SECONDS = 25


def run(data: Path) -> None:
    settings = WorkerSettings()
    configure_logging(settings.log_level)
    configure_tracing("cellq-worker")
    binary, bucket = find_binary(settings.litestream), open_bucket(settings.bucket_url)
    address = parse_address(settings.redis_url)
    if set(str(data := data.resolve())) & set("?#%"):
        raise SetupError("Litestream cannot use a path that holds ?, # or %: choose another data directory.")
    os.umask(0o077)
    data.mkdir(parents=True, exist_ok=True)
    with (data / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another worker is using {data}: give this one its own directory.") from None
        # Files from an earlier run may be stale, and would roll their replicas back.
        cache = data / "cellq-cache"
        with suppress(FileNotFoundError):
            shutil.rmtree(cache)
        cache.mkdir()
        try:
            uvloop.run(_serve(settings, address, bucket, binary, cache))
        finally:
            shutil.rmtree(cache, ignore_errors=True)


async def _join(settings: WorkerSettings, address: Address, bucket: Bucket) -> tuple[cluster.Record, int]:
    """Wait for Redis and the bucket. Returns the cluster's record and the most that the logs may hold."""
    told: set[type[OSError]] = set()
    tell_at = time.monotonic() + 2
    while True:
        try:
            connection = await RedisConnection.connect(address)
            try:
                memory_bytes = await check_redis(connection, settings.redis_durability_external)
                record = await cluster.join(bucket, connection, settings.shards)
            finally:
                connection.close()
            return record, min(settings.backlog_bytes, memory_bytes // 2 or settings.backlog_bytes)
        except OSError as error:
            refuse_if_unfit(address, error)
            # Processes start in any order, so a moment without Redis is no news.
            of_redis = isinstance(error, RedisFailure)
            if type(error) not in told and (not of_redis or time.monotonic() > tell_at):
                told.add(type(error))
                what = "waiting for Redis" if of_redis else "waiting for the bucket"
                log.warning(what, extra={"cause": str(error)})
            await asyncio.sleep(0.1 if of_redis else 1)


async def _serve(
    settings: WorkerSettings, address: Address, bucket: Bucket, binary: str, cache: Path
) -> None:
    loop = asyncio.get_running_loop()
    # Calls to a bucket that hangs each take a thread, and must leave some for other work.
    loop.set_default_executor(ThreadPoolExecutor(64))
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    stopped = asyncio.create_task(stop.wait())
    joining = asyncio.create_task(_join(settings, address, bucket))
    await asyncio.wait([stopped, joining], return_when="FIRST_COMPLETED")
    if not joining.done():
        return None
    record, backlog_bytes = joining.result()
    if record.shards != settings.shards and "shards" in settings.model_fields_set:
        log.warning("CELLQ_SHARDS is ignored: the cluster keeps its number", extra={"shards": record.shards})

    name, channels = (
        f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}",
        Channels(address.database),
    )
    cores = os.cpu_count() or 1
    # A sync to S3 mostly waits, and one to a directory mostly computes.
    at_once = max(4, cores) if bucket.directory else max(16, cores)
    spool = Spool(name, cache, min(60, settings.survey_seconds))
    pulses = Pulses(settings, record.shards, bucket, lambda: services.connection)
    services: Services = Services(
        worker=name,
        settings=settings,
        cluster_id=record.id,
        shards=record.shards,
        backlog_bytes=backlog_bytes // record.shards,
        directory=cache,
        channels=channels,
        bucket=bucket,
        pairing=Pairing(pulses, settings.lease_seconds),
        daemon=Daemon(binary, bucket, cache),
        restorer=Restorer(binary, bucket),
        seeds=Seeds(bucket, record.shards, settings.seed_seconds),
        spool=spool,
        pool=Pool(settings.open_cells, settings.cache_bytes, raise_descriptor_limit()),
        outbox=Outbox(channels, spool, on_fenced=lambda: leases.hurry.set()),
        jobs=Jobs(address),
        runners=Runners(settings.command_memory_bytes),
        syncs=asyncio.Semaphore(at_once),
        slow_syncs=asyncio.Semaphore(at_once * 3 // 4),
        restores=asyncio.Semaphore(at_once + 1),
        views=asyncio.Semaphore(4),
    )
    leases: Leases = Leases(services)
    _export_metrics(settings, services, leases)
    # Held commands are many and long-lived, and walking them at the default pace would stall the loop.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    serving = asyncio.create_task(Worker(services, address, record, leases).run())
    admitted = asyncio.create_task(stay_admitted(services, leases))
    try:
        await services.daemon.start()
        log.info("worker started", extra={"worker": name, "cluster": record.id})
        await asyncio.wait([stopped, serving, admitted], return_when="FIRST_COMPLETED")
        if stopped.done():
            leaving = services.spawn(_hand_over(services, leases))
            await asyncio.wait([leaving, serving, admitted], return_when="FIRST_COMPLETED")
            if leaving.done():
                return leaving.result()
        (serving if serving.done() else admitted).result()
    finally:
        services.daemon.stop()
        for task in (tasks := [serving, admitted, *services.tasks]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        services.daemon.stop()


async def _hand_over(services: Services, leases: Leases) -> None:
    leases.stopping = True
    leases.hurry.set()
    with suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await asyncio.sleep(0.05)
            while not leases.idle or services.spool:
                await asyncio.sleep(0.02)
    if not leases.idle:
        causes = (owner.setback for owner in leases.owners.values() if owner.setback)
        raise SetupError(
            f"The worker stopped without a handover ({next(causes, 'it took too long').rstrip('.')}), so "
            "only Redis holds its latest writes: keep Redis's data until a worker has served its shards."
        )
    if services.pairing.has_joined:
        await mark_stop(services)


def _export_metrics(settings: WorkerSettings, services: Services, leases: Leases) -> None:
    async def measure() -> None:
        while True:
            owners = leases.owners.values()
            metrics.SHARDS.set(sum(owner.tenure.answering for owner in owners))
            metrics.STOPPED_SHARDS.set(sum(bool(owner.stopped) for owner in owners))
            metrics.OPEN_CELLS.set(len(services.pool.open))
            metrics.PARKED_CELLS.set(sum(len(owner.shard.parked) for owner in owners))
            metrics.BACKLOG_COMMANDS.set(sum(owner.tenure.ledger.commands for owner in owners))
            lost = [ms for owner in owners if (ms := owner.losses.since_ms) is not None]
            metrics.LOSS_SINCE_SECONDS.set(min(lost, default=0) / 1000)
            metrics.LAG_SECONDS.set(max(map(lag_seconds, owners), default=0))
            await asyncio.sleep(1)

    if metrics.serve_metrics(settings):
        services.spawn(measure())
