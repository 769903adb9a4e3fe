"""The entries of Claude Code and the Claude Agent SDK."""

from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript.messages import read_message
from cellq_core.transcript.turn import Link, Turn, Unread


def read_entry(kind: str, entry: Value) -> Turn:
    message, turn = entry["message"], Turn("other", [Unread(entry)])
    if kind in ("user", "assistant") and message.is_object:
        turn = read_message(message, "user" if kind == "user" else "assistant")
        turn.source, turn.cuts = NOTHING, entry["isCompactSummary"].is_true
        turn.reply = message["id"].text if kind == "assistant" else None
    if "uuid" in entry:
        turn.link = Link(entry["uuid"].text, entry["parentUuid"].text, entry["isSidechain"].is_true)
    return turn
