"""A *segment* of a shard's index: a file that never changes, with an entry for each of some cells.

An entry has the sorted hashes of some of its cell's events. No event is split between entries, so a cell can
match a query only if one entry has all its hashes. The file is a head, the entries by name, all their strong
hashes, and all their weak ones.
"""

import mmap
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellq_worker.search.hashes import Keys, hash_texts, hashes_of
from cellq_worker.search.query import Query
from cellq_worker.search.reach import BadSegment, Reach

_FORMAT = b"celqidx2"
# The format, and how many there are of each of `_ARRAYS`.
_HEAD = struct.Struct("<8s3Q")
_ENTRY = np.dtype([("name", "S32"), ("reach", "<i8", 3), ("ends", "<u4", 2)])
_ARRAYS: "Sequence[np.dtype[Any]]" = _ENTRY, np.dtype("<u4"), np.dtype("<u2")


class _Segment(NamedTuple):
    entries: NDArray[Any]
    hashes: Sequence[NDArray[Any]]

    def reaches(self, rows: Any = slice(None)) -> Iterator[tuple[str, Reach]]:
        chosen = self.entries[rows]
        names, reaches = chosen["name"].tolist(), chosen["reach"].tolist()
        return ((name.decode(), Reach(*reach)) for name, reach in zip(names, reaches, strict=True))

    def bounds(self, kind: int) -> NDArray[np.int64]:
        return np.concatenate(([0], self.entries["ends"][:, kind])).astype(np.int64)


def _read(path: Path) -> _Segment:
    """It is mapped until its arrays are dropped."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        (form, *counts), at, arrays = _HEAD.unpack_from(data), _HEAD.size, []
        if form != _FORMAT:
            raise ValueError("it has another format")
        for kind, count in zip(_ARRAYS, counts, strict=True):
            arrays.append(np.frombuffer(data, kind, count, at))
            at += arrays[-1].nbytes
    except (FileNotFoundError, ValueError, struct.error) as error:
        raise BadSegment(f"a segment of the index cannot be read: {error}") from None
    return _Segment(arrays[0], arrays[1:])


def _distinct(parts: Sequence[Keys]) -> Keys:
    keys = np.concatenate(parts)
    keys.sort()
    return keys.compress(np.append(keys[1:] != keys[:-1], True)) if len(keys) else keys


def _thinned(keys: Keys) -> Keys:
    """One cell may have millions of words, of which few differ."""
    return _distinct([keys]) if len(keys) and keys[0] >> 32 == keys[-1] >> 32 else keys


def _write(path: Path, reaches: Mapping[str, Reach], batches: Iterable[Sequence[Keys]]) -> None:
    """The keys are numbered by their cells' order of name. With no cell, there is no file."""
    if not reaches:
        return
    entries = np.array([(name, reaches[name], (0, 0)) for name in sorted(reaches)], _ENTRY)
    arrays, limits = [entries], np.arange(1, len(entries) + 1, dtype=np.uint64) << np.uint64(32)
    for kind, parts in enumerate(zip(*batches, strict=True)):
        keys = _distinct(parts)
        entries["ends"][:, kind] = keys.searchsorted(limits)
        arrays.append(keys.astype(_ARRAYS[1 + kind]))
    with path.open("wb") as file:
        file.writelines([_HEAD.pack(_FORMAT, *map(len, arrays)), *(each.data for each in arrays)])


def build(path: Path, cells: Mapping[str, tuple[Reach, Iterable[str]]]) -> None:
    """From the folded texts of each cell's events."""
    texts = ((number, text) for number, name in enumerate(sorted(cells)) for text in cells[name][1])
    batches = ([*map(_thinned, batch)] for batch in hash_texts(texts))
    _write(path, {name: reach for name, (reach, _) in cells.items()}, batches)


def merge(path: Path, paths: Sequence[Path], floors: Mapping[str, int]) -> None:
    """Entries that were born before their cell's floor are left out."""
    reaches = {name: each for name, each in reaches_in(paths).items() if each.born >= floors.get(name, 0)}
    numbers = {name: number for number, name in enumerate(sorted(reaches))}

    def keys_of(segment: _Segment) -> list[Keys]:
        kept = [
            numbers[n] if n in reaches and r.born == reaches[n].born else -1 for n, r in segment.reaches()
        ]
        found = []
        for kind, hashes in enumerate(segment.hashes):
            keys = (np.array(kept, np.int64) << 32).repeat(np.diff(segment.bounds(kind)))
            keys |= hashes
            found.append((keys[keys >= 0] if -1 in kept else keys).view(np.uint64))
        return found

    _write(path, reaches, (keys_of(_read(each)) for each in paths))


def _entries_in(paths: Sequence[Path], names: Iterable[str] | None = None) -> Iterator[tuple[str, Reach]]:
    """Those of these cells, or of all."""
    wanted = None if names is None else np.array(list(names), "S32")
    for segment in map(_read, paths):
        if wanted is None:
            yield from segment.reaches()
        else:
            known = segment.entries["name"]
            rows = known.searchsorted(wanted).clip(max=len(known) - 1)
            yield from segment.reaches(rows[known[rows] == wanted])


def reaches_in(paths: Sequence[Path], names: Iterable[str] | None = None) -> dict[str, Reach]:
    """The furthest of each cell."""
    reaches: dict[str, Reach] = {}
    for name, reach in _entries_in(paths, names):
        reaches[name] = max(reach, reaches.get(name, reach))
    return reaches


def survey(paths: Sequence[Path]) -> tuple[dict[str, Reach], dict[str, int]]:
    """Every cell's reach, and a floor for each that still has entries from before it was begun again."""
    reaches = reaches_in(paths)
    return reaches, {n: reaches[n].born for n, reach in _entries_in(paths) if reach.born < reaches[n].born}


def _having(segment: _Segment, kind: int, wanted: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """A binary search in all these entries at once."""
    hashes, bounds = segment.hashes[kind], segment.bounds(kind)
    rows = rows[bounds[rows + 1] > bounds[rows]]
    at, left = bounds[rows], bounds[rows + 1] - bounds[rows]
    while (half := left >> 1).any():
        at += half * (hashes[at + half] <= wanted)
        left -= half
    return rows[hashes[at] == wanted]  # type: ignore[no-any-return]


def matching(paths: Sequence[Path], query: Query, event_type: str | None = None) -> set[str]:
    """The cells that have an entry with all the query's hashes."""
    hashes, names = hashes_of(query, event_type), set[str]()
    for segment in map(_read, paths):
        rows = np.arange(len(segment.entries))
        for kind, wanted in ((kind, each) for kind, some in enumerate(hashes) for each in some):
            if not len(rows := _having(segment, kind, wanted, rows)):
                break
        names.update(map(bytes.decode, segment.entries["name"][rows].tolist()))
    return names
