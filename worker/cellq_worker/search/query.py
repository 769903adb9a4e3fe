"""A query: words and quoted phrases, all of which an event must have. Nothing else in it is syntax."""

import re
from functools import lru_cache
from itertools import accumulate, takewhile

import regex

from cellq_worker.search.words import ALONE, BARRIER, LETTER, fold

_QUOTES = re.compile('["\u201c\u201d\u201e]')
_WORDLY = f"[{LETTER}{ALONE}]"
# What stands between two spaces, without the punctuation at its ends: `a.b@c.io`.
_CHUNK = regex.compile(rf"{_WORDLY}(?:\S*{_WORDLY})?", regex.V1)
_PARTS = rf"(?(DEFINE)(?<edge>(?!(?<={LETTER}){LETTER}))(?<gap>[^{_WORDLY}{BARRIER}]{{0,64}}+))"
_SPACES = re.compile(r"\s+")
_LEAD_CHARACTERS, _SNIPPET_CHARACTERS = 60, 200
_STEP_CHARACTERS = 16


class Query:
    def __init__(self, text: str) -> None:
        parts = _QUOTES.split(fold(text))
        terms: list[tuple[str, ...]] = []
        for number, part in enumerate(parts):
            chunks = _CHUNK.findall(part)
            # A quote that is never closed is only punctuation.
            is_phrase = number % 2 and number < len(parts) - 1
            terms += [tuple(chunks)] if is_phrase else [(chunk,) for chunk in chunks]
        # Each is chunks that follow each other, with anything but words between them.
        self.terms = list(filter(None, dict.fromkeys(terms)))

    def find(self, text: str) -> int | None:
        """Where the first term is in the folded text, if all are."""
        folded, starts = fold(text), []
        if not all(chunk in folded for term in self.terms for chunk in term):
            return None
        for term in self.terms:
            # A plain search is far quicker than the pattern, which needs the character before a word.
            if (found := _pattern(term).search(folded, max(folded.find(term[0]) - 1, 0))) is None:
                return None
            starts.append(found.start())
        return starts[0] if starts else None


parse_query = lru_cache(maxsize=64)(Query)


@lru_cache(maxsize=256)
def _pattern(term: tuple[str, ...]) -> "regex.Pattern[str]":
    chunks = "(?&gap)".join(f"{regex.escape(chunk)}(?&edge)" for chunk in term)
    return regex.compile(f"(?&edge){chunks}{_PARTS}", regex.V1, cache_pattern=False)


def _unfolded(text: str, place: int) -> int:
    """About where a place in the folded text is in the text."""
    if text.isascii():
        return place
    steps = (text[at : at + _STEP_CHARACTERS] for at in range(0, len(text), _STEP_CHARACTERS))
    ends = takewhile(lambda end: end <= place, accumulate(len(fold(step)) for step in steps))
    return _STEP_CHARACTERS * sum(1 for _ in ends)


def snippet(text: str, place: int) -> str:
    """One line of plain text around what `Query.find` found."""
    start = max(_unfolded(text, place) - _LEAD_CHARACTERS, 0)
    end = start + _SNIPPET_CHARACTERS
    line = _SPACES.sub(" ", text[start:end]).strip()
    return f"{'…' if start else ''}{line}{'…' if end < len(text) else ''}"
