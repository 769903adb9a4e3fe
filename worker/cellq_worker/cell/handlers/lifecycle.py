"""A cell's life: created, described, closed and reopened."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from cellq_core.api.cells import Close, Create, Defaults, GetCell, Patch, Reopen
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.shapes import CellResult, Done
from cellq_core.errors import CellClosed, CellExists
from cellq_worker.cell import receipts, tree
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.shown import answer_with_cell
from cellq_worker.cell.state import CellState, Description

DONE = encode(Done("ok"))


def bring_to_life(cell: CellState, **described: Any) -> None:
    """Create the cell with an empty history. `described` sets fields of its `Description`."""
    if cell.header.incarnation:
        raise CellExists("A cell with this id already exists.")
    cell.header.incarnation = cell.header.position
    new = Description(cell.id, created_ms=cell.ms, created_at=cell.now, trash=cell.description.trash)
    cell.description = replace(new, **described)
    cell.grow(0)
    tree.plant(cell)


def give_defaults(cell: CellState, defaults: Defaults) -> None:
    about = cell.description
    caller_id = about.caller_id or defaults.caller_id or about.caller_id
    idle_seconds = max(about.idle_seconds or 0, defaults.idle_seconds or 0) or None
    if cell.header.incarnation and (caller_id, idle_seconds) != (about.caller_id, about.idle_seconds):
        _note_caller(cell, caller_id)
        cell.description = replace(about, caller_id=caller_id, idle_seconds=idle_seconds)
        cell.grow(0)


def _note_caller(cell: CellState, given: str | None) -> None:
    """The summary's copy among the memories is the caller's too."""
    if given != cell.description.caller_id and cell.description.summary is not None:
        cell.header.summary_changed = cell.header.position


def _describe(cell: CellState, **changed: Any) -> Answer:
    cell.description = replace(cell.description, **changed)
    cell.grow(0)
    return answer_with_cell(cell)


def _note_summary(cell: CellState, given: str | None) -> None:
    """A caller's summary, or its removal, takes the place of one that a job wrote or is writing."""
    header = cell.header
    header.summary_wanted, header.summary_generated = 0, False
    if given != cell.description.summary:
        header.summary_changed = header.summary_written = header.position


def _expiry_ms(cell: CellState, ttl_seconds: int | None) -> int | None:
    return None if ttl_seconds is None else cell.ms + 1000 * ttl_seconds


@writes(Create, checks_first=True, metered=True)
def create(cell: CellState, op: Create) -> Answer:
    bring_to_life(
        cell,
        name=cell.id if op.name is None else op.name,
        metadata=op.metadata,
        kind=op.kind,
        caller_id=op.caller_id,
        expires_ms=_expiry_ms(cell, op.ttl_seconds),
        idle_seconds=op.idle_seconds,
    )
    return answer_with_cell(cell)


@writes(Patch, checks_first=True, metered=True)
def patch(cell: CellState, op: Patch) -> Answer:
    cell.require()
    about = cell.description
    if op.summary is not UNSET:
        _note_summary(cell, op.summary)
    if op.caller_id is not UNSET:
        _note_caller(cell, op.caller_id)
    return _describe(
        cell,
        caller_id=about.caller_id if op.caller_id is UNSET else op.caller_id,
        idle_seconds=about.idle_seconds if op.idle_seconds is UNSET else op.idle_seconds,
        name=about.name if op.name is None else op.name,
        metadata=about.metadata if op.metadata is None else op.metadata,
        summary=about.summary if op.summary is UNSET else op.summary,
        expires_ms=about.expires_ms if op.ttl_seconds is UNSET else _expiry_ms(cell, op.ttl_seconds),
    )


@writes(Close, checks_first=True, metered=True)
def close(cell: CellState, op: Close) -> Answer:
    cell.require()
    about = cell.description
    if about.outcome not in ("open", op.outcome):
        raise CellClosed(f"The cell is already closed, as {about.outcome}; reopen it to change that.")
    if op.summary is not None:
        _note_summary(cell, op.summary)
    elif about.outcome == "open" and (about.summary is None or cell.header.summary_generated):
        cell.header.summary_wanted = cell.header.position
    return _describe(
        cell,
        outcome=op.outcome,
        summary=about.summary if op.summary is None else op.summary,
        ended_at=about.ended_at or cell.now,
    )


@writes(Reopen, checks_first=True, metered=True)
def reopen(cell: CellState, op: Reopen) -> Answer:
    cell.require()
    cell.header.summary_wanted = 0
    return _describe(cell, outcome="open", ended_at=None)


@reads(GetCell)
def get_cell(cell: CellState, op: GetCell) -> bytes:
    return encode(CellResult(cell.shape()))


@reads(FindReceipt, needs_cell=False)
def find_receipt(cell: CellState, op: FindReceipt) -> bytes:
    receipt = receipts.find(cell, op.key, cell.ms)
    return receipts.repeat(cell, receipt, op.digest, None) if receipt else b""
