"""Context: the conversation as messages that a model accepts.

It is planned backwards from the head, as far as `max_messages` or the compaction. The plan holds only
places; the messages are then written from it, oldest first.
"""

from collections.abc import Iterator
from heapq import merge
from itertools import islice

from cellq_core import limits, transcript
from cellq_core.api.events import ReadContext
from cellq_core.json import jsontext
from cellq_core.json.values import Value
from cellq_core.transcript import (
    Turn,
    anthropic,
    anthropic_blocks,
    cache_marks,
    codex,
    openai,
    pairing,
    repairs,
)
from cellq_core.transcript.branches import Numbered
from cellq_core.transcript.pairing import Exchange, Place, Placed, Step
from cellq_core.transcript.turn import Native, Text
from cellq_worker.cell import costs, events, spoken, tree
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.registry import reads
from cellq_worker.cell.spoken import Spoken
from cellq_worker.cell.staleness import Staleness
from cellq_worker.cell.state import CellState, Header

# The payloads whose turns are kept from planning to writing. The rest are read twice.
_KEPT_BYTES = 2**20


class _Context:
    def __init__(self, cell: CellState, op: ReadContext) -> None:
        self._cell, self._spoken = cell, Spoken(cell, op.shown_types)
        self._shown_types = op.shown_types
        self._staleness = Staleness(cell, self._spoken)
        self._kept: dict[int, Turn] = {}
        self._room_bytes = _KEPT_BYTES
        # At least as many as the events that were read have.
        self.cache_marks = 0
        # The newest that were met, and the number of the first event since which they have been the same.
        self._instructions: str | None = None
        self._instructed_at, self._instructions_changed = 0, False
        self._may_have_instructions = False
        # For each message that has Anthropic's compaction blocks, whether each is signed.
        self._compaction_blocks: dict[Place, list[bool]] = {}
        self._system_places: set[Place] = set()
        # What Codex puts in place of all before its compaction, newest first. The numbers are negative.
        self._replacement: dict[int, Turn] | None = None

        self._first, self._summary = self._compaction()
        messages = self._messages()
        self._steps, is_cut = self._plan(messages, op)
        # The newest instructions hold even if their request is cut. Each run's first request has them.
        while self._may_have_instructions and self._instructions is None and next(messages, None):
            pass
        if self._instructions or self._instructions_changed:
            self._staleness.changed_at(self._staleness.sequence(self._instructed_at))
        if is_cut or op.shown_types is not None:
            self._staleness.changed_at(limits.INTEGER)
        self._system_steps = self._find_system_steps(is_cut)

    def system(self) -> Iterator[Turn]:
        return (each.turn for each in self._with_system_messages([]))

    def conversation(self) -> Iterator[Exchange]:
        """Without the system messages."""
        for step, is_stale in self._staleness.judged(self._steps[::-1], self._load):
            yield pairing.exchange(step, self._load, is_stale)

    def exchanges(self) -> Iterator[Exchange]:
        return self._with_system_messages(self._steps[::-1])

    def _with_system_messages(self, steps: list[Step]) -> Iterator[Exchange]:
        earlier = [step for step in self._system_steps if 0 < step.places[0][0] < self._first]
        yield from (pairing.exchange(step, self._load) for step in earlier)
        if self._summary:
            yield Exchange(Turn("system", list(self._summary.content)), [])
        instructions = self._instructions
        opening = self._steps[-1].places[0] if self._steps else (limits.INTEGER, 0)
        judged = (
            ((step, False) for step in self._system_steps[len(earlier) :]),
            self._staleness.judged(steps, self._load),
        )
        for step, is_stale in merge(*judged, key=lambda each: each[0].places[0]):
            if instructions and step.places[0] >= opening:
                yield Exchange(Turn("system", [Text(instructions)]), [])
                instructions = ""
            yield pairing.exchange(step, self._load, is_stale)
        if instructions:
            yield Exchange(Turn("system", [Text(instructions)]), [])

    def _read(self, event_type: str, payload: bytes) -> Turn:
        self._cell.spend(costs.of_turn(payload))
        return transcript.read(event_type, payload)

    def _keep(self, number: int, event_type: str, payload: bytes) -> Turn:
        turn = self._read(event_type, payload)
        if self._room_bytes > len(payload):
            self._kept[number] = turn
            self._room_bytes -= len(payload)
        self.cache_marks += payload.count(b'"cache_control"')
        self._may_have_instructions = self._may_have_instructions or b'"part_kind"' in payload
        if turn.role == "redacted":
            self._staleness.redacted(number)
        return turn

    def _event(self, number: int) -> Turn:
        return self._kept.get(number) or self._read(*self._spoken.get(number, "event_type, payload"))

    def _load(self, place: Place) -> Turn:
        return pairing.message_at(self._event(place[0]), place[1])

    def _compaction(self) -> tuple[int, Turn | None]:
        """The first sequence to keep, and the summary that stands for what came before."""
        boundary = self._cell.header.compaction_boundary
        if boundary is None or self._spoken.is_thread or not self._spoken.shows(tree.COMPACTION):
            return 1, None
        self._staleness.changed_at(boundary)
        payload = events.by_sequence(self._cell, boundary, "payload")
        summary = self._keep(boundary, tree.COMPACTION, payload)
        if (history := codex.history_at(Value(payload.strip()), self._prompts_before(boundary))) is not None:
            self._replacement = {-number: turn for number, turn in enumerate(reversed(history), 1)}
            self._kept |= self._replacement
            return boundary, None
        if summary.role != "summary":
            return 1, None
        written = Value(payload.strip())["keep_from"].source
        keep_from = jsontext.loads(written) if written.lstrip(b"-").isdigit() else None
        return max(1, min(keep_from, boundary)) if type(keep_from) is int else boundary, summary

    def _prompts_before(self, sequence: int) -> Iterator[bytes]:
        where = events.only_shown(events.of_types("user_message"), self._shown_types)
        for (payload,) in events.scan(self._cell, "payload", last=sequence, where=where, descending=True):
            self._cell.spend(costs.of_turn(payload))
            yield payload

    def _events(self) -> Iterator[Numbered]:
        rows = self._spoken.scan("event_type, payload", spoken.ALL, self._first, descending=True)
        for number, event_type, payload in rows:
            yield number, self._keep(number, event_type, payload)
        yield from (self._replacement or {}).items()

    def _messages(self) -> Iterator[Placed]:
        for place, turn in pairing.messages(self._events(), self._event):
            if turn.role == "system" and turn.content:
                self._system_places.add(place)
            if turn.instructions is not None:
                self._note_instructions(turn.instructions, place[0])
            if Native in map(type, turn.parts) and (found := anthropic_blocks.compactions(turn)):
                self._compaction_blocks[place] = [is_signed for _, is_signed in found]
            yield place, turn

    def _note_instructions(self, text: str, number: int) -> None:
        if self._instructions_changed:
            return
        if self._instructions in (None, text):
            self._instructions, self._instructed_at = text, number
        else:
            self._instructions_changed = True

    def _plan(self, messages: Iterator[Placed], op: ReadContext) -> tuple[list[Step], bool]:
        """The steps, newest first, and whether `max_messages` has left any out."""
        room = limits.INTEGER if op.max_messages is None else op.max_messages
        steps: list[Step] = []
        # Anthropic takes one compaction block, and a signed one only at the start. This many steps reach it.
        to_the_block = 0
        for step in pairing.plan(messages):
            found = self._compaction_blocks if op.format == "anthropic" else {}
            blocks = [each for place in step.places for each in found.get(place, ())] if found else []
            if blocks and to_the_block:
                return steps[:to_the_block], False
            # A call and its results are kept or cut together.
            if (room := room - step.size) < 0:
                return steps, True
            steps.append(step)
            if blocks:
                to_the_block = len(steps)
                if len(blocks) > 1 or blocks[0]:
                    break
        return steps, False

    def _find_system_steps(self, is_cut: bool) -> list[Step]:
        places = self._system_places
        numbers = list(
            self._spoken.system_messages(1 if self._replacement is None else self._first, limits.INTEGER)
        )
        if self._replacement is not None:
            places |= {
                (n, 0) for n, turn in self._replacement.items() if turn.role == "system" and turn.content
            }
        elif is_cut or self._first > 1 or self._compaction_blocks:
            # A framework may store its system prompt in one event with the first request.
            rows = self._spoken.scan("instr(payload, 'system')", spoken.ALL)
            numbers += (number for number, may_have in islice(rows, 1) if may_have)
        for number in numbers:
            if (number, 0) not in places:
                turn = self._keep(number, *self._spoken.get(number, "event_type, payload"))
                each = enumerate(turn.steps or [turn])
                places |= {(number, index) for index, one in each if one.role == "system" and one.content}
        # Anthropic has them all before the first message.
        if places:
            self._staleness.changed_at(max(self._staleness.sequence(number) for number, _ in places))
        return [Step([place]) for place in sorted(places)]


def _scanned(header: Header, op: ReadContext) -> int:
    # A compaction that is not shown stands for nothing.
    boundary = header.compaction_boundary if op.shown_types is None else None
    return header.event_sequence - (boundary or 0)


def _written(context: _Context, op: ReadContext) -> Iterator[bytes]:
    if op.format == "openai":
        yield from joined(b'{"messages":[', openai.messages(context.exchanges()), b"]}")
        return
    request = anthropic.Request(context.system())
    if context.cache_marks > cache_marks.MOST:
        request.count_marks(context.conversation())
    closing = b'],"system":%b}' % request.system
    yield from joined(b'{"messages":[', request.messages(context.conversation()), closing)


@reads(ReadContext, scans=_scanned, shows_thread=True)
def read_context(cell: CellState, op: ReadContext) -> Iterator[bytes]:
    yield from map(repairs.whole_characters, _written(_Context(cell, op), op))
