"""Creating a cell from an export document, cellq's or cellz's.

The document is untrusted and its sections may come in any order. `entries` checks each entry by itself and
stores it as it streams past; `linking` then checks how they refer to each other and builds the tree. Whatever
is wrong must end as a refusal, since any other exception would park the cell.
"""

from cellq_core.api.transfer import Import
from cellq_core.errors import InvalidRequest
from cellq_core.json.jsonstream import JsonStream
from cellq_worker.cell.handlers.importing import linking
from cellq_worker.cell.handlers.importing.entries import Loader
from cellq_worker.cell.handlers.lifecycle import bring_to_life
from cellq_worker.cell.registry import Answer, writes
from cellq_worker.cell.shown import answer_with_cell
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import conversation, keeping

_SCRATCH = """
CREATE TEMP TABLE shown_kv (key TEXT PRIMARY KEY, value BLOB);
CREATE TEMP TABLE shown_branches (tip INTEGER PRIMARY KEY, id TEXT UNIQUE);
"""


@writes(Import)
def import_cell(cell: CellState, op: Import) -> Answer:
    assert cell.seed is not None
    bring_to_life(cell)
    cell.run(_SCRATCH)
    with cell.seed.open("rb") as file:
        loader = Loader(cell, JsonStream(file), op)
        loader.load()
    if "record_marks" in loader.seen and "kv_history" not in loader.seen:
        raise InvalidRequest("The export cannot be imported: a thread's needs its kv_history.")
    linking.link(
        cell,
        has_kv_history="kv_history" in loader.seen,
        event_sequence=loader.event_sequence,
        may_lack_marks=op.revised and "record_marks" in loader.seen,
    )
    cell.run("DROP TABLE temp.shown_kv; DROP TABLE temp.shown_branches")
    cell.measure()
    if "record_marks" in loader.seen:
        if op.revised:
            keeping.revise(cell)
        keeping.follow_head(cell, may_be_pruned=True)
        conversation.lend_all(cell)
    loader.require_room(0)
    return answer_with_cell(cell)
