"""ShareGPT's messages: `{from, value}`."""

from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.json.values import Value
from cellq_core.transcript import content
from cellq_core.transcript.dialects import chat
from cellq_core.transcript.turn import Call, Result, Role, Turn, Unread


def read(message: Value, role: Role) -> Turn:
    value = message["value"]
    if role == "tool":
        return Turn(role, [Result(None, None, content.output(value))])
    if message["from"].text in ("function_call", "tool_call"):
        return Turn(role, [*_written_calls(value)] or [Unread(value, "a call that is no JSON with a name")])
    return Turn(role, content.parts(value))


def _written_calls(value: Value) -> list[Call]:
    """One call or several, as JSON or as text that holds JSON."""
    if (text := value.text) is not None:
        value = Value(text.strip().encode(errors="backslashreplace"))
        try:
            jsontext.canonical(value.source)
        except Refused:
            return []
    asked = value.elements or [value]
    return list(map(chat.read_call, asked)) if all(each["name"].text for each in asked) else []
