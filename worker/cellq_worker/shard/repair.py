"""`cellq repair`: trying a parked cell or a stopped shard again, or giving up what stands in its way."""

import asyncio
from collections.abc import Callable

from cellq_core.errors import CellNotFound, Conflict, Unavailable
from cellq_core.positions import ms_of, rfc3339
from cellq_core.redis.wire import decode_envelope
from cellq_worker.protocol.ledger import DEAD_LETTERS
from cellq_worker.shard.owner import Owner
from cellq_worker.shard.slot import Slot
from cellq_worker.storage import layout
from cellq_worker.storage.changes import ReplicaRow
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
            "the lost part of the catalog held, and cells with no sound replica, are given up."
        )
    if accept_loss and (letters := {position for position, _ in shard.commands_after(DEAD_LETTERS, -1)}):
        _give_up(owner, DEAD_LETTERS, letters)
        owner.want_round()
        return f"Shard {shard.number} has given up {len(letters)} dead letters."
    for slot in list(shard.parked.values()):
        slot.retry()
    return f"Shard {shard.number} is not stopped; its {len(shard.parked)} parked cells are being retried."


async def _settled(slot: Slot) -> bool:
    """Retry the cell, and say whether it has caught up."""
    slot.retry()
    return await slot.ready()


async def _next_round(owner: Owner) -> None:
    confirmed = asyncio.ensure_future(owner.next_round())
    while (await asyncio.wait([confirmed], timeout=0.05))[1]:
        if not owner.has_catalog:
            confirmed.cancel()
            raise Unavailable("The shard has moved to another worker; try again.")


def _give_up(owner: Owner, name: str, positions: set[int]) -> None:
    owner.shard.ledger.drop(name, positions)
    owner.catalogs.changes.dropped_commands |= positions


async def repair_cell(owner: Owner, name: str, accept_loss: bool) -> str:
    if not owner.tenure.answering:
        raise Unavailable("The cell's shard is not being served; see `cellq status`.")
    if (slot := owner.shard.known_slot(name)) is None:
        raise CellNotFound("There is no such cell.")
    if slot.faults:
        owner.shard.listing.current()
        await _next_round(owner)
    if await _settled(slot):
        return "The cell is not parked."
    if not accept_loss:
        raise Conflict(f"The cell is still parked ({slot.failure}); fix the cause, or accept a loss.")
    async with slot.paused:
        state, account = slot.state, owner.shard.ledger.accounts.get(name)
        if isinstance(slot.failure, DamagedReplica):
            await owner.losses.record_accepted(account.first if account else owner.tenure.cursor)
            loss = await _salvage_replica(owner, slot)
        elif state.failed_at:
            if state.failed_at <= state.answered:
                await owner.losses.record_accepted(state.failed_at)
            loss = _drop_command(owner, slot)
        else:
            raise Conflict(f"The cell is parked by nothing that could be given up ({slot.failure}).")
        # The loss is in the bucket before any later command builds on it.
        await _next_round(owner)
        # As after a new owner, streams read again before they take a live event, and so learn of the loss.
        services = owner.shard.services
        services.outbox.publish(owner.shard, services.channels.served, b"%d" % owner.shard.number)
    settled = await _settled(slot)
    owner.shard.mark_changed(slot)
    return loss if settled else f"{loss} The cell is parked again: {slot.failure}."


def _drop_command(owner: Owner, slot: Slot) -> str:
    """A sender that got no answer has logged the command again, so its later copies go with it."""
    failed_at = slot.state.failed_at
    dropped, request = {failed_at}, None
    for position, message in owner.shard.commands_after(slot.name, failed_at - 1):
        envelope = decode_envelope(message)
        if position == failed_at and envelope.key:
            request = envelope.key, envelope.digest
        if (envelope.key, envelope.digest) == request:
            dropped.add(position)
    _give_up(owner, slot.name, dropped)
    _start_over(owner, slot, slot.row)
    return f"The command logged at {rfc3339(ms_of(failed_at))} is given up."


def _start_over(owner: Owner, slot: Slot, row: ReplicaRow | None) -> None:
    owner.catalogs.changes.void(slot.name, slot.state.covered)
    slot.start_over(row)


async def _salvage_replica(owner: Owner, slot: Slot) -> str:
    shard, services = owner.shard, owner.shard.services
    prefixes = await asyncio.to_thread(services.bucket.prefixes, layout.replicas(shard.number))
    path = shard.new_path(slot.name)
    lost_to = rfc3339(ms_of(slot.state.covered))
    own = [slot.row.prefix] if slot.row and slot.row.prefix in prefixes else []
    if found := await salvage(services.restorer, services.bucket, own, path):
        row, outline = found
        slot.local.adopt(path, row.position, 0)
        _start_over(owner, slot, row)
        owner.catalogs.add_row(slot, row, outline)
        return f"The cell's writes from {rfc3339(ms_of(row.position))} to {lost_to} are given up."
    slot.local.discard()
    _start_over(owner, slot, None)
    owner.catalogs.changes.forgotten.add(slot.name)
    return f"All that the cell held up to {lost_to} is given up."
