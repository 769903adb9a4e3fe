"""Any event as a turn. The event's type says what kind of thing it is, and the payload how it is spelled."""

from collections.abc import Callable

from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript import claude, content
from cellq_core.transcript.content import call, id_in
from cellq_core.transcript.dialects import adk, langchain, pydantic_ai, responses
from cellq_core.transcript.messages import read_message
from cellq_core.transcript.turn import Role, Text, Turn, Unread

# The starts of the types of a Responses item that is no message, and of one of Claude's entries.
ITEM, ENTRY = "item.", "entry."
TOOL_CALL, TOOL_RESULT, COMPACTION, REMOVED = "tool_call", "tool_result", "compaction", "messages_removed"
# An event of ADK that has no content, such as a change of state, a rewind or a compaction.
ADK_EVENT = "adk_event"
# The adapters' own bookkeeping, and what a reader is told of it.
SESSION_CREATED, SAVED, UPDATED = "adk_session_created", "conversation_saved", "conversation_updated"
BOOKKEEPING = {
    SESSION_CREATED: "The session began.",
    SAVED: "Saved.",
    UPDATED: "The title or metadata changed.",
}
MESSAGE_ROLES: dict[str, Role] = {
    "user_message": "user",
    "agent_message": "assistant",
    "system_message": "system",
}
# Replies that are stored as several events, and have no id.
OWN_CALLS, RESPONSE = "tool_call events", responses.RESPONSE

_EVENT_TYPES = {
    **dict.fromkeys(("system", "developer"), "system_message"),
    **dict.fromkeys(("user", "human"), "user_message"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "chatgpt", "bing", "bard"), "agent_message"),
    **dict.fromkeys(("aimessagechunk", "function_call", "tool_call"), "agent_message"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), TOOL_RESULT),
}
_TYPE_OF_ROLE: dict[Role | None, str] = {
    **{role: event_type for event_type, role in MESSAGE_ROLES.items()},
    "tool": TOOL_RESULT,
    None: ADK_EVENT,
}


def role_in(message: Value) -> str | None:
    """Who a message says that it is from, in its own words."""
    if "lc" in message and (path := message["id"].elements):
        return path[-1].as_text().removesuffix("Chunk").removesuffix("Message")
    return (message.first("role", "from") or message["author"]["role"] or message["type"]).text


def events_in(message: Value) -> list[tuple[str, Value]]:
    """The events that should hold a message, each with its type. Nearly always there is one."""
    if pydantic_ai.is_message(message):
        return [(_TYPE_OF_ROLE[role], payload) for role, payload in pydantic_ai.by_role(message)]
    return [(event_type, message)] if (event_type := event_type_for(message)) else []


def event_type_for(payload: Value) -> str | None:
    """The type of event that should hold a message or a Responses item. None if it is neither."""
    if adk.is_event(payload):
        return _TYPE_OF_ROLE[adk.role_of(payload)]
    if pydantic_ai.is_message(payload):
        return _TYPE_OF_ROLE[pydantic_ai.by_role(payload)[-1][0]]
    if found := event_type_by_role(payload):
        return found
    kind = payload["type"].text or ""
    if "role" not in payload and (kind in responses.WITHOUT_CONTENT or ("callId" in payload and kind)):
        return ITEM + kind
    # LangChain's chunks, and its message with a role of any name.
    role = langchain.unwrapped(payload)["role"].text or kind.removesuffix("MessageChunk")
    return _EVENT_TYPES.get(role.lower()) if "lc" in payload or kind in langchain.TYPES else None


def event_type_by_role(payload: Value) -> str | None:
    """The type that a thread gives a message. Logged commands replay through this, so it never changes."""
    message = payload["payload"] if payload["type"].text == "response_item" else payload
    kind = message["type"].text
    if kind and "role" not in message and _is_item(message, kind):
        return ITEM + kind
    return _EVENT_TYPES.get((role_in(message) or "").lower())


def _is_item(item: Value, kind: str) -> bool:
    return "call_id" in item or kind.endswith(("_call", "_output")) or kind in ("reasoning", COMPACTION)


def _unwrapped(payload: Value) -> Value:
    """Codex and LangChain's dumps put a message inside an object of their own."""
    if "content" in payload:
        return payload
    if payload["type"].text in ("response_item", "compacted"):
        return payload["payload"]
    return langchain.unwrapped(payload)


def _message(payload: Value, role: Role) -> Turn:
    message = _unwrapped(payload)
    turn = read_message(message, role)
    if message is not payload:
        turn.source = NOTHING
    if role == "assistant" and message["type"].text == "message":
        turn.reply = RESPONSE
    return turn


def _tool_call(payload: Value) -> Turn | None:
    if not payload["tool"].text:
        return None
    made = call(NOTHING, id_in(payload, "call_id"), payload["tool"], NOTHING)
    made.arguments = payload["args"].as_text() if payload["args"] else "{}"
    return Turn("assistant", [made], reply=OWN_CALLS)


def _compaction(payload: Value) -> Turn | None:
    turn = Turn("summary", content.parts(payload["summary"] or _unwrapped(payload)["message"]))
    return turn if turn.content else None


def _rewound(payload: Value) -> Turn:
    target = payload["target_sequence"].as_text()
    return Turn(
        "note", [Text("Went back to the start." if target == "0" else f"Went back to event #{target}.")]
    )


def _removed(payload: Value) -> Turn | None:
    numbers = ", ".join(f"#{each.as_text()}" for each in payload["sequences"].elements)
    return Turn("note", [Text(f"No longer in the conversation: {numbers}.")]) if numbers else None


_READERS: dict[str, Callable[[Value], Turn | None]] = {
    TOOL_CALL: _tool_call,
    TOOL_RESULT: lambda payload: _message(payload, "tool"),
    COMPACTION: _compaction,
    REMOVED: _removed,
    "rewound": _rewound,
    ADK_EVENT: lambda payload: adk.read(payload, None) if adk.is_event(payload) else None,
}


def read(event_type: str, payload: bytes) -> Turn:
    """`payload` is valid JSON. This never fails, and leaves nothing out that is not empty."""
    value = Value(payload.strip())
    if len(value.members) == 1 and value["redacted"].is_true:
        return Turn("redacted")
    if role := MESSAGE_ROLES.get(event_type):
        return _message(value, role)
    if event_type in BOOKKEEPING:
        return Turn("note", [Text(BOOKKEEPING[event_type])])
    if event_type.startswith(ENTRY):
        return claude.read_entry(event_type.removeprefix(ENTRY), value)
    if event_type.startswith(ITEM):
        return responses.read(event_type.removeprefix(ITEM), _unwrapped(value))
    turn = _READERS[event_type](value) if event_type in _READERS else None
    return turn or Turn("other", [Unread(value)])
