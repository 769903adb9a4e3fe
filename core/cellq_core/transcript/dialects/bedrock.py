"""The content blocks of Amazon Bedrock's Converse API. A block has one member, whose name is its type."""

import re
from base64 import b64decode
from contextlib import suppress

from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript import content
from cellq_core.transcript.content import call, id_in
from cellq_core.transcript.turn import Part, Reasoning, Result, Text

_BASE64 = re.compile(r"[A-Za-z0-9+/=]+")
_MEDIA_TYPES = {
    "pdf": "application/pdf",
    "csv": "text/csv",
    "html": "text/html",
    "md": "text/markdown",
    "txt": "text/plain",
}


def block(part: Value) -> list[Part] | None:
    if len(part.members) != 1:
        return None
    [kind] = part.members
    body = part[kind]
    match kind:
        case "text" if (text := body.text) is not None:
            return [Text(text)]
        case "image" | "document" | "video" | "audio" if body["source"]:
            return _media(kind, body)
        case "toolUse" if body["name"].text:
            return [call(NOTHING, id_in(body, "toolUseId"), body["name"], body["input"])]
        case "toolResult" if "toolUseId" in body:
            given = content.only_content(content.parts(body["content"], _in_result))
            return [Result(id_in(body, "toolUseId"), None, given, body["status"].text == "error")]
        case "reasoningContent" if body.first("reasoningText", "redactedContent"):
            return [reasoning(body["reasoningText"], body["redactedContent"])]
        case "guardContent" if body.is_object:
            return block(body) if (text := body["text"]["text"].text) is None else [Text(text)]
        case "citationsContent" if body.is_object:
            return content.each(body["content"].elements, block)
        case "searchResult" if body.is_object:
            return [*content.data(body)]
        case "cachePoint" | "toolAddition" | "toolRemoval":
            return []
    return None


def _in_result(part: Value) -> list[Part] | None:
    if "json" in part:
        return [*content.data(part["json"])]
    found = block(part)
    return found if found is None or len(content.only_content(found)) == len(found) else None


def reasoning(thought: Value, redacted: Value) -> Reasoning:
    """Claude's redacted thinking is text in base64, which Bedrock takes as bytes and so encodes again."""
    made = Reasoning(thought["text"].as_text(), signature=thought["signature"].text or None)
    with suppress(ValueError):
        inner = b64decode(redacted.as_text()).decode()
        made.redacted = inner if _BASE64.fullmatch(inner) else None
    return made


def _media(kind: str, body: Value) -> list[Part]:
    source, extension = body["source"], body["format"].as_text()
    if (text := source["text"].text) is not None:
        return [Text(text)]
    if source["content"]:
        return content.each(source["content"].elements, block)
    is_document = kind == "document"
    made = content.attachment(
        "file" if is_document else kind,
        data=source["bytes"],
        url=source["s3Location"]["uri"],
        name=body["name"],
    )
    if extension:
        made.media_type = _MEDIA_TYPES.get(extension) if is_document else f"{kind}/{extension}"
    return [made]
