"""Text as the keyword index sees it. A query is plain text: each word is quoted, so none is ever syntax."""

import re
import unicodedata
from itertools import pairwise

_MOST_TERMS = 128

# Scripts that are written without spaces: kana, ideographs, and Hangul, whose particles join their words.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
_RUNS = re.compile(f"([{_UNSPACED}]+)|[^ {_UNSPACED}]+")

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


def spaced(content: str) -> str | None:
    """The content with each letter of an unspaced script as a word, or None if it has none."""
    text, letters = _UNSPACED_LETTER.subn(r" \g<0> ", content)
    return text if letters else None


def terms(query: str) -> list[str]:
    """The query's distinct words, as FTS5 phrases. In an unspaced script, each two letters are a word."""
    kept = "".join(letter if unicodedata.category(letter)[0] in "LNM" else " " for letter in query)
    found: dict[str, str] = {}
    for run in _RUNS.finditer(kept):
        pairs = [f"{first} {second}" for first, second in pairwise(run[1] or "")]
        for word in pairs or [run[0]]:
            found.setdefault(word.lower(), word)
    telling = [word for folded, word in found.items() if folded not in _FUNCTION_WORDS]
    return [f'"{word}"' for word in (telling or list(found.values()))[:_MOST_TERMS]]
