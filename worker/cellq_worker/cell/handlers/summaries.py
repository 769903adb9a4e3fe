"""A cell's summary: having one written when the cell closes, and telling its memory of each change.

`memory.summaries` keeps the memory. It is the cell's own text, so it goes when the cell does: a tombstone
still asks for that chore.
"""

from collections.abc import Iterator

from msgspec import UNSET
from msgspec.structs import replace

from cellq_core.api.memory.commands import NewMemory
from cellq_core.api.memory.names import UNKNOWN_CALLER, summary_id
from cellq_core.api.summaries import (
    SUMMARY_TYPE,
    FileSummary,
    ReadSummaryChange,
    ReadTranscript,
    Summarized,
    SummaryFiled,
    SummaryState,
    Transcript,
    TrashedSummary,
)
from cellq_core.positions import ms_of
from cellq_worker.cell import events
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.registry import Answer, chore, reads, writes
from cellq_worker.cell.state import CellState, Description, Header

# A transcript has to fit a small model. The start of a session says what it was for, and the end how it went.
_EVENT_BYTES = 2000
_START_CHARACTERS = 6000
_END_CHARACTERS = 18_000


@chore("summarize")
def summary_due_ms(cell: CellState) -> int | None:
    return ms_of(cell.header.summary_wanted) if cell.header.summary_wanted else None


@chore("file_summary")
def filing_due_ms(cell: CellState) -> int | None:
    return ms_of(cell.header.summary_changed) if cell.header.summary_changed else None


def _lines(
    cell: CellState, room: int, *, first: int = 1, descending: bool = False
) -> Iterator[tuple[int, str]]:
    columns = f"sequence, event_type, substr(payload, 1, {_EVENT_BYTES})"
    for sequence, event_type, payload in events.scan(cell, columns, first=first, descending=descending):
        line = f"{event_type}: {payload.decode(errors='ignore')}"
        if (room := room - len(line)) < 0:
            return
        yield sequence, line


@reads(ReadTranscript, needs_cell=False)
def read_transcript(cell: CellState, op: ReadTranscript) -> bytes:
    wanted = cell.header.summary_wanted if cell.exists else 0
    lines = []
    if wanted and (start := dict(_lines(cell, _START_CHARACTERS))):
        end = dict(_lines(cell, _END_CHARACTERS, first=max(start) + 1, descending=True))
        skips = end and next(_lines(cell, _END_CHARACTERS, first=max(start) + 1))[0] not in end
        lines = [*start.values(), *(["[events left out]"] if skips else []), *reversed(end.values())]
        lines.append(f"outcome: {cell.description.outcome}")
    return encode(Transcript(wanted, cell.header.erased_position, "\n".join(lines)))


@writes(Summarized, checks_first=True)
def summarized(cell: CellState, op: Summarized) -> Answer:
    header = cell.header
    if op.erased_position != header.erased_position:
        # This summary may tell what has been erased since it was asked for, and is now in the log.
        header.erased_position = header.position
    elif op.wanted and op.wanted == header.summary_wanted:
        header.summary_wanted = 0
        if op.summary is not None:
            if op.summary != cell.description.summary:
                header.summary_written = header.position
            cell.description = replace(cell.description, summary=op.summary)
            header.summary_changed, header.summary_generated = header.position, True
            cell.grow(0)
    return Answer(DONE)


def _written_ms(header: Header, about: Description) -> int:
    return ms_of(header.summary_written) or about.created_ms


@reads(ReadSummaryChange, needs_cell=False)
def read_summary_change(cell: CellState, op: ReadSummaryChange) -> bytes:
    header, about = cell.header, cell.description
    trashed = [
        TrashedSummary(
            _written_ms(each.header, each.description), each.deleted_ms, each.description.caller_id or None
        )
        for each in about.trash
        if each.description.summary
    ]
    state = SummaryState(
        position=header.summary_changed,
        as_of=header.position,
        summary=about.summary if about.summary and about.summary.strip() else None,
        caller_id=about.caller_id or None,
        written_ms=_written_ms(header, about),
        trashed=trashed,
        is_gone=not (header.incarnation or about.trash),
    )
    return encode(state)


@writes(SummaryFiled, checks_first=True)
def summary_filed(cell: CellState, op: SummaryFiled) -> Answer:
    if cell.header.summary_changed == op.position:
        cell.header.summary_changed = 0
    return Answer(DONE)


@writes(FileSummary, metered=True)
def file_summary(cell: CellState, op: FileSummary) -> Answer:
    memory_id, position, summary = summary_id(op.source), op.change.position, op.change.summary
    caller_id = UNKNOWN_CALLER if op.change.caller_id is UNSET else op.change.caller_id
    with store.writing(cell) as branch:
        filed = cell.run("SELECT position FROM summaries WHERE id = ?", (memory_id,)).get or 0
        if position < filed:
            # A late job has put an older text in the log, which a deletion may already have erased.
            cell.header.erased_position = cell.header.position
        elif position > filed:
            cell.run("REPLACE INTO summaries VALUES (?, ?)", (memory_id, position))
            if summary and summary.strip():
                branch.add(
                    NewMemory(memory_id, summary, SUMMARY_TYPE, session_id=op.source, caller_id=caller_id)
                )
            elif branch.find(memory_id):
                branch.delete(memory_id)
    return Answer(DONE)
