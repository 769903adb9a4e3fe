"""The worker's Lua scripts, each behind a typed signature. The files in `lua/` say what they do."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from cellq_core.positions import now_ms, position_of, stream_id_of
from cellq_core.redis import names
from cellq_core.redis.connection import Argument, RedisConnection, Script
from cellq_worker.clock import Clock, monotonic_ms
from cellq_worker.protocol.lease import Lease
from cellq_worker.protocol.pulse import Survey
from cellq_worker.protocol.tenure import Renewal


def _script(name: str) -> Script:
    """These must run at Redis's memory limit too: trimming is the way out of it."""
    return Script("cellq_core.redis.clock", "cellq_worker.common", f"cellq_worker.{name}", flags="allow-oom")


_BEAT, _TAKE, _RELEASE, _OPEN, _TRIM = map(_script, ("beat", "take", "release", "open", "trim"))
_TICK, _LOAD_CLUSTER, _SURVEY = map(_script, ("tick", "load_cluster", "survey"))
_PROPOSE, _RECORD = map(_script, ("propose", "record"))
_PUBLISH = Script("cellq_worker.publish")


class Held(NamedTuple):
    shard: int
    holder: str
    epoch: int
    claimed: int
    blocked: str
    limit_bytes: int
    crowding: str = ""


class Beat(NamedTuple):
    cluster_loaded: bool
    workers: list[str]
    renewals: list[Renewal]
    leases: list[Lease]


async def beat(
    connection: RedisConnection,
    clock: Clock,
    worker: str,
    member: bool,
    lease_ms: int,
    shards: int,
    held: list[Held],
    refusal: str = "",
) -> Beat:
    """It also sets the clock."""
    keys = [names.WORKERS, names.CLUSTER, *map(names.state, range(shards))]
    fields = [field for lease in held for field in lease]
    asked_ms, times = monotonic_ms(), (now_ms(), clock.believed_ms())
    run, workers, renewals, leases, redis_ms, is_believed = await connection.script(
        _BEAT, keys, connection.run, worker, lease_ms, int(member), refusal, *times, *fields
    )
    clock.follow(redis_ms, bool(is_believed), asked_ms)
    return Beat(
        run == connection.run.encode(),
        [name.decode() for name in workers],
        [Renewal(renewal) for renewal in renewals],
        [
            Lease((holder or b"").decode(), int(epoch or 0), int(count or 0), bool(released))
            for holder, epoch, count, released in leases
        ],
    )


async def take(connection: RedisConnection, shard: int, seen: Lease, holder: str, epoch: int) -> bool:
    return bool(await connection.script(_TAKE, [names.state(shard)], seen.holder, seen.beat, holder, epoch))


async def release(connection: RedisConnection, shard: int, holder: str, epoch: int) -> None:
    await connection.script(_RELEASE, [names.state(shard)], holder, epoch)


def _shard_keys(shard: int) -> list[str]:
    return [names.state(shard), names.log(shard)]


async def open_log(
    connection: RedisConnection,
    shard: int,
    holder: str,
    cursor: int,
    floor: int,
    limit_bytes: int,
    share_bytes: int,
    reopens: bool = False,
) -> tuple[str, int]:
    """Returns one of the outcomes that `open.lua` lists, and its position or 0."""
    positions = stream_id_of(cursor), stream_id_of(floor)
    outcome, *found = await connection.script(
        _OPEN,
        [*_shard_keys(shard), names.CLUSTER],
        connection.run,
        holder,
        *positions,
        limit_bytes,
        share_bytes,
        int(reopens),
    )
    return outcome.decode(), position_of(found[0]) if found else 0


async def trim(connection: RedisConnection, shard: int, holder: str, watermark: int) -> bool:
    positions = stream_id_of(watermark), stream_id_of(watermark + 1)
    return bool(await connection.script(_TRIM, _shard_keys(shard), connection.run, holder, *positions))


async def trimmed_to(connection: RedisConnection, shard: int) -> int:
    stream_id = await connection.call("HGET", names.state(shard), "trimmed")
    return position_of(stream_id) if stream_id else 0


async def tick(connection: RedisConnection, clock: Clock, shard: int, holder: str) -> int:
    """Returns the tick's position, or 0 if the log is not open or Redis's clock is wrong."""
    keys = [*_shard_keys(shard), names.CLUSTER]
    stream_id = await connection.script(_TICK, keys, connection.run, holder, clock.believed_ms())
    return position_of(stream_id) if stream_id else 0


def _all_shard_keys(shards: int) -> list[str]:
    return [key for shard in range(shards) for key in _shard_keys(shard)]


async def survey(connection: RedisConnection, shards: int, lease_ms: int) -> Survey:
    keys = [names.WORKERS, names.CLUSTER, *_all_shard_keys(shards)]
    workers, entries, confirmed, released, oldest_ms = await connection.script(
        _SURVEY, keys, connection.run, lease_ms
    )
    return Survey(bool(workers), bool(entries), bool(confirmed), bool(released), oldest_ms)


async def propose(connection: RedisConnection, shards: int, seen: bytes, log: str, afresh: bool) -> str:
    keys = [names.CLUSTER, *_all_shard_keys(shards)]
    agreed = await connection.script(_PROPOSE, keys, seen, log, int(afresh), connection.run)
    return agreed.decode() if agreed else ""


async def record(
    connection: RedisConnection, shards: int, seen: bytes, pulse: bytes, log: str, shards_are: str
) -> bool:
    keys = [names.CLUSTER, *map(names.state, range(shards))]
    return bool(
        await connection.script(
            _RECORD, keys, seen, pulse, log, connection.run, connection.master, shards_are
        )
    )


def publish(
    connection: RedisConnection, states: list[str], holders: list[str], messages: Sequence[Argument]
) -> "asyncio.Future[int]":
    return connection.script(_PUBLISH, states, connection.run, *holders, *messages)


async def load_cluster(
    connection: RedisConnection,
    nonce: str,
    record: tuple[str, int, str],
    keys: dict[str, bytes],
    revoked: list[str],
) -> int:
    pairs = [field for pair in keys.items() for field in pair]
    redis_keys = [names.CLUSTER, names.KEYS, names.REVOKED, nonce]
    return int(
        await connection.script(
            _LOAD_CLUSTER, redis_keys, connection.run, *record, len(keys), *pairs, *revoked
        )
    )
