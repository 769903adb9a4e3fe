"""Messages with a role and `content`: OpenAI's chat messages, and all that differ from them in few fields.

Those are of Responses, LiteLLM, Anthropic, Bedrock and LangChain, and the AI SDK's model messages.
"""

import re

from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript import content
from cellq_core.transcript.content import call, id_in
from cellq_core.transcript.dialects import bedrock, langchain, vercel
from cellq_core.transcript.turn import Call, Content, Part, Reasoning, Result, Role, Text, Turn, Unread

# The `type` of a message that has the fields of OpenAI's chat messages, and is none.
_NOT_CHAT = {"message", *langchain.TYPES}
# A payload with no other field than these says nothing.
_PLAIN = {"role", "type", "name", "id", "tool_call_id", "call_id", "ok", "tool", "tool_calls", "refusal"}
_THOUGHT_FIELDS = frozenset(
    (
        "reasoning_content",
        "reasoning",
        "thinking",
        "thinking_blocks",
        "additional_kwargs",
        "response_metadata",
    )
)
_BESIDE_CONTENT = _THOUGHT_FIELDS | {"refusal", "audio", "tool_calls", "invalid_tool_calls", "function_call"}
# Where other products keep a message's calls, results and files.
_OTHERS_FIELDS = frozenset(
    (
        *("toolCalls", "toolCallId", "toolInvocations", "toolResults", "functionCall", "function_calls"),
        *("tool_call", "tool_call_ids", "tool_results", "tool_responses", "tool_uses", "images"),
        "experimental_attachments",
    )
)
_CLINES_RESULT = re.compile(r"\[[a-z]+(?:_[a-z]+)+(?: [^\n]{0,1000})?\] Result:")

_typed = content.by_type({**content.BLOCKS, **langchain.BLOCKS, **vercel.PARTS})


def _block(part: Value) -> list[Part] | None:
    return _typed(part) if "type" in part else bedrock.block(part)


def _langchains_block(part: Value) -> list[Part] | None:
    return _block(part) if (text := part.text) is None else [Text(text)]


def _source(message: Value) -> Value:
    """The message, if OpenAI could be sent its other fields."""
    if "role" not in message or "providerOptions" in message:
        return NOTHING
    return NOTHING if "type" in message and message["type"].text in _NOT_CHAT else message


def _unknown(message: Value) -> list[Content]:
    says_more = message.members.keys() - _PLAIN or not (message.members or message.source == b"{}")
    return [content.unknown(message, "a message")] if message and says_more else []


def _passed_over(message: Value) -> list[Unread]:
    """An app may have such a field for itself, so it is named and not shown."""
    if _OTHERS_FIELDS.isdisjoint(message.members):
        return []
    filled = (
        name
        for name in message.members
        if message[name].elements or message[name].members or message[name].text
    )
    return [Unread(NOTHING, f"the field {name!r}") for name in filled if name in _OTHERS_FIELDS]


def read(message: Value, role: Role) -> Turn:
    if role == "tool":
        return _result(message)
    given, source = message["content"], _source(message)
    if not given.is_array:
        parts = content.parts(given)
    else:
        parts = content.parts(given, _langchains_block if message["type"].text in langchain.TYPES else _block)
        if role == "user" and any(isinstance(p, Text) and _CLINES_RESULT.match(p.text) for p in parts):
            parts.append(Unread(NOTHING, "a tool's result as plain text, as in Cline's history"))
        if any("providerOptions" in part.source for part in parts):
            source = NOTHING
    if role == "assistant":
        parts = _reply(message, parts)
    if not parts and "content" not in message:
        parts += _unknown(message)
    parts += _passed_over(message)
    return Turn(role, parts, message["name"].text, source)


def _reply(message: Value, parts: list[Part]) -> list[Part]:
    """An assistant's content, with what stands beside it."""
    if _BESIDE_CONTENT.isdisjoint(message.members):
        return parts
    more = message["additional_kwargs"]
    if not _THOUGHT_FIELDS.isdisjoint(message.members):
        parts = _with_thoughts(message, more, parts)
    if said := (message["refusal"] or more["refusal"] or message["audio"]["transcript"]).text:
        parts.append(Text(said))
    calls = _calls(message) or (_calls(more) if more else [])
    return _with_calls(parts, calls) if calls and parts else parts or calls


def _with_thoughts(message: Value, more: Value, parts: list[Part]) -> list[Part]:
    thought = message.first("reasoning_content", "reasoning", "thinking") or more["reasoning_content"]
    if blocks := (message["thinking_blocks"] or more["thinking_blocks"]).elements:
        thoughts = content.each(blocks, content.block)
        # LiteLLM gives Gemini's thinking the form of Anthropic's.
        if message["provider_specific_fields"]["thought_signatures"]:
            content.unsign(thoughts)
        parts = thoughts + [part for part in parts if not isinstance(part, Reasoning)]
    elif text := thought.text:
        parts.insert(0, Reasoning(text))
    langchain.check_signatures(parts, message["response_metadata"])
    return parts


def _with_calls(parts: list[Part], calls: list[Part]) -> list[Part]:
    """LangChain lists again the calls that stand in the content. Its list is the one that an app edits."""
    found: list[Part] = []
    answered = {part.id for part in parts if isinstance(part, Result)}
    for part in parts:
        if not isinstance(part, Call) or part.id in answered:
            found.append(part)
        elif same := next((each for each in calls if isinstance(each, Call) and each.id == part.id), None):
            calls.remove(same)
            found.append(same)
    return found + calls


def _calls(message: Value) -> list[Part]:
    listed = message["tool_calls"]
    if listed and not listed.is_array:
        return [Unread(NOTHING, "the field 'tool_calls', which is no list")] if listed.text != "" else []
    asked = (*listed.elements, *message["invalid_tool_calls"].elements)
    if not asked and (legacy := message["function_call"]).is_object:
        return [call(NOTHING, None, legacy["name"], legacy["arguments"])]
    calls = list(map(read_call, asked))
    nameless = (each.source for each in calls if each.name == content.NO_NAME)
    return [
        *calls,
        *(Unread(NOTHING, content.unknown(each, "a call with no name").what) for each in nameless),
    ]


def read_call(asked: Value) -> Call:
    target = asked.first("function", "custom") or asked
    arguments = target.first("arguments", "args", "input", "parameters") if target["name"] else asked
    if "custom" in asked:
        arguments = Value(fields(input=arguments.source or b"null"))
    return call(asked, id_in(asked, "id"), target["name"], arguments)


def _result(message: Value) -> Turn:
    given = message["content"]
    answered = id_in(message, "tool_call_id", "call_id", "tool_use_id")
    if given.is_array:
        blocks = content.parts(given, _block)
        # With no blocks left, it held only the AI SDK's approvals.
        if any(isinstance(block, Result) for block in blocks) or (
            given.elements and not (blocks or answered)
        ):
            return Turn("tool", blocks)
    parts = content.output(given)
    if message["output"] and not any(part.text for part in parts):
        parts = [Text(message["output"].as_text())]
    elif "content" not in message and "output" not in message:
        parts = _unknown(message)
    failed = (
        message["ok"].source == b"false" or message["is_error"].is_true or message["status"].text == "error"
    )
    name = message.first("name", "tool", "tool_name").text
    return Turn("tool", [Result(answered, name, parts, failed, _source(message)), *_passed_over(message)])
