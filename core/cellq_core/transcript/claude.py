"""The entries of Claude Code and the Claude Agent SDK. `branches` finds the conversation among them."""

from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript.messages import read_message
from cellq_core.transcript.turn import Link, Turn, Unread


def read_entry(kind: str, entry: Value) -> Turn:
    message, attachment = entry["message"], entry["attachment"]
    if kind in ("user", "assistant") and message.is_object:
        turn = read_message(message, "user" if kind == "user" else "assistant")
        turn.reply = message["id"].text if kind == "assistant" else None
    elif kind == "attachment" and attachment["type"].text == "queued_command" and attachment["prompt"]:
        # The user typed it while Claude was at work.
        turn = read_message(Value(fields(content=attachment["prompt"].source)), "user")
    else:
        what = f"an entry of the type {kind!r} with no message" if kind in ("user", "assistant") else None
        turn = Turn("other", [Unread(entry, what)])
    turn.source = NOTHING
    if "uuid" in entry or "parent_tool_use_id" in entry:
        turn.link = Link(
            entry["uuid"].text,
            entry["parentUuid"].text,
            # The stream that the CLI prints has spellings of its own.
            is_side_chain=entry["isSidechain"].is_true or bool(entry["parent_tool_use_id"]),
            is_linear="parentUuid" not in entry,
            is_summary=entry["isCompactSummary"].is_true,
            repeats=attachment["source_uuid"].text,
            compaction=entry["compactMetadata"] if kind == "system" else NOTHING,
        )
    return turn
