"""Reading a page of events, as they are or as turns."""

from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from cellq_core import limits, transcript
from cellq_core.api.events import ReadEvents
from cellq_worker.cell import costs, events
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState, Header

_FILTERS = "(?4 IS NULL OR event_type = ?4) AND (?5 IS NULL OR turn_id = ?5)"


def _is_filtered(op: ReadEvents) -> bool:
    return op.event_type is not None or op.turn_id is not None


def _scanned(header: Header, op: ReadEvents) -> int:
    return header.event_sequence - op.since if _is_filtered(op) or op.shown_types is not None else 0


def _turn(cell: CellState, sequence: int, event_id: str, event_type: str, payload: bytes) -> bytes:
    cell.spend(costs.of_turn(payload))
    return transcript.read(event_type, payload).as_json(sequence, event_id)


@reads(ReadEvents, scans=_scanned, shows_thread=True)
def read_events(cell: CellState, op: ReadEvents) -> Iterator[bytes]:
    rows = events.scan(
        cell,
        # The cell's id is bound either way.
        "sequence, id, event_type, payload, ?3" if op.as_turns else events.RENDERED,
        first=min(max(op.since, 0), cell.header.event_sequence) + 1,
        last=limits.INTEGER if op.before is None else op.before - 1,
        where=events.only_shown(_FILTERS if _is_filtered(op) else "1", op.shown_types),
        values=(cell.id, op.event_type, op.turn_id) if _is_filtered(op) else (cell.id,),
        descending=op.descending,
        all_branches=op.all_branches,
    )
    page = islice(rows, None if op.limit < 0 else op.limit)
    if op.as_turns:
        yield from joined(b'{"turns":[', (_turn(cell, *row[:4]) for row in page), b"")
    else:
        yield from joined(b'{"events":[', map(itemgetter(0), page), b"")
    yield events.page_end(cell, next(rows, None) is not None, op.with_caller)
