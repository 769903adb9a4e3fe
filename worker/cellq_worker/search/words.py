"""What a search sees of an event: the text of its payload, folded, as words.

The index is made by these rules and stored. After a change to them, give `segments` a new format.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice, repeat
from typing import Any
from zlib import crc32

import msgspec
import regex

from cellq_core.api.events import REWOUND
from cellq_core.json.jsontext import may_have_over
from cellq_core.json.values import array
from cellq_core.transcript.reading import BOOKKEEPING, REMOVED
from cellq_worker.search import escapes
from cellq_worker.search.escapes import BARRIER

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
# Text is folded in pieces, since that takes many times its memory, and quadratic time for a run of marks.
# A piece goes on over what may join the character before: marks, what is ignored, and Korean letters.
_PIECE = regex.compile(
    r".{1,256}+[\p{M}\p{Default_Ignorable_Code_Point}\u0640\ufcf2-\ufcf4\ufe71-\ufe7f"
    r"\u1160-\u11ff\u3131-\u318e\uff9e-\uffdc]{0,64}+",
    regex.DOTALL,
)
# Each folds to a phrase, of 18 and of 8 characters. In one payload, only the first so many count as words.
_LIGATURES, _MOST_LIGATURES = "\ufdfa\ufdfb", 2**14
_BINARY_CHARACTERS = 1024
_BINARY = re.compile(rf"data:[^,]{{0,200}};base64,[\w+/=-]*+|[A-Za-z0-9+/=_-]{{{_BINARY_CHARACTERS},}}+")
# What the formats of messages call their parts, and the fields that say so.
_LABELLING = frozenset(("role", "type", "kind", "part_kind", "author"))
_LABELS = frozenset(
    """ai assistant developer function function_call function_call_output human image image_url input_text
    message model output_text reasoning system text thinking tool tool_call tool_result tool_use
    user request response system-prompt tool-call tool-return user-prompt""".split()  # noqa: SIM905
)
_WORDLESS = frozenset((REWOUND, REMOVED, *BOOKKEEPING))
# A number is found as it was written.
_decode = msgspec.json.Decoder(float_hook=str).decode

# Parsed, a payload of small values can take forty times its size. Past this many, it is read in parts.
_MOST_VALUES, _VALUES_A_PART = 2**18, 2**14
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_LABELLED = rf'"(?:{"|".join(_LABELLING)})"\s*:\s*"(?:{"|".join(_LABELS)})"'
# Its group is a string or a number that is neither a label nor a name.
_VALUE = re.compile(rf"{_LABELLED}|{_STRING}\s*:|({_STRING}|[-\d][-+.\deE]*+)".encode())


def fold(text: str) -> str:
    """Takes out the differences of case, accents, width and normal form."""
    return text.lower() if text.isascii() else "".join(map(_fold_piece, _PIECE.findall(text)))


def _fold_piece(text: str) -> str:
    if text.isascii():
        return text.lower()
    # The second would join the word before it, as "tm".
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("\N{TRADE MARK SIGN}", " ")
    return unicodedata.normalize("NFC", _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()))


def _gather(members: Iterable[tuple[str, Any]], texts: list[str]) -> None:
    """Takes names with their values. Only an object or an array costs a call."""
    for name, value in members:
        kind = type(value)
        if kind is str:
            if name in _LABELLING and value in _LABELS:
                continue
            may_be_file = " " not in value and (len(value) >= _BINARY_CHARACTERS or ";base64," in value)
            if not (may_be_file and _BINARY.fullmatch(value)):
                texts.append(value)
        elif kind is dict:
            _gather(value.items(), texts)
        elif kind is list:
            _gather(zip(repeat(""), value), texts)
        elif kind is int:
            texts.append(str(value))


def _text_in(source: bytes) -> str:
    try:
        value = _decode(source)
    except ValueError:
        # msgspec rejects lone surrogates, and very long integers.
        value = json.loads(source, parse_float=str, parse_int=str)
    texts: list[str] = []
    _gather(value.items() if type(value) is dict else [("", value)], texts)
    return BARRIER.join(texts)


def _without_spare_ligatures(text: str) -> str:
    for ligature in _LIGATURES if len(text) > _MOST_LIGATURES else ():
        *counted, rest = text.split(ligature, _MOST_LIGATURES)
        text = ligature.join([*counted, rest.replace(ligature, BARRIER)])
    return text


def text_of(event_type: str, payload: bytes) -> str:
    """The strings and numbers of a payload. Events that tell of the history itself have none."""
    if event_type in _WORDLESS:
        return ""
    if not may_have_over(payload, _MOST_VALUES):
        return escapes.without_colours(_text_in(payload))
    values = filter(None, (found[1] for found in _VALUE.finditer(payload)))
    parts = iter(lambda: array(islice(values, _VALUES_A_PART)), b"[]")
    return escapes.without_colours(BARRIER.join(filter(None, map(_text_in, parts))))


def readings(text: str) -> Iterable[str]:
    """The text as it is written, and then with each further layer of its escapes undone."""
    if text.isascii() and not escapes.may_have_escapes(text):
        return (text,)
    return map(_without_spare_ligatures, escapes.readings(text))


@lru_cache
def type_word(event_type: str) -> str:
    """Stands in the index for an event's type, and in no text."""
    return f"{crc32(event_type.encode()):08x}type"
