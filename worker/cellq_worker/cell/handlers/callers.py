"""Taking one end user's data out of a cell, be it a session, a store or a branch of memories."""

from msgspec.structs import replace

from cellq_core.api import documents
from cellq_core.api.callers import DeletedCaller, ForgetCaller, GiveCaller, Life, ReadLives
from cellq_core.api.cells import Defaults
from cellq_core.api.memory.names import BRANCH_PREFIX
from cellq_core.identity import cell_name
from cellq_worker.cell import trash
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers import deletion
from cellq_worker.cell.handlers.documents.writing import remove_callers
from cellq_worker.cell.handlers.lifecycle import give_defaults
from cellq_worker.cell.handlers.memory.owners import forget_callers
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import CellState, Description, Trashed


@writes(ForgetCaller)
def forget_caller(cell: CellState, op: ForgetCaller) -> Answer:
    found = DeletedCaller()
    if cell.id.startswith(BRANCH_PREFIX):
        found.memories = forget_callers(cell, op.caller_id, op.sessions)
    elif cell.exists:
        found.store_items = remove_callers(cell, op.caller_id)
        if cell.description.caller_id == op.caller_id:
            deletion.throw_away(cell, cell.ms, "caller")
            found.cells = [cell.id]
    for each in cell.description.trash if op.trashed_stores else ():
        if each.description.kind == documents.KIND:
            with trash.opened(cell, each):
                found.store_items += remove_callers(cell, op.caller_id)
    _mark_copies(cell, op.caller_id)
    if op.now and trash.purge(cell, lambda each: each.description.caller_id == op.caller_id):
        found.cells = [cell.id]
        trash.note_change(cell)
    return Answer(encode(found))


def _mark_copies(cell: CellState, caller_id: str) -> None:
    """A copy with no owner may be the same session, from before it got one."""

    def mark(each: Trashed) -> Trashed:
        is_anothers = each.description.caller_id and each.description.caller_id != caller_id
        return each if is_anothers else replace(each, cause="caller")

    if any(each.description.caller_id == caller_id for each in cell.description.trash):
        trash.amend(cell, mark)


@reads(ReadLives, needs_cell=False)
def read_lives(cell: CellState, op: ReadLives) -> bytes:
    cells = [
        (cell.description, None),
        *((each.description, each.deleted_ms) for each in cell.description.trash),
    ]
    return encode(
        [Life(cell.id, about.born_ms, ms) for about, ms in cells if about.caller_id == op.caller_id]
    )


def _descends_from(workspace: str, fork: Description, life: Life) -> bool:
    if fork.forked_from is None:
        return False
    if fork.births:
        names = cell_name(workspace, fork.forked_from.cell_id), *fork.ancestors
        return (cell_name(workspace, life.cell_id), life.born_ms) in zip(names, fork.births, strict=False)
    # An imported fork, for one, knows only its parent's id.
    is_in_time = life.born_ms <= fork.created_ms <= (life.deleted_ms or fork.created_ms)
    return fork.forked_from.cell_id == life.cell_id and is_in_time


@writes(GiveCaller, checks_first=True, metered=True)
def give_caller(cell: CellState, op: GiveCaller) -> Answer:
    before = cell.description

    def is_meant(about: Description) -> bool:
        return not about.caller_id and any(
            _descends_from(cell.header.workspace, about, each) for each in op.lives
        )

    def give(each: Trashed) -> Trashed:
        owned = replace(each.description, caller_id=op.caller_id)
        return replace(each, description=owned) if is_meant(each.description) else each

    if is_meant(before):
        give_defaults(cell, Defaults(op.caller_id))
    trash.amend(cell, give)
    return Answer(encode(cell.description is not before))
