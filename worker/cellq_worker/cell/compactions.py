"""The compactions of an OpenAI Agents session, which copy and summarise the events that they replace."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from cellq_worker.cell.state import CellState

_START = re.compile(rb'\{"replaces_from":(\d+),"items":\[')
_STARTS = (
    "SELECT sequence, substr(payload, 1, 64) FROM events WHERE event_type = 'compaction' AND sequence > ?"
)


def made_from(cell: CellState, sequences: Iterable[int]) -> list[int]:
    """The sequences of the compactions that replace any of these events."""
    if not (ordered := sorted(sequences)):
        return []
    starts: Iterable[Any] = cell.run(_STARTS, (ordered[0],))
    return [
        sequence
        for sequence, start in starts
        if (match := _START.match(start))
        and bisect_left(ordered, int(match[1])) < bisect_left(ordered, sequence)
    ]
