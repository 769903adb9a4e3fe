"""The shard loop: commands from the log go to their cells, and results go back to their senders."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import IO

import msgspec

from cellq_core.api.events import Append
from cellq_core.errors import CellLocked, CellqError
from cellq_core.identity import cell_name, shard_of
from cellq_core.positions import ms_of, position_of
from cellq_core.redis import names
from cellq_core.redis.live import REREAD_SECONDS
from cellq_core.redis.wire import Envelope, LiveEvents, Reply, Spooled, decode_envelope
from cellq_worker import witness
from cellq_worker.cell import Applied, Outline
from cellq_worker.cell.costs import QUICK_MESSAGE_BYTES
from cellq_worker.cell.handling import Appended
from cellq_worker.protocol.lease import Lease
from cellq_worker.protocol.ledger import DEAD_LETTERS, Command
from cellq_worker.protocol.pacing import Pacing
from cellq_worker.protocol.shares import Shares
from cellq_worker.protocol.slot import Work
from cellq_worker.protocol.tenure import Tenure, World
from cellq_worker.runners.work import LIVE_BYTES, write_in
from cellq_worker.shard.listing import Listing
from cellq_worker.shard.queues import Queues
from cellq_worker.shard.services import Services
from cellq_worker.shard.slot import Slot
from cellq_worker.shard.unindexed import Unindexed
from cellq_worker.storage.catalog import Catalog, Outlined

_BATCH_COMMANDS = 256
_RECENT_COMMANDS = 10


class Shard:
    catalog: Catalog

    def __init__(
        self, services: Services, number: int, holder: str, epoch: int, lease: Lease, world: World
    ) -> None:
        """`lease` is the one that the last owner left."""
        self.services, self.number, self.holder = services, number, holder
        self.state_key = names.state(number)
        self.tenure = Tenure(world, epoch)
        self.ledger = self.tenure.ledger
        settings = services.settings
        limit_bytes = settings.carry_bytes // services.shards
        self.pacing = Pacing(self.ledger, limit_bytes, settings.round_seconds, self.size_of)
        self.shares = Shares(self.ledger, self.pacing, settings.workspace_share, self._workspace_of)
        self.directory = services.directory / f"{number}.{epoch}"
        self.slots: dict[str, Slot] = {}
        # The cells that are catching up, and those that have failed to.
        self.behind: dict[str, Slot] = {}
        self.parked: dict[str, Slot] = {}
        # The cells changed since the last round.
        self.changed: dict[str, Slot] = {}
        self.listing = Listing(epoch, self.slots)
        self.unindexed = Unindexed(services.shards)
        self.queues = Queues(self.clock_ms, self._notify, self.parked)
        # What has been read since the last round took its watermark.
        self.unconfirmed_bytes = 0
        # The log's time of the shard's first possible loss of writes, or 0; and how many there have been.
        self.lost_ms = self.losses = 0
        # The last command that may have killed a worker. See `apart`.
        self.doubted_to = 0
        # Whether the last owner is known to have died, and whether what the log holds now is doubted too.
        self.after_death = not lease.vacant
        self._doubts_log = not lease.released
        # The last command read while no results went out. Its sender sends it again when they do.
        self._unanswered_to = 0
        # For each cell with a stream, the senders that follow it, and until when.
        self._watchers: dict[str, dict[str, float]] = {}
        self._envelope: Envelope | None = None
        self._serials = count(1)

    def take(self, stream_id: bytes, fields: list[bytes]) -> None:
        """Take the log's next entry."""
        position, message = position_of(stream_id), fields[1]
        if not fields[0] and message.isspace():
            self.tenure.cursor = position  # A tick.
            return
        self.unconfirmed_bytes += len(message)
        try:
            self._envelope = envelope = decode_envelope(message)
        except (msgspec.DecodeError, UnicodeError):
            name = DEAD_LETTERS
        else:
            name = cell_name(envelope.workspace, envelope.cell)
            if name not in self.slots and shard_of(name, self.services.shards) != self.number:
                name = DEAD_LETTERS
        self.tenure.admit(name, (position, message))

    def apply(self, name: str, command: Command) -> None:
        """The command is the one that `take` has just decoded."""
        position, envelope, self._envelope = command[0], self._envelope, None
        if not self.tenure.answering:
            self._unanswered_to = position
        if self._doubts_log:
            self._doubts_log = not self.tenure.answering
            self.doubted_to = position if self._doubts_log else self.doubted_to
        if name != DEAD_LETTERS and envelope:
            slot = self.slots.get(name) or self._stored_slot(name) or self._new_slot(name, envelope)
            if position <= slot.state.covered:
                self.ledger.cover(name, position)
            slot.write(position, envelope)

    def resume(self, answered: Mapping[str, int]) -> None:
        """Wake the cells with carried commands that the last owner did not get to."""
        stored = None if self._doubts_log else self.catalog.doubted_to()
        self.doubted_to = self.tenure.cursor if stored is None else stored
        for name, account in self.ledger.accounts.items():
            if name != DEAD_LETTERS and account.last > answered.get(name, 0):
                self.known_slot(name)

    def applied(self, slot: Slot, envelope: Envelope, applied: Applied, body: IO[bytes] | None) -> bool:
        """A result comes in `applied`, or as the file `body`."""
        self.mark_changed(slot, applied.events)
        position = slot.state.answered
        if applied.duty is not slot.duty:
            self.queues.note(slot, applied.duty)
        if applied.code == CellLocked.code:
            self.queues.refused_lock(slot)
        if applied.audit:
            where = {"workspace": slot.workspace, "cell_id": slot.id, "position": str(position)}
            witness.audit(applied.audit, envelope, applied.code, **where)
        if envelope.origin:
            witness.trace_answer(envelope, applied.code, ms_of(position) * 10**6)
        if envelope.sender and self.tenure.answering:
            result = applied.body if body is None or applied.code else self.services.spool.offer(body)
            self.reply(envelope, result, applied.code)
        if (watchers := self._watchers.get(slot.name)) and self.tenure.answering:
            small = sum(len(data) for _, _, data in applied.events) <= LIVE_BYTES
            live = LiveEvents(applied.incarnation, applied.event_sequence, [*applied.events] if small else [])
            self.services.outbox.publish_live(self, self.services.channels.live(slot.name), live, watchers)
        return self.tenure.answering and position > self._unanswered_to

    def reply(self, envelope: Envelope, body: bytes | Spooled, code: str = "") -> None:
        if not self.tenure.answering:
            return
        if envelope.origin and not envelope.key:
            witness.trace_answer(envelope, code, envelope.origin.taken_ns)
        size_bytes = len(body) if type(body) is bytes else 0
        self.services.outbox.reply(self, envelope.sender, Reply(envelope.token, body, code), size_bytes)

    def clock_ms(self) -> int:
        """The time that a write would get now: the cluster's, but never before the log's."""
        return max(self.services.clock.now_ms(), ms_of(self.tenure.cursor))

    def _notify(self, channel: str) -> None:
        if self.tenure.answering:
            self.services.outbox.publish(self, self.services.channels.live(channel), b"%d" % self.number)

    def refuse(self, envelope: Envelope, error: CellqError) -> None:
        self.reply(envelope, str(error).encode(errors="backslashreplace"), error.code)

    def known_slot(self, name: str) -> Slot | None:
        """The slot of a cell that has ever had a command."""
        if slot := self.slots.get(name):
            return slot
        slot = self._stored_slot(name)
        if slot is None and (commands := self.next_commands(name, 0)):
            slot = self._new_slot(name, decode_envelope(commands[0][1]))
        if slot and self.ledger.last(name) > slot.state.answered:
            slot.wake()
        return slot

    def _stored_slot(self, name: str) -> Slot | None:
        row = self.catalog.row(name)
        if outlined := self.catalog.outlined(name) or (row and Outlined(row.workspace, row.id, 0, None)):
            self.slots[name] = Slot(self, name, row, outlined)
        return self.slots.get(name)

    def _new_slot(self, name: str, first: Envelope) -> Slot:
        outlined = Outlined(first.workspace, first.cell, 0, Outline.empty(first.workspace, first.cell))
        slot = self.slots[name] = Slot(self, name, None, outlined)
        return slot

    def let_go(self, slot: Slot) -> None:
        """Forget a slot that has no file, if the catalog holds all that it knows."""
        name = slot.name
        settled = slot.row is slot.confirmed_row and name not in self.changed and not self.ledger.last(name)
        if settled and self.slots.get(name) is slot:
            for slots in (self.slots, self.parked, self.listing.marked):
                slots.pop(name, None)

    def size_of(self, name: str) -> int:
        """What a cell holds, in bytes, or 0 if that is not known without its file."""
        outline = slot.outline() if (slot := self.known_slot(name)) else None
        return outline.header.size_bytes if outline else 0

    def describe(self, name: str) -> str:
        """A cell, as a status names it."""
        return f"{slot.id!r} in {slot.workspace!r}" if (slot := self.known_slot(name)) else name

    def _workspace_of(self, name: str) -> str:
        return slot.workspace if (slot := self.known_slot(name)) else ""

    def new_path(self, name: str) -> Path:
        return self.directory / f"{name}.{next(self._serials)}" / "db"

    def next_commands(self, name: str, position: int) -> list[Command]:
        """A batch of the cell's commands after a position: one, or as many as make a quick message."""
        carried, held = self.ledger.next_after(name, position, _BATCH_COMMANDS, QUICK_MESSAGE_BYTES)
        return self.catalog.commands(carried) if carried else held

    def commands_after(self, name: str, position: int) -> Iterator[Command]:
        while commands := self.next_commands(name, position):
            yield from commands
            position = commands[-1][0]

    def plain_appends(self, slot: Slot) -> Iterator[tuple[int, Append]]:
        """The cell's last answered commands that no replica covers, back to the first that was not plain."""
        position = slot.state.answered + 1
        while position > slot.plain_after:
            carried, held = self.ledger.last_before(slot.name, position, _RECENT_COMMANDS)
            carried = [each for each in carried if each > slot.plain_after]
            commands = self.catalog.commands(carried) if carried else held
            position = commands[0][0] if commands else 0
            for at, message in reversed(commands):
                if at > slot.plain_after and isinstance(op := write_in(decode_envelope(message)), Append):
                    yield at, op

    def mark_changed(self, slot: Slot, events: Sequence[Appended] = ()) -> None:
        self.changed[slot.name] = self.listing.marked[slot.name] = slot
        self.unindexed.note(slot, events)

    def take_changed(self) -> list[Slot]:
        slots, self.changed = list(self.changed.values()), {}
        return slots

    def mark_work(self, slot: Slot) -> None:
        self.behind.pop(slot.name, None)
        self.parked.pop(slot.name, None)
        if slot.state.work is not Work.LEVEL:
            (self.behind if slot.state.work is Work.BEHIND else self.parked)[slot.name] = slot

    def watch(self, name: str, sender: str) -> None:
        self._watchers.setdefault(name, {})[sender] = time.monotonic() + 3 * REREAD_SECONDS

    def forget_old_watches(self) -> None:
        self.queues.forget_old()
        now = time.monotonic()
        self._watchers = {
            name: left
            for name, watchers in self._watchers.items()
            if (left := {sender: until for sender, until in watchers.items() if until > now})
        }

    def use_catalog(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.listing.use(catalog.listings)
