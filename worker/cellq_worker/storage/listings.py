"""A shard's part of a listing. It opens no cell.

The catalog's `listed` table holds cells as of their last round. `recent`, a table in memory with the same
columns, holds those changed since, and hides their older rows. `ancestors` and `recent_ancestors` have the
cells that each fork's parent descends from, so that a fork is still found when those between are deleted.
`runs` and `recent_runs` tell which LangGraph threads may have a run.
"""

from collections.abc import Collection, Mapping

import apsw
import msgspec
from msgspec import Raw

from cellq_core import threads
from cellq_core.api.listing import ListCells, Listed, ListedPage
from cellq_core.identity import INTERNAL_PREFIX, cell_name
from cellq_worker.cell import Outline
from cellq_worker.cell.thread import runs
from cellq_worker.storage.tables import insert

_PAGE_BYTES = 2**20
_FILTERED = "workspace, created_ms, kind, caller_id, outcome, forked_from, expires_ms"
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
    "run_id": "may_have_run((SELECT runs FROM {runs} WHERE {runs}.name = {table}.name), :run_key)",
}
_RECENT = """
CREATE TEMP TABLE recent AS SELECT * FROM listed WHERE false;
CREATE UNIQUE INDEX temp.recent_names ON recent (name);
CREATE TEMP TABLE recent_ancestors (name TEXT, ancestor TEXT, PRIMARY KEY (name, ancestor)) WITHOUT ROWID;
CREATE INDEX temp.recent_descendants ON recent_ancestors (ancestor);
CREATE TEMP TABLE recent_runs (name TEXT PRIMARY KEY, runs BLOB);
"""
# Most changes are appends, which leave the indexes alone.
_STORE_RECENT = f"""
DELETE FROM listed WHERE name IN (
  SELECT name FROM recent AS new
  WHERE ({_FILTERED}) IS NOT (SELECT {_FILTERED} FROM listed WHERE name = new.name));
INSERT INTO listed SELECT * FROM recent WHERE workspace IS NOT NULL
  ON CONFLICT DO UPDATE SET cell = excluded.cell;
DELETE FROM ancestors WHERE name IN (SELECT name FROM recent) AND (name, ancestor) NOT IN recent_ancestors;
INSERT OR IGNORE INTO ancestors SELECT * FROM recent_ancestors;
DELETE FROM runs WHERE name IN (SELECT name FROM recent) AND (name, runs) NOT IN recent_runs;
INSERT OR IGNORE INTO runs SELECT * FROM recent_runs;
"""


def _columns(name: str, outline: Outline) -> "tuple[apsw.SQLiteValue, ...]":
    header, about = outline.header, outline.description
    visible = header.incarnation and not header.cell_id.startswith(INTERNAL_PREFIX)
    workspace, shown = (header.workspace, outline.shown()) if visible else (None, b"")
    parent = about.forked_from.cell_id if about.forked_from else None
    filtered = about.kind, about.caller_id, about.outcome, parent, about.expires_ms
    return name, workspace, about.created_ms, header.cell_id, *filtered, shown


def _may_have_run(*given: "apsw.SQLiteValue") -> bool:
    """Nothing is known of a cell that is no adopted thread."""
    known, run_key = given
    return not isinstance(known, bytes) or (isinstance(run_key, bytes) and runs.may_have(known, run_key))


def write_listed(db: apsw.Connection, outlines: Mapping[str, Outline]) -> None:
    """Store these cells' rows, inside the catalog's transaction, on a connection that lists nothing."""
    Listings(db).note(outlines)
    db.execute(_STORE_RECENT)


class Listings:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        db.execute(_RECENT)
        db.create_scalar_function("may_have_run", _may_have_run, 2, deterministic=True)

    def note(self, outlines: Mapping[str, Outline]) -> None:
        """Show cells as they now are, ahead of their rows."""
        self.caught_up(outlines)
        insert(self._db, "INSERT INTO recent", (_columns(*cell) for cell in outlines.items()))
        pairs = ((name, each) for name, cell in outlines.items() for each in cell.description.ancestors)
        insert(self._db, "INSERT OR IGNORE INTO recent_ancestors", pairs)
        known = ((name, cell.header.thread.runs) for name, cell in outlines.items() if cell.header.thread)
        insert(self._db, "INSERT INTO recent_runs", known)

    def caught_up(self, names: Collection[str]) -> None:
        listed = msgspec.json.encode(list(names)).decode()
        for table in ("recent", "recent_ancestors", "recent_runs") if names else ():
            self._db.execute(f"DELETE FROM {table} WHERE name IN (SELECT value FROM json_each(?))", (listed,))

    def count(self) -> int:
        return int(
            self._db.execute(
                "SELECT (SELECT count(*) FROM listed) + (SELECT count(workspace) FROM recent)"
                " - (SELECT count(*) FROM recent CROSS JOIN listed USING (name))"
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
        if wanted.run_id:
            values["run_key"] = threads.run_key(wanted.run_id)
        if "*" not in (wanted.kind, wanted.or_kind):
            conditions.append("kind IN (:kind, :or_kind)")
        if wanted.open_only:
            conditions.append("outcome = 'open'")
        if request.after:
            conditions.append("(created_ms, name) < (:after_ms, :after_name)")
            values["after_ms"], values["after_name"] = request.after
        where = " AND ".join(conditions)
        # A cell may take megabytes to show, so only the names are sorted.
        rows = self._db.execute(
            f"SELECT created_ms, name, 'listed' FROM listed WHERE {where.format(table='listed', runs='runs')}"
            " AND name NOT IN (SELECT name FROM recent)"
            " UNION ALL SELECT created_ms, name, 'recent' FROM recent"
            f" WHERE {where.format(table='recent', runs='recent_runs')}"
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
