"""The I/O of a confirm round: what has changed goes into the catalog, and the catalog goes to the bucket."""

import asyncio
import shutil
import time

import apsw

from cellq_worker.cell import Outline
from cellq_worker.protocol.tenure import Round
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.services import in_thread
from cellq_worker.shard.slot import Slot
from cellq_worker.storage import layout
from cellq_worker.storage.catalog import Catalog
from cellq_worker.storage.changes import Changes, ReplicaRow
from cellq_worker.storage.litestream import LitestreamError, Registration
from cellq_worker.storage.replica_check import BadReplica

# A restore goes through all that a prefix was ever sent, so one is replaced by a single upload to a new
# prefix when it has this many files, or twice the bytes that are still of use and this much more.
_FILES_A_CATALOG = 256
_SPARE_BYTES = 8 * 2**20
_LONGEST_WAIT_SECONDS = 30
_ROW_ROUNDS = 5


def _progress(slot: Slot) -> tuple[int, int]:
    return slot.state.answered, slot.state.outlined


class Catalogs:
    def __init__(self, shard: Shard) -> None:
        self.changes = Changes()
        # The cells that must have a replica by some time, in ms, because of an erasure or a seed.
        self.due: dict[str, int] = {}
        self._shard, self._services = shard, shard.services
        self._registration: Registration | None = None
        # The epoch whose prefix the present catalog file was given to, and the size of the commands in it.
        self._epoch = self._command_bytes = 0
        self._founded = self._wants_rewrite = False
        self._bad_catalogs = 0
        self._rows_due_at = 0.0
        self._written: dict[str, ReplicaRow] = {}
        # How far each parked cell had come when the last round tried it.
        self._tried: dict[str, tuple[int, int]] = {}

    def note_outlines(self) -> None:
        for slot in self._shard.take_changed():
            slot.contain("round", self._note_outline)
        self._tried = {name: _progress(slot) for name, slot in self._shard.parked.items()}

    def has_changed_cells(self) -> bool:
        """A parked cell stays changed, but is worth another round only once it has come further."""
        parked, changed = self._shard.parked, self._shard.changed.items()
        return any(name not in parked or self._tried.get(name) != _progress(slot) for name, slot in changed)

    def _note_outline(self, slot: Slot) -> None:
        slot.tidy()
        outline, state = slot.outline(), slot.state
        self._review(slot, outline)
        # A replica may hold commands that this owner has never answered.
        if outline and outline.position == state.answered and outline.header.duty is not slot.duty:
            self._shard.queues.note(slot, outline.header.duty)
        if outline and state.may_store_outline:
            entry = self._shard.listing.entry(slot, outline)
            if state.note(outline.position):
                self.changes.outlines[slot.name] = entry, self.due.get(slot.name)
        if state.outlined < state.answered and state.covered < state.answered:
            self._shard.mark_changed(slot)

    def _review(self, slot: Slot, outline: Outline | None) -> None:
        """Work out by when the cell must have a replica, if at all."""
        row = slot.row
        header, scrubbed = outline.header if outline else None, row.scrubbed if row else 0
        erased = header is not None and header.erased_position > scrubbed
        if slot.hard_to_replay > slot.state.covered or (header and header.must_be_scrubbed(scrubbed)):
            self.due[slot.name] = 0
        elif erased and (row is None or row.scrub_ms is None):
            self.due[slot.name] = self.scrub_ms(slot)

    def synced(self, slot: Slot) -> None:
        self.due.pop(slot.name, None)
        self._review(slot, slot.outline())

    def scrub_ms(self, slot: Slot) -> int:
        """When to scrub the cell, if it has erased something."""
        times = self.due.get(slot.name), slot.row.scrub_ms if slot.row else None
        later_ms = self._shard.clock_ms() + int(self._services.settings.erase_step_seconds * 1000)
        return min(ms for ms in (*times, later_ms) if ms is not None)

    def require_storable(self, slot: Slot, outline: Outline) -> None:
        """A cell that the catalog cannot describe must stay carried, or a successor would not notice it."""
        outline.pack()
        self._shard.listing.show({slot.name: slot})
        slot.require_no_fault()

    def add_row(self, slot: Slot, row: ReplicaRow, outline: Outline, is_live: bool = False) -> None:
        """The replica has passed its check, and `outline` is the cell as it was when its sync began.

        The catalog keeps the outline of a live cell, so that a takeover need not restore it.
        """
        changes = self.changes
        if not changes.rows:
            self._rows_due_at = time.monotonic() + _ROW_ROUNDS * self._services.settings.round_seconds
        if row.scrub_ms is not None or row.scrubbed > (slot.row.scrubbed if slot.row else 0):
            self._rows_due_at = 0
        floor = slot.replicated(row)
        changes.rows[slot.name] = row, floor if is_live else max(floor, row.position + 1)
        changes.forgotten.discard(slot.name)
        self._shard.ledger.cover(slot.name, row.position)
        if slot.state.answered > row.position:
            # A later outline may stand in the catalog, and may be too early to stay beside this row.
            self._shard.mark_changed(slot)
        if slot.state.note(outline.position):
            changes.outlines[slot.name] = self._shard.listing.entry(slot, outline), None

    def has_news(self) -> bool:
        """New replicas alone are worth a round only after a while, unless they are a step of an erasure."""
        has_rows = bool(self.changes.rows) and time.monotonic() >= self._rows_due_at
        return has_rows or self.changes.segments is not None

    def want_rewrite(self) -> None:
        self._wants_rewrite = True

    def prefixes_in_use(self) -> set[str]:
        return {*self._shard.catalog.prefixes(), *(row.prefix for row, _ in self.changes.rows.values())}

    def needs_epoch(self) -> bool:
        shard, registration = self._shard, self._registration
        if self._epoch != shard.tenure.epoch:
            return False
        if self._wants_rewrite or registration is None or not registration.alive:
            return True
        useful_bytes = shard.catalog.size_bytes() - self._command_bytes + shard.ledger.carried_bytes
        sent_bytes = registration.check.uploaded_bytes
        return registration.txid > _FILES_A_CATALOG or sent_bytes > 2 * useful_bytes + _SPARE_BYTES

    async def write(self, round: Round) -> None:
        shard, daemon = self._shard, self._services.daemon
        await self._write_changes(round)
        if round.epoch != self._epoch:
            self._epoch = round.epoch
            self._registration = await daemon.register(
                shard.catalog.path, layout.catalog(shard.number, round.epoch)
            )
        await self._sync()
        if not self._founded:
            await asyncio.to_thread(self._services.bucket.create, layout.founded(shard.number), b"founded")
            self._founded = True

    async def _write_changes(self, round: Round) -> None:
        shard = self._shard
        # Before any wait: a row that came later could be above the round's `highest`.
        changes, self.changes = self.changes, Changes(swept=set(self.changes.swept))
        changes.doubted_to = shard.doubted_to
        try:
            if round.epoch != self._epoch:
                await self._rewrite(changes)
            # A tombstone that has been used again since the survey keeps its row.
            changes.forgotten -= {n for n in changes.forgotten if n in shard.slots and shard.slots[n].row}
            shard.catalog.forgetting = changes.forgotten
            failed = await in_thread(shard.catalog.write, round, changes, self._shard.clock_ms())
        except BaseException:
            self.changes.put_back(changes)
            raise
        finally:
            shard.catalog.forgetting = set()
        self._command_bytes += sum(len(message) for held in round.carried.values() for _, message in held)
        self.changes.swept -= changes.swept
        self._written |= {name: row for name, (row, _) in changes.rows.items()}
        entries = {name: entry for name, (entry, _) in changes.outlines.items() if name not in failed}
        shard.listing.written(entries)
        for name in failed.keys() | (shard.parked.keys() & entries.keys()):
            if slot := shard.known_slot(name):
                slot.set_fault("catalog", failed.get(name))
                if name in failed:
                    slot.state.unnote()

    async def _sync(self) -> None:
        if (registration := self._registration) is None:
            raise LitestreamError("the catalog is not registered")
        try:
            await self._services.daemon.sync(registration, self._shard.catalog.size_bytes())
        except (BadReplica, apsw.CorruptError):
            # The next round writes a new epoch. Until then a successor would restore this one, to its end.
            self._registration = None
            await self._services.daemon.unregister(registration)
            await asyncio.to_thread(registration.check.discard_unchecked)
            # Each try leaves a claim for good.
            await asyncio.sleep(min(self._bad_catalogs**2, _LONGEST_WAIT_SECONDS))
            self._bad_catalogs += 1
            raise
        self._bad_catalogs = 0

    async def _rewrite(self, changes: Changes) -> None:
        """Each epoch's catalog is a new file, which leaves behind what was erased or covered in the last."""
        old, path = self._shard.catalog, self._shard.new_path("catalog")
        path.parent.mkdir()
        try:
            command_bytes = await in_thread(old.rewrite, path)
            self._shard.use_catalog(Catalog(path, self._shard.number))
        except BaseException:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise
        self._command_bytes, self._wants_rewrite = command_bytes, False
        if self._epoch:
            changes.garbage.add(layout.catalog(self._shard.number, self._epoch))
        await self._drop(old)

    async def _drop(self, catalog: Catalog) -> None:
        if registration := self._registration:
            self._registration = None
            await self._services.daemon.unregister(registration)
        catalog.close()
        await asyncio.to_thread(shutil.rmtree, catalog.path.parent, ignore_errors=True)

    def confirmed(self) -> None:
        for name, row in self._written.items():
            if slot := self._shard.slots.get(name):
                slot.confirm(row)
        self._written.clear()

    async def close(self) -> None:
        await self._drop(self._shard.catalog)
