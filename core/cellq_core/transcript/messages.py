"""One message, in each of the spellings that products give it. The caller knows its role."""

from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript import content, pydantic_ai
from cellq_core.transcript.content import call, id_in
from cellq_core.transcript.turn import Call, Content, Part, Reasoning, Result, Role, Text, Turn, Unread

# The `type` of a message that has the fields of OpenAI's chat messages, and is none.
_NOT_CHAT = {"message", "human", "ai", "system", "tool", "function", "chat", "AIMessageChunk"}
# A payload with no other field than these says nothing.
_PLAIN = {"role", "type", "name", "id", "tool_call_id", "call_id", "ok", "tool", "tool_calls", "refusal"}


def is_adk_event(payload: Value) -> bool:
    return "invocation_id" in payload and "author" in payload and "parts" in payload["content"]


def _parts_of(part: Value) -> list[Part]:
    return pydantic_ai.parts(part) if "part_kind" in part else [content.gemini_part(part)]


def read_message(message: Value, role: Role) -> Turn:
    if is_adk_event(message):
        message = message["content"]
    if "content" not in message and "parts" in message:
        parts = message["parts"]
        listed = parts.elements if parts.is_array else [parts]
        turn = Turn(role, [part for each in listed for part in _parts_of(each)])
    elif "author" in message and "content_type" in message["content"]:
        turn = _chatgpt(message, role)
    elif "from" in message and "value" in message:
        turn = _sharegpt(message, role)
    else:
        turn = _result(message) if role == "tool" else _chat(message, role)
    # Anthropic and Gemini put results in the user's mouth.
    if role in ("user", "tool") and turn.of(Result):
        turn.role = "user" if turn.content else "tool"
    elif role == "tool":
        turn.parts = [Result(None, None, turn.content)]
    return turn


def _chat_source(message: Value) -> Value:
    return message if "role" in message and message["type"].text not in _NOT_CHAT else NOTHING


def _unknown(message: Value) -> list[Content]:
    says_more = message.members.keys() - _PLAIN or not (message.members or message.source == b"{}")
    return [Unread(message)] if message and says_more else []


def _chat(message: Value, role: Role) -> Turn:
    """OpenAI's chat messages, and those of Responses, Anthropic and LangChain, which differ in few fields."""
    parts = content.parts(message["content"])
    if role == "assistant":
        more = message["additional_kwargs"]
        if thought := (message.first("reasoning_content", "reasoning") or more["reasoning_content"]).text:
            parts.insert(0, Reasoning(thought))
        if said := (message["refusal"] or more["refusal"] or message["audio"]["transcript"]).text:
            parts.append(Text(said))
        # LangChain lists again the calls that stand in the content.
        if calls := _calls(message) or _calls(more):
            parts = [*(part for part in parts if not isinstance(part, Call)), *calls]
    if not parts and "content" not in message:
        parts += _unknown(message)
    return Turn(role, parts, message["name"].text, _chat_source(message))


def _calls(message: Value) -> list[Call]:
    listed = (*message["tool_calls"].elements, *message["invalid_tool_calls"].elements)
    if not listed and (legacy := message["function_call"]).is_object:
        return [call(NOTHING, None, legacy["name"], legacy["arguments"])]
    return list(map(_call, listed))


def _call(asked: Value) -> Call:
    target = asked.first("function", "custom") or asked
    arguments = target.first("arguments", "args", "input") if target["name"] else asked
    if "custom" in asked:
        arguments = Value(fields(input=arguments.source or b"null"))
    return call(asked, id_in(asked, "id"), target["name"], arguments)


def _result(message: Value) -> Turn:
    blocks = content.parts(message["content"]) if message["content"].is_array else []
    if any(isinstance(block, Result) for block in blocks):
        return Turn("tool", blocks)
    parts = content.output(message["content"])
    if message["output"] and not any(part.text for part in parts):
        parts = [Text(message["output"].as_text())]
    elif "content" not in message and "output" not in message:
        parts = _unknown(message)
    failed = (
        message["ok"].source == b"false" or message["is_error"].is_true or message["status"].text == "error"
    )
    answered, name = (
        id_in(message, "tool_call_id", "call_id", "tool_use_id"),
        message.first("name", "tool").text,
    )
    return Turn("tool", [Result(answered, name, parts, failed, _chat_source(message))])


def _sharegpt(message: Value, role: Role) -> Turn:
    value = message["value"]
    if role == "tool":
        return Turn(role, [Result(None, None, content.output(value))])
    if message["from"].text in ("function_call", "tool_call") and (calls := _written_calls(value)):
        return Turn(role, [*calls])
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
    return list(map(_call, asked)) if all(each["name"].text for each in asked) else []


def _chatgpt(message: Value, role: Role) -> Turn:
    """A message of ChatGPT's export. One that is addressed to a tool is a call, and its text the input."""
    body, recipient = message["content"], message["recipient"]
    if body["content_type"].text in ("thoughts", "reasoning_recap", "model_editable_context"):
        thoughts = [each["content"] for each in body["thoughts"].elements]
        thoughts += body["content"], body["model_set_context"]
        return Turn(role, [Reasoning(each.as_text()) for each in thoughts if each])
    parts: list[Content] = list(map(_chatgpt_part, body["parts"].elements))
    if "parts" not in body:
        texts = (body[name].text for name in ("text", "result", "user_profile", "user_instructions"))
        parts = [Text(text) for text in texts if text is not None] or [Unread(body)]
    if role == "tool":
        return Turn(role, [Result(None, message["author"]["name"].text, parts)])
    turn = Turn(role, list[Part](parts))
    if role == "assistant" and recipient.text not in (None, "all"):
        turn.parts = [call(NOTHING, None, recipient, Value(fields(input=turn.text)))]
    return turn


def _chatgpt_part(part: Value) -> Content:
    if (text := part["text"].text if part.is_object else part.text) is not None:
        return Text(text)
    if pointer := part["asset_pointer"]:
        return content.attachment(part["content_type"].as_text().partition("_")[0] or "file", name=pointer)
    return Unread(part)
