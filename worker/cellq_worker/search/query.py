"""A query: words and quoted phrases, all of which an event must have. Nothing else in it is syntax."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from cellq_worker.search.escapes import BARRIER, without_colours
from cellq_worker.search.words import ALONE, LETTER, fold, readings

_QUOTES = re.compile('["\u201c\u201d\u201e]')
_WORDLY = f"[{LETTER}{ALONE}]"
# The signs that are part of a name: the dot of `.NET`, and the ends of `C++` and `C#`.
_DOT = rf"(?<![{_WORDLY}.])\.(?=[{LETTER}--\d])"
_ENDING = rf"(?<={LETTER})(?:\++|#)(?![+#[{LETTER}--\d]])"
SIGNED_NAME = regex.compile(rf"{_DOT}{LETTER}++(?:{_ENDING})?|(?<!{LETTER}){LETTER}++{_ENDING}", regex.V1)
# What stands between two spaces, without other punctuation at its ends: `a.b@c.io`.
_CHUNK = regex.compile(rf"(?:{_DOT})?{_WORDLY}(?:\S*{_WORDLY})?(?:{_ENDING})?", regex.V1)
# A name that ends in a sign may have a version after it, as in `C++17`.
_PARTS = (
    rf"(?(DEFINE)(?<edge>(?!(?<={LETTER}){LETTER}))(?<end>(?&edge)(?!(?<=[+#])[+#[{LETTER}--\d]]))"
    rf"(?<gap>[^{_WORDLY}{BARRIER}]{{0,64}}))"
)

Term = tuple[str, ...]


class Place(NamedTuple):
    """Which of a text's readings, and where in that once it is folded."""

    reading: int
    at: int


class Query:
    def __init__(self, text: str) -> None:
        parts = _QUOTES.split(fold(without_colours(text)))
        terms: list[Term] = []
        for number, part in enumerate(parts):
            chunks = _CHUNK.findall(part)
            # A quote that is never closed is only punctuation.
            is_phrase = number % 2 and number < len(parts) - 1
            terms += [tuple(chunks)] if is_phrase else [(chunk,) for chunk in chunks]
        # Each is chunks that follow each other, with anything but words between them.
        self.terms = list(filter(None, dict.fromkeys(terms)))

    def _places(self, text: str) -> dict[Term, Place]:
        places: dict[Term, Place] = {}
        for number, reading in enumerate(readings(text)):
            wanted = [term for term in self.terms if term not in places]
            places |= {term: Place(number, at) for term, at in _starts(wanted, fold(reading))}
            if len(places) == len(self.terms):
                break
        return places

    def find(self, text: str) -> Place | None:
        """Where the first term is, if the text has them all."""
        places = self._places(text)
        return places[self.terms[0]] if places and len(places) == len(self.terms) else None

    def find_any(self, text: str) -> Place | None:
        """Where the first term is, of those that the text has."""
        return next(filter(None, map(self._places(text).get, self.terms)), None)


parse_query = lru_cache(maxsize=64)(Query)


def _starts(terms: list[Term], folded: str) -> Iterator[tuple[Term, int]]:
    for term in terms:
        # A plain search is far quicker than the pattern, which needs the character before a word.
        if all(chunk in folded for chunk in term) and (
            found := _pattern(term).search(folded, max(folded.find(term[0]) - 1, 0))
        ):
            yield term, found.start()


@lru_cache(maxsize=256)
def _pattern(term: Term) -> "regex.Pattern[str]":
    chunks = "(?&gap)".join(f"{regex.escape(chunk)}(?&end)" for chunk in term)
    return regex.compile(f"(?&edge){chunks}{_PARTS}", regex.V1, cache_pattern=False)
