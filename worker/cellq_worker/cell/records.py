"""Rows of `records`. Versions are counted over the whole cell, so none comes twice."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import msgspec

from cellq_core import limits, threads
from cellq_core.api.records import Keys, Node
from cellq_core.errors import TooLarge
from cellq_worker.cell import costs, lending
from cellq_worker.cell.state import ROW_BYTES, VALUE_BYTES, CellState

# A key, its version and its value.
RecordRow = tuple[bytes, int, bytes]
# The keys from the first to just before the second. None is no end.
Span = tuple[bytes, bytes | None]

_NODE = msgspec.msgpack.Decoder(Node)


def with_prefix(prefix: bytes) -> Span:
    stem = prefix.rstrip(b"\xff")
    return prefix, stem[:-1] + bytes([stem[-1] + 1]) if stem else None


def span_of(keys: Keys) -> Span:
    if keys.key is not None:
        return keys.key, keys.key + b"\0"
    start, end = with_prefix(keys.prefix or b"")
    return max(start, keys.start or b""), min((e for e in (end, keys.end) if e is not None), default=None)


def _where(span: Span) -> tuple[str, tuple[bytes, ...]]:
    start, end = span
    return ("key >= ?", (start,)) if end is None else ("key >= ? AND key < ?", (start, end))


def get(cell: CellState, key: bytes) -> RecordRow | None:
    cell.spend(costs.ROW_READ)
    row = cell.run("SELECT key, version, value FROM records WHERE key = ?", (key,)).get
    return _read(cell, *row) if row else None


def _read(cell: CellState, key: bytes, version: int, stored: bytes | str) -> RecordRow:
    value = lending.value_of(cell, key, stored)
    cell.spend(len(value))
    return key, version, value


def version_of(cell: CellState, key: bytes) -> int:
    """0 for a key that is absent."""
    cell.spend(costs.ROW_READ)
    return int(cell.run("SELECT version FROM records WHERE key = ?", (key,)).get or 0)


def scan(
    cell: CellState, span: Span, *, descending: bool = False, values: bool = True
) -> Iterator[RecordRow]:
    where, bounds = _where(span)
    value, order = "value" if values else "x''", "DESC" if descending else "ASC"
    cell.spend(costs.ROW_READ)
    sql = f"SELECT key, version, {value} FROM records WHERE {where} ORDER BY key {order}"
    for row in cell.db.execute(sql, bounds):
        cell.spend(costs.ROW_READ)
        yield _read(cell, *row)


def first_key(cell: CellState, span: Span) -> bytes | None:
    where, bounds = _where(span)
    key: bytes | None = cell.run(f"SELECT min(key) FROM records WHERE {where}", bounds).get
    return key


def put(cell: CellState, key: bytes, value: bytes, *, erase: bool = False, version: int = 0) -> int:
    """Returns the version, by default the next. With `erase`, the value that it replaces is erased."""
    old_bytes = cell.run(f"SELECT {VALUE_BYTES} FROM records WHERE key = ?", (key,)).get
    growth = len(value) + (ROW_BYTES + len(key) if old_bytes is None else -old_bytes)
    cell.require_room(growth)
    cell.spend(costs.ROW_WRITTEN + len(value) + (old_bytes or 0))
    header = cell.header
    if not version:
        version = header.record_version = header.record_version + 1
    if old_bytes is None:
        node = node_in(value) if header.thread and key.startswith(threads.PIECE) else None
        row_id = lending.APART if node and node.data.startswith(threads.BYTES) else "NULL"
        columns = "rowid, key, version, value"
        cell.run(f"INSERT INTO records ({columns}) VALUES ({row_id}, ?, ?, ?)", (key, version, value))
    else:
        cell.run("UPDATE records SET version = ?, value = ? WHERE key = ?", (version, value, key))
        if erase:
            header.erased_position = header.position
    cell.grow(growth)
    return version


def delete(cell: CellState, span: Span, *, erase: bool = True) -> int:
    """Returns how many records there were."""
    return _delete_where(cell, *_where(span), erase=erase)


def _delete_where(cell: CellState, where: str, bounds: tuple[bytes, ...], *, erase: bool) -> int:
    sizes = f"SELECT {ROW_BYTES} + length(key) + {VALUE_BYTES} AS size FROM records WHERE {where} LIMIT ?"
    count, size_bytes = cell.run(
        f"SELECT count(*), sum(size) FROM ({sizes})", (*bounds, cell.rows_past_allowance(costs.ROW_READ))
    ).get
    cell.spend(costs.ROW_WRITTEN + count * costs.ROW_READ + (size_bytes or 0))
    if count:
        cell.run(f"DELETE FROM records WHERE {where}", bounds)
        cell.grow(-size_bytes)
        if erase:
            cell.header.erased_position = cell.header.position
    return int(count)


def delete_key(cell: CellState, key: bytes, *, erase: bool = True) -> int:
    return delete(cell, (key, key + b"\0"), erase=erase)


def node_in(value: bytes) -> Node | None:
    try:
        return _NODE.decode(value)
    except (ValueError, RecursionError):
        return None


def links_of(node: Node) -> Iterator[bytes]:
    return chain(node.links, node.named.values())


def links_in(value: bytes) -> Iterator[bytes]:
    node = node_in(value)
    return links_of(node) if node else iter(())


def collect(cell: CellState, prefix: bytes, spares: Callable[[bytes], bool] = lambda _: False) -> int:
    """Delete the records with this prefix that no other leads to, but for those whose keys it `spares`.

    Returns how many there were.
    """
    cell.spend_on_file()
    start, end = span = with_prefix(prefix)
    # The keys reached may be as many as the cell's, so they wait in a table, in the order of their finding.
    cell.run("CREATE TEMP TABLE reached (key BLOB UNIQUE)")
    roots = chain(scan(cell, (b"", start)), scan(cell, (end, None)) if end else ())
    _note_links(cell, prefix, chain((row[2] for row in roots), _reached_values(cell, 0)))
    where, bounds = _where(span)
    unreached, followed = f"{where} AND key NOT IN reached", cell.run("SELECT count(*) FROM reached").get
    spared = [
        row for row in cell.db.execute(f"SELECT key FROM records WHERE {unreached}", bounds) if spares(*row)
    ]
    cell.db.executemany("INSERT INTO reached VALUES (?)", spared)
    _note_links(cell, prefix, _reached_values(cell, followed))
    count = _delete_where(cell, unreached, bounds, erase=True)
    cell.run("DROP TABLE temp.reached")
    return count


def _note_links(cell: CellState, prefix: bytes, values: Iterable[bytes]) -> None:
    for value in values:
        cell.db.executemany(
            "INSERT OR IGNORE INTO reached SELECT key FROM records WHERE key = ?",
            ((key,) for key in links_in(value) if key.startswith(prefix)),
        )


def _reached_values(cell: CellState, number: int) -> Iterator[bytes]:
    """Those found after the first `number`, including those that are found meanwhile."""
    while row := cell.run(
        "SELECT reached.rowid, key, value FROM reached CROSS JOIN records USING (key)"
        " WHERE reached.rowid > ? ORDER BY 1 LIMIT 1",
        (number,),
    ).get:
        number, key, stored = row
        # A text that an event lends has no links.
        if not lending.is_text(stored):
            yield lending.value_of(cell, key, stored)


def reach(cell: CellState, keys: list[bytes], seen: set[bytes]) -> Iterator[RecordRow]:
    """The records at `keys` and all that they lead to, short of those `seen`. It uses up `keys`."""
    while keys:
        key = keys.pop()
        if key not in seen:
            seen.add(key)
            if row := get(cell, key):
                keys += links_in(row[2])
                yield row


def answer_each(cell: CellState, answers: Iterable[Iterator[bytes]]) -> Iterator[bytes]:
    """A read's answers, with commas between them. Queries can repeat, so their sum needs a bound."""
    left_bytes = 4 * (cell.header.size_bytes + limits.REQUEST_BYTES)
    for index, chunks in enumerate(answers):
        if index:
            yield b","
        for chunk in chunks:
            left_bytes -= len(chunk)
            if left_bytes < 0:
                raise TooLarge("The answer would be over four times the cell's size; ask for less at once.")
            yield chunk
