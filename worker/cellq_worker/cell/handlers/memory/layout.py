"""The tables of a branch of memories.

A memory's `number` is local to the file, and rises in the order of storing. So is an `owner`, which stands
for a caller; 0 is nobody. Every index starts with it, so one user's search reads nothing of the others'.

`memories` holds only what is live. What a merge needs of the past is in `revisions`, a graph for each memory
that has no text in it: a revision is a stamp, its parents, and a short hash of the content. Deleting a memory
adds a revision and forgets those hashes. `heads` names each memory's latest revision, deleted ones included.
"""

from typing import NamedTuple

from cellq_core.api.memory.names import UNKNOWN_CALLER, summary_id
from cellq_core.api.summaries import SUMMARY_TYPE
from cellq_worker.cell import costs, schema
from cellq_worker.cell.state import ROW_BYTES, CellState

# Format 1 has the layout 0. `SEARCHED` and the words in it date from the layout 1. `FOLLOWED`, and the words
# that colours and escapes hide, date from 2.
LAYOUT, SEARCHED_LAYOUT, FOLLOWED_LAYOUT = 2, 1, 2

# SQL on `memories` for one that cellq made of a cell's summary. Whatever a program stores has an agent.
IS_SUMMARY = f"type = '{SUMMARY_TYPE}' AND agent_id IS NULL"
# Nobody said that a cell with no caller may be told to every caller.
IS_UNOWNED_SUMMARY = f"owner = 0 AND {IS_SUMMARY}"

# An `entry` of `words` is a memory's number, how often it has the word, and how many words it has.
COUNT_BITS, LENGTH_BITS = 4, 12
SEARCHED = """
CREATE TABLE owners (owner INTEGER PRIMARY KEY, caller_id TEXT UNIQUE, memories INTEGER, words INTEGER);
INSERT INTO owners VALUES (0, NULL, 0, 0);
CREATE TABLE memories (
  number INTEGER PRIMARY KEY, owner INTEGER, space TEXT, id TEXT UNIQUE, fingerprint BLOB, type TEXT,
  agent_id TEXT, session_id TEXT, created_at TEXT, updated_at TEXT, caller_id TEXT, occurred_at TEXT,
  expires_ms INTEGER, tags BLOB, metadata BLOB, content TEXT);
CREATE INDEX memories_by_age ON memories (created_at);
CREATE INDEX memories_by_owner ON memories (owner, created_at);
CREATE INDEX memories_by_type ON memories (owner, type, created_at);
CREATE INDEX memories_by_agent ON memories (owner, agent_id, created_at);
CREATE INDEX memories_by_session ON memories (owner, session_id, type) WHERE session_id IS NOT NULL;
CREATE INDEX memories_by_expiry ON memories (expires_ms) WHERE expires_ms IS NOT NULL;
CREATE INDEX memories_by_space ON memories (space);
CREATE TABLE words (owner INTEGER, word TEXT, entry INTEGER, PRIMARY KEY (owner, word, entry)) WITHOUT ROWID;
CREATE TABLE tags (owner INTEGER, tag TEXT, number INTEGER, PRIMARY KEY (owner, tag, number)) WITHOUT ROWID;
CREATE TABLE vectors (
  serial INTEGER PRIMARY KEY, number INTEGER UNIQUE, owner INTEGER, space TEXT, data BLOB);
CREATE INDEX vectors_by_owner ON vectors (owner);
"""
REST = """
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
# See `summaries`. A merge may bring a memory from before its cell's last change, so that is `unchecked`. One
# that `may_outlive` its cell is from a branch that did not follow its cells.
# `deleted_callers` has a hash of each caller who was deleted lately, for seeds that are still on their way.
FOLLOWED = f"""
PRAGMA main.user_version = {schema.LATEST_FORMAT_VERSION};
CREATE INDEX summaries_by_cell ON memories (session_id) WHERE {IS_SUMMARY};
CREATE INDEX summaries_by_owner ON memories (owner) WHERE {IS_SUMMARY};
CREATE TABLE filings (id TEXT PRIMARY KEY, written_ms INTEGER, is_refiled INTEGER) WITHOUT ROWID;
CREATE TABLE corrections (
  id TEXT, written_ms INTEGER, caller_id TEXT, expires_ms INTEGER, created_at TEXT, updated_at TEXT,
  content TEXT, PRIMARY KEY (id, written_ms));
CREATE INDEX corrections_by_expiry ON corrections (expires_ms) WHERE expires_ms IS NOT NULL;
CREATE TABLE unchecked (source TEXT PRIMARY KEY, may_outlive INTEGER) WITHOUT ROWID;
CREATE TABLE deleted_callers (digest BLOB PRIMARY KEY, ms INTEGER) WITHOUT ROWID;
"""
# Moves the tables of the layout 0 out of the way, as `old_memories` and `old_vectors`.
SET_ASIDE = """
DROP TABLE memory_words; DROP TABLE tags;
DROP INDEX memories_by_age; DROP INDEX memories_by_type; DROP INDEX memories_by_agent;
DROP INDEX memories_by_session; DROP INDEX memories_by_space;
ALTER TABLE memories RENAME TO old_memories; ALTER TABLE vectors RENAME TO old_vectors;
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
    # The layout 0 lacks these.
    caller_id: str | None = None
    occurred_at: str | None = None
    expires_ms: int | None = None

    @property
    def is_summary(self) -> bool:
        return self.type == SUMMARY_TYPE and self.agent_id is None

    @property
    def version(self) -> str:
        return self.fingerprint.hex()

    @property
    def size_bytes(self) -> int:
        return ROW_BYTES + len(self.tags) + len(self.metadata) + len(self.content.encode())

    @property
    def indexing_cost(self) -> int:
        return costs.BYTE_INDEXED * len(self.content.encode()) + costs.ROW_WRITTEN * self.tags.count(b",")


class Vectors(NamedTuple):
    space: str
    data: bytes


COLUMNS = ", ".join(MemoryRow._fields)
_FIRST_COLUMNS = ", ".join(name for name in MemoryRow._fields if name not in MemoryRow._field_defaults)


def read_from(
    cell: CellState, prefix: str, layout: int, number: int
) -> tuple[MemoryRow, str, Vectors | None]:
    """A memory of a seed, or of tables set aside; the space that it was last tried in; its vectors."""
    columns = COLUMNS if layout else _FIRST_COLUMNS
    space, *fields = cell.run(
        f"SELECT space, {columns} FROM {prefix}memories WHERE number = ?", (number,)
    ).get
    row = MemoryRow(*fields)
    if not layout and row.session_id and row.id == summary_id(row.session_id):
        row = row._replace(caller_id=UNKNOWN_CALLER)
    vectors = cell.run(f"SELECT space, data FROM {prefix}vectors WHERE number = ?", (number,)).get
    return row, space, Vectors(*vectors) if vectors else None
