"""An open cell: commands go in, in log order, and results come out.

Many commands share one transaction, which also stores the position of the last. A file that is closed
without a commit has therefore simply not seen them, and is given them again. After any exception from
`apply` other than `apsw.BusyError` and `Costly`, memory and file may disagree: close the cell, open it and
replay.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path

import apsw

from cellq_core.api.base import Read, Write
from cellq_core.api.seeds import SeededWrite
from cellq_core.errors import Refused, Unavailable
from cellq_core.positions import ms_of
from cellq_worker.cell import costs, receipts, registry, schema
from cellq_worker.cell.handlers import deletion
from cellq_worker.cell.handling import Applied, handle, result
from cellq_worker.cell.keys import UsedKeys
from cellq_worker.cell.outline import Outline, chores_of
from cellq_worker.cell.registry import Result
from cellq_worker.cell.state import DESCRIPTION_PART, HEADER_PART, CellState, write_part

# A few free pages are kept for the next writes; more go back to the file system, a bounded number a commit.
_SPARE_PAGES = 32
_RELEASE_PAGES = 4096
# Releasing a page searches the free ones. A quick commit leaves a long list of them to the next scrub.
_QUICK_RELEASE_PAGES = 256
_QUICK_SCAN_ENTRIES = 2000


class CellFile:
    """One thread at a time may use it. A missing file becomes an empty cell at position 0."""

    def __init__(
        self, path: Path, workspace: str, cell_id: str, shared: bool = True, known: Outline | None = None
    ) -> None:
        """Only a `shared` file may be opened by others meanwhile. A `known` outline saves reading keys."""
        registry.discover()
        self.path = path
        self._db = schema.open_writer(path, shared)
        try:
            self._cell = CellState(self._db, path, workspace, cell_id)
        except BaseException:
            self._db.close()
            raise
        self._stored_description = self._cell.description
        self._uncommitted = 0
        self._keys = known.keys if known and known.position >= self.position else None

    def reload(self) -> None:
        """Take in what another process has committed. Nothing here is uncommitted."""
        self._cell = CellState(self._db, self.path, self._cell.header.workspace, self._cell.id)
        self._stored_description, self._keys = self._cell.description, None

    @property
    def position(self) -> int:
        """The last position applied, committed or not."""
        return self._cell.header.position

    @property
    def dirty(self) -> bool:
        return self._uncommitted > 0

    def needs_seed(self, position: int, key: str, op: SeededWrite) -> bool:
        ms = ms_of(position)
        return (
            position > self.position and ms <= op.seed.expires_ms and not receipts.find(self._cell, key, ms)
        )

    def apply(
        self, position: int, key: str, digest: bytes, op: Write, seed: Path | None = None, quick: bool = False
    ) -> Applied:
        """Apply a command once. One with a seed is also committed. A `quick` try may raise `Costly`."""
        cell = self._cell
        cell.allowance = costs.ALLOWANCE if quick else math.inf
        before = cell.header.position, self._uncommitted
        try:
            return self._apply(position, key, digest, op, seed)
        except costs.Costly:
            cell.header.position, self._uncommitted = before
            if not self._uncommitted and self._db.in_transaction:
                cell.run("ROLLBACK")
            raise

    def _apply(self, position: int, key: str, digest: bytes, op: Write, seed: Path | None) -> Applied:
        cell = self._cell
        is_new = position > cell.header.position
        if is_new:
            if not self._uncommitted:
                cell.run("BEGIN IMMEDIATE")
            self._uncommitted += 1
            cell.begin_command(position, seed)
            if cell.expired:
                # This could not be undone if the command then turned out costly.
                cell.spend(costs.ALLOWANCE + 1)
                deletion.throw_away(cell, cell.expires_ms or 0, "idle")
        if receipt := receipts.find(cell, key, ms_of(position)):
            applied = self._repeat(receipt, digest, op)
        elif is_new:
            applied = handle(cell, key, digest, op)
            self._keys = self._keys and self._keys.add(key)
        else:
            applied = result(cell, b"", Unavailable.code)
        if seed is not None:
            self.commit()
            for name in set(self._db.db_names()) - {"main", "temp"}:
                cell.run("DETACH ?", (name,))
        return applied

    def _repeat(self, receipt: receipts.Receipt, digest: bytes, op: Write) -> Applied:
        self._cell.ms = ms_of(self.position)
        try:
            return result(self._cell, receipts.repeat(self._cell, receipt, digest, op))
        except Refused as refusal:
            return result(self._cell, str(refusal).encode(), refusal.code)

    def read(self, op: Read, now_ms: int, quick: bool = False) -> Result:
        """Sees what is uncommitted. Finish or drop an iterator before the next call.

        A `quick` try may raise `Costly`, and so may its iterator.
        """
        self._cell.allowance = costs.ALLOWANCE if quick else math.inf
        return registry.read(self._cell, op, now_ms)

    def is_slow(self, op: Read) -> bool:
        """Whether the read belongs on a view, because it may take long even if its result is small."""
        scans = registry.READERS[type(op)].scans
        return op.slow or (scans is not None and scans(self._cell.header, op) > _QUICK_SCAN_ENTRIES)

    def commit(self, quick: bool = False) -> None:
        if not self._uncommitted:
            return
        cell = self._cell
        write_part(self._db, HEADER_PART, cell.header)
        if cell.description is not self._stored_description:
            write_part(self._db, DESCRIPTION_PART, cell.description)
        receipts.sweep(cell, self._uncommitted)
        if (
            _SPARE_PAGES
            < cell.run("PRAGMA main.freelist_count").get
            < (_RELEASE_PAGES if quick else math.inf)
        ):
            pages = _QUICK_RELEASE_PAGES if quick else _RELEASE_PAGES
            cell.run(f"PRAGMA main.incremental_vacuum({pages})").fetchall()
        cell.run("COMMIT")
        self._stored_description = cell.description
        self._uncommitted = 0

    def amend(self, change: Callable[[CellState], object], ms: int) -> None:
        """Change and commit a copy of a cell that no log leads to."""
        if not self._uncommitted:
            self._cell.run("BEGIN IMMEDIATE")
        self._uncommitted += 1
        self._cell.ms, self._cell.allowance = ms, math.inf
        change(self._cell)
        self.commit()

    def end_on_first_page(self) -> None:
        """Make page 1 the WAL's last frame. The cell is committed.

        Every second, Litestream decodes its last upload as far as the page of that frame.
        """
        with suppress(apsw.BusyError):
            self._db.pragma("user_version", self._db.pragma("user_version"))

    def checkpoint(self) -> None:
        """Move the WAL into the file, as far as readers allow. Never while Litestream has the file."""
        with suppress(apsw.BusyError):
            self._db.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)

    def outline(self) -> Outline:
        cell = self._cell
        self._keys = self._keys or UsedKeys.read(cell)
        return Outline(copy(cell.header), cell.description, self._keys, chores_of(cell, {}))

    def vacuum_into(self, path: Path) -> None:
        """Write a copy of the committed cell that has live rows only, and so no erased byte."""
        self._db.execute("VACUUM INTO ?", (schema.uri(path, "mode=rwc"),))

    def close(self) -> None:
        """Drops what is uncommitted, and never checkpoints."""
        self._db.close(force=True)
        self._uncommitted = 0
