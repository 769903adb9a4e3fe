"""Memories that wait for vectors, because the model was away when they were written or has been changed.

A memory's `space` is the one that it was last tried in. If it has no vectors there, the model refused it.
"""

from cellq_core.api.memory.commands import ReadBacklog, StoreVectors
from cellq_core.api.memory.shapes import Backlog, Unembedded
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.handlers.memory.layout import Vectors
from cellq_worker.cell.registry import Answer, chore, reads, writes
from cellq_worker.cell.state import CellState

_BATCH_MEMORIES = 64
_BATCH_BYTES = 32 * 2**10

# A column of `memories` that gives its `IndexState`, given the branch's space as :space.
INDEX_STATE = """CASE WHEN space = '' OR space != :space THEN 'waiting'
  WHEN EXISTS (SELECT 1 FROM vectors WHERE number = memories.number AND space = :space) THEN 'indexed'
  ELSE 'refused' END"""


@chore("embed")
def embedding_due_ms(cell: CellState) -> int | None:
    return store.state_of(cell).embed_ms


@reads(ReadBacklog, needs_cell=False)
def read_backlog(cell: CellState, op: ReadBacklog) -> bytes:
    backlog = Backlog(store.state_of(cell).space, [])
    if not store.has_memories(cell):
        return encode(backlog)
    rows = cell.run(
        f"SELECT number, octet_length(content) FROM memories WHERE {store.lacks_vectors(op.space)}"
        " LIMIT ?2 OFFSET ?3",
        (op.space, _BATCH_MEMORIES + 1, op.offset),
    )
    sizes: list[tuple[int, int]] = list(rows)
    if op.all_or_none and (len(sizes) > _BATCH_MEMORIES or sum(size for _, size in sizes) > _BATCH_BYTES):
        return encode(backlog)
    room_bytes = _BATCH_BYTES
    for number, size in sizes[:_BATCH_MEMORIES]:
        # The first is taken however long it is.
        if (room_bytes := room_bytes - size) < 0 and backlog.memories:
            break
        found = cell.run(
            "SELECT id, stamp, content FROM memories JOIN heads USING (id) WHERE number = ?", (number,)
        )
        backlog.memories.append(Unembedded(*found.get))
    return encode(backlog)


@writes(StoreVectors)
def store_vectors(cell: CellState, op: StoreVectors) -> Answer:
    with store.writing(cell) as branch:
        branch.state.space = op.space
        for memory_id, stamp, embedding in op.vectors:
            number = cell.run(
                "SELECT number FROM memories JOIN heads USING (id) WHERE id = ? AND stamp = ? AND space != ?",
                (memory_id, stamp, embedding.space),
            ).get
            if number is not None:
                branch.set_vectors(number, Vectors(embedding.space, embedding.data))
            elif branch.head(memory_id) != stamp:
                # The log now holds vectors of a text that was erased before they came.
                cell.header.erased_position = cell.header.position
        for memory_id, stamp in op.refused:
            if branch.head(memory_id) == stamp:
                cell.run("UPDATE memories SET space = ? WHERE id = ?", (op.space, memory_id))
    return Answer(DONE)
