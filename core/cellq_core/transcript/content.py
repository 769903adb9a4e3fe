"""The parts of a message's content: OpenAI's chat and Responses parts, Anthropic's and LangChain's blocks,
and Gemini's parts.

Content may also be a tool's own data, so a part counts as known only if it has the fields of its type.
"""

import re
from collections.abc import Callable

from cellq_core.json.jsonstream import minify
from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript.turn import (
    Attachment,
    Call,
    Content,
    Native,
    Part,
    Reasoning,
    Result,
    Text,
    Unread,
)

_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")
_MEDIA_KINDS = "image", "audio", "video"


def id_in(value: Value, *names: str) -> str | None:
    return value.first(*names).as_text() or None


def call(value: Value, call_id: str | None, name: Value, arguments: Value) -> Call:
    text = arguments.text
    if text is None:
        text = minify(arguments.source).decode() if arguments else "{}"
    return Call(call_id, name.text or "unknown", text, value)


def attachment(
    kind: str,
    *,
    media_type: Value = NOTHING,
    data: Value = NOTHING,
    url: Value = NOTHING,
    name: Value = NOTHING,
) -> Attachment:
    made = Attachment(kind, media_type.text, data.text, url.text, name.text)
    if found := _DATA_URL.match(inline := made.data or made.url or ""):
        made.media_type, made.data, made.url = found[1], inline[found.end() :], None
    if (family := (made.media_type or "").partition("/")[0]) in _MEDIA_KINDS:
        made.kind = family
    return made


def standard_base64(made: Attachment) -> Attachment:
    """Pydantic writes bytes in the alphabet for URLs, which no model's API takes."""
    made.data = made.data and made.data.replace("-", "+").replace("_", "/")
    return made


def _text(part: Value) -> Part | None:
    text = part.first("text", "refusal").text
    return None if text is None else Text(text, part)


def _reasoning(part: Value) -> Part:
    steps = (*part["summary"].elements, *part["content"].elements)
    text = part.first("thinking", "reasoning", "text").text
    made = Reasoning(text or "\n".join(step["text"].as_text() for step in steps), part)
    if part["type"].text == "thinking":
        made.signature = part["signature"].text or None
    elif part["type"].text == "redacted_thinking":
        made.redacted = part["data"].text or None
    return made


def _tool_use(part: Value) -> Part | None:
    arguments = part.first("input", "args", "arguments")
    return call(part, id_in(part, "call_id", "id"), part["name"], arguments) if part["name"].text else None


def _tool_result(part: Value) -> Part | None:
    if "tool_use_id" not in part:
        return None
    return Result(id_in(part, "tool_use_id"), None, output(part["content"]), part["is_error"].is_true, part)


def _media(part: Value) -> Part | None:
    """Some nest the fields one level down, under `source` or under the name of their type."""
    kind = part["type"].text or ""
    inner = part.first("source", kind)
    about = inner if inner.is_object else part
    if about["type"].text == "text" and (text := about["data"].text) is not None:
        return Text(text, part)
    data = about.first("data", "base64", "file_data")
    url = about.first("url", "image_url", "file_url", "image", "file")
    if not (data.text or url.text or about["file_id"].text):
        return None
    made = attachment(
        next((each for each in _MEDIA_KINDS if each in kind), "image" if "screenshot" in kind else "file"),
        media_type=about.first("media_type", "mime_type", "mimeType"),
        data=data,
        url=url,
        name=part["title"] or about.first("filename", "file_id"),
    )
    if made.kind == "audio" and about["format"].text:
        made.media_type = f"audio/{about['format'].text}"
    made.source = part
    return made


def _native(part: Value) -> Part | None:
    return Native(part) if _NATIVE[part["type"].as_text()] in part else None


def unknown(part: Value, noun: str = "a part", *names: str) -> Unread:
    """Names it by its type, which is in one of these members, or else by its fields."""
    if kind := part.first(*names, "type").text:
        return Unread(part, f"{noun} of the type {kind[:60]!r}")
    listed = ", ".join(repr(name[:40]) for name in list(part.members)[:6])
    return Unread(part, f"{noun} with the fields {listed}" if listed else f"{noun} that is no object")


# The types of Anthropic's own blocks, each with a field that it must have.
_NATIVE = {
    **dict.fromkeys(("server_tool_use", "mcp_tool_use"), "name"),
    **{
        f"{tool}_tool_result": "tool_use_id"
        for tool in ("web_search", "web_fetch", "advisor", "tool_search", "mcp", "code_execution")
    },
    **{f"{tool}_code_execution_tool_result": "tool_use_id" for tool in ("bash", "text_editor")},
    **dict.fromkeys(("compaction", "tool_addition", "tool_removal", "mcp_tool_listing"), "type"),
    "browser_state": "type",
    "container_upload": "file_id",
    "fallback": "to",
    "search_result": "source",
    "tool_reference": "tool_name",
}
_Readers = dict[str | None, Callable[[Value], Part | None]]
_BY_TYPE: _Readers = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _text),
    **dict.fromkeys(("thinking", "redacted_thinking", "reasoning"), _reasoning),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), _tool_use),
    **dict.fromkeys(("image_url", "input_image", "input_audio", "input_file", "computer_screenshot"), _media),
    **dict.fromkeys(("image", "audio", "video", "file", "document"), _media),
    "tool_result": _tool_result,
    **dict.fromkeys(_NATIVE, _native),
}
_IN_OUTPUT: _Readers = {
    name: reader for name, reader in _BY_TYPE.items() if reader in (_text, _media, _native)
}


def _parts(content: Value, readers: _Readers) -> list[Part]:
    if (text := content.text) is not None:
        return [Text(text)]
    elements = content.elements
    known = [reader(each) if (reader := readers.get(each["type"].text)) else None for each in elements]
    if any(known):
        return [part or unknown(each) for part, each in zip(known, elements, strict=True)]
    return [Unread(content)] if content else []


def parts(content: Value) -> list[Part]:
    """Text, a list of parts, or any other JSON."""
    return [] if content.is_array and minify(content.source[:64]) == b"[]" else _parts(content, _BY_TYPE)


def output(content: Value) -> list[Content]:
    """What a tool gave."""
    return [part for part in _parts(content, _IN_OUTPUT) if isinstance(part, Content)]


def gemini_part(part: Value) -> Part:
    """Its SDKs and its REST API spell the names differently."""
    if (text := part.text or part["text"].text) is not None:
        return Reasoning(text) if part["thought"].is_true else Text(text)
    if asked := part.first("functionCall", "function_call"):
        return call(NOTHING, id_in(asked, "id"), asked["name"], asked["args"])
    if given := part.first("functionResponse", "function_response"):
        response = given["response"]
        shown: list[Content] = [Unread(Value(minify(response.source)))]
        shown += (each for each in map(_gemini_media, given["parts"].elements) if each)
        return Result(id_in(given, "id"), given["name"].text, shown, bool(response["error"]))
    return _gemini_media(part) or Unread(part)


def _gemini_media(part: Value) -> Attachment | None:
    if not (media := part.first("inlineData", "inline_data", "fileData", "file_data")):
        return None
    media_type, url = media.first("mimeType", "mime_type"), media.first("fileUri", "file_uri")
    return standard_base64(attachment("file", media_type=media_type, data=media["data"], url=url))
