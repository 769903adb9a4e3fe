"""What a round changes in a catalog, and the transaction that does it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import apsw
import msgspec

from cellq_worker.containment import failing
from cellq_worker.protocol.tenure import Round
from cellq_worker.storage.listings import Entry, Listings
from cellq_worker.storage.queued import rows_of
from cellq_worker.storage.tables import insert

_NAMES = "(SELECT value FROM json_each(?))"


class ReplicaRow(NamedTuple):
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

    # New replicas, each with the lowest position of an outline that may stand beside it.
    rows: dict[str, tuple[ReplicaRow, int]] = field(default_factory=dict)
    # Cells as they now are, each with the time by which it must have a replica, if any.
    outlines: dict[str, tuple[Entry, int | None]] = field(default_factory=dict)
    # Tombstones whose receipts have expired, and cells that an operator has given up.
    forgotten: set[str] = field(default_factory=set)
    # Cells that lose their outline, and their commands up to a position.
    voided: dict[str, int] = field(default_factory=dict)
    dropped_commands: set[int] = field(default_factory=set)
    garbage: set[str] = field(default_factory=set)
    swept: set[str] = field(default_factory=set)
    # An item of garbage whose removal completes the erasures scrubbed so far.
    purge: str | None = None
    doubted_to: int | None = None
    # All of the search index, if that has changed.
    segments: list[str] | None = None

    def void(self, name: str, position: int) -> None:
        self.voided[name] = max(position, self.voided.get(name, 0))
        self.outlines.pop(name, None)

    def put_back(self, earlier: "Changes") -> None:
        """Take in the changes of a write that failed. Those made since come first, and `swept` has stayed."""
        self.rows = {n: row for n, row in earlier.rows.items() if n not in self.forgotten} | self.rows
        self.forgotten |= earlier.forgotten - self.rows.keys()
        self.outlines = {n: o for n, o in earlier.outlines.items() if n not in self.voided} | self.outlines
        self.voided |= {name: max(at, self.voided.get(name, 0)) for name, at in earlier.voided.items()}
        self.dropped_commands |= earlier.dropped_commands
        self.garbage |= earlier.garbage
        self.purge = self.purge or earlier.purge
        self.segments = earlier.segments if self.segments is None else self.segments


def write(db: apsw.Connection, round: Round, changes: Changes, now_ms: int) -> dict[str, Exception]:
    """Returns the cells whose outlines could not be written. They keep the ones that they had."""
    listings = Listings(db)
    db.execute("BEGIN IMMEDIATE")
    try:
        db.execute(f"DELETE FROM garbage WHERE path IN {_NAMES}", _listed(changes.swept))
        insert(db, "INSERT OR IGNORE INTO garbage (path)", ((path,) for path in changes.garbage))
        if changes.purge:
            db.execute("INSERT OR IGNORE INTO garbage SELECT ?, scrubbed_cells FROM shard", (changes.purge,))
            db.execute("UPDATE shard SET scrubbed_cells = 0")
        carried = ((at, name, message) for name, held in round.carried.items() for at, message in held)
        # In order, so that each page is filled before the next.
        insert(db, "INSERT OR IGNORE INTO commands", sorted(carried))
        db.execute(f"DELETE FROM commands WHERE position IN {_NAMES}", _listed(changes.dropped_commands))
        _forget(db, changes)
        if changes.segments is not None:
            _write_segments(db, changes.segments)

        def write_outlines(cells: Mapping[str, tuple[Entry, int | None]]) -> None:
            with db:
                _write_outlines(db, listings, cells)

        failed = failing(changes.outlines, write_outlines)
        for row, floor in changes.rows.values():
            _write_row(db, row, floor, now_ms)
        db.execute("UPDATE shard SET watermark = ?, highest = ?", (round.watermark, round.highest))
        if changes.doubted_to is not None:
            db.execute("REPLACE INTO doubts (rowid, position) VALUES (1, ?)", (changes.doubted_to,))
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")
    # This ends the WAL on page 1, for the reason that `CellFile.end_on_first_page` gives.
    with suppress(apsw.BusyError):
        db.pragma("user_version", db.pragma("user_version"))
    return failed


def _listed(values: Iterable[str | int]) -> tuple[str]:
    return (msgspec.json.encode(list(values)).decode(),)


def _forget(db: apsw.Connection, changes: Changes) -> None:
    """Covered commands stay until the next rewrite, and must not come back when their row goes."""
    names, voided = _listed(changes.forgotten), dict(changes.voided)
    gone = db.execute(f"DELETE FROM cells WHERE name IN {_NAMES} RETURNING name, position, prefix", names)
    for name, position, prefix in list(gone):
        voided[name] = max(position, voided.get(name, 0))
        db.execute("INSERT OR IGNORE INTO garbage (path) VALUES (?)", (prefix,))
    db.execute(
        f"INSERT INTO forgotten SELECT workspace, stamp FROM listed WHERE name IN {_NAMES}"
        " ON CONFLICT DO UPDATE SET stamp = max(stamp, excluded.stamp)",
        names,
    )
    for table in ("listed", "chores", "ancestors", "runs", "trash", "queued"):
        db.execute(f"DELETE FROM {table} WHERE name IN {_NAMES}", names)
    if voided:
        db.execute(f"DELETE FROM outlines WHERE name IN {_NAMES}", _listed(voided))
        found = db.execute(f"SELECT position, name FROM commands WHERE name IN {_NAMES}", _listed(voided))
        positions = [position for position, name in found if position <= voided[name]]
        db.execute(f"DELETE FROM commands WHERE position IN {_NAMES}", _listed(positions))


def _write_segments(db: apsw.Connection, paths: list[str]) -> None:
    gone = f"FROM segments WHERE path NOT IN {_NAMES}"
    db.execute(f"INSERT OR IGNORE INTO garbage (path) SELECT path {gone}; DELETE {gone}", _listed(paths) * 2)
    insert(db, "INSERT OR IGNORE INTO segments", ((path,) for path in paths))


def _write_outlines(
    db: apsw.Connection, listings: Listings, cells: Mapping[str, tuple[Entry, int | None]]
) -> None:
    outlines = {name: entry.outline for name, (entry, _) in cells.items()}
    rows = (
        (name, outline.header.workspace, outline.header.cell_id, outline.position, due_ms, outline.pack())
        for name, ((outline, _), due_ms) in cells.items()
    )
    insert(db, "REPLACE INTO outlines", rows)
    db.execute(f"DELETE FROM chores WHERE name IN {_NAMES}", _listed(outlines))
    insert(db, "INSERT INTO chores", ((n, *chore) for n, o in outlines.items() for chore in o.chores.items()))
    db.execute(f"DELETE FROM queued WHERE name IN {_NAMES}", _listed(outlines))
    headers = ((name, outline.header) for name, outline in outlines.items() if outline.header.duty)
    insert(
        db, "INSERT INTO queued", (r for n, h in headers for r in rows_of(n, h.workspace, h.cell_id, h.duty))
    )
    listings.store({name: entry for name, (entry, _) in cells.items()})


def _write_row(db: apsw.Connection, row: ReplicaRow, floor: int, now_ms: int) -> None:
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
    db.execute("DELETE FROM outlines WHERE name = ? AND position < ?", (row.name, floor))
