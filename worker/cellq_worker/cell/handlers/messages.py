"""Messages: what the user, the agent and the system said, in the form that a chat shows."""

from collections.abc import Iterator

from cellq_core import transcript
from cellq_core.api.events import ReadMessages
from cellq_core.json.values import Value, fields, string
from cellq_core.transcript.dialects import adk
from cellq_core.transcript.reading import MESSAGE_ROLES
from cellq_core.transcript.turn import text_of
from cellq_worker.cell import costs, spoken
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState


def messages(cell: CellState, shown_types: list[str] | None = None) -> Iterator[bytes]:
    columns = "sequence, id, event_type, created_at, payload"
    rows = spoken.Spoken(cell, shown_types).scan(columns, spoken.MESSAGES)
    for _, sequence, event_id, event_type, created_at, payload in rows:
        cell.spend(costs.ROW_READ + len(payload))
        given, role = Value(payload.strip()), MESSAGE_ROLES.get(event_type)
        content = given["content"].source if role and not adk.is_event(given) else b""
        if not content:
            cell.spend(costs.of_turn(payload))
            turn = transcript.read(event_type, payload)
            role = role or (turn.role if turn.role in ("user", "assistant") and turn.content else None)
            steps = [step for step in turn.steps if step.role == role] if turn.steps else [turn]
            content = string(text_of(part for step in steps for part in step.content))
        if role:
            yield fields(
                id=event_id,
                role=role,
                content=content,
                created_at=created_at,
                sequence=b"%d" % sequence,
                name=given["name"].text,
                tool_call_id=given["tool_call_id"].text,
            )


@reads(ReadMessages, scans=lambda header, op: header.event_sequence, shows_thread=True)
def read_messages(cell: CellState, op: ReadMessages) -> Iterator[bytes]:
    return joined(b'{"messages":[', messages(cell, op.shown_types), b"]}")
