"""Repeating later erasures on an old copy of a cell, which no log leads to."""

from dataclasses import dataclass

import msgspec

from cellq_core.api import documents
from cellq_core.api.cells import Redact
from cellq_core.api.erasures import Erasures, Redaction, hash_of
from cellq_core.api.memory.commands import NewMemory
from cellq_core.api.memory.names import BRANCH_PREFIX
from cellq_core.errors import EntryNotFound, Refused
from cellq_core.identity import cell_name
from cellq_core.positions import ms_of, rfc3339
from cellq_worker.cell import schema
from cellq_worker.cell.changes import KV
from cellq_worker.cell.handlers import deletion
from cellq_worker.cell.handlers.documents.writing import remove_marked
from cellq_worker.cell.handlers.memory.owners import forget_callers
from cellq_worker.cell.handlers.redact import redact
from cellq_worker.cell.state import CellState


@dataclass
class Repeated:
    has_erased: bool = False
    # The whole cell was a deleted caller's.
    has_deleted: bool = False
    # An event could not be redacted.
    has_failed: bool = False


def erase_again(erasures: Erasures, outcome: Repeated, cell: CellState) -> None:
    """An erasure from before the copy's last write has been applied to it, or was not meant for it."""
    if not cell.exists:
        return
    position = cell.header.position
    name, written_ms = cell_name(cell.header.workspace, cell.id), ms_of(position)
    changes, cell.now = cell.db.total_changes(), rfc3339(cell.ms)
    if erasures.was_deleted(name, cell.description.caller_id, written_ms):
        deletion.erase(cell)
        outcome.has_erased = outcome.has_deleted = True
        return
    if cell.id.startswith(BRANCH_PREFIX):
        for caller_id in _callers_with_memories(cell):
            if erasures.has_deleted_caller(caller_id, written_ms):
                forget_callers(cell, caller_id, [])
    elif cell.description.kind == documents.KIND:
        for mark in erasures.callers_after(written_ms):
            remove_marked(cell, mark)
    for redaction in erasures.redactions_after(name, written_ms):
        if redaction.is_for(cell.description.created_ms, position):
            _redact(cell, redaction, outcome)
    outcome.has_erased = cell.db.total_changes() > changes


def _callers_with_memories(cell: CellState) -> set[str]:
    tables, found = schema.table_names(cell.db), set()
    for table in {"owners", "corrections"}.intersection(tables):
        found |= {caller_id for (caller_id,) in cell.run(f"SELECT caller_id FROM {table}")}
    for (memory,) in cell.run("SELECT memory FROM staged") if "staged" in tables else ():
        found.add(msgspec.msgpack.decode(memory, type=NewMemory).caller_id)
    return found - {None}


def _redact(cell: CellState, redaction: Redaction, outcome: Repeated) -> None:
    """One at a time, since the copy lacks what was written after it."""
    held = cell.run("SELECT DISTINCT key FROM changes WHERE kind = ?", (KV,)) if redaction.keys else ()
    ops = [Redact(keys=[key]) for (key,) in held if hash_of(key).hex() in redaction.keys]
    for op in (*ops, *(Redact([sequence]) for sequence in redaction.sequences)):
        try:
            redact(cell, op)
        except EntryNotFound:
            continue
        except Refused:
            outcome.has_failed = True
