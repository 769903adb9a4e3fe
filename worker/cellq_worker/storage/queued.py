"""A shard's part of every queue: a row for each cell and queue, in memory. It opens no cell.

The catalog's `queued` table has the same rows as of the last round, and is what a new owner starts from.
"""

from collections.abc import Iterator
from pathlib import Path

import apsw
import msgspec

from cellq_core.api.queues import MOST_FAILED_CELLS, MOST_QUEUES, Counted
from cellq_worker.cell.duty import Duty
from cellq_worker.storage.tables import insert

_LOAD = """
ATTACH ? AS catalog;
CREATE TABLE main.queued AS SELECT * FROM catalog.queued;
DETACH catalog;
CREATE INDEX by_cell ON queued (name);
CREATE INDEX by_time ON queued (workspace, queue, due_ms);
CREATE INDEX by_claim ON queued (claim) WHERE claim IS NOT NULL;
"""
_STATE = """CASE WHEN running_until_ms > :now_ms THEN 'running' WHEN ready_ms <= :now_ms THEN 'due'
    WHEN has_failed THEN 'failed' ELSE 'scheduled' END"""
_COUNTS = ", ".join(f"sum(state = '{state}')" for state in ("due", "scheduled", "running", "failed"))


def rows_of(
    name: str, workspace: str, cell_id: str, duty: Duty | None
) -> "Iterator[tuple[apsw.SQLiteValue, ...]]":
    return ((name, workspace, cell_id, *each) for each in (duty.queued() if duty else ()))


class QueuedCells:
    def __init__(self, catalog: Path) -> None:
        self._db = apsw.Connection(":memory:")
        self._db.execute(_LOAD, (str(catalog),)).fetchall()

    def put(self, name: str, workspace: str, cell_id: str, duty: Duty | None) -> None:
        self._db.execute("DELETE FROM queued WHERE name = ?", (name,))
        insert(self._db, "INSERT INTO queued", rows_of(name, workspace, cell_id, duty))

    def due(self, workspace: str, queue: str, now_ms: int) -> Iterator[tuple[int, str, str]]:
        """The time, name and id of each cell that can be taken, from the one that has waited longest."""
        return self._db.execute(
            "SELECT due_ms, name, id FROM queued"
            " WHERE workspace = ? AND queue = ? AND due_ms <= ? ORDER BY 1",
            (workspace, queue, now_ms),
        )

    def next_ms(self, workspace: str, queue: str, now_ms: int) -> int | None:
        sql = "SELECT min(due_ms) FROM queued WHERE workspace = ? AND queue = ? AND due_ms > ?"
        due_ms: int | None = self._db.execute(sql, (workspace, queue, now_ms)).get
        return due_ms

    def claimed(self, workspace: str, queue: str, claims: list[str], now_ms: int) -> dict[str, str]:
        found = self._db.execute(
            "SELECT claim, queued.id FROM json_each(?) CROSS JOIN queued INDEXED BY by_claim ON claim = value"
            " WHERE workspace = ? AND queue = ? AND running_until_ms > ?",
            (msgspec.json.encode(claims).decode(), workspace, queue, now_ms),
        )
        return dict(found)

    def count(
        self,
        now_ms: int,
        expired: list[str],
        workspace: str | None = None,
        queue: str | None = None,
        after: str = "",
    ) -> list[Counted]:
        """Of one queue, of a workspace's after a name, or of all. The `expired` cells do not count."""
        values = {"now_ms": now_ms, "workspace": workspace, "queue": queue, "after": after}
        values["expired"] = msgspec.json.encode(expired).decode()
        where = (
            f"workspace = :workspace AND queue {'= :queue' if queue else '> :after'}" if workspace else "1"
        )
        where += " AND name NOT IN (SELECT value FROM json_each(:expired))"
        rows = f"(SELECT *, {_STATE} AS state FROM queued WHERE {where})"
        found = self._db.execute(
            f"SELECT workspace, queue, {_COUNTS}, max(iif(state = 'due', :now_ms - ready_ms, 0)) / 1000.0"
            f" FROM {rows} GROUP BY 1, 2 ORDER BY 1, 2 LIMIT {MOST_QUEUES + 1}",
            values,
        )
        counts = [Counted(*row, workspace=owner) for owner, *row in found]
        for each in counts if queue else ():
            failed = f"SELECT id FROM {rows} WHERE state = 'failed' ORDER BY id LIMIT {MOST_FAILED_CELLS}"
            each.failed_cells = [cell_id for (cell_id,) in self._db.execute(failed, values)]
        return counts
