"""A cell's end: deleted or expired into the trash, brought back from there, or emptied for good."""

from msgspec.structs import replace

from cellq_core.api.cells import Clear, Delete, Expire
from cellq_core.api.redaction import RedactCopy, RedactedCopy
from cellq_core.api.shapes import Cause
from cellq_core.api.trash import Purge, Undelete
from cellq_core.errors import CellExists, CellNotFound, Conflict, SequenceConflict
from cellq_core.identity import INTERNAL_PREFIX
from cellq_worker.cell import events, receipts, registry, schema, trash
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life
from cellq_worker.cell.registry import Answer, chore, writes
from cellq_worker.cell.shown import answer_with_cell, without_derived
from cellq_worker.cell.state import NOT_FOUND, CellState, Description, Header


def _leave_tombstone(cell: CellState) -> None:
    """Keep only the position and the receipts, so that no command applies twice; and the trash."""
    receipts.scrub(cell)
    old = cell.header
    # The summary's copy among the memories has to go too.
    had_summary = cell.description.summary is not None or old.summary_changed
    cell.header = Header(
        old.workspace,
        cell.id,
        old.position,
        erased_position=old.erased_position,
        purged_position=old.purged_position,
        deleted_position=old.position,
        earlier_sequence=max(old.event_sequence, old.earlier_sequence),
        summary_changed=old.position if had_summary else 0,
    )
    cell.description = Description(trash=cell.description.trash)


def erase(cell: CellState) -> None:
    schema.empty_content(cell.db)
    cell.header.erased_position = cell.header.position
    _leave_tombstone(cell)


def throw_away(cell: CellState, deleted_ms: int, cause: Cause) -> None:
    trash.put(cell, deleted_ms, cause)
    trash.trim(cell)
    _leave_tombstone(cell)


@writes(Delete, checks_first=True)
def delete(cell: CellState, op: Delete) -> Answer:
    if op.expected_event_id is not None and (
        op.expected_event_id != events.by_sequence(cell, cell.header.event_sequence, "id")
    ):
        raise SequenceConflict("The cell's newest event is not the one that expected_event_id names.")
    if (deleted_ms := op.deleted_ms) is not None or not cell.exists:
        if not (op.now and trash.purge(cell, lambda each: deleted_ms in (None, each.deleted_ms))):
            raise CellNotFound(NOT_FOUND if deleted_ms is None else trash.NOT_FOUND)
        trash.note_change(cell)
    elif op.now or cell.id.startswith(INTERNAL_PREFIX):
        erase(cell)
    else:
        throw_away(cell, cell.ms, "deleted")
    return Answer(DONE)


@writes(RedactCopy)
def redact_copy(cell: CellState, op: RedactCopy) -> Answer:
    if op.deleted_ms is None and (cell.exists or not cell.description.trash):
        return registry.write(cell, op.redact)
    with trash.opened(cell, trash.find(cell, op.deleted_ms)):
        registry.write(cell, op.redact)
        return Answer(encode(RedactedCopy(cell.description.created_ms)))


@writes(Undelete, checks_first=True)
def undelete(cell: CellState, op: Undelete) -> Answer:
    """It is a new incarnation, since the id may have been another cell's meanwhile."""
    if cell.exists and not op.replace:
        advice = " With `replace`, that cell goes to the trash." if cell.description.trash else ""
        raise CellExists(f"A cell with this id exists.{advice}")
    trashed = trash.find(cell, op.deleted_ms)
    if trashed.deleted_ms + op.trash_ms <= cell.ms:
        raise CellNotFound(trash.NOT_FOUND)
    if causes := trashed.causes(cell.ms).intersection(op.unless):
        raise Conflict(f"The cell stays in the trash, since `unless` has its cause, {min(causes)!r}.")
    if cell.exists:
        trash.put(cell, cell.ms, "deleted")
        _leave_tombstone(cell)
    tombstone = cell.header
    trash.take(cell, trashed)
    about, header = trashed.description, trashed.header
    positions = "position", "erased_position", "purged_position", "deleted_position", "earlier_sequence"
    cell.header = replace(header, **{name: getattr(tombstone, name) for name in positions})
    cell.header.incarnation = tombstone.position
    cell.description = replace(about, trash=cell.description.trash)
    if about.summary is not None or tombstone.summary_changed:
        cell.header.summary_changed = tombstone.position
    revive(cell)
    return answer_with_cell(cell)


def resume(cell: CellState) -> None:
    """For a cell that has been away: its lock is void, and the time that has passed was not idle."""
    cell.reset_idle()
    cell.duty = cell.duty.freed(cell.ms)


def revive(cell: CellState) -> None:
    """For one that somebody has asked for by its id, and so wants even if its time is up."""
    resume(cell)
    if cell.expired:
        cell.description = replace(cell.description, expires_ms=None)


@writes(Purge, checks_first=True)
def purge(cell: CellState, op: Purge) -> Answer:
    trash.purge(cell, lambda each: each.deleted_ms + op.trash_ms <= cell.ms)
    return Answer(DONE)


@chore("purge")
def first_deletion_ms(cell: CellState) -> int | None:
    """The chore itself waits for the trash's time."""
    return min((each.deleted_ms for each in cell.description.trash), default=None)


@writes(Clear, checks_first=True)
def clear(cell: CellState, op: Clear) -> Answer:
    cell.require()
    cell.require_no_rival(op.if_locked)
    cell.preempt(op.if_locked)
    about, duty = cell.description, cell.duty
    erase(cell)
    cell.duty = duty
    kept = {
        name: getattr(about, name) for name in ("name", "kind", "caller_id", "expires_ms", "idle_seconds")
    }
    bring_to_life(cell, metadata=without_derived(about.metadata), first_created_ms=about.born_ms, **kept)
    return answer_with_cell(cell)


@writes(Expire, checks_first=True, metered=True)
def expire(cell: CellState, op: Expire) -> Answer:
    """Every write begins by throwing away a cell whose own time is up, so only the default is left."""
    since_ms = cell.idle_since_ms if cell.exists and cell.follows_default else None
    if since_ms is not None and op.idle_seconds is not None and since_ms + 1000 * op.idle_seconds <= cell.ms:
        cell.spend_on_file()
        throw_away(cell, cell.ms, "idle")
    return Answer(DONE)


@chore("expire")
def expiry_due_ms(cell: CellState) -> int | None:
    return cell.expires_ms
