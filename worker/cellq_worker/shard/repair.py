"""`cellq repair`: trying a parked cell or a stopped shard again, or giving up what stands in its way."""

import asyncio
from collections.abc import Callable

from cellq_core.errors import CellNotFound, Conflict, Unavailable
from cellq_core.positions import ms_of, rfc3339
from cellq_core.wire import decode_envelope
from cellq_worker.shard.loop import DEAD_LETTERS
from cellq_worker.shard.owner import Owner
from cellq_worker.shard.slot import Slot
from cellq_worker.storage import layout
from cellq_worker.storage.rebuild import salvage
from cellq_worker.storage.restores import DamagedReplica


def repair_shard(owner: Owner, accept_loss: bool, restart: Callable[[bool], None]) -> str:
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


async def repair_cell(owner: Owner, name: str, accept_loss: bool) -> str:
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
            held = owner.shard.held(name)
            await owner.losses.record_accepted(held[0][0] if held else owner.tenure.cursor)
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
        # As after a new owner, streams read again before they take a live event, and so learn of the loss.
        services = owner.shard.services
        services.outbox.publish(owner.shard, services.channels.served, b"%d" % owner.shard.number)
    return loss if await _settled(slot) else f"{loss} The cell is parked again: {slot.failure}."


def _drop_command(owner: Owner, slot: Slot) -> str:
    """A sender that got no answer has logged the command again, so its later copies go with it."""
    held, dropped = owner.shard.held(slot.name), {slot.failed_at}
    envelopes = {
        position: decode_envelope(message) for position, message in held if position >= slot.failed_at
    }
    if (first := envelopes.get(slot.failed_at)) and first.key:
        dropped = {
            at for at, each in envelopes.items() if (each.key, each.digest) == (first.key, first.digest)
        }
    held[:] = [command for command in held if command[0] not in dropped]
    owner.replication.changes.dropped_commands |= dropped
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
