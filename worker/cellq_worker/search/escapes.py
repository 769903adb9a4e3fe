r"""What a person reads in a text that is coloured or escaped.

A text does not say whether it is escaped, or how often: `\t` is a tab in a repr, and starts a word in
`C:\temp`. So it has several *readings*. The first is the text as written, and each further one undoes one
layer of escapes. A word counts if any reading has it. The console's `escapes.js` follows the same rules.
"""

import heapq
import html
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from urllib.parse import unquote

from cellq_core import limits

# No phrase runs from one of a payload's values into the next.
BARRIER = "\x1e"

_MOST_LAYERS = 8
# Further readings have only what is this near to an escape, since the rest is as in the first.
_NEAR_CHARACTERS, _STEP_CHARACTERS = limits.QUERY_BYTES, 128
_REST_OF_WORD = re.compile(r"\S*+")


class _Layer:
    """One way to escape. Each escape has the character `sign`, and `undo` takes any text."""

    def __init__(self, sign: str, escape: str, undo: Callable[[str], str], piece: str = "") -> None:
        self.sign, self.search, self._undo = sign, re.compile(escape).search, undo
        # Replacing holds a string for each match, so it is done in pieces, which end between escapes.
        piece = piece or f"(?:[^{re.escape(sign)}]{{1,256}}+|{escape}|.){{1,512}}+"
        self._pieces = re.compile(piece, re.DOTALL).findall

    def places(self, text: str) -> Iterator[int]:
        """No escape starts more than a step after the one of these that is before it."""
        at = 0
        while found := self.search(text, at):
            yield found.start()
            at = found.start() + _STEP_CHARACTERS

    def undo(self, text: str) -> str:
        return "".join(map(self._undo, self._pieces(text)))


def _layer(sign: str, escape: str, meaning: Callable[[str], str]) -> _Layer:
    return _Layer(sign, escape, partial(re.compile(escape).sub, lambda found: meaning(found[0])))


# A terminal's codes: colours and moves of the cursor, links and titles, and the choice of a character set.
_CODE = r"\x1b(?:\[[0-?]{0,64}+[@-~]|\][^\x07\x1b\x1e]{0,1024}+(?:\x07|\x1b\\)|[()][0-B])"
_CODES = _layer("\x1b", _CODE, lambda code: " " if code[1] == "[" and code[-1] not in "mK" else "")

_HEX = "[0-9a-fA-F]"
_BACKSLASHED = re.compile(
    rf"\\(?:[!-/:-@\[-`{{-~abefnrtv]|u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|u\{{{_HEX}{{1,5}}\}}"
    rf"|U000{_HEX}{{5}}|x{_HEX}{{2}}(?:\\x[89abAB]{_HEX}){{0,3}}|[0-3][0-7]{{2}}(?:\\2[0-7]{{2}}){{0,3}})"
)
_CONTROLS = dict(zip("abefnrtv", "\a\b\x1b\f\n\r\t\v", strict=True))
# Paths of Windows that stand in no quotes, and that cannot be mistaken for lines or for numbered characters.
_ONLY_PATHS = re.compile(r"""(?:[^\\"']*+(?<=\b[A-Za-z]:)(?:\\(?![nux\d])[\w.$-]{2,}+){2,}+)++[^\\]*+""")


@lru_cache(maxsize=2**12)
def _unescaped(escape: str) -> str:
    if len(escape) == 2:
        return _CONTROLS.get(escape[1], escape[1])
    if "{" in escape:
        return chr(int(escape[3:-1], 16))
    if escape[1] == "u":
        return str(json.loads(f'"{escape}"'))
    characters = escape.encode().decode("unicode_escape")
    try:
        # The repr of bytes spells a character in UTF-8, and that of a string by its number.
        return characters.encode("latin-1").decode()
    except UnicodeError:
        return characters


def _unescape(text: str) -> str:
    # The commonest escapes are far quicker to replace than to match. A backslash waits as a unit separator.
    text = text.replace("\\\\", "\x1f").replace("\\n", "\n").replace('\\"', '"')
    return _BACKSLASHED.sub(lambda found: _unescaped(found[0]), text).replace("\x1f", "\\")


_BACKSLASHES = _Layer("\\", _BACKSLASHED.pattern, _unescape)
# Backslashes come first, since the others can be within JSON or a repr.
_LAYERS = (
    _BACKSLASHES,
    _layer("%", rf"%{_HEX}{{2}}(?:%[89abAB]{_HEX}){{0,3}}", unquote),
    _layer("&", rf"&(?:[A-Za-z]\w{{1,31}}+|#[0-9]{{1,7}}+|#[xX]{_HEX}{{1,6}}+);", html.unescape),
    # A colour that has lost its first character, as in a pasted log.
    _layer("[", r"\[[0-9][0-9;]{0,63}+m", lambda code: ""),
    # A manual page is made bold by typing over a character.
    _Layer("\b", "\b", partial(re.compile("[^\b\x1e]\b").sub, ""), piece=".{1,4096}+\b?"),
)


def without_colours(text: str) -> str:
    """As a terminal shows it."""
    return _CODES.undo(text) if _CODES.sign in text else text


def without_backslashes(text: str) -> str:
    return _BACKSLASHES.undo(text)


def _near_escapes(text: str, layers: list[_Layer]) -> Iterator[str]:
    """Stretches of the text that cut no word in two."""
    start = end = 0
    for place in heapq.merge(*(layer.places(text) for layer in layers)):
        if (far := max(place - _NEAR_CHARACTERS, end)) < place:
            cut = max(text.rfind(" ", end, far), text.rfind("\n", end, far), text.rfind(BARRIER, end, place))
            if cut > end:
                yield text[start:end]
                start = cut
        if (far := place + _STEP_CHARACTERS + _NEAR_CHARACTERS) > end:
            cut = text.find(BARRIER, place + _STEP_CHARACTERS, far)
            end = cut if cut >= 0 else _REST_OF_WORD.match(text, far).end()  # type: ignore[union-attr]
    yield text[start:end]


def may_have_escapes(text: str) -> bool:
    for layer in _LAYERS:  # noqa: SIM110 - every event passes here, and `any` takes twice as long
        if layer.sign in text and layer.search(text):
            return True
    return False


def readings(text: str) -> Iterator[str]:
    """One at a time, since together they can take many times the text's memory."""
    yield text
    for _ in range(_MOST_LAYERS):
        if not (layers := [layer for layer in _LAYERS if layer.sign in text and layer.search(text)]):
            return
        text = BARRIER.join(filter(None, _near_escapes(text, layers)))
        if layers[0] is _BACKSLASHES and _ONLY_PATHS.fullmatch(text):
            del layers[0]
        for layer in layers:
            # Some escapes stand for themselves, such as `&unknown;`.
            if (undone := layer.undo(text)) != text:
                break
        else:
            return
        text = undone = without_colours(undone)
        yield text
