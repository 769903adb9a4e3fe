"""Turns as *exchanges*: a message with only its answered calls, and their results directly after it.

A conversation is planned backwards. Going that way a result is met before its call, so a message's fate is
known on reaching it, and the walk can stop anywhere. A plan holds only the places of the
turns, so that a long conversation need not be in memory.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cellq_core.transcript import adk_history
from cellq_core.transcript.branches import Numbered, on_its_branch
from cellq_core.transcript.reading import OWN_CALLS, RESPONSE
from cellq_core.transcript.repairs import unique
from cellq_core.transcript.turn import Call, Native, Part, Reasoning, Result, Text, Turn

# OpenAI takes no more in one message.
MOST_CALLS = 128
_ROLES = "system", "user", "assistant", "tool"

# An event's number, and the index of one of its messages. Nearly every event has only one.
Place = tuple[int, int]
Placed = tuple[Place, Turn]
# A turn's place, and the index of one of its parts.
Spot = tuple[Place, int]


class Step(Struct, array_like=True, gc=False):
    """The turns that make one message, and each of its answered calls with its result."""

    places: list[Place]
    pairs: list[tuple[Spot, Spot]] = []
    # Or else the index of a result that has no id and no call. Nothing shows it to be stale, so it is told.
    lone_result: int | None = None

    @property
    def size(self) -> int:
        """How many of OpenAI's messages it makes."""
        return len(self.pairs) + max(1, -(-len(self.pairs) // MOST_CALLS))


class Exchange(NamedTuple):
    """Every call has an id that no other of the message has, and one result with that id."""

    turn: Turn
    results: list[Result]
    # Whether the context before it is no longer the one that the model answered.
    is_stale: bool = False


class _Found(NamedTuple):
    spot: Spot
    name: str | None


def _match(calls: list[_Found], results: list[_Found]) -> dict[Spot, Spot]:
    """By the tool's name where a result gives it, and else in order."""
    named: defaultdict[str | None, deque[Spot]] = defaultdict(deque)
    for spot, name in results:
        named[name].append(spot)
    pairs = {spot: named[name].popleft() for spot, name in calls if named[name]}
    taken = set(pairs.values())
    left = [spot for spot, _ in calls if spot not in pairs], [s for s, _ in results if s not in taken]
    return pairs | dict(zip(*left, strict=False))


def _is_signed(turn: Turn) -> bool:
    return turn.role == "assistant" and any(part.signature or part.redacted for part in turn.of(Reasoning))


def _is_broken_off(earlier: Turn, later: Turn) -> bool:
    """Thinking opens a reply. Only the AI SDK, which calls it `reasoning`, stores one reply's as several."""
    if not _is_signed(later):
        return False
    is_whole = all(part.source["type"].text != "reasoning" for part in later.of(Reasoning))
    return bool(earlier.of(Call)) or (is_whole and _is_signed(earlier))


class _Planner:
    def __init__(self) -> None:
        # Results that wait for their calls, by id, and the turns of the message at hand. Newest first.
        self._waiting: defaultdict[str | None, list[_Found]] = defaultdict(list)
        self._message: list[Placed] = []
        self._has_content = self._has_calls = False

    def take(self, place: Place, turn: Turn) -> Iterator[Step]:
        results = [(index, part) for index, part in enumerate(turn.parts) if isinstance(part, Result)]
        has_content, has_calls = bool(turn.content), bool(turn.of(Call))
        if not (results or has_content or has_calls or turn.reply):
            if self._message and self._message[-1][1].reply == OWN_CALLS and _is_signed(turn):
                # The thinking that led to these calls.
                self._message.append((place, turn))
            return
        if self._message and not self._continues(turn):
            yield from self.finish()
        for index, result in reversed(results):
            self._waiting[result.id].append(_Found((place, index), result.name))
        if turn.role in ("user", "assistant"):
            self._message.append((place, turn))
            self._has_content |= has_content
            self._has_calls |= has_calls

    def _continues(self, earlier: Turn) -> bool:
        reply = self._message[0][1].reply
        if reply in (OWN_CALLS, RESPONSE):
            if _is_broken_off(earlier, self._message[-1][1]):
                return False
            return earlier.reply == reply and not (self._has_content and earlier.content)
        # Claude may run a reply's first tool before it has written the second call.
        return reply is not None and (earlier.reply == reply or earlier.role == "tool")

    def finish(self) -> Iterator[Step]:
        turns, has_content, has_calls = self._message[::-1], self._has_content, self._has_calls
        self._message, self._has_content, self._has_calls = [], False, False
        if not has_calls and None not in self._waiting:
            if has_content:
                yield Step([place for place, _ in turns])
            return
        by_id: defaultdict[str | None, list[_Found]] = defaultdict(list)
        for place, turn in turns:
            for index, part in enumerate(turn.parts if turn.role == "assistant" else ()):
                if isinstance(part, Call):
                    by_id[part.id].append(_Found((place, index), part.name))
        pairs: dict[Spot, Spot] = {}
        for call_id in filter(None, by_id):
            pairs |= _match(by_id[call_id], self._waiting.pop(call_id, [])[::-1])
        # A result with no id can only answer the message just before it.
        if not any(turn.role == "user" and turn.of(Result) for _, turn in turns[:1]):
            without_id = self._waiting.pop(None, [])
            unanswered = sorted(call for calls in by_id.values() for call in calls if call.spot not in pairs)
            pairs |= _match(unanswered, without_id[::-1]) if without_id else {}
            taken = set(pairs.values())
            yield from (Step([spot[0]], lone_result=spot[1]) for spot, _ in without_id if spot not in taken)
        if pairs or has_content:
            yield Step([place for place, _ in turns], sorted(pairs.items()))


def message_at(turn: Turn, index: int) -> Turn:
    return replace(turn.steps[index], instructions=turn.instructions) if turn.steps else turn


def messages(newest_first: Iterator[Numbered], load: Callable[[int], Turn]) -> Iterator[Placed]:
    """The messages of these events that their framework would still show its model, newest first."""
    for number, turn in adk_history.shown(on_its_branch(newest_first), load):
        for index in reversed(range(len(turn.steps) or 1)):
            yield (number, index), message_at(turn, index)


def plan(newest_first: Iterable[Placed]) -> Iterator[Step]:
    """The steps, newest first. System messages are the caller's to put between them."""
    planner = _Planner()
    for place, turn in newest_first:
        if turn.role in _ROLES:
            yield from planner.take(place, turn)
    # The first message may itself hold results.
    for _ in range(2):
        yield from planner.finish()


class LeftOut(NamedTuple):
    calls: int
    results: int


def left_out(turns: Sequence[Turn]) -> LeftOut:
    """How many calls have no result, and how many results no call, among these turns, which are oldest first.

    What a framework has itself gone back on or compacted is not counted.
    """
    calls = results = 0

    def counted() -> Iterator[Placed]:
        nonlocal calls, results
        newest_first = ((number, turns[number]) for number in reversed(range(len(turns))))
        for place, turn in messages(newest_first, turns.__getitem__):
            if turn.role in _ROLES:
                calls, results = calls + len(turn.of(Call)), results + len(turn.of(Result))
            yield place, turn

    steps = list(plan(counted()))
    paired, told = sum(len(step.pairs) for step in steps), sum(step.lone_result is not None for step in steps)
    return LeftOut(calls - paired, results - paired - told)


def _told(result: Part) -> Exchange:
    assert isinstance(result, Result)
    text = f"Result of {result.name or 'a tool'}: {result.text}"
    return Exchange(Turn("user", [Text(text)]), [])


def exchange(step: Step, load: Callable[[Place], Turn], is_stale: bool = False) -> Exchange:
    first = load(step.places[0])
    if step.lone_result is not None:
        return _told(first.parts[step.lone_result])
    if (
        len(step.places) == 1
        and not step.pairs
        and not any(isinstance(p, Call | Result) for p in first.parts)
    ):
        return Exchange(first, [], is_stale)
    turns = {step.places[0]: first}
    for place in (*step.places[1:], *(result[0] for _, result in step.pairs)):
        if place not in turns:
            turns[place] = load(place)
    answers, used = dict(step.pairs), dict[str, int]()
    parts: list[Part] = []
    results: list[tuple[Spot, Result]] = []
    # Thinking that follows a call is valid only with that call, unless another model took over between them.
    lacks_a_call = False
    for place in step.places:
        for index, part in enumerate(turns[place].parts):
            if isinstance(part, Call) and (spot := answers.get((place, index))):
                call_id = unique(part.id or f"call_{place[0]}_{index}", used)
                result = turns[spot[0]].parts[spot[1]]
                assert isinstance(result, Result)
                parts.append(replace(part, id=call_id))
                results.append((spot, replace(result, id=call_id)))
            elif isinstance(part, Call):
                lacks_a_call = True
            elif not (isinstance(part, Result) or (lacks_a_call and isinstance(part, Reasoning))):
                parts.append(part)
                if lacks_a_call and isinstance(part, Native) and part.source["type"].text == "fallback":
                    lacks_a_call = False
    results.sort(key=lambda each: each[0])
    return Exchange(replace(first, parts=parts), [result for _, result in results], is_stale)
