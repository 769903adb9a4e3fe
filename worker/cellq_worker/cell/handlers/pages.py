"""Reading events: a page of a branch, or the next piece of a stream."""

from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from msgspec import Raw

from cellq_core import limits
from cellq_core.commands.history import ReadEvents, ReadStream
from cellq_core.shapes import StreamEvent, StreamPage
from cellq_worker.cell import events
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import Cell, Header

STREAM_PAGE_BYTES = 200 * 2**10

_FILTERS = "(?4 IS NULL OR event_type = ?4) AND (?5 IS NULL OR turn_id = ?5)"


def _is_filtered(op: ReadEvents) -> bool:
    return op.event_type is not None or op.turn_id is not None


def _scanned(header: Header, op: ReadEvents) -> int:
    return header.event_sequence - op.since if _is_filtered(op) else 0


@reads(ReadEvents, scans=_scanned)
def read_events(cell: Cell, op: ReadEvents) -> Iterator[bytes]:
    rows = events.scan(
        cell,
        events.RENDERED,
        first=min(max(op.since, 0), cell.header.event_sequence) + 1,
        last=limits.INTEGER if op.before is None else op.before - 1,
        where=_FILTERS if _is_filtered(op) else "1",
        values=(cell.id, op.event_type, op.turn_id) if _is_filtered(op) else (cell.id,),
        descending=op.descending,
        all_branches=op.all_branches,
    )
    page = map(itemgetter(0), islice(rows, None if op.limit < 0 else op.limit))
    yield from joined(b'{"events":[', page, b'],"has_more":')
    yield b"true}" if next(rows, None) else b"false}"


@reads(ReadStream, needs_cell=False)
def read_stream(cell: Cell, op: ReadStream) -> bytes:
    if not cell.exists:
        return encode(StreamPage(0, 0, []))
    page = StreamPage(cell.header.incarnation, cell.header.event_sequence, [])
    if op.since is not None and op.since < page.event_sequence:
        size_bytes = 0
        for row in events.scan(cell, first=op.since + 1, all_branches=True):
            data = events.render(cell.id, row)
            size_bytes += len(data) + len(row[3])
            if page.events and size_bytes > STREAM_PAGE_BYTES:
                break
            page.events.append(StreamEvent(row[0], row[3], Raw(data)))
    return encode(page)
