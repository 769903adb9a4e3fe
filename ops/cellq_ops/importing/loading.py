"""Loads transcripts into cells, so that loading them again adds nothing.

What is already there is found by reading it, and not by an idempotency key, which lasts only a day. A cell
whose first events are the transcript's first messages gets the rest. Any other cell is left alone.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from cellq import (
    AsyncCell,
    AsyncClient,
    CellExists,
    CellInfo,
    CellNotFound,
    Conflict,
    Event,
    NewEvent,
    SequenceConflict,
)
from cellq_core.json import jsontext
from cellq_ops.importing.transcripts import Transcript

_AT_ONCE = 32
_BYTES_AT_ONCE = 32 * 2**20
_BATCH_EVENTS = 2000
_BATCH_BYTES = 4 * 2**20
_REDACTED = jsontext.canonical(b'{"redacted":true}')


@dataclass
class Report:
    cells: int = 0
    events: int = 0
    # Cells that already held all that the file has for them.
    unchanged: int = 0
    # Every cell that now holds its part of the file, changed or not. Both lists are in the file's order.
    ids: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    # What is stored, and would not be in a context: calls with no result, and results with no call.
    calls_left_out: int = 0
    results_left_out: int = 0


def _batches(transcript: Transcript, start: int, end: int | None = None) -> Iterator[list[NewEvent]]:
    """Only the first event of a batch can start a branch."""
    batch: list[NewEvent] = []
    size_bytes = 0
    for sequence, event in enumerate(transcript.events[start:end], start + 1):
        is_full = len(batch) == _BATCH_EVENTS or size_bytes + len(event.payload) > _BATCH_BYTES
        if batch and (is_full or sequence in transcript.parents):
            yield batch
            batch, size_bytes = [], 0
        batch.append(event)
        size_bytes += len(event.payload)
    if batch:
        yield batch


def _holds(stored: Event, sequence: int, parent: int, wanted: NewEvent) -> bool:
    if (stored.sequence, stored.parent_sequence or 0) != (sequence, parent):
        return False
    # A message that was redacted must not come back, and does not make this another conversation.
    payloads = _REDACTED, jsontext.canonical(bytes(wanted.payload))
    return stored.event_type == wanted.event_type and jsontext.canonical(bytes(stored.payload)) in payloads


async def _compare(cell: AsyncCell, info: CellInfo, transcript: Transcript) -> None:
    """Raise `CellExists` unless the cell and the transcript agree as far as both go."""
    if info.kind != "session":
        raise CellExists(f"It is of kind {info.kind!r}, and no session.")
    sequence = 0
    for batch in _batches(transcript, 0, info.event_sequence):
        stored = iter(await cell.events(since=sequence, limit=len(batch), branch="all", raw=True))
        for wanted in batch:
            sequence += 1
            parent = transcript.parents.get(sequence, sequence - 1)
            if (event := next(stored, None)) is None or not _holds(event, sequence, parent, wanted):
                raise CellExists(f"It holds another conversation, which differs at message {sequence}.")


async def _load(client: AsyncClient, transcript: Transcript, report: Report) -> None:
    cell, changed = client.cell(transcript.id), False
    while True:
        try:
            info = await cell.info(raw=True)
        except CellNotFound:
            held = 0
            if transcript.metadata is not None or not transcript.events:
                try:
                    await client.create(cell.id, name=transcript.name, metadata=transcript.metadata)
                except CellExists:
                    continue
                changed = True
        else:
            await _compare(cell, info, transcript)
            held = info.event_sequence
        # If somebody else writes meanwhile, as a second import would, the cell is compared again.
        with suppress(SequenceConflict):
            for batch in _batches(transcript, held):
                await cell.append_batch(
                    batch, expected_sequence=held, parent_sequence=transcript.parents.get(held + 1)
                )
                held, changed = held + len(batch), True
                report.events += len(batch)
            break
    report.cells += changed
    report.unchanged += not changed


async def load(
    client: AsyncClient, transcripts: Iterable[Transcript], on_loaded: Callable[[], object]
) -> Report:
    """Load many at once, and those with one id in the file's order. A conflict does not stop the others."""
    report = Report()
    running: dict[asyncio.Task[None], tuple[str, int]] = {}
    ids: dict[int, str] = {}
    conflicts: dict[int, str] = {}

    async def load_one(number: int, transcript: Transcript) -> None:
        try:
            await _load(client, transcript, report)
            ids[number] = transcript.id
        except Conflict as error:
            conflicts[number] = f"{transcript.place} was not imported into {transcript.id!r}. {error}"
        on_loaded()

    async def finish_one() -> None:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
            del running[task]

    def must_wait(cell_id: str) -> bool:
        busy, sizes = zip(*running.values(), strict=True)
        return cell_id in busy or len(busy) >= _AT_ONCE or sum(sizes) >= _BYTES_AT_ONCE

    try:
        for number, transcript in enumerate(transcripts):
            while running and must_wait(transcript.id):
                await finish_one()
            size_bytes = sum(len(event.payload) for event in transcript.events)
            running[asyncio.create_task(load_one(number, transcript))] = transcript.id, size_bytes
        while running:
            await finish_one()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    report.ids, report.conflicts = ([each[n] for n in sorted(each)] for each in (ids, conflicts))
    return report
