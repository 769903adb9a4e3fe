"""Adopting a thread, or a branch of memories, that format 1 stored. `cellq_core.api.adoption` says when."""

from cellq_core.api.adoption import Adopt
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.registry import Answer, chore, writes
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import keeping


@writes(Adopt, metered=True)
def adopt(cell: CellState, op: Adopt) -> Answer:
    if cell.awaits_adoption:
        keeping.adopt(cell)
    elif store.awaits_upgrade(cell):
        with store.writing(cell):
            pass
    return Answer(DONE)


@chore("adopt")
def adoption_due_ms(cell: CellState) -> int | None:
    return cell.description.created_ms if cell.awaits_adoption or store.awaits_upgrade(cell) else None
