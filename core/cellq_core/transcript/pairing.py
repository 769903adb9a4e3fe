"""Turns as *exchanges*: a message with only its answered calls, and their results directly after it.

A conversation is planned backwards. Going that way a result is met before its call, so a message's fate is
known on reaching it, and the walk can stop anywhere. A plan holds only the numbers that its caller gave the
turns, so that a long conversation need not be in memory.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cellq_core.transcript.reading import OWN_CALLS, RESPONSE
from cellq_core.transcript.turn import Call, Part, Result, Text, Turn

Numbered = tuple[int, Turn]
# A turn's number, and the index of one of its parts.
Spot = tuple[int, int]


class Step(Struct, array_like=True, gc=False):
    """The turns that make one message, and each of its answered calls with its result."""

    numbers: list[int]
    pairs: list[tuple[Spot, Spot]] = []
    # Or else the index of a result that has no id and no call. Nothing shows it to be stale, so it is told.
    lone_result: int | None = None


class Exchange(NamedTuple):
    """Every call has an id that no other of the message has, and one result with that id."""

    turn: Turn
    results: list[Result]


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


class _Planner:
    def __init__(self) -> None:
        # Results that wait for their calls, by id, and the turns of the message at hand. Newest first.
        self._waiting: defaultdict[str | None, list[_Found]] = defaultdict(list)
        self._message: list[Numbered] = []
        self._has_content = False

    def take(self, number: int, turn: Turn) -> Iterator[Step]:
        results = [(index, part) for index, part in enumerate(turn.parts) if isinstance(part, Result)]
        has_content, has_calls = bool(turn.content), bool(turn.of(Call))
        if not (results or has_content or has_calls or turn.reply):
            return
        if self._message and not self._continues(turn):
            yield from self.finish()
        for index, result in reversed(results):
            self._waiting[result.id].append(_Found((number, index), result.name))
        if turn.role in ("user", "assistant"):
            self._message.append((number, turn))
            self._has_content |= has_content

    def _continues(self, earlier: Turn) -> bool:
        reply = self._message[0][1].reply
        if reply in (OWN_CALLS, RESPONSE):
            return earlier.reply == reply and not (self._has_content and earlier.content)
        # Claude may run a reply's first tool before it has written the second call.
        return reply is not None and (earlier.reply == reply or earlier.role == "tool")

    def finish(self) -> Iterator[Step]:
        turns, has_content = self._message[::-1], self._has_content
        self._message, self._has_content = [], False
        by_id: defaultdict[str | None, list[_Found]] = defaultdict(list)
        for number, turn in turns:
            for index, part in enumerate(turn.parts if turn.role == "assistant" else ()):
                if isinstance(part, Call):
                    by_id[part.id].append(_Found((number, index), part.name))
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
            yield Step([number for number, _ in turns], sorted(pairs.items()))


def plan(newest_first: Iterable[Numbered]) -> Iterator[Step]:
    """The steps, newest first. System messages are the caller's to put between them."""
    planner = _Planner()
    for number, turn in _on_the_last_branch(iter(newest_first)):
        if turn.role in ("system", "user", "assistant", "tool"):
            yield from planner.take(number, turn)
        if turn.cuts:
            break
    # The first message may itself hold results.
    for _ in range(2):
        yield from planner.finish()


def _on_the_last_branch(newest_first: Iterator[Numbered]) -> Iterator[Numbered]:
    """Claude keeps a subagent's entries, and those that a user went back on, in the same transcript.

    Parallel results hang off their chain too, so only a stretch with a prompt in it counts as abandoned.
    """
    is_side_chain = parent_id = None
    passed: list[Numbered] = []
    for number, turn in newest_first:
        if link := turn.link:
            is_side_chain = link.is_side_chain if is_side_chain is None else is_side_chain
            if link.is_side_chain != is_side_chain:
                continue
        if parent_id is not None and not (link and link.id == parent_id):
            passed.append((number, turn))
            continue
        if not any(each.link and each.role == "user" for _, each in passed):
            yield from passed
        passed, parent_id = [], link.parent_id if link and turn.role == "user" else None
        yield number, turn
    yield from passed


class LeftOut(NamedTuple):
    calls: int
    results: int


def left_out(turns: Sequence[Turn]) -> LeftOut:
    """How many calls have no result, and how many results no call, among these turns, which are oldest first.

    What a framework has itself gone back on or compacted is not counted.
    """
    calls = results = 0

    def counted() -> Iterator[Numbered]:
        nonlocal calls, results
        for number, turn in _on_the_last_branch((n, turns[n]) for n in reversed(range(len(turns)))):
            calls, results = calls + len(turn.of(Call)), results + len(turn.of(Result))
            yield number, turn

    steps = list(plan(counted()))
    paired, told = sum(len(step.pairs) for step in steps), sum(step.lone_result is not None for step in steps)
    return LeftOut(calls - paired, results - paired - told)


def unique(name: str, used: dict[str, int]) -> str:
    """The name, or if it is used already, one like it."""
    made = name
    while made in used:
        used[name] += 1
        made = f"{name}_{used[name]}"
    used[made] = 1
    return made


def _told(result: Part) -> Exchange:
    assert isinstance(result, Result)
    text = f"Result of {result.name or 'a tool'}: {result.text}"
    return Exchange(Turn("user", [Text(text)]), [])


def exchange(step: Step, load: Callable[[int], Turn]) -> Exchange:
    if step.lone_result is not None:
        return _told(load(step.numbers[0]).parts[step.lone_result])
    turns = {number: load(number) for number in {*step.numbers, *(result[0] for _, result in step.pairs)}}
    answers, used = dict(step.pairs), dict[str, int]()
    parts: list[Part] = []
    results: list[tuple[Spot, Result]] = []
    for number in step.numbers:
        for index, part in enumerate(turns[number].parts):
            if isinstance(part, Call) and (spot := answers.get((number, index))):
                call_id = unique(part.id or f"call_{number}_{index}", used)
                result = turns[spot[0]].parts[spot[1]]
                assert isinstance(result, Result)
                parts.append(replace(part, id=call_id))
                results.append((spot, replace(result, id=call_id)))
            elif not isinstance(part, Call | Result):
                parts.append(part)
    results.sort(key=lambda each: each[0])
    return Exchange(replace(turns[step.numbers[0]], parts=parts), [result for _, result in results])
