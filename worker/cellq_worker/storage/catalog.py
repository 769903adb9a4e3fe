"""A shard's catalog: the SQLite file that has each cell's replica, and the commands above it.

`catalog.sql` has the tables.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import apsw
import msgspec

from cellq_worker.cell import Outline
from cellq_worker.protocol.ledger import Command
from cellq_worker.protocol.tenure import Restored, Round, Stopped
from cellq_worker.storage import changes
from cellq_worker.storage.changes import Changes, ReplicaRow
from cellq_worker.storage.listings import Listings

log = logging.getLogger(__name__)

CATALOG_VERSION = 3
# By its format, the scripts that bring a catalog up to date. An empty file has format 0.
_SCRIPTS = {0: ["catalog.sql"], 1: ["catalog-from-1.sql", "catalog.sql"], 2: ["catalog-from-2.sql"]}

_UNCOVERED = "position > ifnull((SELECT position FROM {0}.cells WHERE cells.name = commands.name), -1)"
_TABLES = (
    "shard",
    "cells",
    "listed",
    "forgotten",
    "ancestors",
    "runs",
    "trash",
    "outlines",
    "doubts",
    "chores",
    "garbage",
    "segments",
    "queued",
)
_decode_entries = msgspec.json.Decoder(list[tuple[int, int]]).decode


class Outlined(NamedTuple):
    """A row of `outlines`."""

    workspace: str
    id: str
    position: int
    outline: Outline | None


def _make_tables(db: apsw.Connection, version: int = 0) -> None:
    for script in _SCRIPTS[version]:
        db.execute((files(__package__) / script).read_text())
    db.pragma("user_version", CATALOG_VERSION)


def report_unlisted(failed: Mapping[str, Exception]) -> None:
    """For what `Catalog.write` returns where there is no slot to park. These cells keep their replicas."""
    for name, error in failed.items():
        log.error(
            "a cell is in no listing or queue until its next write", extra={"cell": name}, exc_info=error
        )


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
                    _make_tables(db)
                    db.execute("INSERT INTO shard (number) VALUES (?)", (self._shard,))
            if (version := db.pragma("user_version")) > CATALOG_VERSION:
                raise Stopped(f"its catalog has format {version}, newer than this cellq reads: upgrade cellq")
            if db.execute("SELECT number FROM shard").get != self._shard:
                raise Stopped("its catalog belongs to another shard")
            # Only this copy changes. The bucket gets the new format whole, as the first file of a new epoch.
            if version < CATALOG_VERSION:
                with db:
                    _make_tables(db, version)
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

    def rewrite(self, path: Path) -> int:
        """Write a copy with no deleted bytes and no covered commands, and return the size of its commands.

        It has its own connection, so it may run in a thread.
        """
        with closing(apsw.Connection(str(path))) as db:
            db.set_busy_timeout(1000)
            db.execute("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF").fetchall()
            db.execute("ATTACH ? AS old; BEGIN", (str(self.path),))
            _make_tables(db)
            db.execute("".join(f"INSERT INTO main.{name} SELECT * FROM old.{name};" for name in _TABLES))
            db.execute(
                f"INSERT INTO main.commands SELECT * FROM old.commands WHERE {_UNCOVERED.format('old')}"
            )
            db.execute("COMMIT")
            return int(db.execute("SELECT total(length(message)) FROM main.commands").get)

    def restored(self) -> Restored:
        # One row for each cell, since each row must win the GIL back. LIMIT keeps the messages out of the
        # sort.
        found = self._db.execute(
            "SELECT name, json_group_array(json_array(position, size)) FROM ("
            f" SELECT name, position, length(message) AS size FROM commands WHERE {_UNCOVERED.format('main')}"
            " LIMIT -1) GROUP BY name"
        )
        carried = {name: sorted(_decode_entries(entries)) for name, entries in found}
        watermark, highest = self._db.execute("SELECT watermark, highest FROM shard").get
        return Restored(watermark, highest, carried)

    def commands(self, positions: Sequence[int]) -> list[Command]:
        """In order. Raises `apsw.CorruptError` if one is missing."""
        found: list[Command] = list(
            self._db.execute(
                "SELECT position, message FROM json_each(?) CROSS JOIN commands ON position = value",
                (msgspec.json.encode(positions).decode(),),
            )
        )
        if len(found) < len(positions):
            raise apsw.CorruptError("the catalog lacks a command that it should carry")
        return found

    def outlined(self, name: str) -> Outlined | None:
        found = self._db.execute(
            "SELECT workspace, id, position, outline FROM outlines WHERE name = ?", (name,)
        ).get
        if found is None or name in self.forgetting:
            return None
        try:
            outline = found[3] and Outline.unpack(found[3])
        except Exception:
            # It only saves opening the file.
            log.exception("an outline cannot be read", extra={"cell": name})
            outline = None
        return Outlined(found[0], found[1], found[2], outline)

    def answered(self) -> dict[str, tuple[int, int | None]]:
        """The position of each cell that has an outline, and the time by which it must have a replica."""
        found = self._db.execute("SELECT name, position, due_ms FROM outlines")
        return {name: (position, due_ms) for name, position, due_ms in found}

    def doubted_to(self) -> int | None:
        position: int | None = self._db.execute("SELECT position FROM doubts").get
        return position

    def _rows(self, condition: str, *values: str | int) -> list[ReplicaRow]:
        return [
            ReplicaRow(*row) for row in self._db.execute(f"SELECT * FROM cells WHERE {condition}", values)
        ]

    def row(self, name: str) -> ReplicaRow | None:
        return None if name in self.forgetting else next(iter(self._rows("name = ?", name)), None)

    def rows(self) -> list[ReplicaRow]:
        return self._rows("true")

    def row_from(self, name: str) -> ReplicaRow | None:
        """The first row at or after a name, going round at the end."""
        return next(
            iter(self._rows("name >= ? ORDER BY name LIMIT 1", name) or self._rows("true LIMIT 1")), None
        )

    def rows_to_scrub(self, now_ms: int) -> list[ReplicaRow]:
        return self._rows("scrub_ms <= ?", now_ms)

    def tombstones_below(self, position: int) -> list[ReplicaRow]:
        is_bare = "created = 0 AND scrub_ms IS NULL AND name NOT IN (SELECT name FROM trash)"
        return self._rows(f"position < ? AND {is_bare}", position)

    def prefixes(self) -> set[str]:
        return {prefix for (prefix,) in self._db.execute("SELECT prefix FROM cells")}

    def segments(self) -> list[str]:
        return [path for (path,) in self._db.execute("SELECT path FROM segments")]

    def due_chores(self, chore: str, now_ms: int) -> Iterator[tuple[str, str, int]]:
        """The workspace, id and due time of each cell that wants this chore."""
        return self._db.execute(
            "SELECT ifnull(c.workspace, o.workspace) AS found, ifnull(c.id, o.id), chores.due_ms FROM chores"
            " LEFT JOIN cells AS c USING (name) LEFT JOIN outlines AS o USING (name)"
            " WHERE chore = ? AND chores.due_ms <= ? AND found IS NOT NULL",
            (chore, now_ms),
        )

    def has_chore(self, name: str, chore: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM chores WHERE name = ? AND chore = ?", (name, chore)).get)

    def garbage(self) -> dict[str, int]:
        """Each item with the erasures that it completes; those that complete some come last."""
        return dict(self._db.execute("SELECT path, erasures FROM garbage ORDER BY erasures"))

    def scrubbed(self) -> tuple[int, int]:
        """How many cells were scrubbed since the last purge, and when the first was."""
        cells, since_ms = self._db.execute("SELECT scrubbed_cells, scrubbed_ms FROM shard").get
        return cells, since_ms

    def write(self, round: Round, changed: Changes, now_ms: int) -> dict[str, Exception]:
        """It has its own connection, so it may run in a thread while the catalog is read."""
        with closing(self._connect()) as db:
            return changes.write(db, round, changed, now_ms)
