"""Text as the keyword index of memories sees it. A change to these rules needs a new `LAYOUT`."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

import apsw
import regex

from cellq_worker.search.escapes import without_colours
from cellq_worker.search.query import SIGNED_NAME
from cellq_worker.search.words import ALONE, LETTER, fold, readings

_MOST_TERMS = 128
_WORD_CHARACTERS = 64
_RUNS = regex.compile(rf"({ALONE}+)|{LETTER}+", regex.V1)
_ASCII_WORDS = re.compile(r"[a-z0-9]+")
# In a script without spaces, a word is each stretch of two ideographs or syllables, or of three letters.
_SPELT = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_MONTHS = re.findall(
    r"\w+", "january february march april may june july august september october november december"
)

# English words that say what kind of sentence a query is, and nothing of what it is about.
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been being but by can could d did do does for from had has have
        he her hers him his how i if in into is it its ll m me my of on or our re s she should so some t than
        that the their them then there these they this those to ve was we were what when where which who whom
        whose why will with would you your""",
    )
)
# These fit a question about any fact, so a memory that shares one is no likelier to be the answer.
VAGUE_WORDS = frozenset(
    re.findall(
        r"\w+",
        """enjoy enjoys favorite favourite like liked likes love loves need needs prefer preferred prefers
        user want wanted wants""",
    )
)

_PORTER = apsw.Connection("").fts5_tokenizer("porter", ["ascii"])


@lru_cache(maxsize=2**14)
def _stem(word: str) -> str:
    if not (word.isascii() and word.isalpha()):
        return word
    stems = _PORTER(
        word.encode(), apsw.FTS5_TOKENIZE_DOCUMENT, None, include_offsets=False, include_colocated=False
    )
    return str(next(iter(stems)))


def _split(text: str, *, with_shorter: bool) -> Iterator[str]:
    """A memory also has the shorter stretches, for a query that is no longer."""
    folded = fold(text)
    if folded.isascii():
        yield from _ASCII_WORDS.findall(folded)
        return
    for found in _RUNS.finditer(folded):
        if not (run := found[1]):
            yield found[0]
            continue
        longest = min(3 if _SPELT.search(run) else 2, len(run))
        for size in range(1 if with_shorter else longest, longest + 1):
            yield from (run[at : at + size] for at in range(len(run) - size + 1))


def of_memory(content: str, occurred_at: str | None) -> list[str]:
    """With the words of its date, if it was given one."""
    found = [_stem(word[:_WORD_CHARACTERS]) for word in _split(content, with_shorter=True)]
    if occurred_at:
        date = datetime.fromisoformat(occurred_at)
        found += str(date.day), _stem(_MONTHS[date.month - 1]), str(date.year)
    return found


def hidden_in(content: str) -> list[str]:
    """The words of a memory once its colours and escapes are undone. Most memories have neither."""
    found: dict[str, None] = {}
    for reading in readings(without_colours(content)):
        if reading != content:
            found |= dict.fromkeys(of_memory(reading, None))
    return list(found)


def of_query(query: str) -> dict[str, str]:
    """Its distinct words as they are indexed, each with its folded spelling. A name keeps its signs."""
    folded = fold(without_colours(query))
    names = SIGNED_NAME.findall(folded)
    found = list(dict.fromkeys([*names, *_split(SIGNED_NAME.sub(" ", folded), with_shorter=False)]))
    telling = [word for word in found if word not in _FUNCTION_WORDS] or found
    return {word if word in names else _stem(word[:_WORD_CHARACTERS]): word for word in telling[:_MOST_TERMS]}


def unsigned(word: str) -> str | None:
    """The word under which a name such as `c++` is indexed. None for any other word."""
    return None if (bare := word.strip(".+#")) == word else _stem(bare[:_WORD_CHARACTERS])
