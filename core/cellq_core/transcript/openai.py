"""Exchanges as OpenAI's chat messages.

A message that was stored in this form keeps every byte that the API accepts, the provider's own fields too.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from cellq_core.json.values import NOTHING, Value, array, fields, string
from cellq_core.transcript.pairing import Exchange
from cellq_core.transcript.turn import Attachment, Call, Content, Result, Text, Turn, Unread

_NOT_IN_A_TOOL_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_NOT_IN_A_NAME = re.compile(r"[\s<|\\/>]")
_TOOL_NAME_CHARACTERS = 64
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def tool_name(name: str) -> str:
    return _NOT_IN_A_TOOL_NAME.sub("_", name)[:_TOOL_NAME_CHARACTERS]


def is_on_the_web(url: str | None) -> bool:
    return url is not None and url.startswith(("https://", "http://"))


def _accepts(role: str, part: Value) -> bool:
    kind = part["type"].text or ""
    if kind == "text" or (kind, role) == ("refusal", "assistant"):
        return part[kind].source.startswith(b'"')
    needed = {"image_url": ["url"], "input_audio": ["data"], "file": ["file_data", "file_id"]}.get(kind, [])
    return role == "user" and part[kind].first(*needed).source.startswith(b'"')


def _attachment(part: Attachment) -> bytes | None:
    inline = f"data:{part.media_type};base64,{part.data}" if part.data and part.media_type else None
    if part.kind == "image" and (inline or is_on_the_web(part.url)):
        return fields(type="image_url", image_url=fields(url=inline or part.url))
    if inline and (audio_format := _AUDIO_FORMATS.get(part.media_type or "")):
        return fields(type="input_audio", input_audio=fields(data=part.data, format=audio_format))
    if inline and part.media_type == "application/pdf":
        return fields(type="file", file=fields(filename=part.name or "file.pdf", file_data=inline))
    if part.source["type"].text == "input_file" and (file_id := part.source["file_id"].text):
        return fields(type="file", file=fields(file_id=file_id))
    return None


def _part(role: str, part: Content, keep: bool) -> bytes:
    if (keep or isinstance(part, Attachment)) and _accepts(role, part.source):
        return part.source.source
    made = _attachment(part) if role == "user" and isinstance(part, Attachment) else None
    return made or fields(type="text", text=part.text)


def _content(role: str, parts: Sequence[Content], stored: Value) -> bytes | None:
    """None if there is none."""
    given = stored["content"]
    if given.source.startswith(b'"') and (given.source != b'""' or not parts):
        return given.source
    if (elements := given.elements) and all(_accepts(role, each) for each in elements):
        return given.source
    if len(parts) == 1 and isinstance(parts[0], Text | Unread):
        return string(parts[0].text)
    return array(_part(role, part, bool(stored)) for part in parts) if parts else None


def _name(name: str | None) -> bytes | None:
    return string(_NOT_IN_A_NAME.sub("_", name)) if name else None


def _changes(stored: Value, **wanted: bytes | None) -> dict[str, bytes | None]:
    """Leaves out what the message has already, however that is spelled."""
    return {
        name: source
        for name, source in wanted.items()
        if (stored[name] if source is None else Value(source).as_text() != stored[name].text)
    }


def _call(call: Call) -> bytes:
    stored, call_id, name = call.source, string(call.id or ""), string(tool_name(call.name))
    if stored["type"].text == "custom" and stored["custom"]["input"].text is not None:
        custom = stored["custom"].patched(**_changes(stored["custom"], name=name))
        return stored.patched(custom=custom, **_changes(stored, id=call_id))
    if not (function := stored["function"]).is_object:
        return fields(id=call_id, type="function", function=fields(name=name, arguments=call.arguments))
    patched = function.patched(**_changes(function, name=name, arguments=string(call.arguments)))
    return stored.patched(function=patched, **_changes(stored, id=call_id, type=b'"function"'))


def _message(turn: Turn) -> bytes:
    role, stored = "system" if turn.role == "summary" else turn.role, turn.source
    content, calls = _content(role, turn.content, stored), [_call(call) for call in turn.of(Call)]
    if not stored:
        listed = array(calls) if calls else None
        return fields(role=role, content=content or b"null", name=_name(turn.name), tool_calls=listed)
    changes = _changes(stored, name=_name(turn.name), function_call=None)
    if stored["role"].text not in (role, "developer" if role == "system" else role):
        changes["role"] = string(role)
    if content or stored["content"]:
        changes["content"] = content or b"null"
    if calls != [each.source for each in stored["tool_calls"].elements] or (
        stored["tool_calls"] and not calls
    ):
        changes["tool_calls"] = array(calls) if calls else None
    return stored.patched(**changes)


def _result(result: Result) -> bytes:
    stored = result.source if "role" in result.source else NOTHING
    content = _content("tool", [part for part in result.parts if part.text], stored) or b'""'
    if not stored:
        return fields(role="tool", tool_call_id=result.id, content=content)
    changes = _changes(stored, role=b'"tool"', tool_call_id=string(result.id or ""))
    return stored.patched(content=content, **changes)


def messages(exchanges: Iterable[Exchange]) -> Iterator[bytes]:
    for turn, results in exchanges:
        yield _message(turn)
        yield from map(_result, results)
