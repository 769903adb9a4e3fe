"""The messages of ChatGPT's export."""

from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript import content
from cellq_core.transcript.content import call
from cellq_core.transcript.turn import Content, Part, Reasoning, Result, Role, Text, Turn, Unread


def read(message: Value, role: Role) -> Turn:
    """A message that is addressed to a tool is a call, and its text the input."""
    body, recipient = message["content"], message["recipient"]
    if body["content_type"].text in ("thoughts", "reasoning_recap", "model_editable_context"):
        thoughts = [each["content"] for each in body["thoughts"].elements]
        thoughts += body["content"], body["model_set_context"]
        return Turn(role, [Reasoning(each.as_text()) for each in thoughts if each])
    parts: list[Content] = list(map(_part, body["parts"].elements))
    if "parts" not in body:
        texts = (body[name].text for name in ("text", "result", "user_profile", "user_instructions"))
        parts = [Text(text) for text in texts if text is not None]
        parts = parts or [
            Unread(body) if role == "tool" else content.unknown(body, "content", "content_type")
        ]
    if role == "tool":
        return Turn(role, [Result(None, message["author"]["name"].text, parts)])
    turn = Turn(role, list[Part](parts))
    if role == "assistant" and recipient.text not in (None, "all"):
        turn.parts = [call(NOTHING, None, recipient, Value(fields(input=turn.text)))]
    return turn


def _part(part: Value) -> Content:
    if (text := part["text"].text if part.is_object else part.text) is not None:
        return Text(text)
    if pointer := part["asset_pointer"]:
        return content.attachment(part["content_type"].as_text().partition("_")[0] or "file", name=pointer)
    return content.unknown(part, "a part", "content_type")
