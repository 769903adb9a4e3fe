"""The cluster as an operator sees it: readiness, status, repairs and API keys."""

import asyncio

import msgspec

from cellq_core import failures
from cellq_core.api.keys import ApiKey
from cellq_core.api.shard import (
    AcknowledgeLoss,
    AddKey,
    Ping,
    PossibleLoss,
    ReadStatus,
    Repair,
    RevokeKey,
    ShardStatus,
)
from cellq_core.errors import Unavailable
from cellq_core.identity import cell_name, shard_of
from cellq_core.positions import ms_of, position_of
from cellq_core.redis import names
from cellq_core.redis.connection import RedisConnection, RedisFailure
from cellq_core.redis.sender import Sender

_ANSWER_SECONDS = 2


async def check_ready(sender: Sender, seconds: float = _ANSWER_SECONDS) -> None:
    """Raise `Unavailable` unless every shard is being served."""
    shards = await sender.shards(seconds)
    await asyncio.gather(*(sender.ask(shard, "", Ping(), seconds) for shard in range(shards)))


async def _ask_status(sender: Sender, shard: int) -> ShardStatus:
    try:
        answer = await sender.ask(shard, "", ReadStatus(), _ANSWER_SECONDS)
    except Unavailable:
        return ShardStatus(shard, "unowned")
    return msgspec.json.decode(answer, type=ShardStatus)


async def _oldest_command_ms(connection: RedisConnection, shard: int) -> int | None:
    start = b"-"
    while entries := await connection.call("XRANGE", names.log(shard), start, "+", "COUNT", 1):
        ((stream_id, (workspace, message)),) = entries
        if workspace or not message.isspace():
            return ms_of(position_of(stream_id))
        start = b"(" + stream_id  # A tick.
    return None


async def _add_what_redis_knows(connection: RedisConnection, shards: list[ShardStatus]) -> None:
    """An owner that is not serving may not have read its log, so Redis is asked for the lag."""
    seconds, microseconds = await connection.call("TIME")
    refusal = await connection.call("HGET", names.CLUSTER, "refusal")
    snapshot_at = await connection.call("GET", names.SNAPSHOT)
    reports = await connection.call("HVALS", failures.KEY)
    now_ms = int(seconds) * 1000 + int(microseconds) // 1000
    for status in shards:
        if status.state != "serving" and (oldest_ms := await _oldest_command_ms(connection, status.shard)):
            status.replication_lag_seconds = max(now_ms - oldest_ms, 0) / 1000
        if status.state == "unowned":
            epoch, backlog = await connection.call("HMGET", names.state(status.shard), "epoch", "bytes")
            status.epoch, status.backlog_bytes = int(epoch or 0), int(backlog or 0)
            status.problems = [refusal.decode()] if refusal else []
        status.last_snapshot_at = snapshot_at.decode() if snapshot_at else None
        status.problems += failures.standing(reports, now_ms)


async def read_status(sender: Sender) -> list[ShardStatus]:
    numbers = range(await sender.shards(_ANSWER_SECONDS))
    shards = await asyncio.gather(*(_ask_status(sender, shard) for shard in numbers))
    try:
        await _add_what_redis_knows(await sender.connection(_ANSWER_SECONDS), shards)
    except RedisFailure as error:
        raise Unavailable(f"The status cannot be read: {error}.") from None
    return shards


async def repair_cell(sender: Sender, workspace: str, cell: str, accept_loss: bool) -> str:
    shard = shard_of(cell_name(workspace, cell), await sender.shards())
    return (await sender.ask(shard, workspace, Repair(cell, accept_loss))).decode()


async def repair_shard(sender: Sender, shard: int, accept_loss: bool) -> str:
    return (await sender.ask(shard, "", Repair(None, accept_loss))).decode()


async def acknowledge_loss(sender: Sender, shard: int) -> PossibleLoss | None:
    loss: PossibleLoss | None = msgspec.json.decode(
        await sender.ask(shard, "", AcknowledgeLoss()), type=PossibleLoss | None
    )
    return loss


async def add_key(sender: Sender, key: ApiKey) -> None:
    """Adding a key again changes nothing, and does not undo its revocation."""
    await sender.ask(0, "", AddKey(key))


async def revoke_key(sender: Sender, key_id: str) -> None:
    await sender.ask(0, "", RevokeKey(key_id))
