"""Cells as lines for people to read. Whoever prints a line escapes the control characters in it.

A user's text never starts a line, so it cannot pass for the heading of another event.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import Raw

from cellq import Branch, CellInfo, Checkpoint, Event, Holder, ListedWake
from cellq_core import transcript
from cellq_core.json.values import Value
from cellq_core.transcript.reading import ADK_EVENT, ENTRY, ITEM
from cellq_core.transcript.turn import Call, Reasoning, Result, Turn, Unread
from cellq_ops.importing.sessions import CODEX
from cellq_ops.message_times import time_in

_INDENT = "    "


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def when(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S}{'Z' if time.tzinfo else ''}"


def compact(value: Raw) -> str:
    """JSON as it was sent, on one line."""
    return re.sub(r"[\t\r\n]+ *", "", bytes(value).decode())


def describe(cell: CellInfo) -> Iterator[str]:
    origin = cell.forked_from
    fields = {
        "id": cell.id,
        "name": cell.name if cell.name != cell.id else None,
        "kind": cell.kind,
        "caller": cell.caller_id,
        "outcome": cell.outcome,
        "summary": cell.summary,
        "created": when(cell.created_at),
        "ended": cell.ended_at and when(cell.ended_at),
        "expires": cell.expires_at and when(cell.expires_at),
        "forked": origin and f"from {origin.cell_id} at sequence {origin.sequence}",
        "metadata": None if compact(cell.metadata) == "{}" else compact(cell.metadata),
    }
    return (f"{name:<9}{value}" for name, value in fields.items() if value)


def _paragraphs(turn: Turn) -> Iterator[str]:
    for part in turn.parts:
        match part:
            case Call():
                yield f"-> {part.name} {part.arguments}"
            case Result():
                # A result among other things has no heading of its own.
                yield part.text if len(turn.parts) == 1 else f"<- {'failed: ' * part.failed}{part.text}"
            case Reasoning():
                yield f"(reasoning) {part.text or 'hidden'}"
            case Unread():
                yield compact(Raw(part.source.source))
            case _:
                yield part.text


def _heading(event: Event, turn: Turn) -> str:
    if turn.role == "tool":
        return "tool error" if all(result.failed for result in turn.of(Result)) else "tool result"
    if turn.role == "assistant" and turn.parts and len(turn.of(Call)) == len(turn.parts):
        return "tool call"
    return turn.role if turn.role in ("system", "user", "assistant") else event.event_type


def describe_duty(holder: Holder | None, wakes: list[ListedWake]) -> Iterator[str]:
    if holder:
        yield f"Locked by {holder.holder or 'an unnamed holder'} until {when(holder.expires_at)}"
    for wake in wakes:
        yield f"Wake-up in {wake.queue} at {when(wake.at)}: {wake.state}"


def transcribe(event: Event) -> Iterator[str]:
    """An event whose payload is still JSON."""
    turn = transcript.read(event.event_type, bytes(event.payload))
    heading, paragraphs = (
        _heading(event, turn),
        ["(redacted)"] if turn.role == "redacted" else _paragraphs(turn),
    )
    parent = event.parent_sequence or 0
    jump = f"  (after {parent})" if parent != event.sequence - 1 and event.event_type != "rewound" else ""
    # A time in an event of the caller's own could be that of anything.
    is_known = turn.role != "other" or event.event_type.startswith((ENTRY, CODEX, ADK_EVENT, ITEM))
    written = time_in(Value(bytes(event.payload).strip())) if is_known else None
    yield f"[{event.sequence}] {when(written or event.created_at)}  {heading}{jump}"
    for paragraph in filter(None, paragraphs):
        for line in re.split(r"\r?\n", paragraph):
            yield (_INDENT + line.expandtabs(4)).rstrip(" ")


def tree(
    parents: Mapping[int, int], branches: Sequence[Branch], checkpoints: Sequence[Checkpoint]
) -> Iterator[str]:
    """A line to each run of events. The largest branch goes straight down, which keeps the tree narrow."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    sizes = dict.fromkeys([0, *parents], 1)
    for sequence in sorted(parents, reverse=True):
        children[parents[sequence]].append(sequence)
        sizes[parents[sequence]] += sizes[sequence]
    marks: defaultdict[int, list[str]] = defaultdict(list)
    for checkpoint in checkpoints:
        marks[checkpoint.sequence].append(f'checkpoint "{checkpoint.label}" {checkpoint.id}')
    for branch in branches:
        marks[branch.head_sequence].append(f"branch {branch.id}{' (active)' if branch.active else ''}")

    # Each is the first event of a run, what leads its own line, and what leads the lines below it.
    pending = [(0 if len(children[0]) != 1 or marks[0] else children[0][0], "", "")]
    while pending:
        first, lead, indent = pending.pop()
        last, length = first, 1
        while last and len(children[last]) == 1 and not marks[last]:
            last, length = children[last][0], length + 1
        run = f"{first}..{last} ({length} events)" if length > 1 else str(first or "start")
        yield f"{lead}* {run}  {', '.join(marks[last])}".rstrip()
        if children[last]:
            straight = max(children[last], key=sizes.__getitem__)
            pending.append((straight, indent, indent))
            sides = [child for child in children[last] if child != straight]
            pending += [(child, f"{indent}|\\_ ", f"{indent}|   ") for child in sides]
