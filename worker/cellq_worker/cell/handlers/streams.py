"""The next piece of a stream, with what a follower needs to tell that it continues the same history."""

from msgspec import Raw

from cellq_core.api.streams import ReadStream, StreamEvent, StreamPage
from cellq_core.positions import ms_of, position_at, rfc3339
from cellq_worker.cell import events
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState

STREAM_PAGE_BYTES = 200 * 2**10


def _deleted_position(cell: CellState) -> int:
    header = cell.header
    if cell.expired:
        return position_at(cell.ms + 1)
    if header.deleted_position:
        return header.deleted_position
    # Format 1 knows a deletion only as an erasure.
    if not header.incarnation or header.erased_position <= header.incarnation:
        return header.erased_position
    # The latest erasure is a redaction. If there was a deletion, it came before this cell was made.
    return header.incarnation if header.earlier_sequence else 0


def _describe_since(cell: CellState, since: int, lost_ms: int, page: StreamPage) -> None:
    # A fork has gaps in its sequences.
    rows = events.scan(cell, "id, created_at", last=since, descending=True, all_branches=True)
    if row := next(rows, None):
        page.since_id, created_at = row
        # The events of a fork or an import are older than their cell.
        page.since_follows_loss = page.after_loss and (
            ms_of(page.incarnation) >= lost_ms or created_at >= rfc3339(lost_ms)
        )


@reads(ReadStream, needs_cell=False, shows_thread=True)
def read_stream(cell: CellState, op: ReadStream) -> bytes:
    header = cell.header
    page = StreamPage(
        0,
        0,
        [],
        after_loss=op.lost_ms > 0,
        earlier_sequence=max(header.earlier_sequence, header.event_sequence if cell.expired else 0),
        deleted_position=_deleted_position(cell),
    )
    if not cell.exists:
        return encode(page)
    page.incarnation, page.event_sequence = header.incarnation, header.event_sequence
    since = header.event_sequence if op.since is None else op.since
    _describe_since(cell, since, op.lost_ms, page)
    if since < page.event_sequence:
        size_bytes = 0
        for row in events.scan(cell, first=since + 1, all_branches=True):
            data = events.render(cell.id, row)
            size_bytes += len(data) + len(row[3])
            if page.events and size_bytes > STREAM_PAGE_BYTES:
                break
            page.events.append(StreamEvent(row[0], row[3], Raw(data)))
    return encode(page)
