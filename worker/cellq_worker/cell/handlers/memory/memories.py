"""Writing, reading and searching single memories. No receipt holds any of a memory's text."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from cellq_core.api.base import recast
from cellq_core.api.memory.commands import (
    CountMemories,
    DeleteMemory,
    EditMemory,
    GetMemory,
    ListMemories,
    Remember,
    SearchMemories,
)
from cellq_core.api.memory.errors import MemoryChanged, MemoryNotFound
from cellq_core.api.memory.names import EVERY_CALLER
from cellq_core.api.memory.shapes import Hit, HitMetadata, Memory, Remembered, Updated
from cellq_core.errors import Forbidden
from cellq_core.positions import rfc3339
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.handlers.memory.backlog import INDEX_STATE
from cellq_worker.cell.handlers.memory.filters import wanted_by
from cellq_worker.cell.handlers.memory.layout import COLUMNS, MemoryRow
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import CellState

_NOT_FOUND = "The branch has no memory with this id."


def _select(cell: CellState, where: str, values: dict[str, Any]) -> Iterator[Memory]:
    sql = f"SELECT {INDEX_STATE}, {COLUMNS} FROM memories WHERE {where}"
    for index_state, *columns in cell.db.execute(sql, {**values, "space": store.state_of(cell).space}):
        row = MemoryRow(*columns)
        about = row.agent_id, row.session_id, row.created_at, row.updated_at, index_state
        later = row.caller_id, row.occurred_at, None if row.expires_ms is None else rfc3339(row.expires_ms)
        tags = msgspec.json.decode(row.tags)
        yield Memory(row.id, row.content, row.type, tags, Raw(row.metadata), *about, *later, row.version)


def _require(
    cell: CellState, memory_id: str, caller_id: str | None, *, shares_summaries: bool = False
) -> MemoryRow:
    """A request that names a caller does not reach another's memory, nor a summary that has no owner."""
    if (found := store.Store(cell).find(memory_id)) is not None:
        row = found[1]
        is_shared = row.caller_id is None and (shares_summaries or not row.is_summary)
        is_visible = is_shared or caller_id in (None, EVERY_CALLER, row.caller_id)
        if is_visible and (row.expires_ms is None or cell.ms < row.expires_ms):
            return row
    raise MemoryNotFound(_NOT_FOUND)


def _to_correct(cell: CellState, op: EditMemory | DeleteMemory) -> MemoryRow:
    row = _require(cell, op.id, op.caller_id, shares_summaries=not op.own_only)
    if op.own_only and op.caller_id not in (None, EVERY_CALLER, row.caller_id):
        raise Forbidden("This memory is shared, so a call that names a caller_id cannot change it.")
    if op.expected_version not in (None, row.version):
        raise MemoryChanged("The memory has changed since that version was read; read it again.")
    return row


@writes(Remember, metered=True)
def remember(cell: CellState, op: Remember) -> Answer:
    memory = op.memory
    with store.writing(cell) as branch:
        branch.adopt(memory.embedding)
        branch.add(memory)
    return Answer(encode(Remembered(memory.id, memory.id, memory.embedding is not None)))


@writes(EditMemory, metered=True)
def edit_memory(cell: CellState, op: EditMemory) -> Answer:
    with store.writing(cell) as branch:
        if (row := _to_correct(cell, op)).content != op.content:
            branch.adopt(op.embedding)
            branch.write(
                row._replace(updated_at=cell.now, content=op.content), store.vectors_in(op.embedding)
            )
    return Answer(encode(Updated(True, op.id)))


@writes(DeleteMemory, metered=True)
def delete_memory(cell: CellState, op: DeleteMemory) -> Answer:
    with store.writing(cell) as branch:
        _to_correct(cell, op)
        branch.delete(op.id)
    return Answer(DONE)


@reads(GetMemory, needs_cell=False)
def get_memory(cell: CellState, op: GetMemory) -> bytes:
    if not store.is_readable(cell):
        raise MemoryNotFound(_NOT_FOUND)
    _require(cell, op.id, op.caller_id)
    return encode(next(_select(cell, "id = :id", {"id": op.id})))


@reads(CountMemories, needs_cell=False)
def count_memories(cell: CellState, op: CountMemories) -> bytes:
    return encode(store.state_of(cell).memories)


@reads(ListMemories, needs_cell=False)
def list_memories(cell: CellState, op: ListMemories) -> bytes | Iterator[bytes]:
    if not store.is_readable(cell):
        return b"[]"
    wanted = wanted_by(cell, op.filter)
    page = f"{wanted.where} ORDER BY created_at DESC, number DESC LIMIT :limit OFFSET :offset"
    found = _select(
        cell, page, wanted.values | {"limit": -1 if op.limit is None else op.limit, "offset": op.offset}
    )
    return joined(b"[", map(encode, found), b"]")


@reads(SearchMemories, needs_cell=False)
def search_memories(cell: CellState, op: SearchMemories) -> bytes | Iterator[bytes]:
    if not store.is_readable(cell):
        return b"[]"
    from cellq_worker.cell.handlers.memory import scoring

    return joined(b"[", (_hit(cell, number, score) for number, score in scoring.find(cell, op)), b"]")


def _hit(cell: CellState, number: int, score: float) -> bytes:
    [memory] = _select(cell, "number = :number", {"number": number})
    return encode(
        recast(memory, Hit, metadata=recast(memory, HitMetadata, memory_id=memory.id), score=round(score, 6))
    )
