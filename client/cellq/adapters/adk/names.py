"""Where ADK's data goes. An app's name, a user's id and a session's id may each be any text."""

from cellq.adapters.base import escape

SESSIONS, STATE, REMEMBERED = "adk", "adk-state", "adk-remembered"
_PART_BYTES = 160


def part(text: str, most_bytes: int = _PART_BYTES) -> str:
    return escape(text, most_bytes, slashes=False)


def path(root: str, *texts: str) -> str:
    return "/".join((root, *map(part, texts)))
