"""What clients saw during a run, and the checker that holds it against each cell's final history.

Every event's payload names the write that made it, so the final history says where each write landed. A
cell is a log, which makes linearizability cheap to check: whatever had been seen of it when a request
began is a floor, above which a write must land and which a read must reach.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple


class Event(NamedTuple):
    sequence: int
    id: str
    created_at: str
    key: str
    part: int


@dataclass
class Write:
    cell: str
    key: str
    parts: int
    started: float
    ended: float = 0
    expected_sequence: int | None = None
    # A conflict is the cell's own refusal. A write is turned away if no attempt can have reached the log.
    outcome: Literal["acknowledged", "conflict", "turned_away", "queued", "unknown"] = "unknown"
    events: list[Event] = field(default_factory=list)


@dataclass
class Read:
    """A read of a cell's newest events, oldest first."""

    cell: str
    started: float
    ended: float
    events: list[Event]


@dataclass
class History:
    writes: list[Write] = field(default_factory=list)
    # Writes that were sent again with their key, long after their result.
    repeats: list[Write] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    # What one follower of each of these cells got, over all its reconnections.
    streams: dict[str, list[Event]] = field(default_factory=dict)
    # Spans of time whose part of the log Redis lost. A write that was only queued in one may be gone.
    redis_losses: list[tuple[float, float]] = field(default_factory=list)
    # Responses that the API never allows here, such as a 500 or a 404.
    surprises: list[str] = field(default_factory=list)

    def may_be_lost(self, write):
        return any(write.started <= end and write.ended >= start for start, end in self.redis_losses)


class Violation(NamedTuple):
    kind: str
    detail: str


def check(history, final):
    """Every violation, given `final`: each cell's events, oldest first."""
    landed = defaultdict(list)
    for cell, events in final.items():
        for event in events:
            landed[cell, event.key].append(event)
    return [
        *(Violation("surprise", text) for text in history.surprises),
        *_check_cells(history, final, landed),
        *(found for write in history.writes for found in _check_write(history, write, landed)),
        *_check_repeats(history),
        *_check_conflicts(history, final),
        *_check_reads(history, final),
        *_check_order(history, landed),
        *_check_streams(history, final),
    ]


def _check_cells(history, final, landed):
    for cell, events in final.items():
        if [event.sequence for event in events] != list(range(1, len(events) + 1)):
            yield Violation("gap", f"the sequences of {cell} are not 1 to {len(events)}")
    for cell, key in landed.keys() - {(write.cell, write.key) for write in history.writes}:
        yield Violation("invented", f"nobody wrote {key} to {cell}")


def _check_write(history, write, landed):
    events = landed.get((write.cell, write.key), [])
    detail = f"{write} is in the end {events}"
    parts = [event.part for event in events]
    if not events:
        if write.outcome == "acknowledged" or (write.outcome == "queued" and not history.may_be_lost(write)):
            yield Violation("lost", detail)
    elif write.outcome in ("conflict", "turned_away"):
        yield Violation("refused but applied", detail)
    elif len(parts) > len(set(parts)):
        yield Violation("doubled", detail)
    elif parts != list(range(write.parts)) or events[-1].sequence - events[0].sequence != write.parts - 1:
        yield Violation("torn", detail)
    elif write.outcome == "acknowledged" and events != write.events:
        yield Violation("moved", detail)
    elif write.expected_sequence not in (None, events[0].sequence - 1):
        yield Violation("condition ignored", detail)


def _check_repeats(history):
    first = {write.key: write for write in history.writes}
    for repeat in history.repeats:
        write = first[repeat.key]
        if (repeat.outcome, repeat.events) != (write.outcome, write.events):
            yield Violation("repeat differs", f"{write} was answered again as {repeat}")


def _check_conflicts(history, final):
    """A writer expects a sequence that it has seen, so a conflict needs a later event from a write begun."""
    started = {write.key: write.started for write in history.writes}
    for write in history.writes:
        if write.outcome == "conflict":
            after = final[write.cell][write.expected_sequence : write.expected_sequence + 1]
            if not after or started.get(after[0].key, 0) > write.ended:
                yield Violation("groundless conflict", f"{write} came before {after}")


def _check_reads(history, final):
    for read in history.reads:
        if read.events and final[read.cell][read.events[0].sequence - 1 : _top(read.events)] != read.events:
            yield Violation("read undone", str(read))


def _check_order(history, landed):
    settled = [
        (write, landed[write.cell, write.key])
        for write in history.writes
        if (write.cell, write.key) in landed
    ]
    seen = defaultdict(lambda: [(float("-inf"), 0)])
    for write, events in settled:
        if write.outcome == "acknowledged" or (write.outcome == "queued" and not history.may_be_lost(write)):
            seen[write.cell].append((write.ended, _top(events[: write.parts])))
    for read in history.reads:
        seen[read.cell].append((read.ended, _top(read.events)))
    floors = {}
    for cell, sightings in seen.items():
        times, sequences = zip(*sorted(sightings), strict=True)
        floors[cell] = times, list(accumulate(sequences, max))

    def floor(request):
        times, highest = floors.get(request.cell, ([float("-inf")], [0]))
        return highest[bisect_left(times, request.started) - 1]

    for write, events in settled:
        if events[0].sequence <= floor(write):
            yield Violation("out of order", f"{write} landed at {events[0]} after {floor(write)} was seen")
    for read in history.reads:
        if _top(read.events) < floor(read):
            yield Violation("read went backwards", f"{read} began after {floor(read)} was seen")


def _check_streams(history, final):
    for cell, events in history.streams.items():
        if events != final[cell]:
            pairs = zip([*events, None], [*final[cell], None], strict=False)
            got, wanted = next(pair for pair in pairs if pair[0] != pair[1])
            yield Violation("stream differs", f"a follower of {cell} got {got} in place of {wanted}")


def _top(events):
    return events[-1].sequence if events else 0
