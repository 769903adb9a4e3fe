"""The cluster as an operator sees it: readiness, status, repairs and API keys."""

import asyncio

import msgspec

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
from cellq_core.redis import names
from cellq_core.redis.connection import RedisFailure
from cellq_core.redis.sender import Sender

_ANSWER_SECONDS = 2


async def check_ready(sender: Sender, seconds: float = _ANSWER_SECONDS) -> None:
    """Raise `Unavailable` unless every shard is being served."""
    shards = await sender.shards(seconds)
    await asyncio.gather(*(sender.ask(shard, "", Ping(), seconds) for shard in range(shards)))


async def _shard_status(sender: Sender, shard: int) -> ShardStatus:
    try:
        return msgspec.json.decode(
            await sender.ask(shard, "", ReadStatus(), _ANSWER_SECONDS), type=ShardStatus
        )
    except Unavailable:
        connection = await sender.connection(_ANSWER_SECONDS)
    try:
        epoch, backlog = await connection.call("HMGET", names.state(shard), "epoch", "bytes")
        refusal = await connection.call("HGET", names.CLUSTER, "refusal")
    except RedisFailure as error:
        raise Unavailable(f"The status cannot be read: {error}.") from None
    status = ShardStatus(shard, "unowned", epoch=int(epoch or 0), backlog_bytes=int(backlog or 0))
    status.problems = [refusal.decode()] if refusal else []
    return status


async def read_status(sender: Sender) -> list[ShardStatus]:
    shards = await sender.shards(_ANSWER_SECONDS)
    return await asyncio.gather(*(_shard_status(sender, shard) for shard in range(shards)))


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
