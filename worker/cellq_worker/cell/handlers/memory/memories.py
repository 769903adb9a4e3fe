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
from cellq_core.api.memory.errors import MemoryNotFound
from cellq_core.api.memory.shapes import Hit, HitMetadata, Memory, Remembered, Updated
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store, words
from cellq_worker.cell.handlers.memory.backlog import INDEX_STATE
from cellq_worker.cell.handlers.memory.store import COLUMNS, MemoryRow
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import CellState

_NOT_FOUND = "The branch has no memory with this id."


def _select(cell: CellState, where: str, **values: Any) -> Iterator[Memory]:
    sql = f"SELECT {INDEX_STATE}, {COLUMNS} FROM memories WHERE {where}"
    for index_state, *columns in cell.db.execute(sql, {**values, "space": store.state_of(cell).space}):
        row = MemoryRow(*columns)
        about = row.agent_id, row.session_id, row.created_at, row.updated_at, index_state
        yield Memory(row.id, row.content, row.type, msgspec.json.decode(row.tags), Raw(row.metadata), *about)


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
        if (found := branch.find(op.id)) is None:
            raise MemoryNotFound(_NOT_FOUND)
        if found[1].content != op.content:
            fingerprint = store.fingerprint_of(op.id, op.content)
            row = found[1]._replace(fingerprint=fingerprint, updated_at=cell.now, content=op.content)
            branch.adopt(op.embedding)
            branch.put(row, store.vectors_of(op.embedding))
            branch.revise(op.id, fingerprint)
    return Answer(encode(Updated(True, op.id)))


@writes(DeleteMemory)
def delete_memory(cell: CellState, op: DeleteMemory) -> Answer:
    with store.writing(cell) as branch:
        if branch.find(op.id) is None:
            raise MemoryNotFound(_NOT_FOUND)
        branch.delete(op.id)
    return Answer(DONE)


@reads(GetMemory, needs_cell=False)
def get_memory(cell: CellState, op: GetMemory) -> bytes:
    if not store.has_memories(cell) or not (found := list(_select(cell, "id = :id", id=op.id))):
        raise MemoryNotFound(_NOT_FOUND)
    return encode(found[0])


@reads(CountMemories, needs_cell=False)
def count_memories(cell: CellState, op: CountMemories) -> bytes:
    return encode(store.state_of(cell).memories)


@reads(ListMemories, needs_cell=False)
def list_memories(cell: CellState, op: ListMemories) -> bytes | Iterator[bytes]:
    if not store.has_memories(cell):
        return b"[]"
    where, values = store.conditions(op.filter)
    page = f"{where} ORDER BY created_at DESC, number DESC LIMIT :limit OFFSET :offset"
    found = _select(cell, page, **values, limit=-1 if op.limit is None else op.limit, offset=op.offset)
    return joined(b"[", map(encode, found), b"]")


@reads(SearchMemories, needs_cell=False)
def search_memories(cell: CellState, op: SearchMemories) -> bytes | Iterator[bytes]:
    if not store.has_memories(cell) or not store.state_of(cell).memories:
        return b"[]"
    from cellq_worker.search import ranking

    state, wanted = store.state_of(cell), store.conditions(op.filter)
    ranked = ranking.rank(cell, state, words.terms(op.text), op.embedding, wanted, op.top_k)
    return joined(b"[", (_hit(cell, number, score) for number, score in ranked), b"]")


def _hit(cell: CellState, number: int, score: float) -> bytes:
    [memory] = _select(cell, "number = :number", number=number)
    return encode(
        recast(memory, Hit, metadata=recast(memory, HitMetadata, memory_id=memory.id), score=round(score, 6))
    )
