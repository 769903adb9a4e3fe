"""Vectors that were lately searched, of memories and of documents, kept for the next search.

A stored vector never changes, serials rise, and a worker never uses a file's path twice. So an entry is right
for any view of its file that has had as many removals; it lacks only higher serials. After removals it is
first cut down to the serials that are left. Erasing replaces the file, and an entry whose file is gone is
dropped, so a deleted vector does not stay in memory either.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellq_worker import processes
from cellq_worker.search.columns import Numbers

# For the whole process. What does not fit is read from its file at each search.
CACHE_BYTES = 256 * 2**20
_BLOCK_BYTES = 4 * 2**20
_SWEEP_SECONDS = 2


class Block(NamedTuple):
    """Vectors in order of serial, each with its serial and the number of what it belongs to."""

    serials: Numbers
    numbers: Numbers
    records: NDArray[Any]

    @property
    def size_bytes(self) -> int:
        return self.serials.nbytes + self.numbers.nbytes + self.records.nbytes

    def only(self, kept: NDArray[np.bool_]) -> "Block":
        return self if kept.all() else Block(self.serials[kept], self.numbers[kept], self.records[kept])


class Shelf(NamedTuple):
    """Some of the vectors in a read-only view of a file."""

    path: Path
    key: Hashable
    record: np.dtype[Any]
    # A number that rises with each removal, and the highest serial that has been given out.
    removals: int
    last_serial: int
    serials: Callable[[], Numbers]
    # The serial, number and records of each that is above a serial, in order.
    read: Callable[[int], Iterator[tuple[int, int, bytes]]]


class _Entry(NamedTuple):
    removals: int
    last_serial: int
    size_bytes: int
    blocks: list[Block]


_entries: OrderedDict[tuple[Path, Hashable], _Entry] = OrderedDict()
_lock = threading.Lock()
_cached_bytes = 0
_sweeping = False


def cached_bytes() -> int:
    return _cached_bytes


def blocks(shelf: Shelf) -> Iterator[Block]:
    entry = _entries.get((shelf.path, shelf.key))
    if entry is None or entry.removals > shelf.removals:
        entry = _Entry(shelf.removals, 0, 0, [])
    kept, last_serial = list(entry.blocks), min(entry.last_serial, shelf.last_serial)
    if (entry.removals, entry.last_serial) != (shelf.removals, last_serial):
        left = shelf.serials()
        kept = [block.only(np.isin(block.serials, left)) for block in kept]
        kept = [block for block in kept if len(block.serials)]
    yield from kept
    room_bytes = (0 if processes.is_runner else CACHE_BYTES) - sum(block.size_bytes for block in kept)
    for block in _read(shelf, last_serial):
        yield block
        if (room_bytes := room_bytes - block.size_bytes) >= 0:
            last_serial = int(block.serials[-1])
            if kept and kept[-1].size_bytes + block.size_bytes <= _BLOCK_BYTES:
                block = Block(*map(np.concatenate, zip(kept.pop(), block, strict=True)))
            kept.append(block)
    if kept or entry.blocks:
        last_serial = shelf.last_serial if room_bytes >= 0 else last_serial
        size_bytes = sum(block.size_bytes for block in kept)
        _keep((shelf.path, shelf.key), _Entry(shelf.removals, last_serial, size_bytes, kept))


def _read(shelf: Shelf, after_serial: int) -> Iterator[Block]:
    pending: list[tuple[int, int, bytes]] = []
    size_bytes = 0
    for row in shelf.read(after_serial) if after_serial < shelf.last_serial else ():
        pending.append(row)
        if (size_bytes := size_bytes + len(row[2])) >= _BLOCK_BYTES:
            yield _block(pending, shelf.record)
            pending, size_bytes = [], 0
    if pending:
        yield _block(pending, shelf.record)


def _block(rows: list[tuple[int, int, bytes]], record: np.dtype[Any]) -> Block:
    serials, numbers, data = zip(*rows, strict=True)
    passages = np.fromiter(map(len, data), np.int64) // record.itemsize
    return Block(
        np.repeat(serials, passages), np.repeat(numbers, passages), np.frombuffer(b"".join(data), record)
    )


def _keep(key: tuple[Path, Hashable], entry: _Entry) -> None:
    global _sweeping, _cached_bytes
    with _lock:
        # A search of a later view may have finished first.
        if (other := _entries.get(key)) is None or other[:2] <= entry[:2]:
            _entries[key] = entry
            _cached_bytes += entry.size_bytes - (other.size_bytes if other else 0)
        _entries.move_to_end(key)
        while _cached_bytes > CACHE_BYTES:
            _cached_bytes -= _entries.popitem(last=False)[1].size_bytes
        if not _sweeping:
            _sweeping = True
            threading.Thread(target=_sweep, name="vector-cache", daemon=True).start()


def _sweep() -> None:
    global _sweeping, _cached_bytes
    while True:
        time.sleep(_SWEEP_SECONDS)
        with _lock:
            gone = {path for path in {path for path, _ in _entries} if not path.exists()}
            for key in [key for key in _entries if key[0] in gone]:
                _cached_bytes -= _entries.pop(key).size_bytes
            if not _entries:
                _sweeping = False
                return
