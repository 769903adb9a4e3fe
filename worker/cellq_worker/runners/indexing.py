"""Making a segment of the index: from events as they were answered, from commands, or from a cell's file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

from cellq_core.api.events import Append, NewEvent
from cellq_core.api.records import Commit
from cellq_core.api.seeds import SeededWrite
from cellq_core.api.trash import Undelete
from cellq_core.positions import ms_of, rfc3339
from cellq_core.redis.wire import decode_envelope
from cellq_worker.cell import schema
from cellq_worker.cell.events import payload_in
from cellq_worker.cell.handling import Appended
from cellq_worker.runners.work import write_in
from cellq_worker.search.reach import Reach
from cellq_worker.search.words import fold, readings, text_of, type_word

# A file is read in parts of this size, and one more event.
PART_BYTES = 4 * 2**20


def _build(path: Path, cells: Mapping[str, tuple[Reach, Iterable[str]]]) -> None:
    from cellq_worker.search import segments

    segments.build(path, cells)


def _texts(events: Iterable[tuple[str, bytes]]) -> Iterator[str]:
    """Of events, each given as its type and its payload."""
    for event_type, payload in events:
        for reading in readings(text_of(event_type, payload)):
            yield f"{fold(reading)} {type_word(event_type)}"


def _rendered(events: list[Appended]) -> Iterator[str]:
    return _texts((event_type, payload_in(event)) for _, event_type, event in events)


def from_events(path: Path, cells: Mapping[str, tuple[Reach, list[Appended]]]) -> None:
    _build(path, {name: (reach, _rendered(events)) for name, (reach, events) in cells.items()})


def _appended(messages: list[bytes], count: int) -> list[NewEvent] | None:
    """The events that these commands ask for, if they are sure to be the `count` that the cell got."""
    writes = [write_in(decode_envelope(message)) for message in messages]
    ops = [op for write in writes for op in (write.ops if isinstance(write, Commit) else [write])]
    events = [event for op in ops if isinstance(op, Append) for event in op.events]
    has_others = any(isinstance(op, SeededWrite | Undelete) for op in ops)
    return events if len(events) == count and not has_others else None


def from_commands(path: Path, cells: Mapping[str, tuple[Reach, list[bytes], int]]) -> list[str]:
    """Returns the cells for which that was enough."""
    found = {
        name: (reach, _texts((event.event_type, event.payload) for event in events))
        for name, (reach, messages, count) in cells.items()
        if (events := _appended(messages, count)) is not None
    }
    _build(path, found)
    return list(found)


def from_file(path: Path, file: Path, name: str, start: Reach, goal: Reach) -> Reach | None:
    """Returns how far it came; or None if the event at `start` is not the one that the index has."""
    with closing(schema.open_reader(file)) as db:
        # After a loss of writes, their sequences are given out again, at a later time.
        made_at = db.execute("SELECT created_at FROM events WHERE sequence = ?", (start.sequence,)).get
        is_unchanged = start.position == goal.position
        if start.sequence and not is_unchanged and (made_at or "9") > rfc3339(ms_of(start.position)):
            return None
        events, room_bytes = [], PART_BYTES
        rows = db.execute(
            "SELECT sequence, event_type, payload FROM events WHERE sequence > ? AND sequence <= ?",
            (start.sequence, goal.sequence),
        )
        for sequence, event_type, payload in rows:
            events.append((str(event_type), payload))
            if (room_bytes := room_bytes - len(payload)) < 0:
                goal = goal._replace(sequence=sequence)
                break
    _build(path, {name: (goal, _texts(events))})
    return goal
