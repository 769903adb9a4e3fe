"""What listings and the feed show ahead of the catalog, and the stamps that order the feed.

A cell gets a new stamp when a listing or a round finds it changed, and not by its command's position. So a
cell that is late or parked holds up no reader, and is never passed either.
"""

from collections.abc import Mapping

from cellq_worker.cell import Outline
from cellq_worker.containment import failing
from cellq_worker.shard.slot import Slot
from cellq_worker.storage.listings import Entry, Listings, changed_at

_COUNTER_BITS = 40


class Listing:
    def __init__(self, epoch: int, slots: Mapping[str, Slot]) -> None:
        self._slots = slots
        self.last_stamp = epoch << _COUNTER_BITS
        # The cells that may have changed since they were stamped.
        self.marked: dict[str, Slot] = {}
        # What the catalog's rows may lack, and which of those its table in memory lacks too.
        self._ahead: dict[str, Entry] = {}
        self._unshown: set[str] = set()

    def use(self, listings: Listings) -> None:
        self._listings, self._unshown = listings, set(self._ahead)

    def entry(self, slot: Slot, outline: Outline) -> Entry:
        """From here on, no stamp is given out that a reader would not find."""
        position, stamp = slot.stamped = slot.stamped or self._listings.stamped(slot.name)
        if changed_at(outline) > position:
            self.last_stamp = stamp = self.last_stamp + 1
            slot.stamped = changed_at(outline), stamp
            self._ahead[slot.name] = Entry(outline, stamp)
            self._unshown.add(slot.name)
        return Entry(outline, stamp)

    def current(self) -> Listings:
        """The catalog's listings, with every cell as it now is."""
        slots, self.marked = self.marked, {}
        self.show({name: self._slots.get(name) for name in self._unshown} | slots)
        return self._listings

    def show(self, slots: Mapping[str, Slot | None]) -> None:
        """Bring these cells' rows up to date. One for which that fails is parked, and keeps the catalog's."""
        failed = failing(slots, self._show)
        self._listings.caught_up(failed)
        self._unshown -= slots.keys()
        for name in failed:
            self._ahead.pop(name, None)
        for name, slot in slots.items():
            if slot and name in failed:
                # Readers of the feed may pass its stamp meanwhile, so it needs a new one.
                slot.stamped = -1, 0
            if slot and (slot.faults or name in failed):
                slot.set_fault("listing", failed.get(name))

    def _show(self, slots: Mapping[str, Slot | None]) -> None:
        for slot in slots.values():
            if slot and (outline := slot.outline()):
                self.entry(slot, outline)
        self._listings.note({name: self._ahead[name] for name in slots if name in self._unshown})

    def written(self, entries: Mapping[str, Entry]) -> None:
        """Go by the catalog's rows for these cells, unless they have changed again."""
        level = [
            name
            for name, entry in entries.items()
            if (ahead := self._ahead.get(name))
            and (ahead.stamp, changed_at(ahead.outline)) == (entry.stamp, changed_at(entry.outline))
        ]
        self._listings.caught_up(level)
        for name in level:
            del self._ahead[name]
            self._unshown.discard(name)
