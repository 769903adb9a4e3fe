"""The messages of Vercel's AI SDK.

A *model message* has `content`, whose parts are in `PARTS`. A *UI message* has `parts`, and an assistant's
holds a whole run: several steps, each with its calls and their results.
"""

import re

from cellq_core.json.values import NOTHING, Value, string
from cellq_core.transcript import content
from cellq_core.transcript.content import Reader, call, id_in
from cellq_core.transcript.turn import Content, Part, Reasoning, Result, Role, Text, Turn

_DENIED = "The call was denied."
_NOT_BASE64 = re.compile(r"[:.]")


def _nothing(part: Value) -> list[Part]:
    return []


def _file(part: Value) -> list[Part] | None:
    """Its bytes, its address or its ids stand in one field, bare or with a type of their own."""
    given = part.first("data", "image", "url", "fileId", "providerReference")
    if given["type"].text == "text":
        return [Text(given["text"].as_text())]
    inner = given.first("data", "url", "reference") if "type" in given else given
    file_id = inner.first(*inner.members) if inner.is_object else part["fileId"]
    if (text := file_id.text or inner.text) is None:
        return None
    inline, is_url = NOTHING if file_id else inner, _NOT_BASE64.search(text[:2048])
    made = content.attachment(
        "image" if part["type"].as_text().startswith("image") else "file",
        media_type=part.first("mediaType", "mimeType", "contentType"),
        data=NOTHING if is_url else inline,
        url=inline if is_url else NOTHING,
        name=part.first("filename", "name") or file_id,
    )
    return [made]


def _own_file(part: Value) -> list[Part] | None:
    """OpenAI, Anthropic and LangChain have parts of the same types."""
    if "mediaType" in part or part["image"].text:
        return _file(part)
    return content.media(part) or (_file(part) if "image" in part else None)


def _reasoning_file(part: Value) -> list[Part] | None:
    found = _file(part)
    return found and [Reasoning(each.text) for each in content.only_content(found)]


def _call(part: Value) -> list[Part] | None:
    if not part["toolName"].text:
        return None
    return [call(NOTHING, id_in(part, "toolCallId"), part["toolName"], part.first("input", "args"))]


_FILES = "file-data", "file-url", "file-id", "file-reference", "media"
_IMAGE_FILES = "image-data", "image-url", "image-file-id", "image-file-reference"
_in_output = content.by_type(
    {"text": content.block, "custom": _nothing, **dict.fromkeys(("file", *_FILES, *_IMAGE_FILES), _file)}
)


def _output(output: Value) -> list[Content]:
    match output["type"].text:
        case "text" | "json" | "error-text" | "error-json":
            return content.data(output["value"])
        case "execution-denied":
            return [Text(output["reason"].text or _DENIED)]
        case "content":
            return content.only_content(content.each(output["value"].elements, _in_output))
    return [content.unknown(output, "an output")]


def _result(part: Value) -> list[Part] | None:
    if "toolCallId" not in part:
        return None
    output = part["output"]
    # Before version 5 the value stood bare, as `result`.
    given = _output(output) if output else content.data(part["result"])
    failed = (
        output["type"].text in ("error-text", "error-json", "execution-denied") or part["isError"].is_true
    )
    return [Result(id_in(part, "toolCallId"), part["toolName"].text, given, failed)]


PARTS: dict[str, Reader] = {
    "tool-call": _call,
    "tool-result": _result,
    "reasoning-file": _reasoning_file,
    **dict.fromkeys(("file", "image"), _own_file),
    **dict.fromkeys(("tool-approval-request", "tool-approval-response"), _nothing),
    "custom": lambda part: [] if "kind" in part else None,
}
_ui_part = content.by_type(
    {
        **PARTS,
        **dict.fromkeys(("text", "reasoning"), content.block),
        **dict.fromkeys(("source", "source-url", "source-document"), _nothing),
        "file": _file,
    }
)


def is_ui_message(message: Value) -> bool:
    return any("type" in part for part in message["parts"].elements)


def _tool(part: Value, name: Value) -> list[Part]:
    """The call, and its result if it has one yet."""
    call_id, state, approval = id_in(part, "toolCallId"), part["state"].text, part["approval"]
    asked = call(NOTHING, call_id, name, part.first("input", "rawInput", "args"))
    if state in ("output-available", "result") and not part["preliminary"].is_true:
        return [asked, Result(call_id, name.text, content.data(part.first("output", "result")))]
    if state == "output-error":
        return [asked, Result(call_id, name.text, content.data(part["errorText"]), failed=True)]
    if state == "output-denied" or approval["approved"].source == b"false":
        return [asked, Result(call_id, name.text, [Text(approval["reason"].text or _DENIED)], failed=True)]
    return [asked]


def _parts_of(part: Value) -> list[Part] | None:
    kind = part["type"].text or ""
    if kind == "tool-invocation" and (inner := part["toolInvocation"]):
        return _tool(inner, inner["toolName"])
    if "toolCallId" in part and "state" in part and kind.startswith(("tool-", "dynamic-tool")):
        name = part["toolName"] if kind == "dynamic-tool" else Value(string(kind.removeprefix("tool-")))
        return _tool(part, name)
    # An app's own data, which the SDK sends to no model.
    return [] if kind.startswith("data-") else _ui_part(part)


def read_ui_message(message: Value, role: Role) -> Turn:
    parts: list[Part] = []
    # A step's results come after all that the model said in it.
    results: list[Part] = []
    # Before version 5, a text after a call began the next step, as it does after a tool of the provider's.
    has_run = False
    for given in message["parts"].elements:
        kind = given["type"].text
        if kind == "step-start" or (has_run and kind in ("text", "reasoning")):
            parts, results, has_run = parts + results, [], False
        for part in [] if kind == "step-start" else content.each([given], _parts_of):
            (results if isinstance(part, Result) else parts).append(part)
        has_run |= kind == "tool-invocation" or given["providerExecuted"].is_true
    attached = content.each(message["experimental_attachments"].elements, _file)
    return Turn(role, parts + results + attached)
