"""Reading records: several queries, and then what their records link to, all from one state of the cell."""

from collections.abc import Iterable, Iterator
from itertools import islice

from cellq_core.api.records import ReadRecords, Record, RecordQuery
from cellq_worker.cell import costs, records
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.records import RecordRow
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import ROW_BYTES, CellState, Header

# A record, and the links that a query would follow from it.
_Hit = tuple[RecordRow, Iterable[bytes]]


def _joined_to(cell: CellState, query: RecordQuery, key: bytes) -> Iterator[RecordRow]:
    return iter(()) if query.join is None else records.scan(cell, records.with_prefix(query.join + key))


def _named_links(row: RecordRow, names: set[str]) -> dict[str, bytes]:
    node = records.node_in(row[2])
    return {name: key for name, key in node.named.items() if name in names} if node else {}


def _lineage(cell: CellState, query: RecordQuery, row: RecordRow) -> Iterator[_Hit]:
    cell.spend(costs.BYTE_EXAMINED * len(query.lineage or ()))
    sought, seen = set(query.lineage or ()), {row[0]}
    yield row, []
    while sought and (node := records.node_in(row[2])) and node.parent is not None:
        parent = records.get(cell, node.parent)
        if parent is None or parent[0] in seen:
            return
        row = parent
        seen.add(row[0])
        found = _named_links(row, sought)
        yield row, list(found.values())
        for other in _joined_to(cell, query, row[0]):
            if links := _named_links(other, sought):
                yield other, list(links.values())
        sought -= found.keys()


def _hits(cell: CellState, query: RecordQuery, row: RecordRow) -> Iterator[_Hit]:
    if query.lineage is not None:
        yield from _lineage(cell, query, row)
        return
    yield row, records.links_in(row[2]) if query.follow else []
    for other in _joined_to(cell, query, row[0]):
        yield other, records.links_in(other[2]) if query.follow else []


def _page(cell: CellState, query: RecordQuery, to_follow: dict[bytes, None]) -> Iterator[bytes]:
    needs_values = query.values or query.follow or query.lineage is not None
    rows = records.scan(cell, records.span_of(query), descending=query.descending, values=needs_values)

    def rendered() -> Iterator[bytes]:
        for row in islice(rows, query.limit):
            for (key, version, value), links in _hits(cell, query, row):
                if query.follow:
                    to_follow.update(dict.fromkeys(links))
                yield encode(Record(key, version, value if query.values else b""))

    yield from joined(b'{"records":[', rendered(), b'],"has_more":')
    yield b"true}" if next(rows, None) else b"false}"


def _scanned(header: Header, op: ReadRecords) -> int:
    """Records that come with their values fill a result, and so end a read on the loop, soon enough."""
    most = header.size_bytes // ROW_BYTES
    return sum(most for query in op.queries if not query.values and (query.key is None or query.lineage))


@reads(ReadRecords, scans=_scanned)
def read_records(cell: CellState, op: ReadRecords) -> Iterator[bytes]:
    to_follow: dict[bytes, None] = {}
    yield b'{"results":['
    yield from records.answer_each(cell, (_page(cell, query, to_follow) for query in op.queries))
    linked = records.reach(cell, list(to_follow), set(op.known))
    yield from joined(b'],"linked":[', (encode(Record(*row)) for row in linked), b"]}")
