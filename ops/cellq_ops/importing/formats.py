"""The formats that have a whole conversation in one object. Each is known by fields that it must have."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Raw

from cellq_core.errors import InvalidRequest
from cellq_core.json.values import NOTHING, Value, array, fields
from cellq_core.transcript import event_type_for
from cellq_core.transcript.dialects import adk
from cellq_core.transcript.reading import ITEM, role_in
from cellq_ops.importing.conversation import Conversation

# A line of a batch file holds its request or its response under one of these, and LangGraph its state.
_WRAPPERS = (
    *("params", "body", "request", "response", "result", "message", "modelInput"),
    *("values", "channel_values", "checkpoint"),
)
# Where a request that was logged has the model's response beside it.
_RESPONSES = "response", "body", "output", "modelOutput", "message"
# What a request to a model may have beside a prompt that is plain text.
_SETTINGS = {"id", "instructions", "tools", "metadata", "config", "systemInstruction", "system_instruction"}


def item_type(item: Value) -> str | None:
    """The type of event for one of the items of OpenAI's Responses."""
    kind = item["type"].text
    return event_type_for(item) or (ITEM + kind if kind and "role" not in item else None)


def _replies_in(response: Value) -> tuple[list[Value], bytes | None]:
    """The model's messages in a response of OpenAI, Anthropic, Gemini or Bedrock, and the rest of it."""
    if response["role"].text == "assistant":
        return [response], None
    if event_type_for(_first(response["output"])):
        return [response["output"]], response.patched(output=None)
    for name, inner in (("choices", "message"), ("candidates", "content")):
        choices = response[name].elements
        if replies := [each[inner] for each in choices if "role" in each[inner]]:
            others = array(each.patched(**{inner: None}) for each in choices)
            return replies[::-1], response.patched(**{name: others})
    for name in filter(response.__contains__, _RESPONSES):
        replies, rest = _replies_in(response[name])
        if replies:
            return replies, response.patched(**{name: rest})
    return [], response.source


def _add_answers(found: Conversation) -> None:
    """Those beside the messages: a preferred and a rejected one, or the model's response."""
    if found.get("chosen").is_object:
        found.add_answers(found.take("rejected"), found.take("chosen"))
        return
    beside = {name: found.get(name).source for name in (*_RESPONSES, "choices", "candidates")}
    replies, rest = _replies_in(Value(fields(**{name: each or None for name, each in beside.items()})))
    # A log may have the reply in both places.
    if replies and not (found.events and found.events[-1].event_type == "agent_message"):
        found.add_answers(*replies)
        found.rest = {n: each for n, each in found.rest.items() if n not in beside} | Value(
            rest or b""
        ).members


def _chat(found: Conversation) -> None:
    found.say("system", found.take("system"))
    found.add_each(found.take("messages"))
    _add_answers(found)


def _completion(found: Conversation) -> None:
    for role, given in (("user", found.take("prompt")), ("assistant", found.take("completion"))):
        found.add_each(given) if "role" in _first(given) else found.say(role, given)


def _prompt(found: Conversation) -> None:
    """Messages, as the AI SDK gives them to a model, and as data sets of preferences have them."""
    found.say("system", found.take("system"))
    found.add_each(found.take("prompt"))
    if found.get("chosen").is_array:
        found.add_answers(found.take("rejected"), found.take("chosen"))
    _add_answers(found)


def _preference(found: Conversation) -> None:
    asked = found.take("input")
    found.add_each(asked["messages"])
    found.add_answers(found.take("non_preferred_output"), found.take("preferred_output"))
    if len(asked.members) > 1:
        found.rest["input"] = Raw(asked.patched(messages=None))


def _responses(found: Conversation) -> None:
    found.say("system", found.take("instructions"))
    for part in (found.take("input"), found.take("output"), found.take("data", "items")):
        found.say("user", NOTHING if part.is_array else part)
        for item in part.elements:
            found.add(item, item_type(item))
    _add_answers(found)


def _gemini(found: Conversation) -> None:
    names = "systemInstruction", "system_instruction"
    system, contents = found.take(*names) or found.get("config").first(*names), found.take("contents")
    found.add(system, "system_message") if "parts" in system else found.say("system", system)
    for each in contents.elements if contents.is_array else [contents]:
        if "parts" in each:
            found.add(each, None if each["role"] else "user_message")
        else:
            found.add(Value(fields(role="user", parts=b"[%b]" % each.source)))
    _add_answers(found)


def _sharegpt(found: Conversation) -> None:
    found.say("system", found.take("system"))
    found.add_each(found.take("conversations", "conversation", "items"))
    _add_answers(found)


def _adk(found: Conversation) -> None:
    found.add_each(found.take("events"))


def _chatgpt(found: Conversation) -> None:
    """Its messages form a tree, since a user can edit one or ask again. The one on screen comes last."""
    mapping = found.take("mapping")
    nodes = {key: mapping[key] for key in mapping.members}
    parents = {
        key: parent if (parent := node["parent"].text) in nodes else None for key, node in nodes.items()
    }
    shown: set[str] = set()
    at = found.get("current_node").text
    if at is not None and at not in nodes:
        raise InvalidRequest("Its current_node is not in its mapping.")
    while at is not None and at not in shown:
        shown.add(at)
        at = parents[at]
    ranks = {
        child.text: rank for node in nodes.values() for rank, child in enumerate(node["children"].elements)
    }
    children: defaultdict[str | None, list[str]] = defaultdict(list)
    for key in sorted(nodes, key=lambda key: (key in shown, ranks.get(key, 0), key), reverse=True):
        children[parents[key]].append(key)
    pending, reached = [(key, 0) for key in children[None]], 0
    while pending:
        (key, after), reached = pending.pop(), reached + 1
        if message := nodes[key]["message"]:
            found.add(message, after=after, place=f"The message {key[:60]!r}")
            after = len(found.events)
        pending += ((child, after) for child in children[key])
    if reached < len(nodes):
        raise InvalidRequest("The parents of its messages run in a circle.")
    found.id = found.id or found.get("conversation_id")
    found.name = found.get("title").text


def _first(listed: Value) -> Value:
    return next(iter(listed.elements), NOTHING)


def _is_request(value: Value, prompt: str) -> bool:
    """Data sets have texts under the same names, and their answers in fields that would pass for metadata."""
    return "model" in value or value.members.keys() - {prompt} <= _SETTINGS


def _has_items(value: Value) -> bool:
    if "instruction" in value or (value["output"] and not value["output"].is_array):
        return False
    if any(item_type(_first(value[name])) for name in ("input", "output")):
        return True
    if value["input"].source[:1] in (b"[", b'"') or value["output"].is_array:
        return _is_request(value, "input")
    return bool(event_type_for(_first(value.first("data", "items"))))


def _has_contents(value: Value) -> bool:
    contents = value["contents"]
    return bool(contents) and ("parts" in (_first(contents) or contents) or _is_request(value, "contents"))


def _has_turns(value: Value) -> bool:
    listed = value.first("conversations", "conversation")
    first = _first(listed)
    return (listed.is_array and bool(not first or role_in(first))) or "from" in _first(value["items"])


def _has_nodes(value: Value) -> bool:
    mapping = value["mapping"]
    has_node = any(mapping[key].members.keys() & {"message", "children"} for key in mapping.members)
    return has_node or (mapping.is_object and "current_node" in value)


def _is_adks(value: Value) -> bool:
    events = value["events"]
    return events.is_array and bool(value.first("appName", "app_name") or adk.is_event(_first(events)))


def _is_bedrocks(value: Value) -> bool:
    """Its parts have no type, but one field that is named for it."""
    part = _first(_first(value["messages"])["content"])
    return len(part.members) == 1 and "type" not in part


def _is_chat(value: Value) -> bool:
    first = _first(value["messages"])
    return "role" in first and "parts" not in first


class Format(NamedTuple):
    name: str
    # The words that a file of this format has near its start, to name it by even if it is broken.
    marker: bytes
    fits: Callable[[Value], object]
    read: Callable[[Conversation], None]


WHOLE = (
    Format("a Bedrock Converse request", b'"messages" "toolUse"', _is_bedrocks, _chat),
    Format("an Anthropic request", b'"system": "messages"', lambda v: v["system"] and _is_chat(v), _chat),
    Format("OpenAI's chat messages", b'"messages"', _is_chat, _chat),
    Format("a list of messages", b'"messages"', lambda v: v["messages"].is_array, _chat),
    Format(
        "an ADK session",
        b'"events" "author"',
        _is_adks,
        _adk,
    ),
    Format("a ChatGPT export", b'"mapping"', _has_nodes, _chatgpt),
    Format("ShareGPT", b'"conversations"', _has_turns, _sharegpt),
    Format("a Gemini request", b'"contents"', _has_contents, _gemini),
    Format("an OpenAI fine-tuning file", b'preferred_output"', lambda v: v["preferred_output"], _preference),
    Format(
        "an OpenAI fine-tuning file", b'"completion"', lambda v: v["prompt"] and v["completion"], _completion
    ),
    Format("a prompt of messages", b'"prompt" "role"', lambda v: "role" in _first(v["prompt"]), _prompt),
    Format("OpenAI Responses", b'"input"', _has_items, _responses),
    Format(
        "a model's response",
        b'"choices"',
        lambda v: (
            _first(v["choices"])["message"]["role"]
            or _first(v["candidates"])["content"]["role"]
            or v["output"]["message"]["role"]
        ),
        _add_answers,
    ),
)


def format_of(value: Value) -> Format | None:
    """The format of an object that holds a conversation, maybe inside a line of a batch file."""
    if "role" in value:
        return None
    found = next((each for each in WHOLE if each.fits(value)), None)
    return found or (format_of(inner) if (inner := value.first(*_WRAPPERS)).is_object else None)


def conversation_in(value: Value, kind: Format, keeps_unread: bool) -> Conversation:
    found = Conversation(keeps_unread, dict(value.members))
    while not kind.fits(value):
        value = found.take(*_WRAPPERS)
        found.rest |= value.members
    found.id = Value(bytes(found.rest.pop("id", b"")))
    kind.read(found)
    return found
