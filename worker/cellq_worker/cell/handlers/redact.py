"""Redaction: the one change to entries that already exist. It reaches every branch.

A client that keeps something worked out from the history in the cell's metadata puts it in the member
`derived`. That may quote what is being redacted, so it goes too: from the cell, and from the receipts that
show the cell. So does a summary that a model wrote.
"""

from cellq_core.api.cells import Redact
from cellq_core.errors import Conflict, EntryNotFound, KeyNotFound
from cellq_worker.cell import compactions, costs, lending
from cellq_worker.cell.changes import KV
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.registry import Answer, writes
from cellq_worker.cell.shown import REDACTED, forget_summary, rewrite_metadata, without_derived
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import conversation


@writes(Redact)
def redact(cell: CellState, op: Redact) -> Answer:
    cell.require()
    cell.spend(costs.ROW_WRITTEN * (len(op.sequences) + len(op.keys)))
    stored = conversation.stored(cell, op.sequences) if cell.header.thread else ()
    for sequence in op.sequences:
        if not cell.run("SELECT 1 FROM events WHERE sequence = ?", (sequence,)).get:
            raise EntryNotFound(f"The cell has no event with sequence {sequence}; nothing was redacted.")
        if sequence in stored:
            raise Conflict(
                f"Event {sequence} is a message that the thread's checkpoints hold too; nothing was redacted."
                " Remove it from the state, and from that of any subgraph with a checkpointer of its own."
                " Then prune the thread, which erases it everywhere."
            )
        if cell.header.thread:
            lending.call_in(cell, sequence)
        _blank(cell, "events", "payload", "sequence = ?2", (sequence,))
    for sequence in compactions.made_from(cell, op.sequences):
        _blank(cell, "events", "payload", "sequence = ?2", (sequence,))
    if op.keys:
        # Numbering these parameters would make the statement take quadratic time to prepare.
        named = f"kind = ?2 AND key IN ({', '.join('?' * len(op.keys))})"
        # A statement of this many parameters is not worth keeping.
        rows = cell.db.execute(
            f"SELECT DISTINCT key FROM changes WHERE {named}", (None, KV, *op.keys), can_cache=False
        )
        found = {key for (key,) in rows}
        for index, key in enumerate(op.keys):
            if key not in found:
                raise KeyNotFound(
                    f"The cell has never had the KV key at keys[{index}]; nothing was redacted."
                )
        _blank(cell, "changes", "value", named, (KV, *op.keys))
    if cell.header.erased_position == cell.header.position:
        rewrite_metadata(cell, without_derived)
        if op.sequences and cell.header.summary_generated:
            _ask_for_a_new_summary(cell)
    return Answer(DONE)


def _ask_for_a_new_summary(cell: CellState) -> None:
    header = cell.header
    forget_summary(cell)
    header.summary_generated, header.summary_changed = False, header.position
    header.summary_wanted = 0 if cell.description.outcome == "open" else header.position


def _blank(cell: CellState, table: str, column: str, where: str, values: tuple[int | str, ...]) -> None:
    # The null value of a removal fails the comparison, and stays a removal.
    rows, bound = f"WHERE {where} AND {column} != ?1", (REDACTED, *values)
    growth = cell.run(f"SELECT sum(length(?1) - length({column})) FROM {table} {rows}", bound).get
    if growth is not None:
        cell.run(f"UPDATE {table} SET {column} = ?1 {rows}", bound)
        cell.grow(growth)
        cell.header.erased_position = cell.header.position
