"""Reading a JSON document of any length, one value in memory at a time.

The caller walks the outer objects and arrays, and takes each value within as the bytes that it was written
as. The reader only finds where a value ends; whoever takes one must still parse it.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO, NoReturn

from cellq_core import limits
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.json import jsontext

_READ_BYTES = 256 * 2**10
# Room for the largest payload, indented or in base64, and for the objects that a payload stands in.
VALUE_BYTES = 4 * limits.REQUEST_BYTES
_LEVELS = limits.NESTING_LEVELS + 8

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(_STRING + rb'|[^ \t\r\n",:\[\]{}]++(?=.)', re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+", re.DOTALL)
_UNSPACED = re.compile(rb'(?:[^ \t\r\n"]++|' + _STRING + rb")++", re.DOTALL)


def minify(text: bytes) -> bytes:
    """Valid JSON without its spacing. Numbers, escapes and key order stay as they are."""
    # A substitution would hold every piece as an object of its own, at ten times the size.
    kept = bytearray()
    for piece in _UNSPACED.finditer(text):
        kept += piece[0]
    return bytes(kept)


class JsonStream:
    """Raises `InvalidRequest` or `TooLarge` for a document that it cannot follow."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._buffer = file.read(_READ_BYTES)
        self._at = len(BOM_UTF8) if self._buffer.startswith(BOM_UTF8) else 0
        self._dropped_bytes = 0
        # Whether any space has been seen inside the outer objects and arrays.
        self.spaced = False

    def peek(self) -> bytes:
        """The next byte other than space, or none at the end."""
        while True:
            end = self._match_end(_SPACE, self._at)
            self.spaced |= end > self._at
            self._at = end
            if end < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def keys(self) -> Iterator[str]:
        """An object's keys. The caller takes or skips each one's value before asking for the next."""
        for _ in self._members(b"{", b"}"):
            if self.peek() != b'"':
                self._fail("a key in quotes")
            key: str = jsontext.loads(self.value())
            self._expect(b":")
            yield key

    def values(self) -> Iterator[bytes]:
        """An array's elements."""
        for _ in self._members(b"[", b"]"):
            yield self.value()

    def value(self) -> bytes:
        first = self.peek()
        if not first or first in b",:]}":
            self._fail("a value")
        length = self._container_length() if first in b"[{" else self._scalar_length()
        self._at += length
        return self._buffer[self._at - length : self._at]

    def skip(self) -> None:
        """Pass over a value, checking that it is JSON. It may be an object or array of any length."""
        first = self.peek()
        if first == b"{":
            parts = (self.value() for _ in self.keys())
        else:
            parts = (part for part in (self.values() if first == b"[" else [self.value()]))
        for part in parts:
            jsontext.check_syntax(part)

    def finish(self) -> None:
        if self.peek():
            self._fail("the end of the document")

    def _members(self, opening: bytes, closing: bytes) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == b",":
                self._at += 1
                yield
        self._expect(closing)

    def _scalar_length(self) -> int:
        while not (found := _SCALAR.match(self._buffer, self._at)):
            self._require_more()
        return found.end() - self._at

    def _container_length(self) -> int:
        length = depth = 0
        while True:
            end = self._match_end(_UP_TO_BRACKET, self._at + length)
            length = end - self._at
            byte = self._buffer[end : end + 1]
            if byte in b'"':
                # The buffer ends here, or inside the string that starts here.
                self._require_more()
                continue
            length += 1
            depth += 1 if byte in b"[{" else -1
            if not depth:
                return length
            if depth > _LEVELS:
                raise TooLarge(f"The JSON is nested more than {limits.NESTING_LEVELS} levels deep.")

    def _match_end(self, pattern: re.Pattern[bytes], start: int) -> int:
        found = pattern.match(self._buffer, start)
        return found.end() if found else start

    def _read_more(self) -> bool:
        # Doubling keeps the rescans of one long value linear in all.
        kept = self._buffer[self._at :]
        more = self._file.read(max(_READ_BYTES, min(len(kept), VALUE_BYTES - len(kept))))
        self._dropped_bytes += self._at
        self._buffer, self._at = kept + more, 0
        return bool(more)

    def _require_more(self) -> None:
        start = self._dropped_bytes + self._at
        if len(self._buffer) - self._at >= VALUE_BYTES:
            raise TooLarge(f"The value at byte {start} is over {VALUE_BYTES // 2**20} MiB.")
        if not self._read_more():
            raise InvalidRequest(f"The JSON is cut short, inside the value that starts at byte {start}.")

    def _expect(self, byte: bytes) -> None:
        if self.peek() != byte:
            self._fail(repr(byte.decode()))
        self._at += 1

    def _fail(self, wanted: str) -> NoReturn:
        problem = "is not as expected" if self.peek() else "is cut short"
        raise InvalidRequest(f"The JSON {problem}: byte {self._dropped_bytes + self._at} should be {wanted}.")
