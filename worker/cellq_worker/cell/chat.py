"""Events as OpenAI chat messages.

Tool traffic has two spellings: `tool_call` and `tool_result` events with cellq's own fields, and chat
messages stored whole as payloads. A stored message that a model would accept is passed on byte for byte.
"""

from collections.abc import Sequence

from msgspec import Raw

from cellq_core.json import jsontext
from cellq_worker.cell.payloads import ROLES, Fields, elements_of, fields_of, text_of

TOOL_CALL, TOOL_RESULT = "tool_call", "tool_result"
EVENT_TYPES = (*ROLES, TOOL_CALL, TOOL_RESULT)

_STORED_ROLES = {"system": ("system", "developer"), "user": ("user",), "assistant": ("assistant",)}


def _is_null(value: Raw) -> bool:
    return len(value) <= 4 and bytes(value) in (b"", b"null")


def _as_string(value: Raw) -> bytes:
    """A JSON string: the value itself if it is one, else its JSON text."""
    text = bytes(value)
    return text if text.startswith(b'"') else jsontext.dumps(text.decode())


def content_of(value: Raw) -> bytes | None:
    """The value as a message's content, which is text or a list of parts; None if it is empty."""
    if _is_null(value):
        return None
    text = bytes(value)
    if text.startswith(b"["):
        parts = elements_of(value)
        if all(part.startswith(b"{") for part in parts):
            return text if parts else None
    return None if text == b'""' else _as_string(value)


def _pairing_id(value: Raw) -> str | None:
    return None if _is_null(value) else str(jsontext.loads(_as_string(value)))


def call_ids(event_type: str, fields: Fields) -> list[str | None]:
    """The id of each call that the event makes; None for a call that no result could answer."""
    if event_type == TOOL_CALL:
        return [_pairing_id(fields.call_id) if text_of(fields.tool) else None]
    if event_type == "agent_message":
        return [text_of(fields_of(call).id) for call in elements_of(fields.tool_calls)]
    return []


def _answered(fields: Fields) -> Raw:
    return fields.call_id if _is_null(fields.tool_call_id) else fields.tool_call_id


def answered_id(fields: Fields) -> str | None:
    return _pairing_id(_answered(fields))


def message(event_type: str, payload: bytes, kept_calls: Sequence[int] = ()) -> bytes:
    """A user, agent or system event, with only those of its calls whose indexes are given."""
    fields, role = fields_of(payload), ROLES[event_type]
    content, calls = content_of(fields.content), elements_of(fields.tool_calls)
    if (
        text_of(fields.role) in _STORED_ROLES[role]
        and (content == bytes(fields.content) if content else not bytes(fields.content).startswith(b"["))
        and (_is_null(fields.tool_calls) or 0 < len(kept_calls) == len(calls))
    ):
        return payload
    members = [b'"role":"%b"' % role.encode(), b'"content":%b' % (content or b"null")]
    if text_of(fields.name):
        members.append(b'"name":%b' % bytes(fields.name))
    if kept_calls:
        members.append(b'"tool_calls":[%b]' % b",".join(calls[index] for index in kept_calls))
    return b"{%b}" % b",".join(members)


def call(payload: bytes) -> bytes:
    """A `tool_call` event, as an element of `tool_calls`."""
    fields = fields_of(payload)
    arguments = b'"{}"' if _is_null(fields.args) else _as_string(fields.args)
    function = b'{"name":%b,"arguments":%b}' % (bytes(fields.tool), arguments)
    return b'{"id":%b,"type":"function","function":%b}' % (_as_string(fields.call_id), function)


def result(payload: bytes) -> bytes:
    fields = fields_of(payload)
    call_id = _as_string(_answered(fields))
    content = content_of(fields.content) or (b'""' if _is_null(fields.output) else _as_string(fields.output))
    if text_of(fields.role) == "tool" and (bytes(fields.tool_call_id), bytes(fields.content)) == (
        call_id,
        content,
    ):
        return payload
    name = b',"name":%b' % bytes(fields.name) if text_of(fields.name) else b""
    return b'{"role":"tool","tool_call_id":%b%b,"content":%b}' % (call_id, name, content)
