"""The cells that have changed since the index last took them in, with the events that they were given."""

import asyncio
from collections.abc import Sequence

from cellq_worker.cell.handling import Appended
from cellq_worker.shard.slot import Slot

# Of all shards. The index takes events in at this size. If it falls far behind, it reads them again later.
_BATCH_BYTES = 16 * 2**20
_MOST_BATCHES = 3
_CELL_BYTES = 512


class Pending:
    __slots__ = ("events", "since", "slot")

    def __init__(self, slot: Slot) -> None:
        self.slot, self.since = slot, slot.state.answered
        # In order. Some may be missing.
        self.events: list[Appended] = []


class Unindexed:
    def __init__(self, shards: int) -> None:
        self.cells: dict[str, Pending] = {}
        self.size_bytes = 0
        # Set at the first change, and again when there is a batch.
        self.news = asyncio.Event()
        self._batch_bytes = _BATCH_BYTES // max(shards, 16)

    @property
    def has_batch(self) -> bool:
        return self.size_bytes >= self._batch_bytes

    def note(self, slot: Slot, events: Sequence[Appended]) -> None:
        if (pending := self.cells.get(slot.name)) is None:
            if not self.cells:
                self.news.set()
            pending = self.cells[slot.name] = Pending(slot)
            self.size_bytes += _CELL_BYTES
        pending.slot = slot
        if self.size_bytes < _MOST_BATCHES * self._batch_bytes:
            pending.events += events
            for event in events:
                self.size_bytes += len(event[2])
        if self.size_bytes >= self._batch_bytes:
            self.news.set()

    def take(self) -> dict[str, Pending]:
        cells, self.cells, self.size_bytes = self.cells, {}, 0
        return cells
