"""The cell file: its tables, and how it is created and opened.

Every table and index costs an empty cell one page, and every full index on `events` or `receipts` costs each
append. So a feature that few cells use creates its own tables when it first needs them; deleting a cell
drops every table that is not listed here.
"""

from contextlib import closing
from functools import cache
from pathlib import Path

import apsw

# A file starts in the first format, and takes the second with a tail (see `paths`), as a thread, or with
# trash. A branch of memories has the third.
FORMAT_VERSION, SECOND_FORMAT_VERSION, LATEST_FORMAT_VERSION = 1, 2, 3
PAGE_BYTES = 4096
APPLICATION_ID = int.from_bytes(b"celq")

# The tables that hold what a user stored. Large values stand last in a row, so that scans do not read them.
CONTENT_TABLES = ("events", "changes", "runs", "path", "on_path", "checkpoints", "records")
# How the names of a deleted cell's tables start.
TRASH = "trash/"

_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE header (part INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE events (
  sequence INTEGER PRIMARY KEY, parent_sequence INTEGER, id TEXT, event_type TEXT, turn_id TEXT, key TEXT,
  created_at TEXT, payload BLOB);
CREATE UNIQUE INDEX event_keys ON events (key) WHERE key IS NOT NULL;
CREATE INDEX landmarks ON events (sequence, event_type)
  WHERE event_type = 'system_message' OR event_type = 'compaction';
CREATE TABLE changes (
  version INTEGER PRIMARY KEY, sequence INTEGER, kind TEXT, key TEXT, created_at TEXT, value BLOB);
CREATE INDEX changes_by_event ON changes (sequence);
CREATE TABLE runs (
  first INTEGER PRIMARY KEY, parent_sequence INTEGER, parent_version INTEGER, base_version INTEGER,
  tip INTEGER, branch_id TEXT);
CREATE TABLE path (
  first INTEGER PRIMARY KEY, last_sequence INTEGER, base_version INTEGER, last_version INTEGER);
CREATE TABLE on_path (kind TEXT, key TEXT, entry INTEGER, PRIMARY KEY (kind, key, entry)) WITHOUT ROWID;
CREATE TABLE checkpoints (
  id TEXT PRIMARY KEY, number INTEGER, sequence INTEGER, version INTEGER, created_at TEXT, label TEXT
) WITHOUT ROWID;
CREATE TABLE records (key BLOB PRIMARY KEY, version INTEGER, value BLOB);
CREATE TABLE receipts (
  key TEXT PRIMARY KEY, position INTEGER, digest BLOB, code TEXT, form TEXT, erased BLOB, body BLOB
) WITHOUT ROWID;
-- Litestream would add these at its first sync, with a commit and an fsync for each.
CREATE TABLE _litestream_seq (id INTEGER PRIMARY KEY, seq INTEGER);
CREATE TABLE _litestream_lock (id INTEGER);
"""

# Pages that spill into the WAL before their commit would be read again by Litestream every second.
_CACHE = "PRAGMA cache_size = -96; PRAGMA cache_spill = 2048"
# Litestream decides when to checkpoint.
_SHARED = f"PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0; {_CACHE}"
_PRIVATE = f"PRAGMA journal_mode = MEMORY; {_CACHE}"


class BadCellFile(Exception):
    """The file is damaged, of another cell, or from a newer cellq. The text reaches users."""


@cache
def _template() -> bytes:
    with closing(apsw.Connection(":memory:")) as db:
        db.execute(_SCHEMA).fetchall()
        return db.serialize("main")


def open_empty() -> apsw.Connection:
    """An empty cell in memory."""
    db = apsw.Connection(":memory:")
    db.deserialize("main", _template())
    return db


def open_writer(path: Path, shared: bool) -> apsw.Connection:
    """Litestream and readers need a WAL. Without one, opening, writing and closing cost less than half."""
    if not path.exists():
        # SQLite would replay a log that an earlier file of this name left behind.
        for suffix in ("-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        path.write_bytes(_template())
    # The log in Redis makes writes durable.
    setup = f"PRAGMA synchronous = OFF; {_SHARED if shared else _PRIVATE}"
    return _open(path, "mode=rw", setup, exclusive=not shared)


def open_reader(path: Path, *, immutable: bool = False) -> apsw.Connection:
    """A connection that cannot change the file, inside one read transaction."""
    return _open(path, "immutable=1" if immutable else "mode=ro", f"{_CACHE}; BEGIN", busy_ms=5000)


def uri(path: Path, options: str) -> str:
    return f"{path.absolute().as_uri()}?{options}"


def _open(path: Path, options: str, setup: str, busy_ms: int = 0, exclusive: bool = False) -> apsw.Connection:
    # The flags bound what may be attached; `options` narrows them for the file itself.
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI
    db = apsw.Connection(uri(path, options), flags=flags)
    try:
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        db.set_busy_timeout(busy_ms)
        if exclusive:
            db.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
        check_format(db, "main")
        db.execute(setup).fetchall()
    except BaseException:
        db.close()
        raise
    return db


def check_format(db: apsw.Connection, schema: str) -> None:
    try:
        application, version = db.execute(f"PRAGMA {schema}.application_id; PRAGMA {schema}.user_version").get
    except (apsw.NotADBError, apsw.CorruptError) as error:
        raise BadCellFile(f"The cell's file is damaged: {error}.") from None
    if application != APPLICATION_ID:
        raise BadCellFile("The cell's file is not one that cellq wrote.")
    if version > LATEST_FORMAT_VERSION:
        raise BadCellFile(
            f"The cell's file has format {version}, and this cellq reads up to {LATEST_FORMAT_VERSION}."
        )


def table_names(db: apsw.Connection) -> list[str]:
    """The cell's tables, without SQLite's and Litestream's own, or those inside a virtual table."""
    return [
        name
        for (name,) in db.execute(
            "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'virtual')"
            " AND name NOT GLOB 'sqlite_*' AND name NOT GLOB '_litestream_*' ORDER BY name"
        )
    ]


def content_names(db: apsw.Connection) -> list[str]:
    """The tables that go when the cell does."""
    return [n for n in table_names(db) if n not in ("header", "receipts") and not n.startswith(TRASH)]


def empty_content(db: apsw.Connection) -> None:
    for name in content_names(db):
        db.execute(f"DELETE FROM {name}" if name in CONTENT_TABLES else f'DROP TABLE "{name}"')
