"""Anthropic takes four `cache_control` marks in a request, and those for an hour before any shorter one.

An agent that marks each new message stores many more. Those of the system prompt stay, and the newest.
"""

from cellq_core.json.values import Value, array

MOST = 4


def mark_of(block: Value) -> bytes | None:
    mark = block["cache_control"]
    is_known = mark.members.keys() <= {"type", "ttl"} and mark["type"].text == "ephemeral"
    return mark.source if is_known and ("ttl" not in mark or mark["ttl"].text in ("5m", "1h")) else None


class CacheMarks:
    """Is given a request's blocks in order."""

    def __init__(self) -> None:
        self.seen = 0
        # How many the whole request has. Until that is set, the first four stay.
        self.total = 0
        self._room, self._has_short = MOST, False

    def limited(self, source: bytes) -> bytes:
        # A name may be written with escapes.
        if b"cache_control" not in source and b"\\u00" not in source:
            return source
        block = Value(source)
        changes: dict[str, bytes | None] = {}
        if block["type"].text == "document":
            changes["source"] = self.limited(block["source"].source)
        inner = [each.source for each in block["content"].elements]
        if (limited := list(map(self.limited, inner))) != inner:
            changes["content"] = array(limited)
        if block["cache_control"]:
            changes["cache_control"] = self._kept(mark) if (mark := mark_of(block)) else None
        return block.patched(**changes)

    def _kept(self, mark: bytes) -> bytes | None:
        self.seen += 1
        if self._room <= max(0, self.total - self.seen):
            return None
        self._room -= 1
        is_long = Value(mark)["ttl"].text == "1h"
        self._has_short |= not is_long
        return Value(mark).patched(ttl=None) if is_long and self._has_short else mark
