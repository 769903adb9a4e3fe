"""Taking one end user's data out of a cell, be it a session, a store or a branch of memories."""

from cellq_core.api.callers import DeletedCaller, ForgetCaller
from cellq_core.api.memory.names import BRANCH_PREFIX
from cellq_worker.cell import trash
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers import deletion
from cellq_worker.cell.handlers.documents.writing import remove_callers
from cellq_worker.cell.handlers.memory.owners import forget_callers
from cellq_worker.cell.registry import Answer, writes
from cellq_worker.cell.state import CellState


@writes(ForgetCaller)
def forget_caller(cell: CellState, op: ForgetCaller) -> Answer:
    found = DeletedCaller()
    if cell.id.startswith(BRANCH_PREFIX):
        found.memories = forget_callers(cell, op.caller_id, op.sessions)
    elif cell.exists:
        found.store_items = remove_callers(cell, op.caller_id)
        if cell.description.caller_id == op.caller_id:
            deletion.throw_away(cell, cell.ms)
            found.cells = [cell.id]
    if op.now and trash.purge(cell, lambda each: each.description.caller_id == op.caller_id):
        found.cells = [cell.id]
        if not cell.exists:
            cell.header.deleted_position = cell.header.position
    return Answer(encode(found))
