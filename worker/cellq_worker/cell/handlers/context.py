"""Context: the active branch as a list of chat messages that a model accepts.

It is planned backwards from the head. Going that way a result is met before its call, so a message's fate
is known on reaching it, and the walk stops at `max_messages` or at the compaction. The plan holds only
sequences; the messages are then rendered from it, oldest first.
"""

from array import array
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import groupby
from typing import Any, NamedTuple

from cellq_core import limits
from cellq_core.api.events import ReadContext
from cellq_core.json import jsontext
from cellq_worker.cell import chat, costs, events, paths, tree
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.payloads import fields_of
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState, Header


class _Step(NamedTuple):
    """A message, and the results that must directly follow it."""

    sequence: int
    # Its answered calls: indexes into an agent's `tool_calls`, or the sequences of `tool_call` events.
    calls: tuple[int, ...] = ()
    results: tuple[int, ...] = ()


def _paid(cell: CellState, rows: Iterable[Any]) -> Iterator[Any]:
    """Rows that end in a payload, which is about to be taken apart."""
    for row in rows:
        cell.spend(costs.ROW_READ + costs.of_json(row[-1]))
        yield row


def _compaction(cell: CellState) -> tuple[int, bytes | None]:
    """The first sequence to keep, and the summary that stands for what came before."""
    boundary = cell.header.compaction_boundary
    if boundary is None:
        return 1, None
    payload = events.by_sequence(cell, boundary, "payload")
    cell.spend(costs.of_json(payload))
    fields = fields_of(payload)
    summary = chat.content_of(fields.summary)
    if summary is None:
        return 1, None
    written = bytes(fields.keep_from)
    keep_from = jsontext.loads(written) if written.lstrip(b"-").isdigit() else None
    return max(1, min(keep_from, boundary)) if type(keep_from) is int else boundary, summary


def _steps_newest_first(cell: CellState, first: int) -> Iterator[_Step]:
    # Results that wait for their call, by its id. Of two for one call, the earlier is met last, and stays.
    waiting: dict[str | None, int] = {}
    where = events.of_types(*chat.EVENT_TYPES)
    rows = events.scan(cell, "sequence, event_type, payload", first=first, where=where, descending=True)
    for are_calls, group in groupby(_paid(cell, rows), lambda row: row[1] == chat.TOOL_CALL):
        if are_calls:
            pairs = [
                (sequence, waiting.pop(call_id))
                for sequence, event_type, payload in group
                for call_id in chat.call_ids(event_type, fields_of(payload))
                if call_id in waiting
            ]
            if pairs:
                yield _step(pairs[-1][0], pairs)
            continue
        for sequence, event_type, payload in group:
            if event_type == tree.SYSTEM_MESSAGE:
                continue
            fields = fields_of(payload)
            if event_type == chat.TOOL_RESULT:
                if (answered := chat.answered_id(fields)) is not None:
                    waiting[answered] = sequence
                continue
            calls = reversed(list(enumerate(chat.call_ids(event_type, fields))))
            pairs = [(index, waiting.pop(call_id)) for index, call_id in calls if call_id in waiting]
            if pairs:
                yield _step(sequence, pairs)
            elif chat.content_of(fields.content):
                yield _Step(sequence)


def _step(sequence: int, pairs: list[tuple[int, int]]) -> _Step:
    calls, results = zip(*pairs, strict=True)
    return _Step(sequence, tuple(sorted(calls)), tuple(sorted(results)))


def _plan(cell: CellState, first: int, max_messages: int | None) -> Iterator[_Step]:
    room = limits.INTEGER if max_messages is None else max_messages
    # A stack of machine integers: a plain message takes 16 bytes of it.
    stack = array("q")
    for step in _steps_newest_first(cell, first):
        # A call and its results are kept or cut together.
        room -= 1 + len(step.results)
        if room < 0:
            break
        stack.extend((*step.results[::-1], *step.calls[::-1], len(step.calls), step.sequence))
    while stack:
        sequence, count = stack.pop(), stack.pop()
        numbers = tuple(stack.pop() for _ in range(2 * count))
        yield _Step(sequence, numbers[:count], numbers[count:])


def _render(cell: CellState, step: _Step) -> Iterator[bytes]:
    event_type, payload = events.by_sequence(cell, step.sequence, "event_type, payload")
    if event_type == tree.SYSTEM_MESSAGE:
        cell.spend(costs.ROW_READ + costs.of_json(payload))
    if event_type == chat.TOOL_CALL:
        calls = b",".join(chat.call(events.by_sequence(cell, sequence, "payload")) for sequence in step.calls)
        yield b'{"role":"assistant","content":null,"tool_calls":[%b]}' % calls
    elif event_type != tree.SYSTEM_MESSAGE or chat.content_of(fields_of(payload).content):
        yield chat.message(event_type, payload, step.calls)
    for sequence in step.results:
        yield chat.result(events.by_sequence(cell, sequence, "payload"))


def _system_steps(cell: CellState, first: int, last: int) -> Iterator[_Step]:
    return map(_Step, paths.landmarks(cell, tree.SYSTEM_MESSAGE, first, last))


def _messages(cell: CellState, max_messages: int | None) -> Iterator[bytes]:
    first, summary = _compaction(cell)
    for step in _system_steps(cell, 1, first - 1):
        yield from _render(cell, step)
    if summary:
        yield b'{"role":"system","content":%b}' % summary
    for step in merge(_system_steps(cell, first, limits.INTEGER), _plan(cell, first, max_messages)):
        yield from _render(cell, step)


def _scanned(header: Header, op: ReadContext) -> int:
    return header.event_sequence - (header.compaction_boundary or 0)


@reads(ReadContext, scans=_scanned)
def read_context(cell: CellState, op: ReadContext) -> Iterator[bytes]:
    return joined(b'{"messages":[', _messages(cell, op.max_messages), b"]}")
