"""Finding documents. Only the page asked for leaves the cell, and a long search runs beside the loop.

Ranking is exact: it scores every vector under the namespace, and then tries the filter from the best down.
"""

import heapq
from collections.abc import Iterator
from itertools import groupby, islice, starmap

from msgspec import Raw

from cellq_core.api.documents import (
    Document,
    DocumentQuery,
    GetDocument,
    ListNamespaces,
    ReadDocuments,
    SearchDocuments,
)
from cellq_core.json import jsontext
from cellq_core.positions import rfc3339
from cellq_worker.cell import costs, records
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.handlers.documents import filters, layout
from cellq_worker.cell.handlers.documents.layout import NAMESPACE, Stored
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import ROW_BYTES, CellState, Header

# A document's name, and its score if it has one.
_Ranked = tuple[bytes, float | None]


def _render(name: bytes, stored: Stored, score: float | None = None) -> bytes:
    path, key = layout.split_name(name)
    times = rfc3339(stored.created_ms), rfc3339(stored.updated_ms)
    return encode(Document(layout.labels_of(path), key, Raw(stored.value), *times, stored.ttl_ms, score))


def _newest_first(cell: CellState, path: bytes) -> Iterator[_Ranked]:
    namespaces = records.scan(cell, records.with_prefix(NAMESPACE + path))
    each = [layout.newest_first(cell, key.removeprefix(NAMESPACE)) for key, _, _ in namespaces]
    return ((name, None) for _, name in heapq.merge(*each, reverse=True))


def _nearest_first(cell: CellState, path: bytes, vector: bytes) -> Iterator[_Ranked]:
    """Those that have no vector come last."""
    from cellq_worker.cell.handlers.documents import scoring

    scored = set()
    for name, score in scoring.nearest_first(cell, path, vector):
        scored.add(name)
        yield name, score
    yield from (each for each in _newest_first(cell, path) if each[0] not in scored)


def _passing(cell: CellState, query: SearchDocuments) -> Iterator[tuple[bytes, Stored, float | None]]:
    cell.spend(cost := costs.of_json(query.filter))
    wanted, path = jsontext.loads(query.filter), layout.path_of(query.namespace)
    ranked = _newest_first(cell, path) if query.vector is None else _nearest_first(cell, path, query.vector)
    for name, score in ranked:
        cell.spend(cost)
        if (stored := layout.live(cell, name)) and (
            not wanted or filters.passes(jsontext.loads(stored.value), wanted)
        ):
            yield name, stored, score


def _search(cell: CellState, query: SearchDocuments) -> Iterator[bytes]:
    return starmap(_render, islice(_passing(cell, query), query.offset, query.offset + query.limit))


def _starts_like(labels: list[bytes], pattern: list[bytes]) -> bool:
    return len(labels) >= len(pattern) and all(
        wanted in (b"*", label) for label, wanted in zip(labels, pattern, strict=False)
    )


def _namespaces(cell: CellState, query: ListNamespaces) -> Iterator[list[bytes]]:
    cell.spend(costs.ROW_READ * len(query.prefixes))
    stem = max((layout.path_of(each).partition(b"*")[0] for each in query.prefixes), key=len, default=b"")
    for key, _, _ in records.scan(cell, records.with_prefix(NAMESPACE + stem)):
        path = key.removeprefix(NAMESPACE)
        labels = layout.labels_of(path)
        cell.spend((costs.ROW_READ + len(path)) * (len(query.prefixes) + len(query.suffixes)))
        if (
            all(_starts_like(labels, pattern) for pattern in query.prefixes)
            and all(_starts_like(labels[::-1], pattern[::-1]) for pattern in query.suffixes)
            and any(layout.live(cell, row[2]) for row in records.scan(cell, layout.in_namespace(path)))
        ):
            yield labels[: query.depth]


def _answer(cell: CellState, query: DocumentQuery) -> Iterator[bytes]:
    if isinstance(query, ListNamespaces):
        distinct = (labels for labels, _ in groupby(_namespaces(cell, query)))
        page = islice(distinct, query.offset, query.offset + query.limit)
        return joined(b'{"namespaces":[', map(encode, page), b"]}")
    if isinstance(query, SearchDocuments):
        return joined(b'{"documents":[', _search(cell, query), b"]}")
    name = layout.name_of(query.namespace, query.key)
    stored = layout.live(cell, name)
    return joined(b'{"documents":[', [_render(name, stored)] if stored else [], b"]}")


def _scanned(header: Header, op: ReadDocuments) -> int:
    return sum(header.size_bytes // ROW_BYTES for query in op.queries if not isinstance(query, GetDocument))


@reads(ReadDocuments, scans=_scanned)
def read_documents(cell: CellState, op: ReadDocuments) -> Iterator[bytes]:
    yield b'{"results":['
    yield from records.answer_each(cell, (_answer(cell, query) for query in op.queries))
    yield b"]}"
