"""What an operator asks of a shard's holder: its status, repairs, and changes to API keys."""

import asyncio
from collections.abc import Callable
from typing import Literal

import msgspec

from cellq_core import names
from cellq_core.commands.shard import (
    AcknowledgeLoss,
    AddKey,
    Control,
    ParkedCell,
    ReadStatus,
    Repair,
    RevokeKey,
    ShardStatus,
)
from cellq_core.errors import Unavailable
from cellq_core.identity import cell_name
from cellq_core.positions import ms_of, now_ms, rfc3339
from cellq_core.wire import Envelope, Reply, encode
from cellq_worker import cluster
from cellq_worker.jobs.bucket_check import WRONG_BUCKET
from cellq_worker.jobs.garbage import AOF
from cellq_worker.shard.loop import DEAD_LETTERS
from cellq_worker.shard.owner import Owner
from cellq_worker.shard.reads import as_refusal
from cellq_worker.shard.repair import repair_cell, repair_shard
from cellq_worker.shard.upkeep import read_problems

_PARKED_COMMANDS = 10_000
_PARKED_BYTES = 16 * 2**20


def blocked_cells(owner: Owner) -> str:
    """The parked cells that hold all the commands they may. The enqueue script refuses more for them."""
    shard = owner.shard
    sizes = {name: sum(len(message) for _, message in shard.held(name)) for name in shard.parked}
    # Their commands leave the log for the catalog, so the log's own limit does not bound them.
    all_full = sum(sizes.values()) >= shard.services.backlog_bytes
    return " ".join(
        name
        for name, size in sizes.items()
        if all_full or size >= _PARKED_BYTES or len(shard.held(name)) >= _PARKED_COMMANDS
    )


def lag_seconds(owner: Owner) -> float:
    """The age of the oldest command that the bucket does not hold."""
    firsts = (next((p for p, _ in held if p > owner.watermark), 0) for held in owner.tenure.held.values())
    oldest = min(filter(None, firsts), default=0)
    return max(now_ms() - ms_of(oldest), 0) / 1000 if oldest else 0


def _state(owner: Owner) -> Literal["serving", "starting", "leaving", "stopped"]:
    if owner.stopped:
        return "stopped"
    if owner.tenure.answering:
        return "serving"
    return "leaving" if owner.tenure.leaving else "starting"


async def _status(owner: Owner) -> ShardStatus:
    shard = owner.shard
    backlog = await shard.services.link.call("HGET", shard.state_key, "bytes")
    status = ShardStatus(shard.number, _state(owner), shard.services.worker, owner.tenure.epoch)
    status.backlog_bytes = int(backlog or 0)
    causes = shard.services.refusal, str(shard.services.pairing.trouble or ""), owner.stopped, owner.setback
    status.problems = [
        *filter(None, dict.fromkeys((*causes, owner.replication.failure, owner.upkeep_failure)))
    ]
    status.possible_loss = owner.losses.describe()
    if not owner.has_catalog:
        return status
    status.replication_lag_seconds = lag_seconds(owner)
    status.last_confirm_at = rfc3339(owner.confirmed_ms) if owner.confirmed_ms else None
    shard.update_listings()
    status.cells = shard.catalog.listings.count()
    status.dead_letters = len(shard.held(DEAD_LETTERS))
    status.pending_erasures = owner.upkeep.pending_erasures()
    status.parked = [
        ParkedCell(slot.workspace, slot.id, str(slot.failure), len(shard.held(name)))
        for name, slot in shard.parked.items()
    ]
    status.problems += (await owner.upkeep.failed_drills()).values()
    reported = await read_problems(shard)
    if status.pending_erasures and AOF in reported:
        status.problems.append(reported[AOF])
    if WRONG_BUCKET in reported:
        status.problems.append(reported[WRONG_BUCKET])
    return status


async def _carry_out(owner: Owner, envelope: Envelope, op: Control, restart: Callable[[bool], None]) -> bytes:
    services = owner.shard.services
    if isinstance(op, ReadStatus):
        return msgspec.json.encode(await _status(owner))
    await services.pairing.look()
    match op:
        case AcknowledgeLoss():
            if not owner.tenure.answering:
                raise Unavailable(f"Shard {owner.shard.number} is not being served; see `cellq status`.")
            return msgspec.json.encode(await owner.losses.acknowledge())
        case Repair(None, accept_loss):
            return repair_shard(owner, accept_loss, restart).encode()
        case Repair(str(cell), accept_loss):
            return (await repair_cell(owner, cell_name(envelope.workspace, cell), accept_loss)).encode()
        case AddKey(key):
            stored = await asyncio.to_thread(cluster.store_key, services.bucket, key)
            await services.link.call("HSET", names.KEYS, stored.id, encode(stored))
        case RevokeKey(key_id):
            await asyncio.to_thread(cluster.store_revocation, services.bucket, key_id)
            await services.link.call("SADD", names.REVOKED, key_id)
    return b""


async def answer(owner: Owner, envelope: Envelope, op: Control, restart: Callable[[bool], None]) -> None:
    """`restart` gives up a stopped shard, to take it again with or without accepting its loss."""
    try:
        reply = Reply(envelope.token, await _carry_out(owner, envelope, op, restart))
    except Exception as error:
        refusal = as_refusal(error)
        reply = Reply(envelope.token, str(refusal).encode(), refusal.code)
    owner.shard.services.outbox.reply_unfenced(envelope.sender, reply)
