"""The append call, which a cell makes for its caller and the outbox for what was enqueued."""

from typing import Any

from msgspec import Raw

from cellq.calls import Call, Request, body, cell_path
from cellq.models import Event, field_reader
from cellq_core.commands.history import Append, NewEvent

_EVENT = field_reader("event", Event)
_EVENTS = field_reader("events", list[Event])


def _fields(event: NewEvent) -> dict[str, object]:
    return {
        "event_type": event.event_type,
        "payload": Raw(event.payload),
        "turn_id": event.turn_id,
        "key": event.key,
    }


def append_call(cell: str, command: Append, key: str) -> Call[Any]:
    """Gives a list of events for a batch, else the one event."""

    def http() -> Request:
        guards = {"expected_sequence": command.expected_sequence, "parent_sequence": command.parent_sequence}
        if not command.batch:
            return Request("POST", cell_path(cell, "/events"), body(**_fields(command.events[0]), **guards))
        events = [Raw(body(**_fields(event))) for event in command.events]
        return Request("POST", cell_path(cell, "/events/batch"), body(events=events, **guards))

    return Call(cell, command, http, _EVENTS if command.batch else _EVENT, key)
