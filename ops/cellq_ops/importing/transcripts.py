"""Reads a file of conversations: JSON Lines, which are read a line at a time, or one JSON document."""

import io
import re
from collections.abc import Iterable, Iterator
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
from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript import pairing, read
from cellq_ops.importing import foreign, formats, sessions
from cellq_ops.importing.conversation import Conversation, Unreadable, active_branch
from cellq_ops.importing.sessions import SessionFormat

_PLACE = re.compile(r": line (\d+) column (\d+) \(char \d+\)")
_START_BYTES = 64 * 2**10
# How far down a file's messages can stand.
_OUTER_LEVELS = 6
_UNKNOWN = (
    'A transcript is {"id": ..., "messages": [...]}, an array of messages, or in a format of Claude Code,'
    " Codex, OpenAI, Anthropic, Gemini, Bedrock, ADK, LangChain, Pydantic AI, the AI SDK, ShareGPT"
    " or ChatGPT."
)
_ADVICE = "With --keep-unread it is stored as it is."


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

    def left_out(self) -> pairing.LeftOut:
        """The calls with no result and the results with no call, on the branch that will be active."""
        events = [event for _, event in active_branch(self.events, self.parents)]
        return pairing.left_out([read(event.event_type, bytes(event.payload)) for event in events[::-1]])


def read_transcripts(file: IO[bytes], *, keep_unread: bool = False) -> Iterator[Transcript]:
    """Read from the start of a file that can seek. Raises `InvalidRequest`, naming line and format."""
    file.seek(0)
    if refusal := foreign.refusal_by_start(start := file.read(_START_BYTES)):
        raise InvalidRequest(refusal)
    file.seek(0)
    text, reader = (
        io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape"),
        _Reader(keep_unread),
    )
    try:
        yield from reader.read((line, _checked(line, document)) for line, document in _documents(text))
    except Unreadable as error:
        named = [f"The file was read as {reader.format_name}."] if reader.format_name else []
        raise InvalidRequest(" ".join([str(error), _ADVICE, *named])) from None
    except InvalidRequest as error:
        name = reader.format_name or _name_by_marker(start)
        raise InvalidRequest(f"{error} The file was read as {name}." if name else str(error)) from None
    finally:
        text.detach()


def _name_by_marker(start: bytes) -> str | None:
    """What a file that cannot be parsed seems to be."""
    known = (*sessions.AGENTS, *formats.WHOLE, sessions.MESSAGES)
    return next((each.name for each in known if all(map(start.__contains__, each.marker.split()))), None)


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
        kind = Unreadable if isinstance(error, Unreadable) else InvalidRequest
        raise kind(f"{place}: {error}") from None


def _session_format(first: Value) -> SessionFormat | None:
    """The format in which this is only one entry of a conversation."""
    kind = next((each for each in (*sessions.AGENTS, sessions.MESSAGES) if each.fits(first)), None)
    is_whole = first["messages"].is_array or (kind is sessions.MESSAGES and formats.format_of(first))
    return None if is_whole else kind


class _Reader:
    def __init__(self, keeps_unread: bool) -> None:
        self._keeps_unread = keeps_unread
        self.format_name: str | None = None

    def read(self, documents: Iterator[tuple[int, Value]]) -> Iterator[Transcript]:
        line, first = next(documents)
        placed = ((f"Line {line}", value) for line, value in chain([(line, first)], documents))
        if not first.is_array and (kind := self._listed_as(f"Line {line}", first)):
            yield self._session("The file", placed, kind)
            return
        for place, value in placed:
            if not (elements := value.elements):
                yield self._whole(place, value)
            elif kind := self._listed_as(place, elements[0]):
                # A plain message is known by its number.
                entry = "" if kind is sessions.MESSAGES else ", entry {}"
                yield self._session(
                    place, ((place + entry.format(n), each) for n, each in enumerate(elements, 1)), kind
                )
            else:
                for number, element in enumerate(elements, 1):
                    yield self._whole(f"Session {number} of the array", element)

    def _listed_as(self, place: str, first: Value) -> SessionFormat | None:
        """The format of a list that starts with this, or None if it is a list of whole conversations."""
        name = foreign.never_read(first)
        kind = _session_format(first)
        if name or not (kind or formats.format_of(first) or first.is_array):
            self._cannot_read(place, first, name)
            return sessions.AS_IT_IS
        name = foreign.sometimes_read(first) if kind is sessions.MESSAGES else None
        self.format_name = name or (kind.name if kind else None)
        return kind

    def _cannot_read(self, place: str, value: Value, name: str | None) -> None:
        if self._keeps_unread:
            return
        self.format_name = None
        if name:
            raise Unreadable(f"{place}: This is {name}, which cellq cannot read.")
        names = ", ".join(repr(each[:40]) for each in list(value.members)[:8])
        found = f"an object with the fields {names}" if names else repr(value.source.decode()[:20] or "[]")
        raise Unreadable(f"{place}: {_UNKNOWN} This is {found}, in no format that cellq knows.")

    def _session(self, place: str, entries: Iterable[tuple[str, Value]], kind: SessionFormat) -> Transcript:
        """Each entry comes with its place in the file."""
        found = Conversation(self._keeps_unread)
        for entry_place, entry in entries:
            with _at(entry_place):
                kind.add(found, entry)
        with _at(place):
            if kind.check:
                kind.check(found)
            return _transcript(place, found)

    def _whole(self, place: str, value: Value) -> Transcript:
        if value.is_array and (kind := self._listed_as(place, next(iter(value.elements), NOTHING))):
            return self._session(place, ((place, each) for each in value.elements), kind)
        if (name := foreign.never_read(value)) or (whole := formats.format_of(value)) is None:
            self._cannot_read(place, value, name)
            return self._session(place, [(place, value)], sessions.AS_IT_IS)
        self.format_name = foreign.sometimes_read(value) or whole.name
        with _at(place):
            return _transcript(place, formats.conversation_in(value, whole, self._keeps_unread))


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
