"""What a search sees of an event: the text of its payload, folded, as words.

The index is made by these rules and stored. After a change to them, give `segments` a new format.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import regex

from cellq_core.api.events import REWOUND
from cellq_core.transcript.reading import REMOVED

# No phrase runs from one of a payload's values into the next.
BARRIER = "\x1e"

_UNSPACED = "Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"
_SCRIPTS = "".join(rf"\p{{scx={name}}}" for name in _UNSPACED)
# Sets of characters, for `regex.V1`. One that is `ALONE` is a word by itself: an emoji, or a letter of a
# script that has no spaces or joins its particles to its words.
ALONE = rf"[[[\p{{L}}\p{{N}}\p{{M}}]&&[{_SCRIPTS}]&&\P{{Latin}}]\p{{So}}]"
LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{ALONE}]"

# Accents, the vowel points of Hebrew and Arabic, and what is not seen.
_IGNORED = regex.compile(
    r"[\u0300-\u036f\u0640[\p{Mn}&&[\u0591-\u06ff]][\p{Default_Ignorable_Code_Point}--\u200b]]", regex.V1
)
_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+')
_BINARY = re.compile(r"(?:data:[^,]{0,200};base64,[\w+/=-]*+|[A-Za-z0-9+/=_-]{1024,}+)")
# What the formats of messages call their parts, under `role` and `type`.
_LABELS = frozenset(
    """ai assistant developer function function_call function_call_output human image image_url input_text
    message model output_text reasoning system text thinking tool tool_call tool_result tool_use
    user""".split()  # noqa: SIM905
)
# A number is found as it was written.
parse = json.JSONDecoder(parse_float=str, parse_int=str).decode


def fold(text: str) -> str:
    """Takes out the differences of case, accents, width and normal form."""
    if text.isascii():
        return text.lower()
    # The second would join the word before it, as "tm".
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("\N{TRADE MARK SIGN}", " ")
    return unicodedata.normalize("NFC", _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()))


def _texts(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        kind = type(value := waiting.pop())
        if kind is dict:
            waiting += [
                part
                for name, part in reversed(value.items())
                if not (name in ("role", "type") and type(part) is str and part in _LABELS)
            ]
        elif kind is list:
            waiting += reversed(value)
        elif kind is str and not _BINARY.fullmatch(value):
            # Tools' arguments and results are often JSON within a string.
            is_json = "\\" in value and value.lstrip().startswith(("{", "["))
            yield _ESCAPES.sub(lambda found: parse(f'"{found[0]}"'), value) if is_json else value


def text_of(event_type: str, payload: Any) -> str:
    """The strings and numbers of a parsed payload. Events that tell of the history itself have none."""
    return "" if event_type in (REWOUND, REMOVED) else BARRIER.join(_texts(payload))
