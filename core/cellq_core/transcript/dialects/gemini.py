"""Gemini's contents. Its SDKs and its REST API spell the names differently."""

from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript import content
from cellq_core.transcript.content import attachment, call, id_in, standard_base64
from cellq_core.transcript.turn import Attachment, Part, Reasoning, Result, Text, Unread


def parts(message: Value) -> list[Part]:
    given = message["parts"]
    return content.each(given.elements if given.is_array else [given] if given else [], _part)


def signature_in(part: Value) -> str | None:
    return part.first("thoughtSignature", "thought_signature").text


def _part(part: Value) -> list[Part] | None:
    text = part["text"].text
    if part["thought"].is_true and (text is not None or signature_in(part)):
        return [Reasoning(text or "", part)]
    if text:
        return [Text(text)]
    if asked := part.first("functionCall", "function_call"):
        return [call(NOTHING, id_in(asked, "id"), asked["name"], asked["args"])]
    if given := part.first("functionResponse", "function_response"):
        response = given["response"]
        shown = [*content.data(response), *filter(None, map(_media, given["parts"].elements))]
        return [Result(id_in(given, "id"), given["name"].text, shown, bool(response["error"]))]
    if media := _media(part):
        return [media]
    if code := part.first("executableCode", "executable_code"):
        return [Text(f"```{code['language'].as_text().lower()}\n{code['code'].as_text()}\n```")]
    if ran := part.first("codeExecutionResult", "code_execution_result"):
        return [Text(f"```output\n{ran.first('output', 'outcome').as_text()}\n```")]
    # Gemini ran this tool itself.
    if part.first("toolCall", "tool_call", "toolResponse", "tool_response"):
        return [Unread(part)]
    is_empty = part.is_object and not part.first(*part.members)
    return [] if text == "" or signature_in(part) or is_empty else None


def _media(part: Value) -> Attachment | None:
    if not (media := part.first("inlineData", "inline_data", "fileData", "file_data")):
        return None
    made = attachment(
        "file",
        media_type=media.first("mimeType", "mime_type"),
        data=media["data"],
        url=media.first("fileUri", "file_uri"),
        name=media.first("displayName", "display_name"),
    )
    return standard_base64(made)
