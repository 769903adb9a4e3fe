"""What an operator asks of a shard's holder: its status, repairs, and changes to API keys."""

import asyncio
from collections.abc import Callable
from typing import Literal

import msgspec

from cellq_core.api.shard import (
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
from cellq_core.positions import ms_of, rfc3339
from cellq_core.redis import names
from cellq_core.redis.wire import Envelope, Reply, encode
from cellq_worker import cluster, witness
from cellq_worker.jobs.bucket_check import WRONG_BUCKET
from cellq_worker.jobs.garbage import AOF
from cellq_worker.protocol.ledger import DEAD_LETTERS
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.owner import Owner
from cellq_worker.shard.reads import as_refusal
from cellq_worker.shard.repair import repair_cell, repair_shard
from cellq_worker.shard.slot import Slot
from cellq_worker.shard.upkeep import read_problems

_PARKED_COMMANDS = 10_000
_STUCK_BYTES = 16 * 2**20
_LOG_AHEAD_SECONDS = 5
_FULL = "get 429 until more cells have replicas: the shard carries all that CELLQ_CARRY_BYTES allows"


def bounds_of(owner: Owner) -> tuple[str, int, str]:
    """What gets 429: some cells, any write while the log holds so much, and some workspaces."""
    shard = owner.shard
    ledger, limit_bytes = shard.ledger, shard.pacing.limit_bytes
    sizes = {name: ledger.size_of(name) for name in (*shard.parked, *owner.replicas.failed)}
    # Stuck cells must leave room for the others.
    most_bytes = 0 if sum(sizes.values()) >= limit_bytes // 2 else min(_STUCK_BYTES, limit_bytes // 4)
    blocked = {name for name, size_bytes in sizes.items() if size_bytes >= most_bytes}
    blocked |= {slot.name for slot in shard.parked.values() if _unanswered(owner, slot) >= _PARKED_COMMANDS}
    is_full, crowding = shard.shares.refused()
    return " ".join(blocked), 0 if is_full else shard.services.backlog_bytes, "\n".join(crowding)


def _unanswered(owner: Owner, slot: Slot) -> int:
    return owner.shard.ledger.count_above(slot.name, slot.state.answered)


def lag_seconds(owner: Owner) -> float:
    """The age of the oldest command that the bucket does not hold."""
    oldest = owner.shard.ledger.first_unconfirmed
    return (owner.shard.clock_ms() - ms_of(oldest)) / 1000 if oldest else 0


def _state(owner: Owner) -> Literal["serving", "starting", "leaving", "stopped"]:
    if owner.stopped:
        return "stopped"
    if owner.tenure.answering:
        return "serving"
    return "leaving" if owner.tenure.leaving else "starting"


def _carrying_problems(shard: Shard) -> list[str]:
    is_full, crowding = shard.shares.refused()
    whose = ["writes"] if is_full else [f"writes of the workspace {each!r}" for each in crowding]
    return [f"{each} {_FULL}" for each in whose]


def _clock_problems(shard: Shard) -> list[str]:
    clock = shard.services.clock
    if clock.problem:
        return [clock.problem]
    if (seconds := (shard.clock_ms() - clock.now_ms()) // 1000) <= _LOG_AHEAD_SECONDS:
        return []
    return [f"the log is {seconds} seconds ahead of Redis's clock, so locks, timers and expiry stand still"]


async def _status(owner: Owner) -> ShardStatus:
    shard = owner.shard
    backlog = await shard.services.connection.call("HGET", shard.state_key, "bytes")
    await shard.services.turns.line_up()
    status = ShardStatus(shard.number, _state(owner), shard.services.worker, owner.tenure.epoch)
    status.backlog_bytes = int(backlog or 0)
    causes = shard.services.refusal, str(shard.services.pairing.trouble or ""), owner.stopped, owner.setback
    failures = shard.services.pairing.failure, owner.replicas.failure, owner.upkeep_failure
    status.problems = [*filter(None, dict.fromkeys((*causes, *failures, *owner.index.failures.values())))]
    status.possible_loss = owner.losses.describe()
    if not owner.has_catalog:
        return status
    status.replication_lag_seconds = lag_seconds(owner)
    status.carried_bytes = shard.ledger.size_bytes
    status.carried_cells = len(shard.ledger.accounts) - (DEAD_LETTERS in shard.ledger.accounts)
    status.problems += (*_carrying_problems(shard), *_clock_problems(shard), *owner.index.problems)
    status.last_confirm_at = rfc3339(owner.confirmed_ms) if owner.confirmed_ms else None
    status.cells = shard.listing.current().count()
    status.dead_letters = shard.ledger.count_above(DEAD_LETTERS, -1)
    status.pending_erasures = owner.upkeep.pending_erasures()
    status.unindexed_cells = len(owner.index.owed)
    expired = shard.listing.current().expired(now_ms := shard.clock_ms())
    status.queues = shard.queues.cells.count(now_ms, expired)
    status.parked = [
        ParkedCell(slot.workspace, slot.id, str(slot.failure), _unanswered(owner, slot))
        for slot in shard.parked.values()
    ]
    status.problems += (await owner.upkeep.failed_drills()).values()
    reported = await read_problems(shard)
    if status.pending_erasures and AOF in reported:
        status.problems.append(reported[AOF])
    status.problems += (reported[field] for field in (WRONG_BUCKET, names.SNAPSHOT) if field in reported)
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
            about = {"subject_key_id": key.id, "workspace": key.workspace, "role": key.role}
            witness.audit(op.audit, envelope, "", **about)
            await services.connection.call("HSET", names.KEYS, stored.id, encode(stored))
        case RevokeKey(key_id):
            await asyncio.to_thread(cluster.store_revocation, services.bucket, key_id)
            witness.audit(op.audit, envelope, "", subject_key_id=key_id)
            await services.connection.call("SADD", names.REVOKED, key_id)
    return b""


async def answer(owner: Owner, envelope: Envelope, op: Control, restart: Callable[[bool], None]) -> None:
    """`restart` gives up a stopped shard, to take it again with or without accepting its loss."""
    try:
        reply = Reply(envelope.token, await _carry_out(owner, envelope, op, restart))
    except Exception as error:
        refusal = as_refusal(error)
        reply = Reply(envelope.token, str(refusal).encode(), refusal.code)
    owner.shard.services.outbox.reply_unfenced(envelope.sender, reply)
