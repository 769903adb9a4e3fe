"""JSON that passes through as the bytes that were sent.

msgspec does the work. It rejects some JSON that cellq must keep (lone surrogate escapes, numbers past a
float's range or of thousands of digits), and for that the standard library steps in.
"""

import json
import re
from decimal import Decimal
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

import msgspec

from cellq_core import limits
from cellq_core.errors import InvalidRequest, TooLarge

T = TypeVar("T")

_decode = msgspec.json.Decoder().decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

# A parsed value can take sixty times the bytes of its text, so no more than about this many are parsed
# for the sake of a comparison.
_SORTED_VALUES = 500_000

_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_ERROR_OFFSET = re.compile(r"\(byte (\d+)\)")
_CONSTANT = re.compile(rb"NaN|Infinity")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'[]{}"')
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidRequest(f"{name} is not JSON; send null or a string in its place.")


def _integer(digits: str) -> int | Decimal:
    # Python converts long digit strings in quadratic time, and refuses past 4,300 digits.
    return int(digits) if len(digits) <= 4000 else Decimal(digits)


def _loads_slowly(text: bytes) -> Any:
    try:
        return json.loads(text.decode(), parse_constant=_refuse_constant, parse_int=_integer)
    except ValueError as error:
        raise InvalidRequest(f"This is not valid JSON: {error}.") from None


def _too_deep() -> TooLarge:
    return TooLarge(f"The JSON is nested more than {limits.NESTING_LEVELS} levels deep.")


def check_syntax(text: bytes) -> None:
    """Refuse what is not JSON, without building its values."""
    try:
        text.decode()
        # Changing a surrogate escape's first digit makes it an ordinary escape, and nothing else valid.
        _skip(text.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0"))
    except ValueError as error:
        offset = _ERROR_OFFSET.search(str(error))
        if offset and (constant := _CONSTANT.match(text, int(offset[1]))):
            _refuse_constant(constant[0].decode())
        cause = str(error).removeprefix("JSON is malformed: ")
        raise InvalidRequest(f"This is not valid JSON: {cause}.") from None


def check_nesting(text: bytes, most: int = limits.NESTING_LEVELS) -> None:
    if len(text) <= most or text.count(b"[") + text.count(b"{") <= most:
        return
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_BRACKET_STEPS)).cast("b")
    if most + 1 in accumulate(steps):
        raise _too_deep()


def checked(text: bytes) -> bytes:
    """One JSON value without the space around it, which is safe to set into other JSON."""
    try:
        check_syntax(text)
    except RecursionError:
        raise _too_deep() from None
    return text.strip()


def loads(text: bytes) -> Any:
    """Any JSON as Python values. An integer of over 4,000 digits comes as a `Decimal`."""
    try:
        try:
            return _decode(text)
        except ValueError:
            return _loads_slowly(text)
    except RecursionError:
        raise _too_deep() from None


def dumps(value: Any) -> bytes:
    """Python values as JSON, keeping key order. Refuses what JSON cannot hold, where msgspec writes null."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise TooLarge(f"The value is nested more than {limits.NESTING_LEVELS} levels deep.") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The value cannot be written as JSON: {error}.") from None
    # A lone surrogate can only stand inside a string, where its backslash form is its JSON escape.
    return text.encode(errors="backslashreplace")


def may_have_over(text: bytes, values: int) -> bool:
    """Judged without parsing, so signs inside strings count too."""
    return len(text) > values and sum(map(text.count, b",[{")) > values


def canonical(text: bytes) -> bytes:
    """Check that `text` is JSON within the limits, and return a form that ignores key order and spacing.

    Text with hundreds of thousands of values is checked, and returned as it is.
    """
    check_nesting(text)
    if may_have_over(text, _SORTED_VALUES):
        check_syntax(text)
        return text
    try:
        return _encode_sorted(_decode(text))
    except ValueError:
        return json.dumps(_loads_slowly(text), sort_keys=True, default=str).encode()


def decode(decoder: "msgspec.json.Decoder[T]", text: bytes) -> T:
    """Decode a typed document whose `Raw` fields may hold any JSON. Raises `InvalidRequest` or `TooLarge`."""
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            check_syntax(text)
        first, second = (_decode_masked(decoder, text, mask) for mask in (rb"\ufffd", rb"\ufffc"))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidRequest(f"{error}.") from None
    if first != second:
        raise InvalidRequest("A lone surrogate escape can stand in a payload or a value, but not in a name.")
    return first


def without_lone_surrogates(text: bytes, mask: bytes = rb"\ufffd") -> bytearray:
    """Valid JSON with another escape in place of each half of a surrogate pair that stands alone."""
    buffer = bytearray(text)
    for escape in _ESCAPE.finditer(text):
        if escape.lastindex:
            buffer[escape.start() : escape.end()] = mask
    return buffer


def _decode_masked(decoder: "msgspec.json.Decoder[T]", text: bytes, mask: bytes) -> T:
    """Hide lone surrogates from msgspec. `Raw` fields are views of the buffer, so they get theirs back."""
    buffer = without_lone_surrogates(text, mask)
    value = decoder.decode(buffer)
    buffer[:] = text
    return value
