"""One branch's memories, and the few ways in which their rows change."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core.api.adoption import NotAdopted
from cellq_core.api.memory.commands import Embedding, NewMemory
from cellq_core.api.memory.errors import BranchNotFound
from cellq_core.api.memory.names import BRANCH_PREFIX, TRUNK, UNKNOWN_CALLER
from cellq_core.memory.revisions import DELETED, Past, Revision
from cellq_core.positions import rfc3339
from cellq_worker.cell import costs
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.lifecycle import bring_to_life
from cellq_worker.cell.handlers.memory import index, layout
from cellq_worker.cell.handlers.memory.layout import COLUMNS, MemoryRow, Vectors
from cellq_worker.cell.state import ROW_BYTES, CellState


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
    layout: int = 0
    # When the next memory expires, and since when summaries have waited for their owners.
    expire_ms: int | None = None
    unknown_ms: int | None = None
    # Since when some summaries have been unchecked.
    check_ms: int | None = None


_STATE = msgspec.json.Decoder(State)
_NEXT_EXPIRY = """SELECT min(ms) FROM (
  SELECT min(expires_ms) AS ms FROM main.memories WHERE expires_ms IS NOT NULL
  UNION ALL SELECT min(expires_ms) FROM main.corrections WHERE expires_ms IS NOT NULL)"""


def state_of(cell: CellState) -> State:
    return _STATE.decode(cell.description.metadata) if cell.id.startswith(BRANCH_PREFIX) else State()


def has_memories(cell: CellState) -> bool:
    """Whether the cell has a branch's tables. The trunk is there before it is written, and is then empty."""
    if not cell.exists and cell.id != TRUNK:
        raise BranchNotFound("The branch has been deleted.")
    return cell.exists


def awaits_upgrade(cell: CellState) -> bool:
    return cell.id.startswith(BRANCH_PREFIX) and cell.exists and state_of(cell).layout < layout.LAYOUT


def is_readable(cell: CellState) -> bool:
    """`has_memories`, for a read."""
    if awaits_upgrade(cell):
        raise NotAdopted("The memories are being upgraded; read them again.")
    return has_memories(cell)


def create(cell: CellState) -> None:
    bring_to_life(cell, kind="memory", metadata=encode(State(layout=layout.LAYOUT)))
    cell.run(layout.SEARCHED + layout.REST + layout.FOLLOWED)


def fingerprint_of(row: MemoryRow) -> bytes:
    owner = f"\0{row.caller_id}" if row.caller_id else ""
    return blake2b(f"{row.id}{row.content}{owner}".encode(), digest_size=8).digest()


def past_of(cell: CellState, schema: str, memory_id: str, head: int | None = None) -> Past:
    if head is None:
        head = cell.run(f"SELECT stamp FROM {schema}.heads WHERE id = ?", (memory_id,)).get
    rows = cell.run(
        f"SELECT stamp, parent, other_parent, fingerprint FROM {schema}.revisions WHERE id = ?", (memory_id,)
    )
    return Past(head, {stamp: Revision(*rest) for stamp, *rest in rows})


def vectors_in(embedding: Embedding | None) -> Vectors | None:
    return Vectors(embedding.space, embedding.data) if embedding else None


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

    def vectors_of(self, number: int) -> Vectors | None:
        found = self.run("SELECT space, data FROM main.vectors WHERE number = ?", (number,)).get
        return Vectors(*found) if found else None

    def add(self, new: NewMemory) -> None:
        now = self.cell.now
        about = new.type, new.agent_id, new.session_id, now, now, encode(new.tags), new.metadata
        occurred_at = None if new.occurred_ms is None else rfc3339(new.occurred_ms)
        expires_ms = new.ttl_seconds and self.cell.ms + 1000 * new.ttl_seconds
        row = MemoryRow(new.id, b"", *about, new.content, new.caller_id, occurred_at, expires_ms)
        self.write(row, vectors_in(new.embedding))

    def write(self, row: MemoryRow, vectors: Vectors | None) -> None:
        """Store a new version of a memory."""
        row = row._replace(fingerprint=fingerprint_of(row))
        self.put(row, vectors)
        self.revise(row.id, row.fingerprint)

    def amend(self, row: MemoryRow) -> None:
        """Store a row as the memory's latest version, with no new revision."""
        row = row._replace(fingerprint=fingerprint_of(row))
        self.put(row, None)
        self.run(
            "UPDATE main.revisions SET fingerprint = ? WHERE id = ? AND stamp = ?",
            (row.fingerprint, row.id, self.head(row.id)),
        )

    def delete(self, memory_id: str) -> None:
        self.remove(memory_id)
        self.forget_fingerprints(memory_id)
        self.revise(memory_id, DELETED)

    def put(self, row: MemoryRow, vectors: Vectors | None, space: str = "") -> None:
        """Store a row, in place of any with its id. The caller sees to its revisions."""
        number = self.remove(row.id) or self.run("SELECT ifnull(max(number), 0) + 1 FROM main.memories").get
        self.cell.require_room(row.size_bytes + (len(vectors.data) if vectors else 0))
        self.cell.spend(row.indexing_cost)
        self.run(
            f"INSERT INTO main.memories (number, owner, space, {COLUMNS}) VALUES (?, ?, ?{', ?' * len(row)})",
            (number, index.add(self.cell, number, row), space, *row),
        )
        self.state.memories += 1
        if row.caller_id == UNKNOWN_CALLER:
            self.state.unknown_ms = self.cell.ms
        self.cell.grow(row.size_bytes)
        if vectors:
            self.set_vectors(number, vectors)

    def take_in(self, prefix: str, their_layout: int) -> None:
        """Store and index all the memories of other tables, in their order."""
        numbers: list[int] = [n for (n,) in self.run(f"SELECT number FROM {prefix}memories ORDER BY number")]
        for number in numbers:
            row, space, vectors = layout.read_from(self.cell, prefix, their_layout, number)
            self.put(row, vectors, space)

    def upgrade(self) -> None:
        self.cell.spend(costs.ALLOWANCE + 1)
        if self.state.layout < layout.SEARCHED_LAYOUT:
            self._index_again()
        else:
            index.add_hidden_words(self.cell)
        self.run(layout.FOLLOWED)
        if self.cell.id != TRUNK:
            self.check_all_summaries()
        self.state.layout = layout.LAYOUT

    def check_all_summaries(self) -> None:
        """For memories of a layout in which only the trunk followed its cells."""
        self.run(
            "INSERT OR IGNORE INTO main.unchecked"
            f" SELECT session_id, true FROM main.memories WHERE {layout.IS_SUMMARY}"
        )

    def _index_again(self) -> None:
        size_bytes, self.cell.header.size_bytes = self.cell.header.size_bytes, 0
        self.run(layout.SET_ASIDE + layout.SEARCHED)
        self.state.memories = 0
        self.take_in("old_", self.state.layout)
        self.run("DROP TABLE old_memories; DROP TABLE old_vectors")
        self.cell.header.size_bytes = size_bytes

    def remove(self, memory_id: str) -> int | None:
        """Erase the row with this id, if there is one, and return its number."""
        if (found := self.find(memory_id)) is None:
            return None
        number, row = found
        self.cell.spend(row.indexing_cost)
        self._remove_vectors(number)
        index.remove(self.cell, number, row)
        self.run("DELETE FROM main.memories WHERE number = ?", (number,))
        self.state.memories -= 1
        self.cell.grow(-row.size_bytes)
        self.cell.header.erased_position = self.cell.header.position
        return number

    def set_vectors(self, number: int, vectors: Vectors) -> None:
        self._remove_vectors(number)
        self.state.last_serial += 1
        self.run(
            "INSERT INTO main.vectors SELECT ?, number, owner, ?, ? FROM main.memories WHERE number = ?",
            (self.state.last_serial, *vectors, number),
        )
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
    if awaits_upgrade(cell):
        store.upgrade()
    space = store.state.space
    yield store
    state = store.state
    if state.space != space:
        # A new due time has the chore handed over at once, however often the last try failed.
        state.embed_ms = None
    lacking = f"SELECT 1 FROM main.memories WHERE {lacks_vectors(state.space)} LIMIT 1"
    state.embed_ms = (state.embed_ms or cell.ms) if cell.run(lacking, (state.space,)).get else None
    state.abandon_ms = cell.run("SELECT min(expires_ms) FROM main.transactions").get
    state.expire_ms = cell.run(_NEXT_EXPIRY).get
    state.check_ms = (
        (state.check_ms or cell.ms) if cell.run("SELECT 1 FROM main.unchecked LIMIT 1").get else None
    )
    cell.description = replace(cell.description, metadata=encode(state))
