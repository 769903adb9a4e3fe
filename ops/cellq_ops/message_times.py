"""When a message was written, if it says so itself. An imported one is older than its event."""

from contextlib import suppress
from datetime import UTC, datetime

from cellq_core.json.values import Value

_NAMES = "timestamp", "create_time", "created_at", "createdAt"
# A number counts seconds or milliseconds since 1970. Between 2001 and 2286 its size tells which.
_SECONDS = range(10**9, 10**10)


def time_in(message: Value) -> datetime | None:
    """In UTC, or with no zone if the message names none. Pydantic AI may have it only in a part."""
    holders = (message, message["metadata"], *message["parts"].elements)
    return next(filter(None, (_time(each.first(*_NAMES)) for each in holders)), None)


def _time(value: Value) -> datetime | None:
    with suppress(ValueError, OverflowError):
        if (text := value.text) is not None:
            time = datetime.fromisoformat(text)
            return time.astimezone(UTC) if time.tzinfo else time
        for seconds in (float(value.source), float(value.source) / 1000):
            if int(seconds) in _SECONDS:
                return datetime.fromtimestamp(seconds, UTC)
    return None
