"""Exchanges as OpenAI's chat messages.

A message that was stored in this form keeps every byte that the API accepts, the provider's own fields too.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from cellq_core.json.values import NOTHING, Value, array, fields, string
from cellq_core.transcript import repairs
from cellq_core.transcript.pairing import MOST_CALLS, Exchange
from cellq_core.transcript.turn import Attachment, Call, Content, Native, Part, Result, Text, Turn, Unread

_NOT_IN_A_NAME = re.compile(r"[\s<|\\/>]")
_NAME_CHARACTERS, _ID_CHARACTERS = 64, 40
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}
_DETAILS = "auto", "low", "high"


def _is_text(role: str, part: Value) -> bool:
    kind = part["type"].text or ""
    return (kind == "text" or (kind, role) == ("refusal", "assistant")) and part[kind].source[:1] == b'"'


def _media(part: Attachment) -> tuple[str, dict[str, str | None]] | None:
    """The part's type, and the fields that it must have, or with None must lack."""
    stored = part.source
    media_type, data = repairs.inline(part) or ("", None)
    inline = f"data:{media_type};base64,{data}"
    is_on_the_web = part.kind == "image" and (part.url or "").startswith(("https://", "http://"))
    if media_type in repairs.IMAGE_TYPES or is_on_the_web:
        detail = stored["image_url"]["detail"].text
        url = inline if media_type in repairs.IMAGE_TYPES else part.url
        return "image_url", {"url": url, "detail": detail if detail in _DETAILS else None}
    if audio_format := _AUDIO_FORMATS.get(media_type):
        return "input_audio", {"data": data, "format": audio_format}
    if media_type == repairs.PDF:
        return "file", {"filename": part.name or "file.pdf", "file_data": inline}
    about = stored if stored["type"].text == "input_file" else stored["file"]
    if file_id := about["file_id"].text:
        return "file", {"file_id": file_id}
    return None


def _attachment(part: Attachment) -> bytes | None:
    if not (found := _media(part)):
        return None
    (kind, wanted), stored = found, part.source
    if stored["type"].text != kind or not (about := stored[kind]).is_object:
        return fields(type=kind, **{kind: fields(**wanted)})
    changes = {
        name: string(text) if text else None
        for name, text in wanted.items()
        if (about[name].text != text if text else name in about)
    }
    return stored.patched(**{kind: about.patched(**changes)}) if changes else stored.source


def _part(role: str, part: Content, keep: bool) -> bytes:
    if keep and _is_text(role, part.source):
        return part.source.source
    made = _attachment(part) if role == "user" and isinstance(part, Attachment) else None
    return made or fields(type="text", text=part.text)


def _content(role: str, parts: Sequence[Content], stored: Value) -> bytes | None:
    """None if there is none."""
    given = stored["content"]
    if given.source.startswith(b'"') and (given.source != b'""' or not parts):
        return given.source
    others = [each.source for each in given.elements if not _is_text(role, each)]
    if not others and given.elements:
        return given.source
    if len(parts) == 1 and isinstance(parts[0], Text | Unread):
        return string(parts[0].text)
    made = [_part(role, part, bool(stored)) for part in parts]
    if others and set(others) <= set(made):
        return given.source
    return array(made) if made else None


def _name(name: str | None) -> bytes | None:
    return string(_NOT_IN_A_NAME.sub("_", name)[:_NAME_CHARACTERS]) if name else None


def _changes(stored: Value, **wanted: bytes | None) -> dict[str, bytes | None]:
    """Leaves out what the message has already, however that is spelled."""
    return {
        name: source
        for name, source in wanted.items()
        if (stored[name] if source is None else Value(source).as_text() != stored[name].text)
    }


def _call(call: Call) -> bytes:
    stored, call_id = call.source, string(call.id or "")
    name = string(repairs.plain_name(call.name)[:_NAME_CHARACTERS])
    if stored["type"].text == "custom" and stored["custom"]["input"].text is not None:
        custom = stored["custom"].patched(**_changes(stored["custom"], name=name))
        return stored.patched(custom=custom, **_changes(stored, id=call_id))
    if not (function := stored["function"]).is_object:
        return fields(id=call_id, type="function", function=fields(name=name, arguments=call.arguments))
    patched = function.patched(**_changes(function, name=name, arguments=string(call.arguments)))
    return stored.patched(function=patched, **_changes(stored, id=call_id, type=b'"function"'))


def _message(turn: Turn, is_stale: bool) -> bytes | None:
    role, stored = "system" if turn.role == "summary" else turn.role, turn.source
    # Most messages are a role and a text, and right as they are.
    is_plain = len(stored.members) == 2 and stored["role"].text == role
    if is_plain and (said := stored["content"].source)[:1] == b'"' and said != b'""':
        return stored.source
    content, calls = _content(role, turn.content, stored), [_call(call) for call in turn.of(Call)]
    if not calls and content in (None, b'""'):
        return None
    if not stored:
        listed = array(calls) if calls else None
        return fields(role=role, content=content or b"null", name=_name(turn.name), tool_calls=listed)
    changes = _changes(stored, name=_name(turn.name), function_call=None)
    if stored["role"].text not in (role, "developer" if role == "system" else role):
        changes["role"] = string(role)
    # LiteLLM sends these on to Anthropic.
    if is_stale and "thinking_blocks" in stored:
        changes["thinking_blocks"] = None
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


def _said(part: Part) -> Part:
    """Of Anthropic's own blocks, a compaction says its summary, and a fallback nothing."""
    if isinstance(part, Native) and (kind := part.source["type"].text) in ("compaction", "fallback"):
        return Text(part.source["content"].text or "" if kind == "compaction" else "")
    return part


def _fits(result: Result) -> bool:
    return result.id is not None and result.id.isascii() and len(result.id) <= _ID_CHARACTERS


def _with_ids_that_fit(turn: Turn, results: list[Result]) -> tuple[Turn, list[Result]]:
    used: dict[str, int] = {}
    ids = {
        result.id: repairs.unique((result.id or "").encode(errors="replace").decode(), used, _ID_CHARACTERS)
        for result in results
    }
    parts = [replace(part, id=ids[part.id]) if isinstance(part, Call) else part for part in turn.parts]
    return replace(turn, parts=parts), [replace(result, id=ids[result.id]) for result in results]


def _split(turn: Turn, results: list[Result]) -> Iterator[tuple[Turn, list[Result]]]:
    """A message with too many calls as several. The first has what it said."""
    calls = turn.of(Call)
    for first in range(0, len(calls), MOST_CALLS):
        some = calls[first : first + MOST_CALLS]
        ids = {call.id for call in some}
        message = Turn(turn.role, [*some]) if first else replace(turn, parts=[*turn.content, *some])
        yield message, [result for result in results if result.id in ids]


def messages(exchanges: Iterable[Exchange]) -> Iterator[bytes]:
    for turn, results, is_stale in exchanges:
        if Native in map(type, turn.parts):
            turn = replace(turn, parts=list(map(_said, turn.parts)))
        if not all(map(_fits, results)):
            turn, results = _with_ids_that_fit(turn, results)
        for each, answers in _split(turn, results) if len(results) > MOST_CALLS else [(turn, results)]:
            if message := _message(each, is_stale):
                yield message
            yield from map(_result, answers)
