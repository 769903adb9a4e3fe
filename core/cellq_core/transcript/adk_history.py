"""Which of a session's events ADK shows its model. Its rewinds and compactions are events that hide others.

Every walk here goes from the newest turn to the oldest, and passes on the turns that are not ADK's.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from cellq_core.transcript.branches import Numbered
from cellq_core.transcript.turn import Call, Reasoning, Result, Turn


def shown(newest_first: Iterator[Numbered], load: Callable[[int], Turn]) -> Iterator[Numbered]:
    """A summary comes where the events that it stands for were, so the numbers may be out of order."""
    for number, turn in newest_first:
        if turn.adk:
            rest = _not_rewound((number, turn), newest_first, load)
            yield from _with_last_results(_not_compacted(rest))
            return
        yield number, turn


def _not_rewound(
    newest: Numbered, older: Iterator[Numbered], load: Callable[[int], Turn]
) -> Iterator[Numbered]:
    at: Numbered | None = newest
    while at and not (at[1].adk and at[1].adk.rewinds_to):
        yield at
        at = next(older, None)
    if at is None:
        return
    # A rewind goes back to an invocation's first event, which only the whole session shows.
    rest = [(at[0], at[1].adk), *((number, turn.adk) for number, turn in older)]
    first_events = {about.invocation_id: index for index, (_, about) in enumerate(rest) if about}
    last_hidden = -1
    for index, (number, about) in enumerate(rest):
        if index <= last_hidden:
            continue
        if about and about.rewinds_to:
            last_hidden = first_events.get(about.rewinds_to, index)
        else:
            yield number, load(number)


def _covers(outer: tuple[float, float], inner: tuple[float, float]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _with_summaries(newest_first: Iterator[Numbered]) -> Iterator[tuple[Numbered, bool]]:
    """Puts each summary where its events end, and says of each turn whether a summary stands for it."""
    spans: list[tuple[float, float]] = []
    # The summaries that have not been given yet, each after its span. The one that ends last is the last.
    waiting: list[tuple[tuple[float, float], Numbered]] = []
    for number, turn in newest_first:
        if turn.adk and (span := turn.adk.compacts):
            if not any(_covers(other, span) for other in spans):
                waiting = [each for each in waiting if not _covers(span, each[0])]
                waiting = sorted([(span, (number, turn)), *waiting], key=lambda each: each[0][1])
                spans.append(span)
        elif turn.adk and (seconds := turn.adk.seconds) is not None:
            while waiting and seconds <= waiting[-1][0][1]:
                yield waiting.pop()[1], False
            yield (number, turn), any(start <= seconds <= end for start, end in reversed(spans))
        else:
            yield (number, turn), False
    yield from ((summary, False) for _, summary in reversed(waiting))


def _ids(turn: Turn, kind: type[Call] | type[Result]) -> set[str]:
    parts = turn.parts if turn.adk and turn.role != "other" else []
    return {part.id for part in parts if isinstance(part, kind) and part.id}


def _not_compacted(newest_first: Iterator[Numbered]) -> Iterator[Numbered]:
    """A summarized call with a later result goes before that result, with those of the calls beside it."""
    # While a result's call has not been met: the turns to give, and the summarized results.
    held: list[Numbered] = []
    spare: list[Numbered] = []
    answered: set[str] = set()
    for (number, turn), is_compacted in _with_summaries(newest_first):
        calls, results = _ids(turn, Call), _ids(turn, Result)
        if not is_compacted:
            held.append((number, turn))
            answered = (answered - calls) | results
        elif calls & answered:
            after = 1 + max(index for index, each in enumerate(held) if _ids(each[1], Result) & calls)
            held[after:after] = [*(each for each in spare if _ids(each[1], Result) & calls), (number, turn)]
            answered -= calls
        elif results:
            spare.append((number, turn))
        if not answered:
            yield from held
            held, spare = [], []
    yield from held


def _with_last_results(newest_first: Iterator[Numbered]) -> Iterator[Numbered]:
    """A tool that waits, as for a confirmation, answers one call several times. The last answer counts."""
    answered: set[str] = set()
    for number, turn in newest_first:
        answered -= _ids(turn, Call)
        if (results := _ids(turn, Result)) & answered:
            # An empty part keeps the others at their indexes.
            parts = [Reasoning("") if isinstance(p, Result) and p.id in answered else p for p in turn.parts]
            turn = replace(turn, parts=parts)
        answered |= results
        yield number, turn
