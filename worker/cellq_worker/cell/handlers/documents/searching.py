"""Finding documents. Only the page asked for leaves the cell, and a long search runs beside the loop.

Ranking is exact: it scores every vector under the namespace, a batch at a time, and keeps only the best.
"""

import heapq
from collections.abc import Iterator
from itertools import groupby, islice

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

_SCORE_AT_ONCE = 256
_SCORE_BYTES = 2**20

# A document's name, and its score if it has one.
_Ranked = tuple[bytes, float | None]


def _render(name: bytes, stored: Stored, score: float | None = None) -> bytes:
    path, key = layout.split_name(name)
    times = rfc3339(stored.created_ms), rfc3339(stored.updated_ms)
    return encode(Document(layout.labels_of(path), key, Raw(stored.value), *times, stored.ttl_ms, score))


def _passing(cell: CellState, query: SearchDocuments) -> Iterator[bytes]:
    """The names of the documents that pass, from the one that was put last."""
    cell.spend(cost := costs.of_json(query.filter))
    wanted = jsontext.loads(query.filter)
    namespaces = records.scan(cell, records.with_prefix(NAMESPACE + layout.path_of(query.namespace)))
    each = [layout.newest_first(cell, key.removeprefix(NAMESPACE)) for key, _, _ in namespaces]
    for _, name in heapq.merge(*each, reverse=True):
        cell.spend(cost)
        if (stored := layout.live(cell, name)) and (
            not wanted or filters.passes(jsontext.loads(stored.value), wanted)
        ):
            yield name


def _scored(cell: CellState, names: Iterator[bytes], query: bytes) -> Iterator[_Ranked]:
    """A document scores as its best vector. Vectors of another size were made by another model."""
    from cellq_worker.search.cosines import cosines

    while batch := _with_vectors(cell, names, len(query)):
        found = [vector for _, vectors in batch for vector in vectors]
        step = max(_SCORE_BYTES // len(query), 1)
        scores = (s for at in range(0, len(found), step) for s in cosines(found[at : at + step], query))
        for name, vectors in batch:
            yield name, max(islice(scores, len(vectors)), default=None)


def _with_vectors(
    cell: CellState, names: Iterator[bytes], size_bytes: int
) -> list[tuple[bytes, list[bytes]]]:
    """The next few documents, each with its vectors of this size."""
    batch, room_bytes = [], _SCORE_BYTES
    for name in islice(names, _SCORE_AT_ONCE):
        vectors = [vector for vector in layout.load_vectors(cell, name) if len(vector) == size_bytes]
        batch.append((name, vectors))
        if (room_bytes := room_bytes - size_bytes * len(vectors)) < 0:
            break
    return batch


def _search(cell: CellState, query: SearchDocuments) -> Iterator[bytes]:
    names, stop = _passing(cell, query), query.offset + query.limit
    ranked: Iterator[_Ranked] | list[_Ranked]
    if query.vector is None:
        ranked = ((name, None) for name in names)
    else:
        scored = _scored(cell, names, query.vector)
        ranked = heapq.nlargest(stop, scored, key=lambda each: -2 if each[1] is None else each[1])
    for name, score in islice(ranked, query.offset, stop):
        if stored := layout.load(cell, name):
            yield _render(name, stored, score)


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
