"""Reads chat transcripts: JSON Lines of `{id?, messages}`, or one JSON array of messages.

A file of lines is read a line at a time. Each message is kept as the JSON that the file holds.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from typing import IO, Any

import msgspec
from msgspec import Raw

from cellq import NewEvent
from cellq_core import limits
from cellq_core.api.cells import Create
from cellq_core.errors import InvalidRequest, Refused
from cellq_core.identity import check_id
from cellq_core.json import jsontext

EVENT_TYPES = {
    "system": "system_message",
    "developer": "system_message",
    "user": "user_message",
    "assistant": "agent_message",
    "tool": "tool_result",
}
# What a request needs beside its one message.
_MESSAGE_BYTES = limits.REQUEST_BYTES - 256

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ITEMS = msgspec.json.Decoder(list[Raw])
_PLACE = re.compile(r": line (\d+) column (\d+) \(char \d+\)")


@dataclass(frozen=True)
class Transcript:
    # Where it stands in its file, for messages.
    place: str
    id: str
    events: list[NewEvent]
    # The fields beside `id` and `messages`, if there are any.
    metadata: Raw | None


def read_transcripts(file: IO[bytes]) -> Iterator[Transcript]:
    """Read from the start of a file that can seek. Raises `InvalidRequest`, naming the line."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    try:
        for line, document in _documents(text):
            yield from _transcripts_in(line, document)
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
        _parse(1, text)
    except Refused:
        return False
    return True


def _parse(line: int, document: bytes) -> Any:
    try:
        # The messages of a transcript stand up to three levels down.
        jsontext.check_nesting(document, limits.NESTING_LEVELS + 3)
        return jsontext.loads(document.rstrip())
    except Refused as error:
        if found := _PLACE.search(str(error)):
            cause = str(error)[: found.start()].removesuffix(" at").removesuffix(" starting")
            row, column = int(found[1]) - 1, int(found[2])
            rest = document.split(b"\n")[row].decode()[column - 1 :][:20].rstrip()
            near = f"at {rest!r}" if rest else "at the end of the line"
            raise InvalidRequest(f"Line {line + row}, column {column}: {cause}, {near}.") from None
        place = f"From line {line}" if b"\n" in document.strip() else f"Line {line}"
        raise InvalidRequest(f"{place}: {error}") from None


def _transcripts_in(line: int, document: bytes) -> Iterator[Transcript]:
    value = _parse(line, document)
    sessions = [(f"Line {line}", document, value)]
    if isinstance(value, list) and value and all(map(_is_session, value)):
        items = zip(jsontext.decode(_ITEMS, document), value, strict=True)
        sessions = [(f"Session {n} of the array", bytes(raw), item) for n, (raw, item) in enumerate(items, 1)]
    for place, session, parsed in sessions:
        try:
            yield _transcript(place, session, parsed)
        except Refused as error:
            raise InvalidRequest(f"{place}: {error}") from None


def _is_session(value: Any) -> bool:
    return isinstance(value, dict) and "messages" in value and "role" not in value


def _transcript(place: str, document: bytes, value: Any) -> Transcript:
    if value and isinstance(value, list):
        value, fields = {"messages": value}, {"messages": Raw(document)}
    elif isinstance(value, dict) and isinstance(value.get("messages"), list):
        fields = jsontext.decode(_FIELDS, document)
    else:
        raise InvalidRequest('A transcript is {"id": ..., "messages": [...]}, or an array of messages.')
    messages = zip(jsontext.decode(_ITEMS, bytes(fields.pop("messages"))), value["messages"], strict=True)
    events = [_event(number, raw, message) for number, (raw, message) in enumerate(messages, 1)]
    fields.pop("id", None)
    metadata = msgspec.json.encode(fields)
    Create(metadata=metadata).check()
    cell_id = value.get("id")
    if cell_id is None:
        digest = blake2b(jsontext.canonical(metadata), digest_size=12)
        for event in events:
            digest.update(jsontext.canonical(bytes(event.payload)))
        cell_id = f"chat-{digest.hexdigest()}"
    elif type(cell_id) not in (str, int):
        raise InvalidRequest("The id must be a string or a whole number.")
    jsontext.check_nesting(metadata)
    return Transcript(place, check_id(str(cell_id)), events, Raw(metadata) if fields else None)


def _event(number: int, raw: Raw, message: Any) -> NewEvent:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in EVENT_TYPES:
        found = f"the role {role[:40]!r}" if isinstance(role, str) else "no role"
        raise InvalidRequest(f"Message {number} has {found}; a role is one of {', '.join(EVENT_TYPES)}.")
    if len(raw) > _MESSAGE_BYTES:
        raise InvalidRequest(f"Message {number} is over {limits.REQUEST_BYTES // 2**20} MiB.")
    jsontext.check_nesting(bytes(raw))
    return NewEvent(EVENT_TYPES[role], raw)
