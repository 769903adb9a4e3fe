"""The line that a hit shows: what was said around the query's words, without the payload's ids and counts."""

import re
from itertools import accumulate, islice, takewhile

from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.transcript.turn import Call, Part, Turn, Unread
from cellq_worker.search.escapes import BARRIER, without_backslashes, without_colours
from cellq_worker.search.query import Place, Query
from cellq_worker.search.words import fold, readings, text_of

_SPACES = re.compile(r"\s+")
_VALUES = re.compile(f"([^{BARRIER}]*+){BARRIER}?")
_LEAD_CHARACTERS, _SNIPPET_CHARACTERS = 60, 200
_STEP_CHARACTERS = 16


def _unfolded(text: str, place: int) -> int:
    """About where a place in the folded text is in the text."""
    if text.isascii():
        return place
    steps = (text[at : at + _STEP_CHARACTERS] for at in range(0, len(text), _STEP_CHARACTERS))
    ends = takewhile(lambda end: end <= place, accumulate(len(fold(step)) for step in steps))
    return _STEP_CHARACTERS * sum(1 for _ in ends)


def _line(text: str, at: int) -> str:
    start = max(at - _LEAD_CHARACTERS, 0)
    end = start + _SNIPPET_CHARACTERS
    line = _SPACES.sub(" ", text[start:end]).strip()
    return f"{'…' if start else ''}{line}{'…' if end < len(text) else ''}"


def _reading(text: str, place: Place) -> str:
    return next(islice(readings(text), place.reading, None))


def snippet(text: str, place: Place) -> str:
    """One line of plain text around what a query found."""
    reading = _reading(text, place)
    return _line(reading, _unfolded(reading, place.at))


def _decoded(text: str) -> str:
    """Tools' arguments and results are often JSON, whose escapes are sure to be escapes."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        jsontext.checked(text.encode(errors="backslashreplace"))
    except Refused:
        return text
    return without_backslashes(text)


def _said(part: Part) -> list[str]:
    if isinstance(part, Call):
        return [part.name, part.arguments]
    return [text_of("", part.source.source) if isinstance(part, Unread) else part.text]


def _value_at(text: str, place: Place) -> tuple[str, int]:
    """The one of a payload's values that has this place, and about where in it that is."""
    reading = _reading(text, place)
    before = fold(reading)[: place.at]
    values = _VALUES.finditer(reading)
    value = next(islice(values, before.count(BARRIER), None))[1]
    return value, _unfolded(value, place.at - before.rfind(BARRIER) - 1)


def snippet_of(query: Query, turn: Turn, text: str) -> str:
    """For a hit. If the words are only in another field of its `text`, such as an id, that comes first."""
    written = [each for part in turn.parts for each in _said(part) if each]
    for texts in map(_decoded, written), written:
        said = without_colours(BARRIER.join(texts))
        if place := query.find_any(said):
            return snippet(said, place)
    place = query.find_any(text)
    assert place is not None
    value, at = _value_at(text, place)
    return _line(f"{value} {said[:_SNIPPET_CHARACTERS]}", at)
