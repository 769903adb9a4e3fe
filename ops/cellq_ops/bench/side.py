"""What cellq and PostgreSQL both offer to a measure, and the check that a side kept what it acknowledged."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from cellq_core.json import jsontext
from cellq_ops.bench.connection import Connection
from cellq_ops.bench.load import Step, for_each
from cellq_ops.bench.workload import Cells, Corpus, Sample

_FILL_EVENTS = 1000


@dataclass
class Stored:
    cells: int = 0
    events: int = 0
    events_read_back: int = 0
    threads: int = 0
    problems: list[str] = field(default_factory=list)


class Side(ABC):
    name: str
    # Of its HTTP server.
    port: int

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self.ledger: list[Cells] = []
        # The text of each message that a LangGraph thread has acknowledged.
        self.threads: dict[str, list[str]] = {}

    @abstractmethod
    def append(self, cell: str, sample: Sample) -> Awaitable[object]: ...

    @abstractmethod
    def append_batch(self, cell: str, samples: list[Sample]) -> Awaitable[object]: ...

    @abstractmethod
    def read_last(self, cell: str, count: int) -> Awaitable[Sequence[object]]: ...

    @abstractmethod
    async def read_all(self, cell: str) -> list[tuple[int, str, Any]]:
        """Each event's sequence, type and payload, in order."""

    @abstractmethod
    async def count_events(self) -> dict[str, int]:
        """By cell."""

    @abstractmethod
    def saver(self) -> AbstractContextManager[Any]:
        """A LangGraph checkpointer."""

    @abstractmethod
    def async_saver(self) -> AbstractAsyncContextManager[Any]:
        """A LangGraph checkpointer for many tasks at once."""

    @abstractmethod
    def cpu_seconds(self) -> dict[str, float]:
        """By role."""

    @abstractmethod
    async def backlog_bytes(self) -> int:
        """How much has been acknowledged and is not yet in the bucket."""

    @abstractmethod
    async def carried_bytes(self) -> int:
        """How much has been acknowledged and is not yet in its cell's replica."""

    @abstractmethod
    async def replicate(self) -> None:
        """Return once all that has been acknowledged is replicated."""

    @abstractmethod
    async def settle(self) -> None:
        """Finish all background work, so that none of it falls into the next turn."""

    @abstractmethod
    async def rest(self) -> None:
        """Finish the background work that is due, and leave the cells as they are."""

    def new_cells(self, count: int) -> Cells:
        self.ledger.append(Cells(self._corpus, f"bench-{len(self.ledger)}", count))
        return self.ledger[-1]

    def appending(self, cells: Cells) -> Step:
        async def step(caller: int) -> None:
            cell = cells.next_cell()
            await self.append(cells.ids[cell], cells.take(cell))
            cells.acknowledged[cell] += 1

        return step

    async def add(self, cells: Cells, cell: int, events: int) -> None:
        await self.append_batch(cells.ids[cell], [cells.take(cell) for _ in range(events)])
        cells.acknowledged[cell] += events

    async def fill(self, cells: Cells, events: int) -> None:
        """Add so many events to each cell."""

        async def fill_one(cell: int) -> None:
            for done in range(0, events, _FILL_EVENTS):
                await self.add(cells, cell, min(_FILL_EVENTS, events - done))

        await for_each(range(len(cells.ids)), fill_one, callers=16)

    async def check(self, stored: Stored) -> None:
        """Count every cell's events, and read back in full the first and last cell of each turn."""
        counts = await self.count_events()
        for cells in self.ledger:
            stored.cells += len(cells.ids)
            stored.events += sum(cells.acknowledged)
            for cell, name in enumerate(cells.ids):
                # More were sent than acknowledged only if a measure failed.
                held, acknowledged = counts.get(name, 0), cells.acknowledged[cell]
                if not acknowledged <= held <= cells.sent[cell]:
                    stored.problems.append(f"{name} holds {held} events, and acknowledged {acknowledged}.")
                elif held and cell in (0, len(cells.ids) - 1):
                    stored.events_read_back += held
                    if not await self._holds_what_was_sent(cells, cell):
                        stored.problems.append(f"{name} holds other events than it was sent.")
        if self.threads:
            from cellq_ops.bench.threads import damaged_threads

            stored.threads += len(self.threads)
            damaged = await asyncio.to_thread(damaged_threads, self)
            stored.problems += [f"{thread} lacks messages that it acknowledged." for thread in damaged]

    async def _holds_what_was_sent(self, cells: Cells, cell: int) -> bool:
        events = await self.read_all(cells.ids[cell])
        samples = (cells.sample(cell, number) for number in range(cells.sent[cell]))
        # Callers race, so the order of a cell's events is not known.
        unsent = Counter((event_type, jsontext.dumps(payload)) for _, event_type, payload in events)
        unsent -= Counter((sample.event_type, jsontext.dumps(sample.payload)) for sample in samples)
        gapless = [sequence for sequence, _, _ in events] == list(range(1, len(events) + 1))
        return gapless and not unsent and len(events) >= cells.acknowledged[cell]


def posting(cells: Cells, opened: list[Connection]) -> Step:
    """Appends over HTTP, with a connection for each caller."""

    async def step(caller: int) -> None:
        cell = cells.next_cell()
        await opened[caller].append(cells.ids[cell], cells.take(cell).body)
        cells.acknowledged[cell] += 1

    return step
