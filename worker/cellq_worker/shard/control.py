"""What an operator asks of a shard's holder: its status, repairs, and changes to API keys."""

import asyncio
from collections.abc import Callable
from typing import Literal

import msgspec

from cellq_core import names
from cellq_core.commands.shard import AddKey, Control, ParkedCell, ReadStatus, Repair, RevokeKey, ShardStatus
from cellq_core.errors import CellNotFound, Conflict, Unavailable
from cellq_core.identity import cell_name
from cellq_core.positions import ms_of, now_ms, rfc3339
from cellq_core.wire import Envelope, Reply, encode
from cellq_worker import cluster
from cellq_worker.jobs.garbage import AOF
from cellq_worker.shard.loop import DEAD_LETTERS
from cellq_worker.shard.owner import Owner
from cellq_worker.shard.reads import as_refusal
from cellq_worker.shard.slot import Slot
from cellq_worker.shard.upkeep import read_problems
from cellq_worker.storage import layout
from cellq_worker.storage.rebuild import salvage
from cellq_worker.storage.restores import DamagedReplica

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
    causes = owner.stopped, owner.setback, owner.replication.failure, owner.upkeep_failure
    status.problems = [cause for cause in causes if cause]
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
    if status.pending_erasures and (refusal := (await read_problems(shard)).get(AOF)):
        status.problems.append(refusal)
    return status


def _repair_shard(owner: Owner, accept_loss: bool, restart: Callable[[bool], None]) -> str:
    shard = owner.shard
    if owner.stopped:
        restart(accept_loss)
        if not accept_loss:
            return f"Shard {shard.number} is starting again."
        return (
            f"Shard {shard.number} is rebuilding its catalog from its cells' replicas. Commands that only "
            "the catalog held, and cells with no sound replica, are given up."
        )
    if accept_loss and (letters := owner.tenure.held.pop(DEAD_LETTERS, None)):
        owner.replication.changes.dropped_commands |= {position for position, _ in letters}
        owner.want_round()
        return f"Shard {shard.number} has given up {len(letters)} dead letters."
    for slot in shard.parked.values():
        slot.retry()
    return f"Shard {shard.number} is not stopped; its {len(shard.parked)} parked cells are being retried."


async def _settled(slot: Slot) -> bool:
    """Retry the cell, and say whether it has caught up."""
    outcome: asyncio.Future[object] = asyncio.get_running_loop().create_future()
    slot.retry()
    slot.when_ready(outcome.set_result)
    return not isinstance(await outcome, Unavailable)


async def _repair_cell(owner: Owner, name: str, accept_loss: bool) -> str:
    if not owner.tenure.answering:
        raise Unavailable("The cell's shard is not being served; see `cellq status`.")
    if (slot := owner.shard.known_slot(name)) is None:
        raise CellNotFound("There is no such cell.")
    if await _settled(slot):
        return "The cell is not parked."
    if not accept_loss:
        raise Conflict(f"The cell is still parked ({slot.failure}); fix the cause, or accept a loss.")
    async with slot.paused():
        if isinstance(slot.failure, DamagedReplica):
            loss = await _salvage_replica(owner, slot)
        elif slot.failed_at:
            loss = _drop_command(owner, slot)
        else:
            raise Conflict(f"The cell is parked by nothing that could be given up ({slot.failure}).")
        # The loss is in the bucket before any later command builds on it.
        rounds = owner.rounds
        while owner.rounds < rounds + 2:  # The first may have begun before the loss.
            owner.want_round()
            await asyncio.sleep(0.05)
            if not owner.has_catalog:
                raise Unavailable("The shard has moved to another worker; try again.")
    return loss if await _settled(slot) else f"{loss} The cell is parked again: {slot.failure}."


def _drop_command(owner: Owner, slot: Slot) -> str:
    held = owner.shard.held(slot.name)
    held[:] = [command for command in held if command[0] != slot.failed_at]
    owner.replication.changes.dropped_commands.add(slot.failed_at)
    return f"The command logged at {rfc3339(ms_of(slot.failed_at))} is given up."


async def _salvage_replica(owner: Owner, slot: Slot) -> str:
    shard, services = owner.shard, owner.shard.services
    prefixes = await asyncio.to_thread(services.bucket.prefixes, layout.replicas(shard.number))
    path = shard.new_path(slot.name)
    lost_to = rfc3339(ms_of(slot.position))
    own = [slot.row.prefix] if slot.row and slot.row.prefix in prefixes else []
    if found := await salvage(services.restorer, services.bucket, own, path):
        slot.row = found[0]
        owner.replication.changes.rows[slot.name] = found
        slot.adopt(path, slot.row.position)
        slot.scrubbed = 0
        return f"The cell's writes from {rfc3339(ms_of(slot.position))} to {lost_to} are given up."
    slot.row = slot.confirmed_row = None
    slot.discard()
    owner.replication.changes.forgotten.add(slot.name)
    return f"All that the cell held up to {lost_to} is given up."


async def _carry_out(owner: Owner, envelope: Envelope, op: Control, restart: Callable[[bool], None]) -> bytes:
    services = owner.shard.services
    match op:
        case ReadStatus():
            return msgspec.json.encode(await _status(owner))
        case Repair(None, accept_loss):
            return _repair_shard(owner, accept_loss, restart).encode()
        case Repair(str(cell), accept_loss):
            return (await _repair_cell(owner, cell_name(envelope.workspace, cell), accept_loss)).encode()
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
