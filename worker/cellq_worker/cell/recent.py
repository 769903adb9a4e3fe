"""A page of the newest events with no file, from the commands that appended them.

An agent reads its last events every few writes, and opening the file would cost more than all those writes.
A *plain* append added each of its events at the head, so the outline and the command say what they were.
"""

from collections.abc import Iterable

from cellq_core.api.events import Append, ReadEvents
from cellq_core.positions import ms_of, rfc3339
from cellq_worker.cell import costs, events
from cellq_worker.cell.outline import Outline

_MOST_EVENTS = 200
_MOST_BYTES = 256 * 2**10


def read_recent(
    outline: Outline, op: ReadEvents, now_ms: int, appends: Iterable[tuple[int, Append]]
) -> bytes:
    """`appends` are the cell's last commands, as far back as they were plain, from the newest.

    Raises `Costly` if the file has to answer.
    """
    cell = outline.cell(now_ms)
    sequence = cell.header.event_sequence
    after_since = max(sequence - max(op.since, 0), 0)
    shown = after_since if op.limit < 0 else min(after_since, op.limit)
    wanted = shown if op.descending else after_since
    if not cell.exists or wanted > _MOST_EVENTS or (op.before, op.event_type, op.turn_id) != (None,) * 3:
        raise costs.Costly
    if op.as_turns or op.shown_types is not None or cell.awaits_adoption:
        raise costs.Costly
    page: list[bytes] = []
    waiting, room_bytes = iter(appends), _MOST_BYTES
    while len(page) < wanted:
        position, append = next(waiting, (0, None))
        if append is None or room_bytes < 0:
            raise costs.Costly
        added = append.events[-(wanted - len(page)) :]
        # The command that made the cell gave its first id to the branch.
        ordinal = 1 + (position == cell.header.incarnation) + len(append.events) - len(added)
        ids, created_at = cell.ids_at(position, ordinal, len(added)), rfc3339(ms_of(position))
        for event, event_id in zip(reversed(added), reversed(ids), strict=True):
            row = sequence, event_id, event.turn_id, event.event_type, event.payload, created_at
            page.append(events.render(cell.id, (*row, sequence - 1 or None)))
            sequence, room_bytes = sequence - 1, room_bytes - len(page[-1])
    body = b",".join(page if op.descending else page[::-1][:shown])
    return b'{"events":[%b%b' % (body, events.page_end(cell, after_since > shown, op.with_caller))
