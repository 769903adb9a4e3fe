"""The parts of a message's content that OpenAI, Anthropic and LangChain share, and how any part is made.

Content may also be a tool's own data, so a part counts as known only if it has the fields of its type.
"""

import re
from collections.abc import Callable, Mapping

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
    text_of,
)

# Gives no parts for one that tells a model nothing, and None for one that it does not know.
Reader = Callable[[Value], list[Part] | None]

# Stands in a file's part in place of its bytes, where those were too many for an event.
OMITTED_BYTES = "omitted_bytes"
NO_NAME = "unknown"

_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")
_MEDIA_KINDS = "image", "audio", "video"


def id_in(value: Value, *names: str) -> str | None:
    return value.first(*names).as_text() or None


def call(value: Value, call_id: str | None, name: Value, arguments: Value) -> Call:
    text = arguments.text
    if text is None:
        text = minify(arguments.source).decode() if arguments else "{}"
    return Call(call_id, name.text or NO_NAME, text, value)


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


def data(value: Value) -> list[Content]:
    """What a tool gave, as text or as compact JSON."""
    if (text := value.text) is not None:
        return [Text(text)]
    return [Unread(Value(minify(value.source)))] if value else []


def unknown(part: Value, noun: str = "a part", *names: str) -> Unread:
    """Names it by its type, which is in one of these members, and by its fields unless the type says all."""
    kind = part.first(*names, "type").text
    named = f"{noun} of the type {kind[:60]!r}" if kind else noun
    if kind and kind not in BLOCKS:
        return Unread(part, named)
    listed = ", ".join(repr(name[:40]) for name in list(part.members)[:6])
    return Unread(part, f"{named} with the fields {listed}" if listed else f"{named} with no fields")


def is_claude(*names: Value) -> bool:
    """Whether one of these names of a model or a provider is Anthropic's."""
    return any(word in name.as_text().lower() for name in names for word in ("claude", "anthropic"))


def unsign(parts: list[Part]) -> None:
    """For thinking that another provider has signed in the same fields."""
    for part in parts:
        if isinstance(part, Reasoning):
            part.signature = part.redacted = None


def _text(part: Value) -> list[Part] | None:
    given = part.first("text", "refusal")
    if (text := given.text) is not None:
        return [Text(text, part)]
    # OpenAI's Assistants API.
    return None if (text := given["value"].text) is None else [Text(text)]


def _thinking(part: Value) -> list[Part] | None:
    thought, signature = part["thinking"], part["signature"].text or None
    if thought.is_array:  # Mistral's.
        return [Reasoning("\n".join(step["text"].as_text() for step in thought.elements))]
    return [Reasoning(thought.text or "", part, signature)] if thought.text is not None or signature else None


def _redacted_thinking(part: Value) -> list[Part] | None:
    return [Reasoning("", part, redacted=part["data"].text or None)]


def _reasoning(part: Value) -> list[Part] | None:
    """An item of Responses, a block of LangChain's or a part of the AI SDK's."""
    text = part.first("reasoning", "text").text
    if text is None and part.members.keys().isdisjoint(("summary", "content", "id", "extras")):
        return None
    steps = (*part["summary"].elements, *part["content"].elements)
    text = text or part["content"].text or "\n".join(step["text"].as_text() for step in steps)
    options = part.first("providerOptions", "providerMetadata", "providerData")
    signed = options.first("anthropic", "bedrock", "amazonBedrock")
    return [Reasoning(text, part, signed["signature"].text or None, signed["redactedData"].text or None)]


def tool_use(part: Value) -> list[Part] | None:
    arguments = part.first("input", "args", "arguments")
    return [call(part, id_in(part, "call_id", "id"), part["name"], arguments)] if part["name"].text else None


def _tool_result(part: Value) -> list[Part] | None:
    if "tool_use_id" not in part:
        return None
    return [Result(id_in(part, "tool_use_id"), None, output(part["content"]), part["is_error"].is_true, part)]


def media(part: Value) -> list[Part] | None:
    """Some nest the fields one level down, under `source` or under the name of their type."""
    kind = part["type"].text or ""
    inner = part.first("source", kind)
    about = inner if inner.is_object else part
    if about["type"].text == "text" and (text := about["data"].text) is not None:
        return [Text(text, part)]
    if about["type"].text == "content" and about["content"]:
        return [Text(text_of(output(about["content"])), part)]
    inline = about.first("data", "base64", "file_data")
    url = about.first("url", "image_url", "file_url", "image", "file")
    file_id = about["id"] if part["source_type"].text == "id" else about["file_id"]
    is_there = bool(inline.text or url.text or file_id.text)
    if not (is_there or OMITTED_BYTES in about):
        return None
    name = part["title"] or about["filename"] or part.first("extras", "metadata")["filename"] or file_id
    made = attachment(
        next((name for name in _MEDIA_KINDS if name in kind), "image" if "screenshot" in kind else "file"),
        media_type=about.first("media_type", "mime_type", "mimeType"),
        data=inline,
        url=url,
        name=name,
    )
    if made.kind == "audio" and about["format"].text:
        made.media_type = f"audio/{about['format'].text}"
    made.source = part if is_there else NOTHING
    return [made]


def _native(part: Value) -> list[Part] | None:
    return [Native(part)] if _NATIVE[part["type"].as_text()] in part else None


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
_IN_OUTPUT: dict[str, Reader] = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), _text),
    **dict.fromkeys(("image_url", "input_image", "input_audio", "input_file", "computer_screenshot"), media),
    **dict.fromkeys(("image", "audio", "video", "file", "document"), media),
    **dict.fromkeys(("search_result", "tool_reference", "browser_state"), _native),
}
BLOCKS: dict[str, Reader] = {
    **_IN_OUTPUT,
    **dict.fromkeys(_NATIVE, _native),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), tool_use),
    "tool_result": _tool_result,
    "thinking": _thinking,
    "redacted_thinking": _redacted_thinking,
    "reasoning": _reasoning,
}


def by_type(readers: Mapping[str, Reader]) -> Reader:
    def read(part: Value) -> list[Part] | None:
        reader = readers.get(part["type"].text or "")
        return reader(part) if reader else None

    return read


block, _output_block = by_type(BLOCKS), by_type(_IN_OUTPUT)


def each(listed: list[Value], read: Reader) -> list[Part]:
    """A list that is known to hold parts."""
    return _or_unknown(listed, list(map(read, listed)))


def _or_unknown(listed: list[Value], known: list[list[Part] | None]) -> list[Part]:
    found: list[Part] = []
    for given, made in zip(listed, known, strict=True):
        if made is None:
            made = [unknown(given) if (text := given.text) is None else Text(text)]
        found += made
    return found


def _listed(content: Value, read: Reader) -> list[Part] | None:
    """None unless it is a list with a known part."""
    listed = content.elements
    known = list(map(read, listed))
    return _or_unknown(listed, known) if known.count(None) < len(known) else None


def parts(content: Value, read: Reader = block) -> list[Part]:
    """A message's content. Anything but text or a list of parts stays one piece of JSON."""
    if (text := content.text) is not None:
        return [Text(text)]
    if not content.is_array:
        return [Unread(content, "content that is neither text nor a list of parts")] if content else []
    if (found := _listed(content, read)) is not None:
        return found
    return [Unread(content, unknown(first).what) for first in content.elements[:1]]


def only_content(found: list[Part]) -> list[Content]:
    return [part for part in found if isinstance(part, Content)]


def output(content: Value) -> list[Content]:
    """What a tool gave: text, a list of parts, or its own data."""
    if (text := content.text) is not None:
        return [Text(text)]
    if (found := _listed(content, _output_block)) is not None:
        return only_content(found)
    return [Unread(content)] if content else []
