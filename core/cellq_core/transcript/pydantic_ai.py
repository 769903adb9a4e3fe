"""The parts of Pydantic AI's messages."""

from cellq_core.json.jsonstream import minify
from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript.content import attachment, call, id_in, standard_base64
from cellq_core.transcript.turn import Content, Part, Reasoning, Result, Text, Unread


def _content(item: Value) -> Content:
    kind = item["kind"].text or ""
    if (text := (item["content"] if kind == "text-content" else item).text) is not None:
        return Text(text)
    if kind == "binary" or kind.endswith("-url"):
        made = attachment("file", media_type=item["media_type"], data=item["data"], url=item["url"])
        return standard_base64(made)
    return Unread(Value(minify(item.source)))


def parts(part: Value) -> list[Part]:
    kind, given = part["part_kind"].text, part["content"]
    if kind == "tool-call":
        return [call(NOTHING, id_in(part, "tool_call_id"), part["tool_name"], part["args"])]
    if kind == "tool-return" or (kind == "retry-prompt" and part["tool_name"].text):
        failed = kind == "retry-prompt" or part["outcome"].text not in (None, "success")
        return [
            Result(
                id_in(part, "tool_call_id"),
                part["tool_name"].text,
                [_content(given)] if given else [],
                failed,
            )
        ]
    if kind == "thinking":
        return [Reasoning(given.as_text())]
    if kind == "user-prompt" and given.is_array:
        return [_content(item) for item in given.elements if item["kind"].text != "cache-point"]
    if kind in ("text", "file", "user-prompt", "system-prompt", "retry-prompt") and given:
        return [_content(given)]
    return [Unread(part)]
