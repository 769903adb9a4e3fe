"""The tables' folder, and its record of which part has which cell.

A part is written in `.cellq/`, entered in the record, and only then moved into its table. So a run that is
killed at any point leaves a folder that the next run completes. The record holds ids, and nothing else of a
cell.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cellq_core.errors import InvalidRequest
from cellq_ops.tables.rows import TABLES, VERSION

_RECORD = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = TRUNCATE; PRAGMA secure_delete = ON;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS feed (format TEXT NOT NULL, cursor TEXT NOT NULL);
-- A part is stale if it has rows of a cell that is gone, or that a later part has.
CREATE TABLE IF NOT EXISTS parts (
  number INTEGER PRIMARY KEY AUTOINCREMENT, size_bytes INTEGER NOT NULL, is_stale INTEGER NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS cells (id TEXT PRIMARY KEY, part INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS cells_by_part ON cells (part);
-- The cells that have changed up to the cursor, and are yet to be read.
CREATE TABLE IF NOT EXISTS wanted (id TEXT PRIMARY KEY, failures INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
COMMIT;
"""
_WANT_ALL = "INSERT OR IGNORE INTO wanted (id) SELECT id FROM cells"
_WANTED_AT_ONCE = 1000


@contextmanager
def open_folder(path: Path, format_name: str) -> Iterator["Folder"]:
    work = path / ".cellq"
    if not (work / "record").exists() and any(any((path / table).glob("*")) for table in TABLES):
        raise InvalidRequest(f"{path} has an events or cells folder that cellq did not write; name another.")
    for folder in (path, work, *(path / table for table in TABLES)):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with closing(sqlite3.connect(work / "record", timeout=0)) as db:
        try:
            db.executescript(_RECORD)
        except sqlite3.DatabaseError as error:
            cause = (
                "another export is at work there" if error.sqlite_errorcode == sqlite3.SQLITE_BUSY else error
            )
            raise InvalidRequest(f"The record in {work} cannot be opened: {cause}.") from None
        yield Folder(path, work, db, format_name)


class Folder:
    def __init__(self, path: Path, work: Path, db: sqlite3.Connection, format_name: str) -> None:
        self.work, self._path, self._db, self._format = work, path, db, format_name
        with db:
            db.execute("INSERT OR IGNORE INTO feed (rowid, format, cursor) VALUES (1, ?, '')", (format_name,))
        if (held := self._one("SELECT format FROM feed")) != format_name:
            raise InvalidRequest(f"The tables in {path} are {held}; give that format, or another folder.")
        if self._one("PRAGMA user_version") != VERSION:
            with db:
                db.execute(_WANT_ALL)
                db.execute(f"PRAGMA user_version = {VERSION}")
        # Somebody may have removed a file, or a whole table.
        for number in self._numbers("true"):
            if not all(self.file(table, number).exists() for table in TABLES):
                with db:
                    db.execute(
                        "INSERT OR IGNORE INTO wanted (id) SELECT id FROM cells WHERE part = ?", (number,)
                    )
                    db.execute("DELETE FROM cells WHERE part = ?", (number,))
                    db.execute("DELETE FROM parts WHERE number = ?", (number,))

    @property
    def cursor(self) -> str:
        return str(self._one("SELECT cursor FROM feed"))

    def want(self, ids: Iterable[str], cursor: str) -> None:
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO wanted (id) VALUES (?)", ((each,) for each in ids))
            self._db.execute("UPDATE feed SET cursor = ?", (cursor,))

    def start_over(self) -> None:
        """Read again every cell that is here, since any may be gone."""
        self._db.execute(_WANT_ALL)
        self.want((), "")

    def count(self, table: str) -> int:
        return int(str(self._one(f"SELECT count(*) FROM {table}")))

    def wanted(self) -> Iterator[str]:
        """Each once. Those that have failed before come last."""
        self._db.execute("CREATE TEMP TABLE queue AS SELECT id FROM wanted ORDER BY failures")
        for start in range(0, self.count("queue"), _WANTED_AT_ONCE):
            found = self._db.execute("SELECT id FROM queue WHERE rowid > ? LIMIT ?", (start, _WANTED_AT_ONCE))
            yield from (cell_id for (cell_id,) in found.fetchall())

    def failed(self, cell_id: str) -> None:
        with self._db:
            self._db.execute("UPDATE wanted SET failures = failures + 1 WHERE id = ?", (cell_id,))

    def next_number(self) -> int:
        return int(str(self._one("SELECT ifnull(max(seq), 0) + 1 FROM sqlite_sequence")))

    def draft(self, table: str, number: int) -> Path:
        return self.work / f"{table}-{self._name(number)}"

    def file(self, table: str, number: int) -> Path:
        draft = self.draft(table, number)
        return draft if draft.exists() else self._path / table / self._name(number)

    def add_part(self, size_bytes: int, ids: list[str], replaced: list[int]) -> None:
        """The next number's drafts have these cells as they were just read, and those of `replaced`."""
        with self._db as db:
            number = db.execute("INSERT INTO parts (size_bytes) VALUES (?)", (size_bytes,)).lastrowid
            self._drop(ids)
            db.executemany("INSERT INTO cells VALUES (?, ?)", ((each, number) for each in ids))
            db.executemany("UPDATE cells SET part = ? WHERE part = ?", ((number, old) for old in replaced))
            db.executemany("DELETE FROM parts WHERE number = ?", ((old,) for old in replaced))

    def remove(self, ids: list[str]) -> None:
        with self._db:
            self._drop(ids)

    def to_rewrite(self, small_bytes: int) -> list[int]:
        """The stale parts, and the small ones unless there is only that one to write again."""
        stale, small = (
            self._numbers("is_stale"),
            self._numbers(f"NOT is_stale AND size_bytes < {small_bytes}"),
        )
        return stale + small if stale or len(small) > 1 else []

    def cells_in(self, number: int) -> set[str]:
        return {cell_id for (cell_id,) in self._db.execute("SELECT id FROM cells WHERE part = ?", (number,))}

    def publish(self) -> None:
        """Make the tables' files those of the record. Old ones go first, so no row is ever there twice."""
        numbers = self._numbers("true")
        for table in TABLES:
            kept = set(map(self._name, numbers))
            for file in (self._path / table).glob(f"part-*.{self._format}"):
                if file.name not in kept:
                    file.unlink()
            for number in numbers:
                os.replace(self.file(table, number), self._path / table / self._name(number))
            for draft in self.work.glob(f"{table}-*"):
                draft.unlink()

    def _drop(self, ids: list[str]) -> None:
        for statement in (
            "UPDATE parts SET is_stale = 1 WHERE number = (SELECT part FROM cells WHERE id = ?)",
            "DELETE FROM cells WHERE id = ?",
            "DELETE FROM wanted WHERE id = ?",
        ):
            self._db.executemany(statement, ((each,) for each in ids))

    def _name(self, number: int) -> str:
        return f"part-{number:06}.{self._format}"

    def _numbers(self, condition: str) -> list[int]:
        return [number for (number,) in self._db.execute(f"SELECT number FROM parts WHERE {condition}")]

    def _one(self, query: str) -> object:
        return self._db.execute(query).fetchone()[0]
