"""The directory of a workspace's memories: its branches by name, and its revoked sessions."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from cellq_core.api.memory.directory import (
    MOST_BRANCHES,
    Admit,
    CollectBranches,
    FindBranch,
    ListBranches,
    PublishBranch,
    ReserveBranch,
    RetireBranch,
    RevokeSession,
)
from cellq_core.api.memory.errors import BranchExists, BranchNotFound
from cellq_core.api.memory.names import DIRECTORY, TRUNK_ID, TRUNK_NAME
from cellq_core.api.memory.shapes import MemoryBranch
from cellq_core.errors import InvalidRequest, TooLarge, Unauthorized
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life
from cellq_worker.cell.registry import Answer, chore, reads, repeats, writes
from cellq_worker.cell.state import CellState

# `due_ms` is null for a branch in use. Otherwise it says when to clear it away. A retired one has no name.
_SCHEMA = """
CREATE TABLE branches (id TEXT UNIQUE, name TEXT, parent_id TEXT, created_at TEXT, due_ms INTEGER);
CREATE INDEX branches_by_name ON branches (name);
CREATE TABLE revoked (session TEXT PRIMARY KEY, expires_ms INTEGER) WITHOUT ROWID;
CREATE INDEX revoked_by_expiry ON revoked (expires_ms);
"""
_IN_USE = "SELECT id, id, name, parent_id, created_at FROM branches WHERE due_ms IS NULL"
# Well past the deadline of any fork, so that none arrives after its cell was cleared away.
_RESERVATION_MS = 1_800_000
_TRUNK = MemoryBranch(TRUNK_ID, TRUNK_ID, TRUNK_NAME)


@contextmanager
def _writing(cell: CellState) -> Iterator[None]:
    if not cell.exists:
        bring_to_life(cell, kind="memory")
        cell.run(_SCHEMA)
    yield
    due_ms = cell.run("SELECT min(due_ms) FROM branches").get
    cell.description = replace(cell.description, metadata=encode({"collect_ms": due_ms}))


@chore("collect")
def collection_due_ms(cell: CellState) -> int | None:
    return msgspec.json.decode(cell.description.metadata).get("collect_ms") if cell.id == DIRECTORY else None


def _find(cell: CellState, reference: str) -> MemoryBranch | None:
    if reference in (TRUNK_ID, TRUNK_NAME):
        return _TRUNK
    row = cell.exists and cell.run(f"{_IN_USE} AND (id = lower(?1) OR name = ?1)", (reference,)).get
    return MemoryBranch(*row) if row else None


def _require(cell: CellState, reference: str) -> MemoryBranch:
    if (branch := _find(cell, reference)) is None:
        raise BranchNotFound("There is no branch with this id or name.")
    return branch


def _require_free(cell: CellState, name: str) -> None:
    if _find(cell, name):
        raise BranchExists("A branch with this name already exists.")


@reads(Admit, needs_cell=False)
def admit(cell: CellState, op: Admit) -> bytes:
    if cell.exists and cell.run("SELECT 1 FROM revoked WHERE session = ?", (op.session,)).get:
        raise Unauthorized("The session has been revoked.")
    return DONE


@writes(RevokeSession)
def revoke_session(cell: CellState, op: RevokeSession) -> Answer:
    with _writing(cell):
        # An hour's margin, since a gateway judges expiry by its own clock.
        cell.run("DELETE FROM revoked WHERE expires_ms < ?", (cell.ms - 3_600_000,))
        cell.run("INSERT OR IGNORE INTO revoked VALUES (?, ?)", (op.session, op.expires_ms))
    return Answer(DONE)


@reads(FindBranch, needs_cell=False)
def find_branch(cell: CellState, op: FindBranch) -> bytes:
    return encode(_require(cell, op.reference))


@reads(ListBranches, needs_cell=False)
def list_branches(cell: CellState, op: ListBranches) -> bytes:
    listed = f"{_IN_USE} OR (? AND name IS NOT NULL) ORDER BY rowid"
    rows = list(cell.run(listed, (op.with_reserved,))) if cell.exists else []
    return encode([_TRUNK, *(MemoryBranch(*row) for row in rows)])


@writes(ReserveBranch)
def reserve_branch(cell: CellState, op: ReserveBranch) -> Answer:
    with _writing(cell):
        _require_free(cell, op.name)
        parent = _require(cell, op.parent)
        if cell.run("SELECT count(name) FROM branches").get >= MOST_BRANCHES:
            raise TooLarge(f"A workspace has at most {MOST_BRANCHES} branches; delete some.")
        row = op.id, op.name, parent.id, cell.now, cell.ms + _RESERVATION_MS
        cell.run("INSERT OR IGNORE INTO branches VALUES (?, ?, ?, ?, ?)", row)
    branch = MemoryBranch(op.id, op.id, op.name, parent.id, cell.now)
    return Answer(encode(branch), "branch", encode(replace(branch, name="")))


@repeats("branch")
def repeat_reservation(cell: CellState, op: ReserveBranch | None, position: int, memo: bytes) -> bytes:
    """The receipt leaves out the name, which is erased with its branch."""
    return encode(replace(msgspec.json.decode(memo, type=MemoryBranch), name=op.name if op else ""))


@writes(PublishBranch)
def publish_branch(cell: CellState, op: PublishBranch) -> Answer:
    with _writing(cell):
        name = cell.run("SELECT name FROM branches WHERE id = ? AND due_ms > ?", (op.id, cell.ms)).get
        if name is None:
            raise InvalidRequest("The branch took too long to create. Ask for it again with a new key.")
        _require_free(cell, name)
        cell.run("UPDATE branches SET due_ms = NULL WHERE id = ?", (op.id,))
    return Answer(DONE)


@writes(RetireBranch)
def retire_branch(cell: CellState, op: RetireBranch) -> Answer:
    with _writing(cell):
        branch = _require(cell, op.reference)
        if branch is _TRUNK:
            raise InvalidRequest("The trunk cannot be deleted.")
        cell.run("UPDATE branches SET name = NULL, due_ms = ? WHERE id = ?", (cell.ms, branch.id))
        cell.header.erased_position = cell.header.position
    return Answer(encode(branch.id))


@writes(CollectBranches)
def collect_branches(cell: CellState, op: CollectBranches) -> Answer:
    with _writing(cell):
        for branch_id in op.deleted:
            cell.run("DELETE FROM branches WHERE id = ? AND name IS NULL", (branch_id,))
        cell.run("UPDATE branches SET name = NULL WHERE due_ms <= ? AND name IS NOT NULL", (cell.ms,))
        if cell.db.changes():
            cell.header.erased_position = cell.header.position
        retired = cell.run("SELECT id FROM branches WHERE name IS NULL ORDER BY rowid").fetchall()
    return Answer(encode([branch_id for (branch_id,) in retired]))
