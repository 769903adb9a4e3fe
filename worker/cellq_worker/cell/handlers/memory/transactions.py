"""Transactions. Staged memories wait in the branch's own cell, so committing them is one command."""

from typing import NamedTuple

import msgspec

from cellq_core.api.memory.commands import (
    TRANSACTION_BYTES,
    TRANSACTION_MEMORIES,
    Begin,
    CommitStaged,
    DropAbandoned,
    NewMemory,
    Rollback,
    Stage,
)
from cellq_core.api.memory.errors import TransactionNotFound
from cellq_core.api.memory.shapes import Begun, Committed, RolledBack, Staged
from cellq_core.errors import Forbidden, TooLarge
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.registry import Answer, chore, writes
from cellq_worker.cell.state import CellState

_MEMORY = msgspec.msgpack.Decoder(NewMemory)


class _Open(NamedTuple):
    agent_id: str
    memories: int
    size_bytes: int


def _find(cell: CellState, op: Stage | Rollback | CommitStaged) -> _Open:
    found = cell.run(
        "SELECT agent_id, memories, size_bytes FROM transactions WHERE id = ? AND expires_ms > ?",
        (op.transaction, cell.ms),
    ).get
    if found is None:
        raise TransactionNotFound(
            "The branch has no open transaction with this id: it ended, expired, or is on another branch."
        )
    if found[0] != op.agent_id:
        raise Forbidden("The transaction belongs to another agent.")
    return _Open(*found)


def _end(cell: CellState, transaction: str, *, erase: bool) -> None:
    cell.run("DELETE FROM staged WHERE transaction_id = ?", (transaction,))
    size_bytes = cell.run("DELETE FROM transactions WHERE id = ? RETURNING size_bytes", (transaction,)).get
    cell.grow(-size_bytes)
    if erase and size_bytes:
        cell.header.erased_position = cell.header.position


@writes(Begin, metered=True)
def begin(cell: CellState, op: Begin) -> Answer:
    with store.writing(cell):
        values = op.transaction, op.agent_id, op.idle_ms, cell.ms
        cell.run("INSERT OR IGNORE INTO transactions VALUES (?1, ?2, ?3, ?3 + ?4, 0, 0)", values)
    return Answer(encode(Begun(op.transaction)))


@writes(Stage, metered=True)
def stage(cell: CellState, op: Stage) -> Answer:
    with store.writing(cell) as branch:
        staged, memory = _find(cell, op), msgspec.msgpack.encode(op.memory)
        if staged.memories >= TRANSACTION_MEMORIES or staged.size_bytes + len(memory) > TRANSACTION_BYTES:
            raise TooLarge(
                f"A transaction holds up to {TRANSACTION_MEMORIES} memories and"
                f" {TRANSACTION_BYTES // 2**20} MiB. This memory was not staged; the others still are."
            )
        cell.require_room(len(memory))
        cell.run("INSERT INTO staged VALUES (?, ?, ?)", (op.transaction, staged.memories, memory))
        cell.run(
            "UPDATE transactions SET memories = memories + 1, size_bytes = size_bytes + ?,"
            " expires_ms = idle_ms + ? WHERE id = ?",
            (len(memory), cell.ms, op.transaction),
        )
        cell.grow(len(memory))
        branch.adopt(op.memory.embedding)
    return Answer(encode(Staged(True, op.memory.id)))


@writes(CommitStaged)
def commit(cell: CellState, op: CommitStaged) -> Answer:
    with store.writing(cell) as branch:
        for ordinal in range(_find(cell, op).memories):
            where = "transaction_id = ? AND ordinal = ?"
            # It is missing if its caller has been deleted.
            if memory := cell.run(f"SELECT memory FROM staged WHERE {where}", (op.transaction, ordinal)).get:
                branch.add(_MEMORY.decode(memory))
        _end(cell, op.transaction, erase=False)
    return Answer(encode(Committed(True)))


@writes(Rollback)
def roll_back(cell: CellState, op: Rollback) -> Answer:
    with store.writing(cell):
        _find(cell, op)
        _end(cell, op.transaction, erase=True)
    return Answer(encode(RolledBack(True)))


@writes(DropAbandoned)
def drop_abandoned(cell: CellState, op: DropAbandoned) -> Answer:
    with store.writing(cell):
        expired = list(cell.run("SELECT id FROM transactions WHERE expires_ms <= ?", (cell.ms,)))
        for (transaction,) in expired:
            _end(cell, transaction, erase=True)
    return Answer(DONE)


@chore("abandon")
def abandonment_due_ms(cell: CellState) -> int | None:
    return store.state_of(cell).abandon_ms
