"""What a search sees of an event: the text of its payload, folded, as words.

The index is made by these rules and stored. After a change to them, give `segments` a new format.
"""

import json
import re
import unicodedata
from functools import lru_cache
from itertools import islice
from typing import Any
from zlib import crc32

import msgspec
import regex

from cellq_core.api.events import REWOUND
from cellq_core.json.jsontext import may_have_over
from cellq_core.json.values import array
from cellq_core.transcript.reading import BOOKKEEPING, REMOVED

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
# Text is folded in pieces, since that takes many times its memory, and quadratic time for a run of marks.
# A piece goes on over what may join the character before: marks, what is ignored, and Korean letters.
_PIECE = regex.compile(
    r".{1,256}+[\p{M}\p{Default_Ignorable_Code_Point}\u0640\ufcf2-\ufcf4\ufe71-\ufe7f"
    r"\u1160-\u11ff\u3131-\u318e\uff9e-\uffdc]{0,64}+",
    regex.DOTALL,
)
# Each folds to a phrase, of 18 and of 8 characters. In one payload, only the first so many count as words.
_LIGATURES, _MOST_LIGATURES = "\ufdfa\ufdfb", 2**14
_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))++')
# Replacing holds a string for each match, so that too is done in pieces.
_ESCAPED_PIECE = re.compile(rf"(?:[^\\]++|{_ESCAPES.pattern}|\\){{1,4096}}+")
_BINARY = re.compile(r"(?:data:[^,]{0,200};base64,[\w+/=-]*+|[A-Za-z0-9+/=_-]{1024,}+)")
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


def _parse(source: bytes) -> Any:
    try:
        return _decode(source)
    except ValueError:
        # msgspec rejects lone surrogates, and very long integers.
        return json.loads(source, parse_float=str, parse_int=str)


def fold(text: str) -> str:
    """Takes out the differences of case, accents, width and normal form."""
    return text.lower() if text.isascii() else "".join(map(_fold_piece, _PIECE.findall(text)))


def _fold_piece(text: str) -> str:
    if text.isascii():
        return text.lower()
    # The second would join the word before it, as "tm".
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("\N{TRADE MARK SIGN}", " ")
    return unicodedata.normalize("NFC", _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()))


def _unescape(piece: str) -> str:
    return _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), piece)


def _gather(value: Any, texts: list[str]) -> None:
    kind = type(value)
    if kind is dict:
        for name, part in value.items():
            if not (name in _LABELLING and type(part) is str and part in _LABELS):
                _gather(part, texts)
    elif kind is str:
        # Tools' arguments and results are often JSON within a string.
        if "\\" in value and value.lstrip().startswith(("{", "[")):
            texts.append("".join(map(_unescape, _ESCAPED_PIECE.findall(value))))
        elif " " in value or not _BINARY.fullmatch(value):
            texts.append(value)
    elif kind is list:
        for part in value:
            _gather(part, texts)
    elif kind is int:
        texts.append(str(value))


def _text_in(source: bytes) -> str:
    texts: list[str] = []
    _gather(_parse(source), texts)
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
        return _without_spare_ligatures(_text_in(payload))
    values = filter(None, (found[1] for found in _VALUE.finditer(payload)))
    parts = iter(lambda: array(islice(values, _VALUES_A_PART)), b"[]")
    return _without_spare_ligatures(BARRIER.join(filter(None, map(_text_in, parts))))


@lru_cache
def type_word(event_type: str) -> str:
    """Stands in the index for an event's type, and in no text."""
    return f"{crc32(event_type.encode()):08x}type"
