"""The next piece of a stream."""

from msgspec import Raw

from cellq_core.commands.streams import ReadStream
from cellq_core.shapes import StreamEvent, StreamPage
from cellq_worker.cell import events
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import Cell

STREAM_PAGE_BYTES = 200 * 2**10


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
