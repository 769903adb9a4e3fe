"""The export document: the shapes of its entries, and how to find its sections in a saved file.

`meta`, `events`, `messages`, `kv` and `checkpoints` show the active branch, and are all that a cellz export
has. The other sections make an import lossless.
"""

from collections.abc import Iterator
from typing import IO

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from cellq_core.api.shapes import ForkOrigin, Outcome
from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext
from cellq_core.json.jsonstream import JsonStream

# Only a thread's export is in the second format, for its `record_marks`.
FORMAT_VERSION, THREAD_FORMAT_VERSION = 1, 2


class ExportedMeta(Struct):
    """What an import takes from `meta`, which is a `Cell`."""

    id: str
    created_at: str
    event_sequence: int | None = None
    name: str | None = None
    status: str = "active"
    updated_at: str | None = None
    metadata: Raw = Raw(b"{}")
    kind: str = "session"
    caller_id: str | None = None
    outcome: Outcome | None = None
    summary: str | None = None
    ended_at: str | None = None
    expires_at: str | None = None
    idle_seconds: int | None = None
    forked_from: ForkOrigin | None = None


class ExportedEvent(Struct, kw_only=True, gc=False):
    """An `Event`, and what else is set of it. With no `parent_sequence`, it follows the one before it."""

    sequence: int
    id: str
    cell_id: str = ""
    turn_id: str | None = None
    event_type: str
    payload: Raw
    created_at: str
    parent_sequence: int | UnsetType | None = UNSET
    key: str | UnsetType = UNSET
    # The last KV change before it on its branch, where it starts one.
    kv_version: int | UnsetType = UNSET


class ExportedChange(Struct, omit_defaults=True, gc=False):
    """A KV write that was made after the event `sequence`. With no `value`, it removed the key."""

    version: int
    sequence: int
    key: str
    created_at: str
    value: Raw = Raw()


class ExportedCheckpoint(Struct, kw_only=True, gc=False):
    id: str
    cell_id: str = ""
    sequence: int
    label: str
    created_at: str
    kv_version: int | None = None
    # Its place among the cell's checkpoints, by age.
    number: int | None = None


class ExportedRecord(Struct, gc=False):
    """JSON holds the key and the value as base64."""

    key: bytes
    version: int
    value: bytes


class _Named(Struct):
    id: str


_NAMED = msgspec.json.Decoder(_Named)


def sections(stream: JsonStream) -> Iterator[str]:
    """The names of the sections, with or without `{"export": ...}` around them. Take each one's value."""
    for key in stream.keys():  # noqa: SIM118
        if key == "export" and stream.peek() == b"{":
            yield from stream.keys()
        else:
            yield key


def exported_id(file: IO[bytes]) -> str | None:
    """The `meta.id` of an export document, or None for anything else, such as a transcript.

    It reads only as far as it must to tell. An export that breaks off before its id raises `Refused`.
    """
    stream = JsonStream(file)
    seen = set()
    meta = b""
    try:
        for key in stream.keys():  # noqa: SIM118
            wrapped = key == "export" and stream.peek() == b"{"
            for name in stream.keys() if wrapped else [key]:
                seen |= {key, name}
                if name == "meta":
                    meta = stream.value()
                if meta and seen & {"export", "events"}:
                    return _id_in(meta)
                if name != "meta":
                    stream.skip()
    except InvalidRequest:
        if seen & {"export", "events"}:
            raise
    if {"export", "events"} <= seen:
        raise InvalidRequest("The export has no meta.")
    return None


def _id_in(meta: bytes) -> str:
    try:
        return jsontext.decode(_NAMED, meta).id
    except InvalidRequest as error:
        raise InvalidRequest(f"The export's meta is not valid. {error}") from None
