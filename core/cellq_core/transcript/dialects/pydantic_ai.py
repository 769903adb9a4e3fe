"""Pydantic AI's messages. A request can hold system prompts, tools' results and the user's prompt at once."""

import json
from contextlib import suppress
from hashlib import sha256
from itertools import groupby, takewhile

from cellq_core.json.values import NOTHING, Value, array, fields
from cellq_core.transcript import content
from cellq_core.transcript.content import call, id_in
from cellq_core.transcript.turn import Attachment, Content, Native, Part, Reasoning, Result, Role, Text, Turn

# Records for the framework itself, which no model is told as words.
_RECORDS = "model-settings-delta", "tool-availability-delta", "capability-load-delta", "instruction-baseline"
_URL_KINDS = {"image-url": "image", "audio-url": "audio", "video-url": "video", "document-url": "file"}


def is_message(message: Value) -> bool:
    parts = message["parts"]
    return parts.is_array and (
        any("part_kind" in part for part in parts.elements)
        or (message["kind"].text in ("request", "response") and not parts.elements)
    )


def by_role(message: Value) -> list[tuple[Role, Value]]:
    """The message as events. Leading system prompts get their own, since an event has one role."""
    if message["kind"].text == "response":
        return [("assistant", message)]
    parts = message["parts"].elements
    lead = list(takewhile(lambda part: part["part_kind"].text == "system-prompt", parts))
    rest = parts[len(lead) :]
    role: Role = "tool" if rest and all(part["tool_name"].text for part in rest) else "user"
    if not (lead and rest):
        return [("system" if lead else role, message)]
    first, second = (Value(message.patched(parts=array(p.source for p in each))) for each in (lead, rest))
    return [("system", first), (role, second)]


def _file(item: Value) -> Attachment | None:
    kind, media_type = item["kind"].text or "", item["media_type"]
    if kind == "binary" and media_type.text and item["data"].text is not None:
        return content.standard_base64(content.attachment("file", media_type=media_type, data=item["data"]))
    if kind in _URL_KINDS and item["url"].text:
        return content.attachment(_URL_KINDS[kind], media_type=media_type, url=item["url"])
    if kind == "uploaded-file" and item["file_id"].text:
        return content.attachment("file", media_type=media_type, name=item["file_id"])
    return None


def _prompt(given: Value) -> list[Part]:
    parts: list[Part] = []
    for item in given.elements if given.is_array else [given]:
        kind = item["kind"].text
        if (
            text := (item["content"] if kind in ("text-content", "structured-content") else item).text
        ) is not None:
            parts.append(Text(text))
        elif kind != "cache-point":
            parts.append(_file(item) or content.unknown(item, "content", "kind"))
    return parts


def _is_listed(item: Value, digests: Value) -> bool:
    """A tool's own data may look like a link to a file, so the framework lists the digests of its links."""
    if not digests or item["kind"].text == "binary":
        return True
    with suppress(ValueError, RecursionError):
        canonical = json.dumps(json.loads(item.source), sort_keys=True, separators=(",", ":"))
        return sha256(canonical.encode()).hexdigest() in (each.text for each in digests.elements)
    return False


def _returned(part: Value) -> list[Content]:
    given, digests = part["content"], part["content_file_digests"]
    items = given.elements if given.is_array else [given]
    files = [file if (file := _file(item)) and _is_listed(item, digests) else None for item in items]
    if not any(files):
        return content.data(given)
    return [
        each
        for item, file in zip(items, files, strict=True)
        for each in ([file] if file else content.data(item))
    ]


def _result(part: Value) -> Result:
    failed = part["part_kind"].text == "retry-prompt" or part["outcome"].text not in (None, "success")
    return Result(id_in(part, "tool_call_id"), part["tool_name"].text, _returned(part), failed)


def _is_anthropics(part: Value, message: Value) -> bool:
    provider = part["provider_name"] or message["provider_name"]
    is_resold = provider.text in ("bedrock", "google-vertex", "google-cloud")
    return content.is_claude(provider) or (is_resold and content.is_claude(message["model_name"]))


def _thinking(part: Value, message: Value) -> Reasoning:
    signature = (part["signature"].text or None) if _is_anthropics(part, message) else None
    if part["id"].text in ("redacted_thinking", "redacted_content"):
        return Reasoning("", redacted=signature)
    return Reasoning(part["content"].as_text(), signature=signature)


def _compaction(part: Value, message: Value) -> list[Part]:
    if message["kind"].text != "response" or not _is_anthropics(part, message):
        return [*content.data(part["content"])]
    block = fields(
        content=part["content"].source or b"null",
        type="compaction",
        encrypted_content=part["encrypted_content"].text,
        signature=part["provider_details"]["signature"].text,
    )
    return [Native(Value(block))]


def _parts(part: Value, message: Value) -> list[Part]:
    kind, given = part["part_kind"].text, part["content"]
    # What was for one request only has had its answer by the time that it is stored.
    if kind in _RECORDS or part["scope"].text == "request":
        return []
    match kind:
        case "tool-call" | "builtin-tool-call":
            return [call(NOTHING, id_in(part, "tool_call_id"), part["tool_name"], part["args"])]
        case "tool-return" | "builtin-tool-return":
            return [_result(part)]
        case "retry-prompt" | "retry-feedback":
            return [_result(part)] if part["tool_name"].text else [*content.data(given)]
        case "thinking":
            return [_thinking(part, message)]
        case "compaction":
            return _compaction(part, message)
        case "speech":
            said = part.first("transcript", "audio")
            return _prompt(said) if said else []
        case "instruction-delta" if not given:
            return [Text(f"The instruction {part['id'].as_text()} no longer applies.")]
        case "text" | "file" | "user-prompt" | "system-prompt" | "instruction-delta" | "capability" if given:
            return _prompt(given)
    return [content.unknown(part, "a part", "part_kind")]


def _speaker(part: Value) -> Role:
    kind = part["part_kind"].text
    if kind in ("system-prompt", "instruction-delta") or part["rendering"]["voice"].text == "instruction":
        return "system"
    return "tool" if kind in ("tool-return", "retry-prompt") and part["tool_name"].text else "user"


def read(message: Value, role: Role) -> Turn:
    listed = message["parts"].elements
    if message["kind"].text == "response" or (role == "assistant" and "kind" not in message):
        parts = [each for part in listed for each in _parts(part, message)]
        return Turn("system" if role == "system" else "assistant", parts)
    spoken = [(_speaker(part), each) for part in listed for each in _parts(part, message)]
    # The framework sends results first.
    spoken.sort(key=lambda each: each[0] != "tool")
    # A request that only goes on with a run may leave out the instructions of the one before.
    instructions = message["instructions"].text
    if instructions is None and any(part["part_kind"].text == "user-prompt" for part in listed):
        instructions = ""
    steps = tuple(
        Turn(speaker, [part for _, part in group], instructions=instructions)
        for speaker, group in groupby(spoken, key=lambda each: each[0])
    )
    turn = Turn("system" if role == "system" else "user", [p for _, p in spoken], instructions=instructions)
    if role != "system" and (len(steps) > 1 or any(step.role == "system" for step in steps)):
        turn.steps = steps
    return turn
