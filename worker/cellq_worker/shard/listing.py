"""What listings and the feed show ahead of the catalog, and the stamps that order the feed.

A cell gets a new stamp when a listing or a round finds it changed, and not by its command's position. So a
cell that is late or parked holds up no reader, and is never passed either.
"""

from collections.abc import Mapping

from cellq_worker.cell import Outline
from cellq_worker.shard.slot import Slot
from cellq_worker.storage.listings import Entry, Listings, changed_at

_COUNTER_BITS = 40


class Listing:
    def __init__(self, epoch: int) -> None:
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
        for slot in slots.values():
            if outline := slot.outline():
                self.entry(slot, outline)
        self._listings.note({name: self._ahead[name] for name in self._unshown})
        self._unshown = set()
        return self._listings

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
