"""Context: the conversation as messages that a model accepts.

It is planned backwards from the head, as far as `max_messages` or the compaction. The plan holds only
numbers; the messages are then written from it, oldest first.
"""

from collections.abc import Iterator
from heapq import merge

from cellq_core import limits, transcript
from cellq_core.api.events import ReadContext
from cellq_core.json import jsontext
from cellq_core.json.values import Value
from cellq_core.transcript import Turn, anthropic, openai, pairing
from cellq_core.transcript.pairing import Exchange, Numbered, Step
from cellq_worker.cell import costs, events, spoken, tree
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.registry import reads
from cellq_worker.cell.spoken import Spoken
from cellq_worker.cell.state import CellState, Header

# The payloads whose turns are kept from planning to writing. The rest are read twice.
_KEPT_BYTES = 2**20


class _Context:
    def __init__(self, cell: CellState, shown_types: list[str] | None) -> None:
        self._cell, self._spoken = cell, Spoken(cell, shown_types)
        self._kept: dict[int, Turn] = {}
        self._room_bytes = _KEPT_BYTES

    def exchanges(self, max_messages: int | None) -> Iterator[Exchange]:
        first, summary = self._compaction()
        yield from map(self._exchange, self._system_steps(1, first - 1))
        if summary:
            yield Exchange(Turn("system", list(summary.content)), [])
        steps = self._system_steps(first, limits.INTEGER), reversed(self._plan(first, max_messages))
        yield from map(self._exchange, merge(*steps, key=lambda step: step.numbers[0]))

    def _read(self, event_type: str, payload: bytes) -> Turn:
        self._cell.spend(costs.of_turn(payload))
        return transcript.read(event_type, payload)

    def _compaction(self) -> tuple[int, Turn | None]:
        """The first sequence to keep, and the summary that stands for what came before."""
        boundary = self._cell.header.compaction_boundary
        if boundary is None or self._spoken.is_thread or not self._spoken.shows(tree.COMPACTION):
            return 1, None
        payload = events.by_sequence(self._cell, boundary, "payload")
        if (summary := self._read(tree.COMPACTION, payload)).role != "summary":
            return 1, None
        written = Value(payload.strip())["keep_from"].source
        keep_from = jsontext.loads(written) if written.lstrip(b"-").isdigit() else None
        return max(1, min(keep_from, boundary)) if type(keep_from) is int else boundary, summary

    def _newest_first(self, first: int) -> Iterator[Numbered]:
        for number, event_type, payload in self._spoken.scan("event_type, payload", spoken.ALL, first, True):
            turn = self._read(event_type, payload)
            if self._room_bytes > len(payload):
                self._kept[number] = turn
                self._room_bytes -= len(payload)
            yield number, turn

    def _plan(self, first: int, max_messages: int | None) -> list[Step]:
        room, steps = limits.INTEGER if max_messages is None else max_messages, []
        for step in pairing.plan(self._newest_first(first)):
            # A call and its results are kept or cut together.
            if (room := room - 1 - len(step.pairs)) < 0:
                break
            steps.append(step)
        return steps

    def _load(self, number: int) -> Turn:
        return self._kept.get(number) or self._read(*self._spoken.get(number, "event_type, payload"))

    def _system_steps(self, first: int, last: int) -> Iterator[Step]:
        return (
            Step([number])
            for number in self._spoken.system_messages(first, last)
            if self._load(number).content
        )

    def _exchange(self, step: Step) -> Exchange:
        return pairing.exchange(step, self._load)


def _scanned(header: Header, op: ReadContext) -> int:
    # A compaction that is not shown stands for nothing.
    boundary = header.compaction_boundary if op.shown_types is None else None
    return header.event_sequence - (boundary or 0)


@reads(ReadContext, scans=_scanned, shows_thread=True)
def read_context(cell: CellState, op: ReadContext) -> Iterator[bytes]:
    exchanges = _Context(cell, op.shown_types).exchanges(op.max_messages)
    if op.format == "openai":
        yield from joined(b'{"messages":[', openai.messages(exchanges), b"]}")
        return
    request = anthropic.Request()
    yield from joined(b'{"messages":[', request.messages(exchanges), b"]")
    yield b',"system":%b}' % request.system()
