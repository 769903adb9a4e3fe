"""A shard's part of a listing, and of the change feed. It opens no cell.

The catalog's `listed` table holds cells as of their last round. `recent`, a table in memory with the same
columns, holds those changed since, and hides their older rows. `ancestors` and `recent_ancestors` have the
cells that each fork's parent descends from, so that a fork is still found when those between are deleted.
`runs` and `recent_runs` tell which LangGraph threads may have a run, and `trash` and `recent_trash` have the
deleted cells.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import apsw
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cellq_core import limits, threads
from cellq_core.api import documents
from cellq_core.api.changes import Changed, ChangedPage, CursorExpired, ListChanges, Place
from cellq_core.api.listing import CellFilter, ListCells, Listed, ListedPage
from cellq_core.identity import INTERNAL_PREFIX, cell_name
from cellq_core.json.values import fields
from cellq_core.positions import ms_of, rfc3339
from cellq_worker.cell import Outline
from cellq_worker.cell.thread import runs
from cellq_worker.storage.tables import insert

_PAGE_BYTES = 2**20
_FEW_NAMES = 512
_FILTERED = "workspace, created_ms, kind, caller_id, outcome, forked_from"
_IS_THERE = "(expires_ms IS NULL OR expires_ms > :now_ms)"
# A filter's condition, by the field that sets it.
_CONDITIONS = {
    "id_prefix": "substr(id, 1, length(:id_prefix)) = :id_prefix",
    "caller_id": "caller_id = :caller_id",
    "outcome": "outcome = :outcome",
    "since_ms": "created_ms >= :since_ms",
    "until_ms": "created_ms <= :until_ms",
    "updated_since_ms": "updated_ms >= :updated_since_ms",
    "idle_for_ms": "idle_ms <= :now_ms - :idle_for_ms",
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
CREATE TEMP TABLE recent_trash AS SELECT * FROM trash WHERE false;
CREATE INDEX temp.recent_trash_names ON recent_trash (name);
"""
_RECENT_TABLES = "recent", "recent_ancestors", "recent_runs", "recent_trash"
# Most changes are appends, which leave the other indexes alone.
_STORE_RECENT = f"""
DELETE FROM listed WHERE name IN (
  SELECT name FROM recent AS new
  WHERE ({_FILTERED}) IS NOT (SELECT {_FILTERED} FROM listed WHERE name = new.name));
INSERT INTO listed SELECT * FROM recent WHERE workspace IS NOT NULL
  ON CONFLICT DO UPDATE SET (cell, updated_ms, position, stamp, expires_ms, idle_ms, ttl_ms) = (
    excluded.cell, excluded.updated_ms, excluded.position, excluded.stamp, excluded.expires_ms,
    excluded.idle_ms, excluded.ttl_ms);
DELETE FROM ancestors WHERE name IN (SELECT name FROM recent) AND (name, ancestor) NOT IN recent_ancestors;
INSERT OR IGNORE INTO ancestors SELECT * FROM recent_ancestors;
DELETE FROM runs WHERE name IN (SELECT name FROM recent) AND (name, runs) NOT IN recent_runs;
INSERT OR IGNORE INTO runs SELECT * FROM recent_runs;
DELETE FROM trash WHERE name IN (SELECT name FROM recent);
INSERT INTO trash SELECT * FROM recent_trash;
"""
# A cell that has expired is in the trash before any command has moved it there.
_TRASH = """
WITH expired AS (
  SELECT listed.* FROM chores CROSS JOIN listed USING (name)
  WHERE chore = 'expire' AND due_ms <= :now_ms AND name NOT IN (SELECT name FROM recent)
  UNION ALL SELECT * FROM recent),
found AS (
  SELECT * FROM trash WHERE name NOT IN (SELECT name FROM recent) UNION ALL SELECT * FROM recent_trash
  UNION ALL SELECT name, workspace, id, caller_id, expires_ms, cell, 'idle', ttl_ms, kind, forked_from,
    (SELECT json_group_array(ancestor) FROM (
      SELECT ancestor FROM ancestors WHERE name = expired.name
      UNION SELECT ancestor FROM recent_ancestors WHERE name = expired.name)),
    true
  FROM expired WHERE expires_ms BETWEEN 1 AND :now_ms)
SELECT deleted_ms, name, cell, iif(cause != 'caller' AND ttl_ms <= :now_ms, 'ttl', cause) FROM found
WHERE workspace = :workspace AND deleted_ms > :now_ms - :trash_ms
  AND (deleted_ms, name) < (:after_ms, :after_name)
  AND (:id_prefix IS NULL OR substr(id, 1, length(:id_prefix)) = :id_prefix)
  AND (:caller_id IS NULL OR caller_id = :caller_id)
  AND :kind IN ('*', kind)
  AND (NOT :is_latest OR is_latest)
  AND (:descends_from IS NULL OR forked_from IN (SELECT value FROM json_each(:descends_from)) OR EXISTS (
    SELECT 1 FROM json_each(found.ancestors) WHERE value IN (SELECT value FROM json_each(:ancestors))))
ORDER BY 1 DESC, 2 DESC LIMIT :limit + 1"""


class Entry(NamedTuple):
    outline: Outline
    stamp: int


def changed_at(outline: Outline) -> int:
    """The position of the cell's last change. A command that a deleted cell refuses is none."""
    header = outline.header
    return header.position if header.incarnation else header.deleted_position or header.erased_position


def _columns(name: str, entry: Entry) -> "tuple[apsw.SQLiteValue, ...]":
    outline, header, about = entry.outline, entry.outline.header, entry.outline.description
    position = changed_at(outline)
    workspace = header.workspace if position and not header.cell_id.startswith(INTERNAL_PREFIX) else None
    if workspace and header.incarnation:
        cell = outline.cell(0)
        shown, expires_ms, updated_ms = outline.shown(), cell.expires_ms, header.updated_ms
        idle_ms = cell.idle_since_ms if cell.follows_default else None
    else:
        shown, expires_ms, updated_ms, idle_ms = b"", 0, ms_of(position), None
    parent = about.forked_from.cell_id if about.forked_from else None
    filtered = about.kind, about.caller_id, about.outcome, parent, expires_ms
    return (
        name,
        workspace,
        about.created_ms,
        header.cell_id,
        *filtered,
        shown,
        updated_ms,
        position,
        entry.stamp,
        idle_ms,
        about.expires_ms,
    )


def _trash_rows(name: str, outline: Outline) -> "Iterator[tuple[apsw.SQLiteValue, ...]]":
    header = outline.header
    for each, shown in outline.trashed():
        about = each.description
        parent = about.forked_from.cell_id if about.forked_from else None
        is_latest = not header.incarnation and each is outline.description.trash[-1]
        yield (
            *(name, header.workspace, header.cell_id, about.caller_id, each.deleted_ms, shown),
            *(each.known_cause, about.expires_ms, about.kind, parent),
            *(msgspec.json.encode(about.ancestors).decode(), is_latest),
        )


def _filter(workspace: str, wanted: CellFilter, now_ms: int) -> tuple[str, dict[str, Any]]:
    """The condition for a cell that exists and fits, and its values."""
    values = {**msgspec.structs.asdict(wanted), "workspace": workspace, "now_ms": now_ms}
    conditions = [_IS_THERE, *(sql for field, sql in _CONDITIONS.items() if values[field] not in (None, []))]
    if ids := wanted.descends_from:
        values["descends_from"] = msgspec.json.encode(ids).decode()
        values["ancestors"] = msgspec.json.encode([cell_name(workspace, each) for each in ids]).decode()
    if wanted.run_id:
        values["run_key"] = threads.run_key(wanted.run_id)
    if (wanted.kind, wanted.or_kind) == (documents.KIND, None):
        # Spelt out, it has an index.
        conditions.append(f"kind = '{documents.KIND}'")
    elif "*" not in (wanted.kind, wanted.or_kind):
        conditions.append("kind IN (:kind, :or_kind)")
    if wanted.idle_for_ms is not None:
        # Likewise. Only an import from the future is missed, until its time has come.
        conditions.append("updated_ms <= :now_ms - :idle_for_ms")
    if wanted.open_only:
        conditions.append("outcome = 'open'")
    return " AND ".join(conditions), values


def _both(where: str) -> tuple[str, str]:
    """Where to select the workspace's cells that fit from: those of the last round, and those since."""
    where = f"workspace = :workspace AND {where}"
    return (
        f"FROM listed WHERE {where.format(table='listed', runs='runs')}"
        " AND name NOT IN (SELECT name FROM recent)",
        f"FROM recent WHERE {where.format(table='recent', runs='recent_runs')}",
    )


def _may_have_run(*given: "apsw.SQLiteValue") -> bool:
    """Nothing is known of a cell that is no adopted thread."""
    known, run_key = given
    return not isinstance(known, bytes) or (isinstance(run_key, bytes) and runs.may_have(known, run_key))


class Listings:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        db.execute(_RECENT)
        db.create_scalar_function("may_have_run", _may_have_run, 2, deterministic=True)
        self._among: Collection[str] = ()
        db.create_scalar_function("is_among", lambda *given: given[0] in self._among, 1)

    def note(self, entries: Mapping[str, Entry]) -> None:
        """Show cells as they now are, ahead of their rows."""
        self.caught_up(entries)
        insert(self._db, "INSERT INTO recent", (_columns(*cell) for cell in entries.items()))
        outlines = {name: entry.outline for name, entry in entries.items()}
        pairs = ((name, each) for name, cell in outlines.items() for each in cell.description.ancestors)
        insert(self._db, "INSERT OR IGNORE INTO recent_ancestors", pairs)
        known = ((name, cell.header.thread.runs) for name, cell in outlines.items() if cell.header.thread)
        insert(self._db, "INSERT INTO recent_runs", known)
        trashed = (
            row for cell in outlines.items() if cell[1].description.trash for row in _trash_rows(*cell)
        )
        insert(self._db, "INSERT INTO recent_trash", trashed)

    def store(self, entries: Mapping[str, Entry]) -> None:
        """Write these cells' rows, inside the catalog's transaction, on a connection that lists nothing."""
        self.note(entries)
        self._db.execute(_STORE_RECENT)
        self._db.execute("".join(f"DELETE FROM {table};" for table in _RECENT_TABLES))

    def caught_up(self, names: Collection[str]) -> None:
        listed = msgspec.json.encode(list(names)).decode()
        for table in _RECENT_TABLES if names else ():
            self._db.execute(f"DELETE FROM {table} WHERE name IN (SELECT value FROM json_each(?))", (listed,))

    def stamped(self, name: str) -> tuple[int, int]:
        """The position and the stamp in the cell's row, or zeros."""
        return self._db.execute("SELECT position, stamp FROM listed WHERE name = ?", (name,)).get or (0, 0)

    def count(self) -> int:
        return int(
            self._db.execute(
                "SELECT (SELECT count(*) FROM listed) - (SELECT count(*) FROM listed WHERE expires_ms = 0)"
                " + (SELECT count(*) FROM recent WHERE expires_ms IS NOT 0)"
                " - (SELECT count(*) FROM recent CROSS JOIN listed USING (name)"
                "    WHERE listed.expires_ms IS NOT 0)"
            ).get
        )

    def _rows(self, columns: str, where: str, order: str, values: dict[str, Any]) -> tuple[list[Any], bool]:
        """A page of rows that end with their cell, or None if that is gone; and whether there are more."""
        older, newer = _both(where)
        # A cell may take megabytes to show, so only the names are sorted.
        found = self._db.execute(
            f"SELECT {columns}, name, 'listed' {older} UNION ALL SELECT {columns}, name, 'recent' {newer}"
            f" ORDER BY {order} LIMIT :limit + 1",
            values,
        )
        rows: list[Any] = []
        size_bytes = 0
        with closing(found):
            for *row, name, table in found:
                if len(rows) == values["limit"] or size_bytes > _PAGE_BYTES:
                    return rows, True
                asked = {"name": name, "now_ms": values["now_ms"]}
                cell = self._db.execute(
                    f"SELECT cell FROM {table} WHERE name = :name AND {_IS_THERE}", asked
                ).get
                rows.append((*row, name, cell))
                size_bytes += len(cell or b"")
        return rows, False

    def _latest(
        self, workspace: str, request: ListCells, now_ms: int, also: str = "1", **more: str
    ) -> tuple[list[Any], bool]:
        """Each row is a time, an id, a name and a cell."""
        (where, values), time = _filter(workspace, request.filter, now_ms), f"{request.order}_ms"
        if request.after:
            where += f" AND ({time}, name) < (:after_ms, :after_name)"
            values["after_ms"], values["after_name"] = request.after
        values |= {"limit": request.limit, **more}
        return self._rows(f"{time}, id", f"{also} AND {where}", "1 DESC, 3 DESC", values)

    def page(self, workspace: str, request: ListCells, now_ms: int) -> bytes:
        rows, has_more = self._latest(workspace, request, now_ms)
        cells = [Listed(ms, name, Raw(cell)) for ms, _, name, cell in rows]
        return msgspec.json.encode(ListedPage(cells, has_more))

    def trash_page(self, workspace: str, request: ListCells, now_ms: int, trash_ms: int) -> bytes:
        _, values = _filter(workspace, request.filter, now_ms)
        values["after_ms"], values["after_name"] = request.after or (limits.INTEGER, "")
        if not request.filter.descends_from:
            values["descends_from"] = values["ancestors"] = None
        page, room_bytes = ListedPage([], False), _PAGE_BYTES
        with closing(
            self._db.execute(_TRASH, values | {"trash_ms": trash_ms, "limit": request.limit})
        ) as rows:
            for ms, name, cell, cause in rows:
                if len(page.cells) == request.limit or room_bytes < 0:
                    page.has_more = True
                    break
                until = rfc3339(min(ms + trash_ms, limits.LAST_MS))
                added = fields(deleted_at=rfc3339(ms), undelete_until=until, cause=cause)
                page.cells.append(Listed(ms, name, Raw(b"%b,%b" % (cell[:-1], added[1:]))))
                room_bytes -= len(cell)
        return msgspec.json.encode(page)

    def expired(self, now_ms: int) -> list[str]:
        """The names of the cells whose time is up, and that no command has moved to the trash yet."""
        found = self._db.execute(
            "SELECT name FROM chores WHERE chore = 'expire' AND due_ms <= ?1"
            " AND name NOT IN (SELECT name FROM recent)"
            " UNION ALL SELECT name FROM recent WHERE expires_ms BETWEEN 1 AND ?1",
            (now_ms,),
        )
        return [name for (name,) in found]

    def with_trash(self) -> set[str]:
        older = "SELECT name FROM trash WHERE name NOT IN (SELECT name FROM recent)"
        return {name for (name,) in self._db.execute(f"{older} UNION SELECT name FROM recent_trash")}

    def count_of(self, workspace: str, wanted: CellFilter, now_ms: int) -> int:
        where, values = _filter(workspace, wanted, now_ms)
        older, newer = _both(where)
        return int(
            self._db.execute(f"SELECT (SELECT count(*) {older}) + (SELECT count(*) {newer})", values).get
        )

    def among(
        self, workspace: str, request: ListCells, names: Collection[str], now_ms: int
    ) -> tuple[list[tuple[int, str, str]], bool]:
        """A page of these cells: each one's time, name and id. Many are sooner found by a scan."""
        is_few = len(names) <= _FEW_NAMES
        self._among = () if is_few else names
        also = "name IN (SELECT value FROM json_each(:names))" if is_few else "is_among(name)"
        few = msgspec.json.encode(list(names) if is_few else []).decode()
        rows, has_more = self._latest(workspace, request, now_ms, also, names=few)
        self._among = ()
        return [(ms, name, cell_id) for ms, cell_id, name, _ in rows], has_more

    def lengths(self, digit: str) -> list[tuple[str, int, int]]:
        """The name, position and last sequence of each cell that has events, and a name that starts so."""
        columns = "name, position, CAST(cell AS TEXT) ->> 'event_sequence' AS last"
        where = "name BETWEEN ?1 AND ?1 || 'g' AND expires_ms IS NOT 0 AND workspace IS NOT NULL AND last"
        return list(
            self._db.execute(
                f"SELECT {columns} FROM listed WHERE {where} AND name NOT IN (SELECT name FROM recent)"
                f" UNION ALL SELECT {columns} FROM recent WHERE {where}",
                (digit,),
            )
        )

    def changes(self, workspace: str, request: ListChanges, start: Place, end: int, now_ms: int) -> bytes:
        """`end` is the last stamp. A deleted cell has only its id left to be filtered by."""
        fits, values = _filter(workspace, request.filter, now_ms)
        is_gone = f"NOT {_IS_THERE} AND stamp > :began AND (:id_prefix IS NULL OR {_CONDITIONS['id_prefix']})"
        values |= {"limit": request.limit, "began": start.began, "after": start.after}
        # The plus keeps SQLite to the index of stamps.
        where = f"stamp > :after AND +(({fits}) OR ({is_gone}))"
        rows, has_more = self._rows("stamp, updated_ms, id", where, "1", values)
        # After the rows, since a round may forget some meanwhile.
        forgotten = self._db.execute("SELECT stamp FROM forgotten WHERE workspace = ?", (workspace,)).get
        if (forgotten or 0) > max(start.began, start.after):
            raise CursorExpired("Deletions since the cursor have been forgotten; start again without one.")
        changes = [
            Changed(
                stamp,
                ms,
                Raw(fields(cell_id=cell_id, deleted=b"false" if cell else b"true", cell=cell or b"null")),
            )
            for stamp, ms, cell_id, _, cell in rows
        ]
        return msgspec.json.encode(
            ChangedPage(changes, replace(start, after=rows[-1][0] if has_more else end))
        )
