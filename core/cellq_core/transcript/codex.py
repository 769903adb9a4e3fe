"""What Codex makes of its session file: which messages begin a turn, and the history after a compaction."""

import re
from collections.abc import Iterable

from cellq_core.json.values import Value
from cellq_core.transcript.reading import COMPACTION, event_type_for, read
from cellq_core.transcript.turn import Text, Turn

# Codex tells its model of the surroundings in messages of its own, which it knows again by these marks.
_IN_A_USERS_MESSAGE = re.compile(
    r"\s*(# AGENTS\.md instructions|<(environment_context|user_instructions|skill|user_shell_command"
    r"|turn_aborted|subagent_notification|codex_internal_context|goal_context|recommended_plugins"
    r"|hook_prompt|external_\w+)[ >].*</\2>\s*\Z|Warning: (The maximum number of unified exec processes"
    r"|apply_patch was requested via|Your account was flagged for potentially high-risk cyber))",
    re.IGNORECASE | re.DOTALL,
)
_IN_A_DEVELOPERS_MESSAGE = re.compile(
    r"\s*(Approved command prefix saved:|<(permissions instructions|model_switch|collaboration_mode|tools"
    r"|(apps|environments|plugins|skills|managed_developer)_instructions|multi_agent_(mode|role)"
    r"|persistent_mode|git_attribution|realtime_conversation|personality_spec|(token|rollout)_budget"
    r"|context_window(_guidance)?)>)",
    re.IGNORECASE,
)
# How much of the user's own words an early compaction keeps: 20,000 tokens, as Codex counts them.
_KEPT_BYTES = 80_000


def is_context(turn: Turn) -> bool:
    """Whether Codex wrote this message itself, to describe the surroundings or a change of settings."""
    marks = {"user": _IN_A_USERS_MESSAGE, "system": _IN_A_DEVELOPERS_MESSAGE}.get(turn.role)
    return marks is not None and any(marks.match(part.text) for part in turn.of(Text))


def is_prompt(turn: Turn) -> bool:
    return turn.role == "user" and not is_context(turn)


def history_at(payload: Value, earlier: Iterable[bytes]) -> list[Turn] | None:
    """The turns that take the place of all before this compaction, oldest first.

    None if it is not Codex's, or if its summary is encrypted. `earlier` has the payloads of the user's
    messages before it, newest first, from which an early compaction's history is made again.
    """
    if payload["type"].text != "compacted":
        return None
    compacted = payload["payload"]
    if not (listed := compacted["replacement_history"]).is_array:
        summary = compacted["message"].text
        return [*_newest_prompts(earlier)[::-1], Turn("user", [Text(summary)])] if summary else None
    if any(COMPACTION in item["type"].as_text() for item in listed.elements):
        return None
    return [read(kind, item.source) for item in listed.elements if (kind := event_type_for(item))]


def _newest_prompts(earlier: Iterable[bytes]) -> list[Turn]:
    kept, room_bytes = [], _KEPT_BYTES
    for turn in filter(is_prompt, (read("user_message", each) for each in earlier)):
        kept.append(Turn("user", [Text(turn.text)]))
        if (room_bytes := room_bytes - len(turn.text.encode(errors="replace"))) <= 0:
            break
    return kept
