"""A position is a log entry's stream ID as one integer: milliseconds, then 20 bits of counter.

It is the only clock that applying a command may read. The enqueue script keeps the counter within its bits.
"""

import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

_COUNTER_BITS = 20


def position_of(stream_id: bytes) -> int:
    ms, counter = stream_id.split(b"-")
    return int(ms) << _COUNTER_BITS | int(counter)


def stream_id_of(position: int) -> str:
    return f"{position >> _COUNTER_BITS}-{position & (1 << _COUNTER_BITS) - 1}"


def ms_of(position: int) -> int:
    return position >> _COUNTER_BITS


def position_at(ms: int) -> int:
    """The lowest position of that millisecond."""
    return ms << _COUNTER_BITS


def now_ms() -> int:
    return time.time_ns() // 1_000_000


@lru_cache(maxsize=1024)
def _second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None).isoformat()


@lru_cache(maxsize=64)
def rfc3339(ms: int) -> str:
    return f"{_second(ms // 1000)}.{ms % 1000:03d}Z"


def ms_from(moment: datetime, round_up: bool) -> int:
    ms, rest = divmod(moment - datetime.fromtimestamp(0, UTC), timedelta(milliseconds=1))
    return ms + 1 if rest and round_up else ms
