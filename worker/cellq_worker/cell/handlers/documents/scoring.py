"""Documents by the nearness of their vectors, which are 32-bit floats, to a query's."""

from collections.abc import Iterator

import numpy as np

from cellq_core.embedding.vectors import Floats, unit
from cellq_worker.cell import costs, records
from cellq_worker.cell.handlers.documents import layout
from cellq_worker.cell.state import CellState
from cellq_worker.search import ranking, vector_cache
from cellq_worker.search.columns import column

_ABSENT = -2


def _directions(vectors: list[bytes]) -> Floats:
    """A vector with no direction scores 0."""
    with np.errstate(all="ignore"):
        rows = np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1).astype(float)
        return np.nan_to_num(unit(rows), nan=0, posinf=0, neginf=0)


def nearest_first(cell: CellState, path: bytes, query: bytes) -> Iterator[tuple[bytes, float]]:
    """The name and best score of each document under the path. Vectors of another size do not count."""
    span = records.with_prefix(layout.VECTORS + path)
    under = "FROM records WHERE key >= ? AND key < ?"
    cell.spend_on_file()
    cell.spend(costs.ROW_WRITTEN + len(query))
    record = np.dtype([("scale", "<f4"), ("values", "<f4", (len(query) // 4,))])
    found = column(cell.db, f"SELECT version {under} ORDER BY version", span)
    rows = column(cell.db, f"SELECT rowid {under} ORDER BY version, rowid", span)

    def name_at(place: int) -> bytes:
        key: bytes = cell.db.execute("SELECT key FROM records WHERE rowid = ?", (int(rows[place]),)).get
        return key.removeprefix(layout.VECTORS)

    def read(after: int) -> Iterator[tuple[int, int, bytes]]:
        for place in range(int(np.searchsorted(found, after, "right")), len(found)):
            if vectors := [
                each for each in layout.load_vectors(cell, name_at(place)) if len(each) == len(query)
            ]:
                made = np.ones(len(vectors), record)
                made["values"] = _directions(vectors)
                yield int(found[place]), int(found[place]), made.tobytes()

    # A record's version is its serial, and any write may have removed one.
    version, key = cell.header.record_version, (cell.header.incarnation, path, len(query))
    shelf = vector_cache.Shelf(cell.path, key, record, version, version, lambda: found, read)
    blocks = (
        each._replace(numbers=np.searchsorted(found, each.numbers)) for each in vector_cache.blocks(shelf)
    )
    scores = ranking.nearness(blocks, _directions([query])[0], len(found), absent=_ABSENT, least=-1)
    # Of equals, the one that was put last.
    for place in np.argsort(scores, kind="stable")[::-1]:
        if scores[place] > _ABSENT:
            yield name_at(place), min(float(scores[place]), 1)
