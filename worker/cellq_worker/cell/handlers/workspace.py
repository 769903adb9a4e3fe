"""A workspace's own cell. It keeps the default idle time, and the receipts of work on many cells."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core.api.callers import CallerForgotten
from cellq_core.api.retention import ReadRetention, RetentionApplied, SetRetention
from cellq_core.identity import WORKSPACE_CELL
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life
from cellq_worker.cell.registry import Answer, chore, reads, writes
from cellq_worker.cell.state import CellState

# Each look is a write, and so costs a round. A cell outlives the default by at most this part of it.
_LOOKS_AN_IDLE_TIME = 20
_LEAST_PAUSE_MS, _MOST_PAUSE_MS = 500, 600_000


class _State(Struct):
    """It is the cell's metadata."""

    idle_seconds: int | None = None
    look_ms: int | None = None


def _state_of(cell: CellState) -> _State:
    return (
        msgspec.json.decode(cell.description.metadata, type=_State) if cell.id == WORKSPACE_CELL else _State()
    )


def _store(cell: CellState, state: _State) -> None:
    if not cell.exists:
        bring_to_life(cell, kind="workspace")
    cell.description = replace(cell.description, metadata=encode(state))


@reads(ReadRetention, needs_cell=False)
def read_retention(cell: CellState, op: ReadRetention) -> bytes:
    return encode(_state_of(cell).idle_seconds)


@writes(SetRetention, checks_first=True, metered=True)
def set_retention(cell: CellState, op: SetRetention) -> Answer:
    seconds = op.retention.idle_seconds
    _store(cell, _State(seconds, seconds and cell.ms))
    return Answer(encode(op.retention))


@writes(RetentionApplied, checks_first=True, metered=True)
def retention_applied(cell: CellState, op: RetentionApplied) -> Answer:
    if seconds := _state_of(cell).idle_seconds:
        pause_ms = min(max(1000 * seconds // _LOOKS_AN_IDLE_TIME, _LEAST_PAUSE_MS), _MOST_PAUSE_MS)
        _store(cell, _State(seconds, cell.ms + (0 if op.has_more else pause_ms)))
    return Answer(DONE)


@chore("retain")
def next_look_ms(cell: CellState) -> int | None:
    return _state_of(cell).look_ms


@writes(CallerForgotten, checks_first=True, metered=True)
def caller_forgotten(cell: CellState, op: CallerForgotten) -> Answer:
    return Answer(encode(op.report))
