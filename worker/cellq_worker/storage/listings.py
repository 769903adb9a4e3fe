"""A shard's part of a listing. It opens no cell.

The catalog's `listed` table holds cells as of their last round. `recent`, a table in memory with the same
columns, holds those changed since, and hides their older rows. `ancestors` and `recent_ancestors` have the
cells that each fork's parent descends from, so that a fork is still found when those between are deleted.
"""

from collections.abc import Iterable

import apsw
import msgspec
from msgspec import Raw

from cellq_core.commands.shard import ListCells, Listed, ListedPage
from cellq_core.identity import INTERNAL_PREFIX, cell_name
from cellq_worker.cell import Summary

_PAGE_BYTES = 2**20
_VALUES = "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
# A filter's condition, by the field that sets it.
_CONDITIONS = {
    "id_prefix": "substr(id, 1, length(:id_prefix)) = :id_prefix",
    "caller_id": "caller_id = :caller_id",
    "outcome": "outcome = :outcome",
    "since_ms": "created_ms >= :since_ms",
    "until_ms": "created_ms <= :until_ms",
    "forked_from": "forked_from = :forked_from",
    "descends_from": """forked_from IS NOT NULL AND (
        forked_from IN (SELECT value FROM json_each(:descends_from)) OR name IN (
          SELECT name FROM (SELECT * FROM ancestors UNION ALL SELECT * FROM recent_ancestors)
          WHERE ancestor IN (SELECT value FROM json_each(:ancestors))))""",
}
_ANCESTORS = """
CREATE TABLE IF NOT EXISTS {0}.{1} (name TEXT, ancestor TEXT, PRIMARY KEY (name, ancestor)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS {0}.{1}_descendants ON {1} (ancestor);
"""


def _columns(name: str, workspace: str, cell_id: str, summary: Summary) -> "tuple[apsw.SQLiteValue, ...]":
    visible = summary.cell and not cell_id.startswith(INTERNAL_PREFIX)
    filtered = summary.kind, summary.caller_id, summary.outcome, summary.forked_from, summary.expires_ms
    return name, workspace if visible else None, summary.created_ms, cell_id, *filtered, summary.cell


class Listings:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        db.execute("CREATE TEMP TABLE recent AS SELECT * FROM listed WHERE false")
        db.execute("CREATE UNIQUE INDEX temp.recent_names ON recent (name)")
        db.execute(_ANCESTORS.format("main", "ancestors") + _ANCESTORS.format("temp", "recent_ancestors"))

    def _set_ancestors(self, table: str, name: str, summary: Summary) -> None:
        self._db.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
        if summary.ancestors:
            rows = [(name, ancestor) for ancestor in summary.ancestors]
            self._db.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", rows)

    def write(self, name: str, workspace: str, cell_id: str, summary: Summary) -> None:
        """Store a cell's row, inside the catalog's transaction."""
        columns = _columns(name, workspace, cell_id, summary)
        self._set_ancestors("ancestors", name, summary)
        if columns[1] is None:
            self._db.execute("DELETE FROM listed WHERE name = ?", (name,))
        else:
            self._db.execute(f"REPLACE INTO listed {_VALUES}", columns)

    def note(self, name: str, workspace: str, cell_id: str, summary: Summary) -> None:
        """Show a cell as it now is, ahead of its row."""
        self._db.execute(f"REPLACE INTO recent {_VALUES}", _columns(name, workspace, cell_id, summary))
        self._set_ancestors("recent_ancestors", name, summary)

    def caught_up(self, names: Iterable[str]) -> None:
        rows = [(name,) for name in names]
        for table in ("recent", "recent_ancestors"):
            self._db.executemany(f"DELETE FROM {table} WHERE name = ?", rows)

    def count(self) -> int:
        return int(
            self._db.execute(
                "SELECT (SELECT count(*) FROM listed WHERE name NOT IN (SELECT name FROM recent))"
                " + (SELECT count(workspace) FROM recent)"
            ).get
        )

    def page(self, workspace: str, request: ListCells, now_ms: int) -> bytes:
        wanted = request.filter
        values = {**msgspec.structs.asdict(wanted), "workspace": workspace, "now_ms": now_ms}
        conditions = ["workspace = :workspace", "(expires_ms IS NULL OR expires_ms > :now_ms)"]
        conditions += [sql for field, sql in _CONDITIONS.items() if values[field] not in (None, [])]
        if ids := wanted.descends_from:
            values["descends_from"] = msgspec.json.encode(ids).decode()
            values["ancestors"] = msgspec.json.encode([cell_name(workspace, each) for each in ids]).decode()
        if wanted.kind != "*":
            conditions.append("kind = :kind")
        if wanted.open_only:
            conditions.append("outcome = 'open'")
        if request.after:
            conditions.append("(created_ms, name) < (:after_ms, :after_name)")
            values["after_ms"], values["after_name"] = request.after
        where = " AND ".join(conditions)
        # A cell may take megabytes to show, so only the names are sorted.
        rows = self._db.execute(
            f"SELECT created_ms, name, 'listed' FROM listed WHERE {where}"
            " AND name NOT IN (SELECT name FROM recent)"
            f" UNION ALL SELECT created_ms, name, 'recent' FROM recent WHERE {where}"
            " ORDER BY 1 DESC, 2 DESC LIMIT :limit + 1",
            {**values, "limit": request.limit},
        )
        page, size = ListedPage([], has_more=False), 0
        for created_ms, name, table in rows:
            if len(page.cells) == request.limit or size > _PAGE_BYTES:
                page.has_more = True
                rows.close()
                break
            cell = self._db.execute(f"SELECT cell FROM {table} WHERE name = ?", (name,)).get
            page.cells.append(Listed(created_ms, name, Raw(cell)))
            size += len(cell)
        return msgspec.json.encode(page)
