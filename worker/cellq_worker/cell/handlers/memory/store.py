"""One branch's memories: its tables, and the few ways in which their rows change.

`memories` holds only what is live. What a merge needs of the past is in `revisions`, a graph for each memory
that has no text in it: a revision is a stamp, its parents, and a short hash of the content. Deleting a memory
adds a revision and forgets those hashes. `heads` names each memory's latest revision, deleted ones included.

A memory's `number` is local to the file, and links it to its words, tags and vectors.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import apsw
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core.api.memory.commands import Embedding, Filter, NewMemory
from cellq_core.api.memory.errors import BranchNotFound
from cellq_core.api.memory.names import BRANCH_PREFIX, TRUNK
from cellq_core.api.shapes import ForkOrigin
from cellq_worker.cell import costs
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import bring_to_life
from cellq_worker.cell.handlers.memory import words
from cellq_worker.cell.registry import scrubs
from cellq_worker.cell.state import ROW_BYTES, CellState

# The fingerprint of a deletion. One that has been forgotten is null.
DELETED = b""

_SCHEMA = """
CREATE TABLE memories (
  number INTEGER PRIMARY KEY, id TEXT UNIQUE, space TEXT, fingerprint BLOB, type TEXT, agent_id TEXT,
  session_id TEXT, created_at TEXT, updated_at TEXT, tags BLOB, metadata BLOB, content TEXT, spaced TEXT,
  words TEXT AS (ifnull(spaced, content)));
CREATE INDEX memories_by_age ON memories (created_at);
CREATE INDEX memories_by_type ON memories (type, created_at);
CREATE INDEX memories_by_agent ON memories (agent_id, created_at);
CREATE INDEX memories_by_session ON memories (session_id, created_at) WHERE session_id IS NOT NULL;
CREATE INDEX memories_by_space ON memories (space);
CREATE VIRTUAL TABLE memory_words USING fts5 (
  words, content = memories, content_rowid = number, tokenize = 'porter unicode61 remove_diacritics 2');
CREATE TABLE tags (tag TEXT, number INTEGER, PRIMARY KEY (tag, number)) WITHOUT ROWID;
CREATE TABLE vectors (serial INTEGER PRIMARY KEY, number INTEGER UNIQUE, space TEXT, data BLOB);
CREATE TABLE heads (id TEXT PRIMARY KEY, stamp INTEGER, inherited INTEGER) WITHOUT ROWID;
CREATE TABLE revisions (
  id TEXT, stamp INTEGER, parent INTEGER, other_parent INTEGER, fingerprint BLOB, PRIMARY KEY (id, stamp)
) WITHOUT ROWID;
CREATE TABLE transactions (
  id TEXT PRIMARY KEY, agent_id TEXT, idle_ms INTEGER, expires_ms INTEGER, memories INTEGER,
  size_bytes INTEGER) WITHOUT ROWID;
CREATE INDEX transactions_by_expiry ON transactions (expires_ms);
CREATE TABLE staged (
  transaction_id TEXT, ordinal INTEGER, memory BLOB, PRIMARY KEY (transaction_id, ordinal));
CREATE TABLE summaries (id TEXT PRIMARY KEY, position INTEGER) WITHOUT ROWID;
"""


class MemoryRow(NamedTuple):
    """A live memory, as it is stored."""

    id: str
    fingerprint: bytes
    type: str
    agent_id: str | None
    session_id: str | None
    created_at: str
    updated_at: str
    tags: bytes
    metadata: bytes
    content: str

    @property
    def size_bytes(self) -> int:
        return ROW_BYTES + len(self.tags) + len(self.metadata) + len(self.content.encode())

    @property
    def indexing_cost(self) -> int:
        return costs.BYTE_EXAMINED * self.size_bytes + costs.ROW_WRITTEN * self.tags.count(b",")


COLUMNS = ", ".join(MemoryRow._fields)


class Vectors(NamedTuple):
    space: str
    data: bytes


class State(Struct, omit_defaults=True):
    """A branch's counters. They are its cell's metadata, where chores see them without a query."""

    memories: int = 0
    # The space that the latest vectors to arrive were in, which all the others should join.
    space: str = ""
    # Rows of `vectors` never change. These tell a cache how many were ever added and removed.
    last_serial: int = 0
    removed_vectors: int = 0
    # Since when memories have lacked vectors in that space, and when the next transaction expires.
    embed_ms: int | None = None
    abandon_ms: int | None = None


_STATE = msgspec.json.Decoder(State)


def state_of(cell: CellState) -> State:
    return _STATE.decode(cell.description.metadata) if cell.id.startswith(BRANCH_PREFIX) else State()


def has_memories(cell: CellState) -> bool:
    """Whether the cell has a branch's tables. The trunk is there before it is written, and is then empty."""
    if not cell.exists and cell.id != TRUNK:
        raise BranchNotFound("The branch has been deleted.")
    return cell.exists


def create(cell: CellState, parent: str | None = None) -> None:
    bring_to_life(cell, kind="memory", forked_from=ForkOrigin(parent, 0) if parent else None)
    cell.run(_SCHEMA)


@scrubs
def rebuild_words(cell: CellState, copy: Path) -> None:
    """FTS5 keeps deleted words in its pages, and even with `secure-delete` in the keys that lead to them."""
    if cell.id.startswith(BRANCH_PREFIX) and cell.header.incarnation:
        with closing(apsw.Connection(str(copy))) as db:
            db.execute(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON;"
                "INSERT INTO memory_words (memory_words) VALUES ('rebuild')"
            ).fetchall()


def fingerprint_of(memory_id: str, content: str) -> bytes:
    return blake2b(f"{memory_id}{content}".encode(), digest_size=8).digest()


def vectors_of(embedding: Embedding | None) -> Vectors | None:
    return Vectors(embedding.space, embedding.data) if embedding else None


def conditions(wanted: Filter) -> tuple[str, dict[str, str]]:
    """SQL on `memories`, and its values."""
    values = {name: value for name in ("type", "session_id", "agent_id") if (value := getattr(wanted, name))}
    tags = {f"tag{number}": tag for number, tag in enumerate(wanted.tags)}
    tests = [f"{name} = :{name}" for name in values]
    tests += [f"number IN (SELECT number FROM tags WHERE tag = :{name})" for name in tags]
    return " AND ".join(tests) or "1", values | tags


class Store:
    """The branch, during a write. Get one from `writing`."""

    def __init__(self, cell: CellState) -> None:
        self.cell, self.run = cell, cell.run
        self.state = state_of(cell)

    def find(self, memory_id: str) -> tuple[int, MemoryRow] | None:
        found = self.run(f"SELECT number, {COLUMNS} FROM main.memories WHERE id = ?", (memory_id,)).get
        return (found[0], MemoryRow(*found[1:])) if found else None

    def head(self, memory_id: str) -> int | None:
        stamp: int | None = self.run("SELECT stamp FROM main.heads WHERE id = ?", (memory_id,)).get
        return stamp

    def move_head(self, memory_id: str, stamp: int) -> None:
        self.run("REPLACE INTO main.heads VALUES (?, ?, false)", (memory_id, stamp))

    def revise(self, memory_id: str, fingerprint: bytes, other_parent: int | None = None) -> None:
        """Add a revision after the head."""
        stamp = int.from_bytes(blake2b(self.cell.new_id().encode(), digest_size=8).digest(), signed=True)
        revision = memory_id, stamp, self.head(memory_id), other_parent, fingerprint
        self.run("INSERT INTO main.revisions VALUES (?, ?, ?, ?, ?)", revision)
        self.move_head(memory_id, stamp)
        self.cell.grow(ROW_BYTES)

    def forget_fingerprints(self, memory_id: str) -> None:
        self.run(
            "UPDATE main.revisions SET fingerprint = NULL WHERE id = ? AND fingerprint != ?",
            (memory_id, DELETED),
        )

    def add(self, new: NewMemory) -> None:
        now = self.cell.now
        about = new.type, new.agent_id, new.session_id, now, now, encode(new.tags), new.metadata
        row = MemoryRow(new.id, fingerprint_of(new.id, new.content), *about, new.content)
        self.put(row, vectors_of(new.embedding))
        self.revise(row.id, row.fingerprint)

    def delete(self, memory_id: str) -> None:
        self.remove(memory_id)
        self.forget_fingerprints(memory_id)
        self.revise(memory_id, DELETED)

    def put(self, row: MemoryRow, vectors: Vectors | None) -> None:
        """Store a row, in place of any with its id. The caller sees to its revisions."""
        earlier = self.remove(row.id)
        self.cell.require_room(row.size_bytes + (len(vectors.data) if vectors else 0))
        self.cell.spend(row.indexing_cost)
        spaced = words.spaced(row.content)
        number = self.run(
            f"INSERT INTO main.memories (number, space, spaced, {COLUMNS})"
            f" VALUES (?, '', ?{', ?' * len(row)}) RETURNING number",
            (earlier, spaced, *row),
        ).get
        self.run("INSERT INTO memory_words (rowid, words) VALUES (?, ?)", (number, spaced or row.content))
        for tag in msgspec.json.decode(row.tags):
            self.run("INSERT OR IGNORE INTO main.tags VALUES (?, ?)", (tag, number))
        self.state.memories += 1
        self.cell.grow(row.size_bytes)
        if vectors:
            self.set_vectors(number, vectors)

    def remove(self, memory_id: str) -> int | None:
        """Erase the row with this id, if there is one, and return its number."""
        if (found := self.find(memory_id)) is None:
            return None
        number, row = found
        self.cell.spend(row.indexing_cost)
        self._remove_vectors(number)
        self.run(
            "INSERT INTO memory_words (memory_words, rowid, words)"
            " SELECT 'delete', number, words FROM main.memories WHERE number = ?",
            (number,),
        )
        for tag in msgspec.json.decode(row.tags):
            self.run("DELETE FROM main.tags WHERE tag = ? AND number = ?", (tag, number))
        self.run("DELETE FROM main.memories WHERE number = ?", (number,))
        self.state.memories -= 1
        self.cell.grow(-row.size_bytes)
        self.cell.header.erased_position = self.cell.header.position
        return number

    def set_vectors(self, number: int, vectors: Vectors) -> None:
        self._remove_vectors(number)
        self.state.last_serial += 1
        self.run("INSERT INTO main.vectors VALUES (?, ?, ?, ?)", (self.state.last_serial, number, *vectors))
        self.run("UPDATE main.memories SET space = ? WHERE number = ?", (vectors.space, number))
        self.state.space = self.state.space or vectors.space
        self.cell.grow(len(vectors.data))

    def adopt(self, embedding: Embedding | None) -> None:
        """A sender's fresh vectors show which model is in use."""
        if embedding:
            self.state.space = embedding.space

    def _remove_vectors(self, number: int) -> None:
        size = self.run("DELETE FROM main.vectors WHERE number = ? RETURNING length(data)", (number,)).get
        if size:
            self.state.removed_vectors += 1
            self.cell.grow(-size)


def lacks_vectors(space: str) -> str:
    """SQL on `memories`, given the space as ?1: two ranges of an index, where `!=` would read all of it."""
    return "(space < ?1 OR space > ?1)" if space else "space = ?1"


@contextmanager
def writing(cell: CellState) -> Iterator[Store]:
    if not has_memories(cell):
        create(cell)
    store = Store(cell)
    space = store.state.space
    yield store
    state = store.state
    if state.space != space:
        # A new due time has the chore handed over at once, however often the last try failed.
        state.embed_ms = None
    lacking = f"SELECT 1 FROM main.memories WHERE {lacks_vectors(state.space)} LIMIT 1"
    state.embed_ms = (state.embed_ms or cell.ms) if cell.run(lacking, (state.space,)).get else None
    state.abandon_ms = cell.run("SELECT min(expires_ms) FROM main.transactions").get
    cell.description = replace(cell.description, metadata=encode(state))
