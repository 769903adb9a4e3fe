"""The formats that have one conversation as a list of *entries*, mostly one to a line."""

from collections.abc import Callable
from typing import NamedTuple

from cellq_core.json import jsontext
from cellq_core.json.values import Value
from cellq_core.transcript import codex, event_type_for, read
from cellq_core.transcript.reading import COMPACTION, ENTRY, role_in
from cellq_ops.importing.conversation import UNREAD, Conversation, active_branch
from cellq_ops.importing.formats import item_type

# Other products copy Claude's entries, and add these for their tools.
_NOT_CLAUDES = "tool_call", "tool_use", "tool_result", "function_call", "message"
# The entries of a session in which nobody has spoken yet.
_BEFORE_MESSAGES = {
    *("summary", "system", "progress", "attachment", "result", "file-history-snapshot", "queue-operation"),
    *("custom-title", "ai-title", "agent-name", "agent-setting", "last-prompt", "permission-mode", "mode"),
    *("tag", "pr-link", "worktree-state", "bridge-session"),
}
_CODEXS = "session_meta", "response_item", "event_msg", "turn_context", "compacted"
# The starts of the types of Codex's entries that its model is not sent.
CODEX = "codex."


def _message(found: Conversation, message: Value) -> None:
    """Gemini takes parts with no role for the user's."""
    is_users = message.members.keys() - {"role"} == {"parts"} and not message["role"]
    found.add(message, "user_message" if is_users else None)


def _claude_entry(found: Conversation, entry: Value) -> None:
    if not (kind := entry["type"].text):
        found.cannot_read("The entry has no type.")
    elif kind in _NOT_CLAUDES or (kind not in ("user", "assistant") and "role" in entry["message"]):
        found.cannot_read(f"The entry has the type {kind!r}, which cellq cannot read.")
    elif any("responseParts" in block["content"] for block in entry["message"]["content"].elements):
        # Its entries look like Claude's, but their parents mean something else.
        found.cannot_read(
            "The entry has a result in the form of iFlow CLI, whose sessions cellq cannot read."
        )
    found.add(entry, ENTRY + kind if kind else UNREAD, place="The entry")
    # A resumed session starts with the entries of the one before. A subagent's has its parent's id.
    if session := entry.first("sessionId", "session_id").text:
        agent = entry["agentId"].text if entry["isSidechain"].is_true else None
        if not (agent and found.id):
            found.id = Value(jsontext.dumps(f"{session}/agent-{agent}" if agent else session))


def _check_claudes(found: Conversation) -> None:
    """Any log of events may have a type and a session's id."""
    kinds = {event.event_type.removeprefix(ENTRY) for event in found.events}
    if kinds.isdisjoint(("user", "assistant")) and (unknown := kinds - _BEFORE_MESSAGES):
        found.cannot_read(f"It has no message, and an entry of the type {min(unknown)!r}.")


def _check_codexs(found: Conversation) -> None:
    """Codex writes each prompt twice, for the screen and for the model. Only the second is read."""
    if all(event.event_type != "user_message" for event in found.events) and any(
        Value(bytes(event.payload))["payload"]["type"].text == "user_message" for event in found.events
    ):
        found.cannot_read("Its prompts are only in event_msg entries, which cellq cannot read.")


def _codex_entry(found: Conversation, entry: Value) -> None:
    """Early files have bare items, and a first line with no type. Undone turns become a branch."""
    kind, payload = entry.first("type", "record_type").text, entry["payload"]
    if not (kind or entry.first("id", "role")):
        found.cannot_read("The entry has no type.")
    if not found.id and kind in (None, "session_meta"):
        found.id = (payload or entry)["id"]
    item = item_type(payload) if kind == "response_item" else event_type_for(entry)
    if not item and (kind in ("response_item", "inter_agent_communication") or "role" in entry):
        role = role_in(payload or entry)
        what = f"the role {role[:40]!r}" if role else f"the type {kind!r}"
        found.cannot_read(f"The entry has {what}, which cellq cannot read.")
    after = None
    if payload["type"].text == "thread_rolled_back" and (turns := payload["num_turns"].source).isdigit():
        after = _before_turns(found, int(turns[:9]))
    event_type = COMPACTION if kind == "compacted" else item or CODEX + (kind or "session_meta")
    found.add(entry, event_type, after=after, place="The entry")


def _before_turns(found: Conversation, turns: int) -> int | None:
    """The last sequence that Codex keeps when it undoes that many of the user's turns, if it undoes any."""
    branch = list(active_branch(found.events, found.parents))
    prompts = [
        index
        for index, (_, event) in enumerate(branch)
        if event.event_type == "user_message"
        and codex.is_prompt(read(event.event_type, bytes(event.payload)))
    ]
    if not (turns and prompts):
        return None
    oldest = prompts[:turns][-1]
    # What Codex wrote to prepare that turn goes with it, though not the session's opening.
    is_in_turn = any(_starts_turn(bytes(event.payload)) for _, event in branch[oldest:])
    for index, (_, event) in enumerate(branch[oldest + 1 :] if turns < len(prompts) else (), oldest + 1):
        if event.event_type.startswith(CODEX):
            is_in_turn &= not _starts_turn(bytes(event.payload))
        elif (event.event_type == COMPACTION and is_in_turn) or codex.is_context(
            read(event.event_type, bytes(event.payload))
        ):
            oldest = index
        else:
            break
    return branch[oldest + 1][0] if oldest + 1 < len(branch) else 0


def _starts_turn(entry: bytes) -> bool:
    return Value(entry)["payload"]["type"].text in ("task_started", "turn_started")


def _is_claudes(entry: Value) -> bool:
    names = "sessionId", "session_id", "uuid", "leafUuid", "messageId"
    is_message = entry["type"].text in ("user", "assistant") and entry["message"].is_object
    return "type" in entry and "role" not in entry and (is_message or any(map(entry.__contains__, names)))


def _is_codexs(entry: Value) -> bool:
    if "payload" in entry:
        return entry["type"].text in _CODEXS
    return "timestamp" in entry and "id" in entry and "instructions" in entry and not event_type_for(entry)


def _is_message(entry: Value) -> bool:
    return bool(event_type_for(entry)) or any(map(entry.__contains__, ("role", "from", "parts")))


class SessionFormat(NamedTuple):
    name: str
    # As in `Format`.
    marker: bytes
    fits: Callable[[Value], object]
    add: Callable[[Conversation, Value], None]
    # Looks at the whole, after the last entry.
    check: Callable[[Conversation], None] | None = None


MESSAGES = SessionFormat("a list of messages", b'"role"', _is_message, _message)
AGENTS = (
    SessionFormat("a Claude Code session", b'"sessionId" "uuid"', _is_claudes, _claude_entry, _check_claudes),
    SessionFormat("a Codex session", b'"session_meta"', _is_codexs, _codex_entry, _check_codexs),
)
AS_IT_IS = SessionFormat("plain JSON", b"", bool, lambda found, entry: found.add(entry, UNREAD))
