"""Reads a file of conversations: JSON Lines, which are read a line at a time, or one JSON document."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from typing import IO

import msgspec
from msgspec import Raw

from cellq import NewEvent
from cellq_core import limits
from cellq_core.api.cells import Create
from cellq_core.errors import InvalidRequest, Refused
from cellq_core.identity import check_id
from cellq_core.json import jsontext
from cellq_core.json.values import Value
from cellq_ops.importing import formats
from cellq_ops.importing.formats import Conversation

_PLACE = re.compile(r": line (\d+) column (\d+) \(char \d+\)")
_ZIP = b"PK\3\4"
_START_BYTES = 64 * 2**10
# How far down a file's messages can stand.
_OUTER_LEVELS = 6
_UNKNOWN = (
    'A transcript is {"id": ..., "messages": [...]}, an array of messages, or in a format of Claude Code,'
    " Codex, OpenAI, Anthropic, Gemini, ShareGPT or ChatGPT."
)


@dataclass(frozen=True)
class Transcript:
    # Where it stands in its file, for messages.
    place: str
    id: str
    name: str | None
    events: list[NewEvent]
    # As in `Conversation`.
    parents: dict[int, int]
    # The fields beside its id and its messages, if there are any.
    metadata: Raw | None


def read_transcripts(file: IO[bytes]) -> Iterator[Transcript]:
    """Read from the start of a file that can seek. Raises `InvalidRequest`, naming line and format."""
    file.seek(0)
    if (start := file.read(_START_BYTES)).startswith(_ZIP):
        raise InvalidRequest(
            "This is a zip archive. Unpack it; of a ChatGPT export, import conversations.json."
        )
    file.seek(0)
    text, reader = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape"), _Reader()
    try:
        yield from reader.read((line, _checked(line, document)) for line, document in _documents(text))
    except InvalidRequest as error:
        name = reader.format_name or formats.name_by_marker(start)
        raise InvalidRequest(f"{error} The file was read as {name}." if name else str(error)) from None
    finally:
        text.detach()


def _documents(text: IO[str]) -> Iterator[tuple[int, bytes]]:
    """Each JSON text of the file, with the number of its first line."""
    lines = ((number, _encode(number, line)) for number, line in enumerate(text, 1))
    filled = ((number, line) for number, line in lines if line.strip())
    first = next(filled, None)
    if first is None:
        raise InvalidRequest("The file is empty.")
    if _is_whole(first[1]):
        yield from chain([first], filled)
        return
    rest = [line for _, line in lines]
    second = next((line for line in rest if line.strip()), b"")
    # An object that is cut short, with a whole one on the next line, is a broken line and no document.
    broken = first[1].lstrip().startswith(b"{") and second.startswith(b"{") and _is_whole(second)
    document = b"".join([first[1], *rest])
    yield first[0], first[1] if broken and not _is_whole(document) else document


def _encode(number: int, line: str) -> bytes:
    try:
        return line.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"Line {number} is not UTF-8; save the file in that encoding.") from None


def _is_whole(text: bytes) -> bool:
    try:
        jsontext.check_nesting(text, limits.NESTING_LEVELS + _OUTER_LEVELS)
        jsontext.check_syntax(text)
    except Refused:
        return False
    return True


def _checked(line: int, document: bytes) -> Value:
    """Only a broken document is parsed whole, which takes many times its size, for the place of its fault."""
    try:
        if not _is_whole(document):
            jsontext.check_nesting(document, limits.NESTING_LEVELS + _OUTER_LEVELS)
            jsontext.loads(document.rstrip())
        return Value(document.strip())
    except Refused as error:
        if found := _PLACE.search(str(error)):
            cause = str(error)[: found.start()].removesuffix(" at").removesuffix(" starting")
            row, column = int(found[1]) - 1, int(found[2])
            rest = document.split(b"\n")[row].decode()[column - 1 :][:20].rstrip()
            near = f"at {rest!r}" if rest else "at the end of the line"
            raise InvalidRequest(f"Line {line + row}, column {column}: {cause}, {near}.") from None
        place = f"From line {line}" if b"\n" in document.strip() else f"Line {line}"
        raise InvalidRequest(f"{place}: {error}") from None


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise InvalidRequest(f"{place}: {error}") from None


def _session_format(first: Value) -> formats.SessionFormat | None:
    """The format in which this is only one entry of a conversation."""
    kind = next((each for each in formats.SESSIONS if each.fits(first)), None)
    is_whole = first["messages"].is_array or (kind is formats.MESSAGES and formats.format_of(first))
    return None if is_whole else kind


class _Reader:
    def __init__(self) -> None:
        self.format_name: str | None = None

    def read(self, documents: Iterator[tuple[int, Value]]) -> Iterator[Transcript]:
        first = next(documents)
        placed = ((f"Line {line}", value) for line, value in chain([first], documents))
        if kind := _session_format(first[1]):
            yield self._session("The file", placed, kind)
            return
        for place, value in placed:
            elements = value.elements
            if not elements:
                yield self._whole(place, value)
            elif formats.format_of(elements[0]) and not _session_format(elements[0]):
                for number, element in enumerate(elements, 1):
                    yield self._whole(f"Session {number} of the array", element)
            else:
                kind = _session_format(elements[0]) or formats.MESSAGES
                yield self._session(place, ((place, element) for element in elements), kind)

    def _session(
        self, place: str, entries: Iterator[tuple[str, Value]], kind: formats.SessionFormat
    ) -> Transcript:
        self.format_name = kind.name
        found = formats.session_in(entries, kind)
        with _at(place):
            return _transcript(place, found)

    def _whole(self, place: str, value: Value) -> Transcript:
        with _at(place):
            if (kind := formats.format_of(value)) is None:
                raise InvalidRequest(_UNKNOWN)
            self.format_name = kind.name
            return _transcript(place, formats.conversation_in(value, kind))


def _transcript(place: str, found: Conversation) -> Transcript:
    metadata = msgspec.json.encode(found.rest)
    Create(found.name, metadata).check()
    jsontext.check_nesting(metadata)
    cell_id = jsontext.loads(found.id.source or b"null")
    if cell_id is None:
        digest = blake2b(jsontext.canonical(metadata), digest_size=12)
        for event in found.events:
            digest.update(jsontext.canonical(bytes(event.payload)))
        cell_id = f"chat-{digest.hexdigest()}"
    elif type(cell_id) not in (str, int):
        raise InvalidRequest("The id must be a string or a whole number.")
    described = Raw(metadata) if found.rest else None
    return Transcript(place, check_id(str(cell_id)), found.name, found.events, found.parents, described)
