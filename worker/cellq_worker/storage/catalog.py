"""A shard's catalog: the SQLite file that says where each cell's replica is. `catalog.sql` has the tables."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import apsw

from cellq_worker.cell import Summary
from cellq_worker.protocol.tenure import Command, Restored, Round, Stopped
from cellq_worker.storage.listings import Listings

CATALOG_VERSION = 1


class Row(NamedTuple):
    name: str
    workspace: str
    id: str
    prefix: str
    txid: int
    position: int
    scrubbed: int
    scrub_ms: int | None
    created: int


@dataclass
class Changes:
    """What the next round writes, beside its watermark and commands."""

    rows: dict[str, tuple[Row, Summary]] = field(default_factory=dict)
    # Tombstones whose receipts have expired, and cells that an operator has given up.
    forgotten: set[str] = field(default_factory=set)
    dropped_commands: set[int] = field(default_factory=set)
    garbage: set[str] = field(default_factory=set)
    swept: set[str] = field(default_factory=set)
    # An item of garbage whose removal completes the erasures scrubbed so far.
    purge: str | None = None

    def put_back(self, earlier: "Changes") -> None:
        """Take in the changes of a write that failed. Those made since come first, and `swept` has stayed."""
        self.forgotten |= earlier.forgotten - self.rows.keys()
        self.rows = earlier.rows | self.rows
        self.dropped_commands |= earlier.dropped_commands
        self.garbage |= earlier.garbage
        self.purge = self.purge or earlier.purge


class Catalog:
    def __init__(self, path: Path, shard: int) -> None:
        """Opens the catalog, or makes an empty one if there is no file. Raises `Stopped` for a bad file."""
        self.path, self._shard = path, shard
        self._db = self._connect(new=not path.exists())
        self.listings = Listings(self._db)
        # Cells that a write under way is forgetting. Nothing may start from their rows meanwhile.
        self.forgetting: set[str] = set()

    def _connect(self, new: bool = False) -> apsw.Connection:
        flags = apsw.SQLITE_OPEN_READWRITE | (apsw.SQLITE_OPEN_CREATE if new else 0)
        db = apsw.Connection(str(self.path), flags=flags)
        try:
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
            db.set_busy_timeout(1000)
            db.execute(
                "PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;"
                "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -512"
            ).fetchall()
            if new:
                with db:
                    db.execute((files(__package__) / "catalog.sql").read_text())
                    db.execute("INSERT INTO shard (number) VALUES (?)", (self._shard,))
                    db.pragma("user_version", CATALOG_VERSION)
            if (version := db.pragma("user_version")) > CATALOG_VERSION:
                raise Stopped(f"its catalog has format {version}, newer than this cellq reads: upgrade cellq")
            if db.execute("SELECT number FROM shard").get != self._shard:
                raise Stopped("its catalog belongs to another shard")
        except BaseException:
            db.close()
            raise
        return db

    def close(self) -> None:
        self._db.close()

    def size_bytes(self) -> int:
        return int(self._db.pragma("page_count") * self._db.pragma("page_size"))

    def is_sound(self) -> bool:
        return bool(self._db.pragma("integrity_check") == "ok")

    def vacuum_into(self, path: Path) -> None:
        """Write a copy that holds no deleted bytes. It has its own connection, so it may run in a thread."""
        db = apsw.Connection(str(self.path), flags=apsw.SQLITE_OPEN_READONLY)
        try:
            db.set_busy_timeout(1000)
            db.execute("VACUUM INTO ?", (str(path),))
        finally:
            db.close()

    def restored(self) -> Restored:
        carried: dict[str, list[Command]] = {}
        for position, name, message in self._db.execute("SELECT * FROM commands ORDER BY position"):
            carried.setdefault(name, []).append((position, message))
        watermark, highest = self._db.execute("SELECT watermark, highest FROM shard").get
        return Restored(watermark, highest, carried)

    def _rows(self, condition: str, *values: str | int) -> list[Row]:
        return [Row(*row) for row in self._db.execute(f"SELECT * FROM cells WHERE {condition}", values)]

    def row(self, name: str) -> Row | None:
        return None if name in self.forgetting else next(iter(self._rows("name = ?", name)), None)

    def rows(self) -> list[Row]:
        return self._rows("true")

    def row_from(self, name: str) -> Row | None:
        """The first row at or after a name, going round at the end."""
        return next(
            iter(self._rows("name >= ? ORDER BY name LIMIT 1", name) or self._rows("true LIMIT 1")), None
        )

    def rows_to_scrub(self, now_ms: int) -> list[Row]:
        return self._rows("scrub_ms <= ?", now_ms)

    def tombstones_below(self, position: int) -> list[Row]:
        return self._rows("created = 0 AND position < ? AND scrub_ms IS NULL", position)

    def prefixes(self) -> set[str]:
        return {prefix for (prefix,) in self._db.execute("SELECT prefix FROM cells")}

    def due_chores(self, chore: str, now_ms: int) -> Iterator[tuple[str, str, int]]:
        """The workspace, id and due time of each cell that wants this chore."""
        return self._db.execute(
            "SELECT workspace, id, due_ms FROM chores JOIN cells USING (name)"
            " WHERE chore = ? AND due_ms <= ?",
            (chore, now_ms),
        )

    def garbage(self) -> dict[str, int]:
        """Each item with the erasures that it completes; those that complete some come last."""
        return dict(self._db.execute("SELECT path, erasures FROM garbage ORDER BY erasures"))

    def scrubbed(self) -> tuple[int, int]:
        """How many cells were scrubbed since the last purge, and when the first was."""
        cells, since_ms = self._db.execute("SELECT scrubbed_cells, scrubbed_ms FROM shard").get
        return cells, since_ms

    def write(self, round: Round, changes: Changes, now_ms: int) -> None:
        """It has its own connection, so it may run in a thread while the catalog is read."""
        with closing(self._connect()) as db:
            _Writer(db).write(round, changes, now_ms)


class _Writer:
    def __init__(self, db: apsw.Connection) -> None:
        self._db, self._listings = db, Listings(db)

    def write(self, round: Round, changes: Changes, now_ms: int) -> None:
        db = self._db
        db.execute("BEGIN IMMEDIATE")
        try:
            db.executemany("DELETE FROM garbage WHERE path = ?", _each(changes.swept))
            db.executemany("INSERT OR IGNORE INTO garbage (path) VALUES (?)", _each(changes.garbage))
            if changes.purge:
                db.execute(
                    "INSERT OR IGNORE INTO garbage SELECT ?, scrubbed_cells FROM shard", (changes.purge,)
                )
                db.execute("UPDATE shard SET scrubbed_cells = 0")
            for name in changes.forgotten:
                db.execute(
                    "INSERT OR IGNORE INTO garbage (path) SELECT prefix FROM cells WHERE name = ?", (name,)
                )
                for table in ("cells", "listed", "chores"):
                    db.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
            for row, summary in changes.rows.values():
                self._write_row(row, summary, now_ms)
            self._carry(round.carried)
            db.executemany("DELETE FROM commands WHERE position = ?", _each(changes.dropped_commands))
            db.execute("UPDATE shard SET watermark = ?, highest = ?", (round.watermark, round.highest))
            db.execute("COMMIT")
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
        # This ends the WAL on page 1, for the reason that `CellFile.end_on_first_page` gives.
        with suppress(apsw.BusyError):
            db.pragma("user_version", db.pragma("user_version"))

    def _write_row(self, row: Row, summary: Summary, now_ms: int) -> None:
        db = self._db
        old = db.execute("SELECT prefix, scrubbed FROM cells WHERE name = ?", (row.name,)).get
        prefix, scrubbed = old or (row.prefix, 0)
        if prefix != row.prefix:
            db.execute("INSERT OR IGNORE INTO garbage (path) VALUES (?)", (prefix,))
        if row.scrubbed > scrubbed:
            db.execute(
                "UPDATE shard SET scrubbed_ms = iif(scrubbed_cells, scrubbed_ms, ?),"
                " scrubbed_cells = scrubbed_cells + 1",
                (now_ms,),
            )
        db.execute("REPLACE INTO cells VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        db.execute("DELETE FROM commands WHERE name = ? AND position <= ?", (row.name, row.position))
        db.execute("DELETE FROM chores WHERE name = ?", (row.name,))
        db.executemany(
            "INSERT INTO chores VALUES (?, ?, ?)", [(row.name, *c) for c in summary.chores.items()]
        )
        self._listings.write(row.name, row.workspace, row.id, summary)

    def _carry(self, carried: Mapping[str, list[Command]]) -> None:
        rows = [(position, name, message) for name, held in carried.items() for position, message in held]
        self._db.executemany("INSERT OR IGNORE INTO commands VALUES (?, ?, ?)", rows)


def _each(values: Iterable[str | int]) -> list[tuple[str | int]]:
    return [(value,) for value in values]
