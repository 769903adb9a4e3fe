"""The vectors of recently searched branches, kept in memory so that a search need not read them all.

Rows of `vectors` never change, their serials rise, and a worker never uses a file's path twice. So an entry
is right for any snapshot of its file that has removed as many rows; it lacks only higher serials. After
removals it is first cut down to the serials that are left. Erasing replaces the file, and an entry whose file
is gone is dropped, so a deleted memory's vector does not stay in memory either.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellq_core.api.memory.commands import Embedding
from cellq_core.embedding import vectors
from cellq_worker.search.columns import Counters, Numbers, Source, column

# For the whole process. What does not fit is read from its file at each search.
CACHE_BYTES = 256 * 2**20
_BLOCK_BYTES = 4 * 2**20
_SWEEP_SECONDS = 2


class Block(NamedTuple):
    """Vectors in order of serial, each with its serial and its memory's number."""

    serials: Numbers
    numbers: Numbers
    records: NDArray[Any]

    @property
    def size_bytes(self) -> int:
        return self.serials.nbytes + self.numbers.nbytes + self.records.nbytes

    def only(self, kept: NDArray[np.bool_]) -> "Block":
        return self if kept.all() else Block(self.serials[kept], self.numbers[kept], self.records[kept])


class _Entry(NamedTuple):
    removed_vectors: int
    last_serial: int
    space: str
    blocks: list[Block]


_entries: OrderedDict[Path, _Entry] = OrderedDict()
_lock = threading.Lock()
_sweeping = False


def cached_bytes() -> int:
    return sum(block.size_bytes for entry in list(_entries.values()) for block in entry.blocks)


def blocks(cell: Source, state: Counters, query: Embedding) -> Iterator[Block]:
    """Every vector of this snapshot that is in the query's space."""
    entry = _entries.get(cell.path)
    if entry is None or entry.space != query.space or entry.removed_vectors > state.removed_vectors:
        entry = _Entry(state.removed_vectors, 0, query.space, [])
    kept, last_serial = list(entry.blocks), min(entry.last_serial, state.last_serial)
    if (entry.removed_vectors, entry.last_serial) != (state.removed_vectors, last_serial):
        left = column(cell, "SELECT serial FROM vectors")
        kept = [block.only(np.isin(block.serials, left)) for block in kept]
        kept = [block for block in kept if len(block.serials)]
    yield from kept
    room_bytes = CACHE_BYTES - sum(block.size_bytes for block in kept)
    for block in _read(cell, query, last_serial):
        yield block
        if (room_bytes := room_bytes - block.size_bytes) >= 0:
            last_serial = int(block.serials[-1])
            if kept and kept[-1].size_bytes + block.size_bytes <= _BLOCK_BYTES:
                block = Block(*map(np.concatenate, zip(kept.pop(), block, strict=True)))
            kept.append(block)
    last_serial = state.last_serial if room_bytes >= 0 else last_serial
    _keep(cell.path, _Entry(state.removed_vectors, last_serial, query.space, kept))


def _read(cell: Source, query: Embedding, after_serial: int) -> Iterator[Block]:
    record = vectors.record(query.dimensions)
    rows = cell.db.execute(
        "SELECT serial, number, data FROM vectors WHERE serial > ? AND space = ? ORDER BY serial",
        (after_serial, query.space),
    )
    pending: list[tuple[int, int, bytes]] = []
    size_bytes = 0
    for row in rows:
        pending.append(row)
        if (size_bytes := size_bytes + len(row[2])) >= _BLOCK_BYTES:
            yield _block(pending, record)
            pending, size_bytes = [], 0
    if pending:
        yield _block(pending, record)


def _block(rows: list[tuple[int, int, bytes]], record: np.dtype[Any]) -> Block:
    serials, numbers, data = zip(*rows, strict=True)
    passages = np.fromiter(map(len, data), np.int64) // record.itemsize
    return Block(
        np.repeat(serials, passages), np.repeat(numbers, passages), np.frombuffer(b"".join(data), record)
    )


def _keep(path: Path, entry: _Entry) -> None:
    global _sweeping
    with _lock:
        # A search of a later snapshot may have finished first.
        if (other := _entries.get(path)) is None or other.space != entry.space or other[:2] <= entry[:2]:
            _entries[path] = entry
        _entries.move_to_end(path)
        while cached_bytes() > CACHE_BYTES:
            _entries.popitem(last=False)
        if not _sweeping:
            _sweeping = True
            threading.Thread(target=_sweep, name="vector-cache", daemon=True).start()


def _sweep() -> None:
    global _sweeping
    while True:
        time.sleep(_SWEEP_SECONDS)
        with _lock:
            for path in [path for path in _entries if not path.exists()]:
                del _entries[path]
            if not _entries:
                _sweeping = False
                return
