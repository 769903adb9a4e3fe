"""Cells as lines for people to read. Whoever prints a line escapes the control characters in it.

A user's text never starts a line, so it cannot pass for the heading of another event.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Raw

from cellq import Branch, CellInfo, Checkpoint, Event, InvalidRequest
from cellq_core.json import jsontext

_SPEAKERS = {"user_message": "user", "agent_message": "assistant", "system_message": "system"}
_INDENT = "    "


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def when(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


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


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        return "\n".join(str(part["text"]) if "text" in part else f"({part['type']})" for part in value)
    return "" if value is None else jsontext.dumps(value).decode()


def _read(event_type: str, payload: Any) -> tuple[str, list[str]] | None:
    """The heading and the paragraphs of an event in a shape that is known."""
    match event_type, payload:
        case "agent_message", {"tool_calls": [*calls]} if calls:
            named = [f"-> {c['function']['name']} {_text(c['function']['arguments'])}" for c in calls]
            return "assistant", [_text(payload.get("content")), *named]
        case _, {"content": content} if event_type in _SPEAKERS:
            return _SPEAKERS[event_type], [_text(content)]
        case "tool_call", {"tool": tool}:
            return "tool call", [f"-> {tool} {_text(payload.get('args'))}"]
        case "tool_result", {"output": output} | {"content": output}:
            return "tool error" if payload.get("ok") is False else "tool result", [_text(output)]
        case "compaction", {"summary": summary}:
            return "compaction", [_text(summary)]
        case "rewound", {"target_sequence": target}:
            return f"rewound to sequence {target}", []
    return None


def transcribe(event: Event) -> Iterator[str]:
    """An event whose payload is still JSON."""
    try:
        known = _read(event.event_type, jsontext.loads(bytes(event.payload)))
    except (KeyError, TypeError, InvalidRequest):
        known = None
    heading, paragraphs = known or (event.event_type, [compact(event.payload)])
    parent = event.parent_sequence or 0
    jump = f"  (after {parent})" if parent != event.sequence - 1 and event.event_type != "rewound" else ""
    yield f"[{event.sequence}] {when(event.created_at)}  {heading}{jump}"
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
