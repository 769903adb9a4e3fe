"""A cell's life: created, described, closed, reopened, and at last emptied into a tombstone."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from cellq_core.api.cells import Clear, Close, Create, Delete, Expire, GetCell, Patch, Reopen
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.shapes import CellResult, Done
from cellq_core.errors import CellClosed, CellExists
from cellq_worker.cell import receipts, schema, tree
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import Answer, chore, reads, writes
from cellq_worker.cell.shown import answer_with_cell, without_derived
from cellq_worker.cell.state import CellState, Description, Header

DONE = encode(Done("ok"))


def bring_to_life(cell: CellState, **described: Any) -> None:
    """Create the cell with an empty history. `described` sets fields of its `Description`."""
    if cell.header.incarnation:
        raise CellExists("A cell with this id already exists.")
    cell.header.incarnation = cell.header.position
    cell.description = replace(Description(cell.id, created_ms=cell.ms, created_at=cell.now), **described)
    cell.grow(0)
    tree.plant(cell)


def erase(cell: CellState) -> None:
    """Leave only the position and the receipts, so that no command applies twice."""
    schema.empty_content(cell.db)
    receipts.scrub(cell)
    position = cell.header.position
    had_summary = cell.description.summary is not None or cell.header.summary_changed
    reached = max(cell.header.event_sequence, cell.header.earlier_sequence)
    cell.header = Header(
        cell.header.workspace, cell.id, position, erased_position=position, earlier_sequence=reached
    )
    # The summary's copy among the memories has to go too.
    cell.header.summary_changed = position if had_summary else 0
    cell.description = Description()


def _describe(cell: CellState, **changed: Any) -> Answer:
    cell.description = replace(cell.description, **changed)
    cell.grow(0)
    return answer_with_cell(cell)


def _note_summary(cell: CellState, given: str | None) -> None:
    """A caller's summary, or its removal, takes the place of one that a job wrote or is writing."""
    header = cell.header
    header.summary_wanted, header.summary_generated = 0, False
    if given != cell.description.summary:
        header.summary_changed = header.position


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
    )
    return answer_with_cell(cell)


@writes(Patch, checks_first=True, metered=True)
def patch(cell: CellState, op: Patch) -> Answer:
    cell.require()
    about = cell.description
    if op.summary is not UNSET:
        _note_summary(cell, op.summary)
    return _describe(
        cell,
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


@writes(Delete, checks_first=True)
def delete(cell: CellState, op: Delete) -> Answer:
    cell.require()
    erase(cell)
    return Answer(DONE)


@writes(Clear, checks_first=True)
def clear(cell: CellState, op: Clear) -> Answer:
    cell.require()
    about, duty = cell.description, cell.duty
    erase(cell)
    cell.duty = duty
    kept = {name: getattr(about, name) for name in ("name", "kind", "caller_id", "expires_ms")}
    bring_to_life(cell, metadata=without_derived(about.metadata), **kept)
    return answer_with_cell(cell)


@writes(Expire, checks_first=True, metered=True)
def expire(cell: CellState, op: Expire) -> Answer:
    """Every write begins by erasing a cell whose time is up, so nothing is left to do."""
    return Answer(DONE)


@chore("expire")
def expiry_due_ms(cell: CellState) -> int | None:
    return cell.description.expires_ms


@reads(GetCell)
def get_cell(cell: CellState, op: GetCell) -> bytes:
    return encode(CellResult(cell.shape()))


@reads(FindReceipt, needs_cell=False)
def find_receipt(cell: CellState, op: FindReceipt) -> bytes:
    receipt = receipts.find(cell, op.key, cell.ms)
    return receipts.repeat(cell, receipt, op.digest, None) if receipt else b""
