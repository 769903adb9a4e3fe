"""Rows of `events`: adding them at the head, and finding them along the active branch."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from apsw import format_sql_value
from msgspec import Raw

from cellq_core import limits
from cellq_core.api.events import NewEvent
from cellq_core.api.shapes import Event
from cellq_worker.cell import paths, tree
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.state import ROW_BYTES, CellState, SqlRow

# What `render` takes.
COLUMNS = "sequence, id, turn_id, event_type, payload, created_at, parent_sequence"
# The same JSON as `render` gives, made by SQLite, which is twice as fast for a page. ?3 is the cell's id.
RENDERED = """CAST(concat(
    '{"sequence":', sequence, ',"id":', json_quote(id), ',"cell_id":', json_quote(?3),
    ',"turn_id":', json_quote(turn_id), ',"event_type":', json_quote(event_type), ',"payload":', payload,
    ',"created_at":', json_quote(created_at), ',"parent_sequence":', ifnull(parent_sequence, 'null'), '}'
) AS BLOB)"""
_BEFORE_PAYLOAD, _AFTER_PAYLOAD = b',"payload":', b',"created_at":'
OMITTED = b'{"omitted":true}'
INSERT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


def render(cell_id: str, row: Sequence[Any]) -> bytes:
    sequence, event_id, turn_id, event_type, payload, created_at, parent = row
    return encode(Event(sequence, event_id, cell_id, turn_id, event_type, Raw(payload), created_at, parent))


def payload_in(rendered: bytes) -> bytes:
    """Neither mark can stand in a string, where a quote is escaped."""
    return rendered[rendered.index(_BEFORE_PAYLOAD) + len(_BEFORE_PAYLOAD) : rendered.rindex(_AFTER_PAYLOAD)]


def size_of(event: NewEvent) -> int:
    names = f"{event.event_type}{event.turn_id or ''}{event.key or ''}"
    return ROW_BYTES + len(event.payload) + len(names.encode())


def add(cell: CellState, events: Sequence[NewEvent], parent: int, size_bytes: int) -> list[bytes]:
    """Append events, the first after `parent`, and return them as JSON. The caller has checked for room."""
    sequence, now = cell.header.event_sequence, cell.now
    previous = parent or None
    rows: list[SqlRow] = []
    rendered = []
    for event, event_id in zip(events, cell.new_ids(len(events)), strict=True):
        sequence += 1
        event_type, turn_id, payload = event.event_type, event.turn_id, event.payload
        rows.append((sequence, previous, event_id, event_type, turn_id, event.key, now, payload))
        data = encode(Event(sequence, event_id, cell.id, turn_id, event_type, Raw(payload), now, previous))
        rendered.append(data)
        cell.appended.append((sequence, event_type, data))
        if event_type in tree.LANDMARKS:
            tree.add_landmark(cell, event_type, sequence)
        previous = sequence
    cell.insert_later(INSERT, rows, size_bytes)
    cell.header.event_sequence = sequence
    cell.grow(size_bytes)
    return rendered


def by_sequence(cell: CellState, sequence: int, columns: str = COLUMNS) -> Any:
    return cell.run(f"SELECT {columns} FROM events WHERE sequence = ?", (sequence,)).get


def by_key(cell: CellState, key: str) -> tuple[int, int] | None:
    """The sequence of the event with this key, and the length of its payload."""
    found: tuple[int, int] | None = cell.run(
        "SELECT sequence, length(payload) FROM events WHERE key = ?", (key,)
    ).get
    return found


def echo(cell: CellState, sequence: int) -> Any:
    """An earlier event, for a write's result. A key is a few bytes, so the payloads shown need a bound."""
    size_bytes = by_sequence(cell, sequence, "length(payload)")
    if cell.echoed_bytes + size_bytes > limits.ECHO_BYTES:
        return by_sequence(cell, sequence, COLUMNS.replace("payload", f"x'{OMITTED.hex()}'"))
    cell.echoed_bytes += size_bytes
    return by_sequence(cell, sequence)


def page_end(cell: CellState, has_more: bool, with_caller: bool) -> bytes:
    """What follows a page's last event or turn."""
    caller = b',"caller_id":%b' % encode(cell.description.caller_id) if with_caller else b""
    return b'],"has_more":%b%b}' % (b"true" if has_more else b"false", caller)


def of_types(*event_types: str) -> str:
    """A condition for `scan`."""
    return f"event_type IN ({', '.join(map(format_sql_value, event_types))})"


def only_shown(where: str, shown_types: list[str] | None) -> str:
    """A condition for `scan`, narrowed to what an `EventRead` may show."""
    return where if shown_types is None else f"({where}) AND {of_types(*shown_types)}"


def scan(
    cell: CellState,
    columns: str = COLUMNS,
    *,
    first: int = 1,
    last: int = limits.INTEGER,
    where: str = "1",
    values: tuple[str | None, ...] = (),
    descending: bool = False,
    all_branches: bool = False,
) -> Iterator[Any]:
    """Rows with sequences from `first` to `last`, as they are asked for. `values` are bound from ?3 on."""
    sql, tail = _scan_sql(columns, where, descending, None if all_branches else "path"), cell.header.tail
    if all_branches or tail is None:
        return cell.db.execute(sql, (first, last, *values))
    parts = [
        (sql, (first, min(last, tail - 1), *values)),
        (_scan_sql(columns, where, descending, paths.TAIL_RUNS), (max(first, tail), last, *values)),
    ]
    return chain.from_iterable(cell.db.execute(*part) for part in (parts[::-1] if descending else parts))


@lru_cache(maxsize=256)
def _scan_sql(columns: str, where: str, descending: bool, runs: str | None) -> str:
    order = "DESC" if descending else "ASC"
    if runs is None:
        return f"""
            SELECT {columns} FROM events WHERE sequence BETWEEN ?1 AND ?2 AND {where}
            ORDER BY sequence {order}"""
    return f"""
        SELECT {columns} FROM {runs}
        CROSS JOIN events ON sequence BETWEEN max(first, ?1) AND min(last_sequence, ?2)
        WHERE first BETWEEN (SELECT max(first) FROM {runs} WHERE first <= ?1) AND ?2 AND {where}
        ORDER BY first {order}, sequence {order}"""
