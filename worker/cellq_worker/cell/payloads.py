"""The fields of a payload that mean something to cellq. A payload is any JSON, so each may be anything."""

import msgspec
from msgspec import Raw, Struct

from cellq_core.errors import Refused
from cellq_core.json import jsontext

ROLES = {"user_message": "user", "agent_message": "assistant", "system_message": "system"}

_ABSENT = Raw()


class Fields(Struct, gc=False):
    """Each is JSON as it was sent, or empty if the payload has no such field."""

    role: Raw = _ABSENT
    content: Raw = _ABSENT
    name: Raw = _ABSENT
    tool_calls: Raw = _ABSENT
    tool_call_id: Raw = _ABSENT
    id: Raw = _ABSENT
    call_id: Raw = _ABSENT
    tool: Raw = _ABSENT
    args: Raw = _ABSENT
    output: Raw = _ABSENT
    summary: Raw = _ABSENT
    keep_from: Raw = _ABSENT


_FIELDS = msgspec.json.Decoder(Fields)
_LIST = msgspec.json.Decoder(list[Raw])
_TEXT = msgspec.json.Decoder(str)


def fields_of(payload: bytes) -> Fields:
    try:
        return jsontext.decode(_FIELDS, payload)
    except Refused:
        return Fields()


def elements_of(value: Raw) -> list[bytes]:
    """An array's elements; none for anything else."""
    text = bytes(value)
    return [bytes(element) for element in jsontext.decode(_LIST, text)] if text.startswith(b"[") else []


def text_of(value: Raw) -> str | None:
    """The value if it is a string that UTF-8 can hold."""
    try:
        return _TEXT.decode(value) if value else None
    except ValueError:
        return None
