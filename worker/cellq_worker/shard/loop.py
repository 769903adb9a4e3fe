"""The shard loop: commands from the log go to their cells, and results go back to their senders."""

import time
from itertools import count
from pathlib import Path
from typing import IO

import msgspec

from cellq_core import names
from cellq_core.errors import CellqError
from cellq_core.follow import REREAD_SECONDS
from cellq_core.identity import cell_name, shard_of
from cellq_core.positions import position_of
from cellq_core.wire import Envelope, LiveEvents, Reply, Spooled, decode_envelope
from cellq_worker.cell import Applied
from cellq_worker.protocol.tenure import Command, Tenure, World
from cellq_worker.runners.work import LIVE_BYTES
from cellq_worker.shard.services import Services
from cellq_worker.shard.slot import Slot
from cellq_worker.storage.catalog import Catalog

# Entries that name no cell of this shard are held under this name, and so carried in the catalog.
DEAD_LETTERS = ""


class Shard:
    catalog: Catalog

    def __init__(self, services: Services, number: int, holder: str, epoch: int, world: World) -> None:
        self.services, self.number, self.holder = services, number, holder
        self.state_key = names.state(number)
        self.tenure = Tenure(world, epoch)
        self.directory = services.directory / f"{number}.{epoch}"
        self.slots: dict[str, Slot] = {}
        self.parked: dict[str, Slot] = {}
        # The cells that the next round should sync, and those changed since the last listing.
        self.ahead: dict[str, Slot] = {}
        self.unlisted: dict[str, Slot] = {}
        # What has been read since the last round took its watermark.
        self.unconfirmed_bytes = 0
        # The log's time of the shard's first possible loss of writes, or 0.
        self.lost_ms = 0
        # The last command read before the shard first answered, and whether its last owner died. See `apart`.
        self.inherited_to = 0
        self.after_death = False
        self._has_answered = False
        self._listed_ahead: dict[str, Slot] = {}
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
        # `take` has decoded the command already, unless it comes from the catalog.
        envelope, self._envelope = self._envelope, None
        if not self._has_answered:
            self._has_answered = self.tenure.answering
            self.inherited_to = (
                self.inherited_to if self._has_answered else max(self.inherited_to, command[0])
            )
        if name != DEAD_LETTERS:
            envelope = envelope or decode_envelope(command[1])
            slot = self.slots.get(name) or self.slot(name, envelope.workspace, envelope.cell)
            slot.write(command[0], envelope)

    def applied(self, slot: Slot, envelope: Envelope, applied: Applied, body: IO[bytes] | None) -> None:
        """A result comes in `applied`, or as the file `body`."""
        self.ahead[slot.name] = self.unlisted[slot.name] = slot
        if envelope.sender and self.tenure.answering:
            result = applied.body if body is None or applied.code else self.services.spool.offer(body)
            self.reply(envelope, result, applied.code)
        if (watchers := self._watchers.get(slot.name)) and self.tenure.answering:
            small = sum(len(data) for _, _, data in applied.events) <= LIVE_BYTES
            live = LiveEvents(applied.incarnation, applied.event_sequence, [*applied.events] if small else [])
            self.services.outbox.publish_live(self, self.services.channels.live(slot.name), live, watchers)

    def reply(self, envelope: Envelope, body: bytes | Spooled, code: str = "") -> None:
        if not self.tenure.answering:
            return
        size_bytes = len(body) if type(body) is bytes else 0
        self.services.outbox.reply(self, envelope.sender, Reply(envelope.token, body, code), size_bytes)

    def refuse(self, envelope: Envelope, error: CellqError) -> None:
        self.reply(envelope, str(error).encode(errors="backslashreplace"), error.code)

    def slot(self, name: str, workspace: str, cell_id: str) -> Slot:
        if name not in self.slots:
            self.slots[name] = Slot(self, name, workspace, cell_id, self.catalog.row(name))
        return self.slots[name]

    def known_slot(self, name: str) -> Slot | None:
        """The slot of a cell that has a file, here or in the bucket."""
        if (slot := self.slots.get(name)) is None and (row := self.catalog.row(name)):
            slot = self.slots[name] = Slot(self, name, row.workspace, row.id, row)
        return slot

    def new_path(self, name: str) -> Path:
        return self.directory / f"{name}.{next(self._serials)}" / "db"

    def held(self, name: str) -> list[Command]:
        return self.tenure.held.get(name, [])

    def changed(self, slot: Slot) -> None:
        self.ahead[slot.name] = self.unlisted[slot.name] = slot

    def watch(self, name: str, sender: str) -> None:
        self._watchers.setdefault(name, {})[sender] = time.monotonic() + 3 * REREAD_SECONDS

    def forget_old_watches(self) -> None:
        now = time.monotonic()
        self._watchers = {
            name: left
            for name, watchers in self._watchers.items()
            if (left := {sender: until for sender, until in watchers.items() if until > now})
        }

    def update_listings(self) -> None:
        for name, slot in self.unlisted.items():
            if summary := slot.summary():
                self.catalog.listings.note(name, slot.workspace, slot.id, summary)
                self._listed_ahead[name] = slot
        self.unlisted.clear()

    def use_catalog(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.unlisted |= self._listed_ahead

    def rows_written(self, cells: list[str]) -> None:
        """Let listings go by the rows of these cells, unless they have changed again."""
        level = [name for name in cells if name not in self.ahead and name not in self.parked]
        self.catalog.listings.caught_up(level)
        for name in level:
            self._listed_ahead.pop(name, None)
            self.unlisted.pop(name, None)
