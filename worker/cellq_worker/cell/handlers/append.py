"""Appending events. This is the hot path: it checks first and writes last, and never parses a payload.

Its receipt holds numbers only. A repeat is rendered from the stored events, or from the repeated command
if the cell has been deleted since.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from cellq_core.api.branches import Point
from cellq_core.api.events import Append, NewEvent
from cellq_core.errors import CellNotFound
from cellq_core.positions import ms_of, rfc3339
from cellq_worker.cell import costs, events, points, tree
from cellq_worker.cell.handlers import wakes
from cellq_worker.cell.handlers.lifecycle import bring_to_life, give_defaults
from cellq_worker.cell.registry import Answer, repeats, writes
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import keeping


class _Stamp(Struct, array_like=True, gc=False):
    """What the cell gave an event."""

    sequence: int
    id: str
    created_at: str
    parent_sequence: int | None


class _Memo(Struct, array_like=True, gc=False):
    batch: bool
    count: int
    # Before the new events: the cell's sequence, their parent, and how many ids the command had made.
    sequence: int
    parent: int
    ids_made: int
    # The events whose key was taken, by their index in the command.
    known: dict[int, _Stamp]


_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(_Memo).decode


def _body(batch: bool, rendered: list[bytes]) -> bytes:
    return b'{"events":[%b]}' % b",".join(rendered) if batch else b'{"event":%b}' % rendered[0]


@writes(Append, checks_first=True, metered=True)
def append(cell: CellState, op: Append) -> Answer:
    if op.parent_sequence is None or not cell.header.thread:
        return _append(cell, op)
    with cell.all_or_none():
        if op.if_locked:
            keeping.revise(cell)
        answer = _append(cell, op)
        keeping.follow_head(cell)
    return answer


def _append(cell: CellState, op: Append) -> Answer:
    cell.require_open()
    cell.require_sequence(op.expected_sequence)
    fresh: list[NewEvent] = []
    # The sequence of each event whose key was taken; and each key's sequence and length of payload.
    taken: dict[int, int] = {}
    keys: dict[str, tuple[int, int]] = {}
    size_bytes = 0
    cell.spend(costs.ROW_WRITTEN * len(op.events))
    for index, event in enumerate(op.events):
        if event.key is not None:
            if earlier := keys.get(event.key) or events.by_key(cell, event.key):
                taken[index] = earlier[0]
                cell.spend(earlier[1])
                continue
            keys[event.key] = cell.header.event_sequence + len(fresh) + 1, len(event.payload)
        fresh.append(event)
        size_bytes += events.size_of(event)
    cell.require_room(size_bytes)
    if op.wake:
        wakes.require_room(cell, op.wake)
    place = None if op.parent_sequence is None else tree.place_at(cell, op.parent_sequence)
    if place and op.if_locked and cell.header.thread:
        place = points.locate(cell, Point(place.sequence))
    if place and fresh and place != tree.head(cell):
        cell.require_no_rival(op.if_locked)

    header = cell.header
    if not header.incarnation:
        bring_to_life(cell)
    if op.defaults:
        give_defaults(cell, op.defaults)
    if place and fresh:
        tree.branch_from(cell, place)
    parent = place.sequence if place else header.event_sequence
    memo = _Memo(op.batch, len(op.events), header.event_sequence, parent, cell.ids_made, {})
    rendered = events.add(cell, fresh, parent, size_bytes) if fresh else []
    for index, sequence in taken.items():
        row = events.echo(cell, sequence)
        memo.known[index] = _Stamp(row[0], row[1], row[5], row[6])
        rendered.insert(index, events.render(cell.id, row))
    if op.if_locked and fresh:
        cell.preempt(op.if_locked)
    # After the events, whose ids are the first that the command makes.
    if op.wake:
        wakes.wake_now(cell, op.wake, op.keeps_cell)
    return Answer(_body(op.batch, rendered), "append", _pack(memo))


def _stamps(cell: CellState, position: int, memo: _Memo) -> Iterator[_Stamp]:
    added, parent = 0, memo.parent or None
    for index in range(memo.count):
        if index in memo.known:
            yield memo.known[index]
            continue
        added += 1
        (event_id,) = cell.ids_at(position, memo.ids_made + added, 1)
        yield _Stamp(memo.sequence + added, event_id, rfc3339(ms_of(position)), parent)
        parent = memo.sequence + added


@repeats("append")
def repeat_append(cell: CellState, op: Append | None, position: int, packed: bytes) -> bytes:
    memo = _unpack(packed)
    stamps = _stamps(cell, position, memo)
    cell.spend(costs.ROW_WRITTEN * memo.count)
    rows: list[Any] = []
    if cell.exists and cell.header.incarnation <= position:
        for index, stamp in enumerate(stamps):
            row = (events.echo if index in memo.known else events.by_sequence)(cell, stamp.sequence)
            cell.spend(len(row[4]))
            rows.append(row)
    elif op is not None:
        rows = [
            (
                s.sequence,
                s.id,
                event.turn_id,
                event.event_type,
                event.payload,
                s.created_at,
                s.parent_sequence,
            )
            for s, event in zip(stamps, op.events, strict=True)
        ]
    else:
        raise CellNotFound("The events were appended, and their cell has been deleted since.")
    return _body(memo.batch, [events.render(cell.id, row) for row in rows])
