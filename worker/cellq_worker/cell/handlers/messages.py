"""Messages: the active branch's user, agent and system events, in the form that a chat shows."""

from collections.abc import Iterator

from msgspec import Raw

from cellq_core.api.events import ReadMessages
from cellq_core.api.shapes import Message
from cellq_worker.cell import events
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.payloads import ROLES, fields_of, text_of
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState

_NO_CONTENT = Raw(b'""')


def messages(cell: CellState) -> Iterator[bytes]:
    rows = events.scan(cell, "id, event_type, created_at, payload", where=events.of_types(*ROLES))
    for event_id, event_type, created_at, payload in rows:
        cell.spend(len(payload))
        fields = fields_of(payload)
        content, name, call_id = (
            fields.content or _NO_CONTENT,
            text_of(fields.name),
            text_of(fields.tool_call_id),
        )
        yield encode(Message(event_id, ROLES[event_type], content, created_at, name, call_id))


@reads(ReadMessages, scans=lambda header, op: header.event_sequence)
def read_messages(cell: CellState, op: ReadMessages) -> Iterator[bytes]:
    return joined(b'{"messages":[', messages(cell), b"]}")
