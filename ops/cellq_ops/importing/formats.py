"""The conversations in other products' files. Each message is kept as the JSON that the file holds.

Most formats have a whole conversation in one object. A session file has one *entry* to a line. Whatever is
beside the messages becomes the cell's metadata, so nothing in a file is left out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Raw

from cellq import NewEvent
from cellq_core import limits
from cellq_core.api import events as api
from cellq_core.errors import InvalidRequest, Refused
from cellq_core.json import jsontext
from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript import event_type_for
from cellq_core.transcript.reading import COMPACTION, ENTRY, ITEM, role_in

# What a request needs beside its one message.
_MESSAGE_BYTES = limits.REQUEST_BYTES - 1024
# A line of a batch file holds its request or its response under one of these.
_WRAPPERS = "params", "body", "request", "response", "result", "message"


@dataclass
class Conversation:
    # What has not been taken for messages.
    rest: dict[str, Raw] = field(default_factory=dict)
    id: Value = NOTHING
    name: str | None = None
    events: list[NewEvent] = field(default_factory=list)
    # For each event that does not follow the one before it, by its sequence: the sequence that it follows.
    parents: dict[int, int] = field(default_factory=dict)

    def take(self, *names: str) -> Value:
        """The first of these fields that is set, which then is no metadata."""
        name = next((name for name in names if Value(bytes(self.rest.get(name, b"")))), None)
        return NOTHING if name is None else Value(bytes(self.rest.pop(name)))

    def add(self, payload: Value, event_type: str | None = None, after: int | None = None) -> None:
        number = len(self.events) + 1
        if (event_type := event_type or event_type_for(payload)) is None:
            found = f"the role {role[:40]!r}" if (role := role_in(payload)) else "no role"
            raise InvalidRequest(f"Message {number} has {found}; a role is system, user, assistant or tool.")
        if len(payload.source) > _MESSAGE_BYTES:
            raise InvalidRequest(f"Message {number} is over {limits.REQUEST_BYTES // 2**20} MiB.")
        jsontext.check_nesting(payload.source)
        api.NewEvent(event_type, b"").check()
        self.events.append(NewEvent(event_type, Raw(payload.source)))
        if after not in (None, number - 1):
            self.parents[number] = after or 0

    def say(self, role: str, content: Value) -> None:
        """Add a message that the file has only the content of."""
        if content and content.source != b'""':
            self.add(Value(fields(role=role, content=content.source)))

    def add_each(self, messages: Value) -> None:
        for message in messages.elements:
            self.add(message)

    def add_answers(self, *answers: Value) -> None:
        """Each is a branch of its own, and the last is the active one."""
        asked = len(self.events)
        for answer in filter(None, answers):
            for index, message in enumerate(answer.elements if answer.is_array else [answer]):
                self.add(message, after=None if index else asked)


def _item_type(item: Value) -> str | None:
    kind = item["type"].text
    return event_type_for(item) or (ITEM + kind if kind and "role" not in item else None)


def _chat(found: Conversation) -> None:
    found.say("system", found.take("system"))
    found.add_each(found.take("messages"))


def _completion(found: Conversation) -> None:
    found.say("user", found.take("prompt"))
    found.say("assistant", found.take("completion"))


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
            found.add(item, _item_type(item))


def _gemini(found: Conversation) -> None:
    config = Value(bytes(found.rest.get("config", b"")))
    names = "systemInstruction", "system_instruction"
    system, contents = found.take(*names) or config.first(*names), found.take("contents")
    found.add(system, "system_message") if "parts" in system else found.say("system", system)
    for each in contents.elements if contents.is_array else [contents]:
        if "parts" in each:
            found.add(each, None if each["role"] else "user_message")
        else:
            found.add(Value(fields(role="user", parts=b"[%b]" % each.source)))


def _sharegpt(found: Conversation) -> None:
    found.say("system", found.take("system"))
    found.add_each(found.take("conversations", "conversation", "items"))
    if Value(bytes(found.rest.get("chosen", b""))).is_object:
        found.add_answers(found.take("rejected"), found.take("chosen"))


def _chatgpt(found: Conversation) -> None:
    """Its messages form a tree, since a user can edit one or ask again. The one on screen comes last."""
    mapping = found.take("mapping")
    nodes = {key: mapping[key] for key in mapping.members}
    parents = {
        key: parent if (parent := node["parent"].text) in nodes else None for key, node in nodes.items()
    }
    shown: set[str] = set()
    at = Value(bytes(found.rest.get("current_node", b""))).text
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
            found.add(message, after=after)
            after = len(found.events)
        pending += ((child, after) for child in children[key])
    if reached < len(nodes):
        raise InvalidRequest("The parents of its messages run in a circle.")
    found.id = found.id or Value(bytes(found.rest.get("conversation_id", b"")))
    found.name = Value(bytes(found.rest.get("title", b""))).text


def _has_items(value: Value) -> bool:
    if "instruction" in value or (value["output"] and not value["output"].is_array):
        return False
    listed = value.first("data", "items").elements[:1]
    return bool(
        value.first("input", "output").source[:1] in (b"[", b'"') or (listed and _item_type(listed[0]))
    )


def _has_turns(value: Value) -> bool:
    return value.first("conversations", "conversation").is_array or any(
        "from" in e for e in value["items"].elements[:1]
    )


class Format(NamedTuple):
    name: str
    # The words that a file of this format has near its start, to name it by even if it is broken.
    marker: bytes
    fits: Callable[[Value], object]
    read: Callable[[Conversation], None]


WHOLE = (
    Format(
        "an Anthropic request",
        b'"system": "messages"',
        lambda v: v["messages"].is_array and v["system"],
        _chat,
    ),
    Format("OpenAI's chat messages", b'"messages"', lambda v: v["messages"].is_array, _chat),
    Format("a ChatGPT export", b'"mapping"', lambda v: v["mapping"].is_object, _chatgpt),
    Format("ShareGPT", b'"conversations"', _has_turns, _sharegpt),
    Format("a Gemini request", b'"contents"', lambda v: v["contents"], _gemini),
    Format("an OpenAI fine-tuning file", b'preferred_output"', lambda v: v["preferred_output"], _preference),
    Format(
        "an OpenAI fine-tuning file", b'"completion"', lambda v: v["prompt"] and v["completion"], _completion
    ),
    Format("OpenAI Responses", b'"input"', _has_items, _responses),
)


def format_of(value: Value) -> Format | None:
    """The format of an object that holds a conversation, maybe inside a line of a batch file."""
    if "role" in value:
        return None
    found = next((each for each in WHOLE if each.fits(value)), None)
    return found or (format_of(inner) if (inner := value.first(*_WRAPPERS)).is_object else None)


def conversation_in(value: Value, kind: Format) -> Conversation:
    found = Conversation(dict(value.members))
    while not kind.fits(value):
        value = found.take(*_WRAPPERS)
        found.rest |= value.members
    found.id = Value(bytes(found.rest.pop("id", b"")))
    kind.read(found)
    return found


def _message(found: Conversation, message: Value) -> None:
    found.add(message, "user_message" if "parts" in message and not message["role"] else None)


def _claude_entry(found: Conversation, entry: Value) -> None:
    if not (kind := entry["type"].text):
        raise InvalidRequest("The entry has no type.")
    found.add(entry, ENTRY + kind)
    # A resumed session starts with the entries of the one before. A subagent's has its parent's id.
    if session := entry.first("sessionId", "session_id").text:
        agent = entry["agentId"].text if entry["isSidechain"].is_true else None
        if not (agent and found.id):
            found.id = Value(jsontext.dumps(f"{session}/agent-{agent}" if agent else session))


def _codex_entry(found: Conversation, entry: Value) -> None:
    """Early files have bare items, and a first line with no type."""
    kind = entry.first("type", "record_type").text
    if not (kind or entry.first("id", "role")):
        raise InvalidRequest("The entry has no type.")
    if not found.id and kind in (None, "session_meta"):
        found.id = (entry["payload"] or entry)["id"]
    item = _item_type(entry["payload"]) if kind == "response_item" else event_type_for(entry)
    found.add(entry, COMPACTION if kind == "compacted" else item or f"codex.{kind or 'session_meta'}")


def _is_claudes(entry: Value) -> bool:
    return "type" in entry and any(
        map(entry.__contains__, ("sessionId", "session_id", "uuid", "leafUuid", "messageId"))
    )


def _is_codexs(entry: Value) -> bool:
    if "payload" in entry:
        return entry["type"].text in (
            "session_meta",
            "response_item",
            "event_msg",
            "turn_context",
            "compacted",
        )
    return "timestamp" in entry and "id" in entry and "instructions" in entry


class SessionFormat(NamedTuple):
    name: str
    marker: bytes
    fits: Callable[[Value], object]
    add: Callable[[Conversation, Value], None]


MESSAGES = SessionFormat("a list of messages", b'"role"', lambda v: role_in(v) or "parts" in v, _message)
SESSIONS = (
    SessionFormat(
        "a Claude Code session", b'"sessionId"', lambda v: "role" not in v and _is_claudes(v), _claude_entry
    ),
    SessionFormat("a Codex session", b'"session_meta"', _is_codexs, _codex_entry),
    MESSAGES,
)


def session_in(entries: Iterable[tuple[str, Value]], kind: SessionFormat) -> Conversation:
    """Each entry comes with its place in the file."""
    found = Conversation()
    for place, entry in entries:
        try:
            kind.add(found, entry)
        except Refused as error:
            raise InvalidRequest(f"{place}: {error}") from None
    return found


def name_by_marker(start: bytes) -> str | None:
    """What a file that cannot be parsed seems to be."""
    return next(
        (
            each.name
            for each in (*SESSIONS[:-1], *WHOLE, MESSAGES)
            if all(map(start.__contains__, each.marker.split()))
        ),
        None,
    )
