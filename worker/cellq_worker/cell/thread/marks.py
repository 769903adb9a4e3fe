"""A thread's records, tied to its history.

A commit that changes them leaves a *mark*: an entry of the history that names the record versions it used. A
record belongs to the active branch if a mark on that branch has its version. Those that do are under their
own keys, so reading a thread needs no knowledge of branches. All others wait on the *shelf*.

Pieces and digests belong to every branch. Neither can be reached except from a checkpoint. A user's records
stand beside the history, as in any cell.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from cellq_core import threads
from cellq_core.threads import CHECKPOINT, DIGEST, SHELF, TRANSCRIPT, WRITE
from cellq_worker.cell import changes, records
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.records import RecordRow, Span
from cellq_worker.cell.state import CellState

MARK = "mark"
TRACKED = CHECKPOINT, WRITE + CHECKPOINT, TRANSCRIPT
ROOT = threads.namespace_key("")
_ID_BYTES = 48


class Mark(NamedTuple):
    """It has the versions above `after`, up to `last`. `latest` is that of the latest checkpoint by then."""

    after: int
    last: int
    latest: int


_MARK = msgspec.json.Decoder(Mark)


def _is_revised(cell: CellState) -> bool:
    return bool(cell.header.thread and cell.header.thread.revised)


def is_tracked(cell: CellState, key: bytes) -> bool:
    return threads.is_tracked(key) if _is_revised(cell) else key.startswith(TRACKED)


def checkpoint_id_in(key: bytes) -> bytes:
    """The start of the id in the key of a checkpoint or of a write. Later checkpoints have higher ids."""
    return b"" if key.startswith(TRANSCRIPT) else key.split(b"\0\0", 2)[1][:_ID_BYTES]


def latest_checkpoint(cell: CellState) -> tuple[bytes, int]:
    """The key and version of the one that a run would go on from."""
    start, end = records.with_prefix(ROOT)
    found = cell.run(
        "SELECT key, version FROM records WHERE key >= ? AND key < ? ORDER BY key DESC LIMIT 1", (start, end)
    ).get
    return (found[0], found[1]) if found else (b"", 0)


def add(cell: CellState, mark: Mark) -> None:
    changes.put(cell, MARK, "", encode(mark))


def event_before(cell: CellState, version: int) -> int | None:
    """The sequence that this change follows, if it is the mark of a checkpoint that is still there."""
    row = cell.run("SELECT sequence, value FROM changes WHERE version = ? AND kind = ?", (version, MARK)).get
    with suppress(ValueError):
        if row and _MARK.decode(row[1] or b"").latest in {0, *(each for _, _, each in _tracked(cell))}:
            return int(row[0])
    return None


def _made_after(cell: CellState, checkpoint: bytes) -> list[tuple[bytes, int]]:
    """The records in place that come of later checkpoints, in any namespace, each with its version."""
    own_id, thread = checkpoint_id_in(checkpoint), cell.header.thread
    if not (thread and thread.newest_id > own_id):
        return []
    found = {key: version for place, key, version in _tracked(cell) if place == key}
    later = [key for key in found if checkpoint_id_in(key) > own_id]
    # A segment is stored with a checkpoint of its namespace, and just before it.
    settled = {threads.address_in(key)[0]: 0 for key in later if key.startswith(CHECKPOINT)}
    for key, version in found.items():
        if key.startswith(CHECKPOINT) and checkpoint_id_in(key) <= own_id:
            if (namespace := threads.address_in(key)[0]) in settled:
                settled[namespace] = max(settled[namespace], version)
        elif key.startswith(TRANSCRIPT) and version > settled.get(threads.address_in(key)[0], version):
            later.append(key)
    return [(key, found[key]) for key in later]


def mark_early_records(cell: CellState, checkpoint: bytes, version: int) -> None:
    """A quick task's writes, and a subgraph's checkpoints, can overtake the checkpoint that starts them. They
    belong after its events, so that a restore to one of those runs the task again.
    """
    header, after = cell.header, cell.header.record_version
    writes = [row[:2] for row in records.scan(cell, records.with_prefix(WRITE + checkpoint), values=False)]
    for key, written in (*writes, *_made_after(cell, checkpoint)):
        if written < version:
            header.record_version += 1
            cell.run("UPDATE records SET version = ? WHERE key = ?", (header.record_version, key))
    if header.record_version > after:
        add(cell, Mark(after, header.record_version, version))


def replace(cell: CellState, key: bytes, value: bytes, marked: int, erase: bool) -> int:
    """Put a tracked record over another, and return its version. Earlier commits had up to `marked`."""
    old = records.get(cell, key)
    assert old
    if old[2] == value:
        return old[1]
    # A checkpoint is only ever rewritten to stand without its ancestors, which holds on every branch.
    everywhere = erase or key.startswith(CHECKPOINT)
    for shelved, version, _ in list(_shelved(cell, key)) if everywhere else ():
        records.put(cell, shelved, value, erase=erase, version=version)
    if old[1] <= marked:
        records.put(cell, threads.shelf_key(key, old[1]), value if everywhere else old[2], version=old[1])
    return records.put(cell, key, value, erase=erase)


def _shelved(cell: CellState, key: bytes = b"") -> Iterator[RecordRow]:
    return records.scan(cell, records.with_prefix(SHELF + key), values=False)


def return_users_records(cell: CellState) -> None:
    """0.2.0 took a user's record for the thread's if its key started so, and may have shelved it.

    The last value of a missing one comes back. A later value from another branch stays on the shelf, and one
    that has been overwritten goes.
    """
    for shelved, version, _ in reversed(list(_shelved(cell))):
        key = threads.shelved_in(shelved)
        if shelved == threads.shelf_key(key, version) and not threads.is_tracked(key):
            if not (in_place := records.version_of(cell, key)):
                cell.run("UPDATE records SET key = ? WHERE key = ?", (key, shelved))
                cell.grow(len(key) - len(shelved))
            elif version < in_place:
                records.delete_key(cell, shelved)


def shelf_span(span: Span) -> Span:
    """Where the shelf has these keys. No tracked key is the start of another."""
    start, end = span
    if end == start + b"\0":
        return records.with_prefix(SHELF + start)
    return SHELF + start, records.with_prefix(SHELF)[1] if end is None else SHELF + end


def _on_branch(cell: CellState) -> Iterator[Mark]:
    for value in changes.history(cell, MARK):
        with suppress(ValueError):
            yield _MARK.decode(value)


def _tracked(cell: CellState) -> Iterator[tuple[bytes, bytes, int]]:
    """Where each is, its own key, and its version. Those in place come first."""
    for prefix in TRACKED:
        for key, version, _ in records.scan(cell, records.with_prefix(prefix), values=False):
            if is_tracked(cell, key):
                yield key, key, version
    for key, version, _ in _shelved(cell):
        if threads.is_shelved(key) or not _is_revised(cell):
            yield key, threads.shelved_in(key), version


def drop_unused(cell: CellState) -> None:
    """Remove the marks that name nothing any more. The first of a row stays, so restores there still fail."""
    versions = sorted(version for _, _, version in _tracked(cell))
    present, unused, pruned_run = {0, *versions}, [], None
    for version, run, value in changes.of_every_branch(cell, MARK):
        with suppress(ValueError):
            mark = _MARK.decode(value)
            if mark.latest in present:
                pruned_run = None
            elif run != pruned_run:
                pruned_run = run
            elif bisect_right(versions, mark.after) == bisect_right(versions, mark.last):
                unused.append(version)
    changes.forget(cell, MARK, unused)


def settle(cell: CellState, *, drop_others: bool) -> bool:
    """Put the active branch's records in place. Returns whether its latest checkpoint is still there."""
    history = list(_on_branch(cell))
    marks = sorted(mark for mark in history if mark.after < mark.last)
    ends = [mark.last for mark in marks]
    found = list(_tracked(cell))
    on_branch = {v for _, _, v in found if (at := bisect_left(ends, v)) < len(ends) and marks[at].after < v}
    newest: dict[bytes, int] = {}
    for _, key, version in found:
        if version in on_branch:
            newest[key] = max(version, newest.get(key, 0))
    # Those in place have left before another takes their key.
    for place, key, version in found:
        wanted = key if newest.get(key) == version else threads.shelf_key(key, version)
        if drop_others and version not in on_branch:
            records.delete_key(cell, place)
            for start in (DIGEST, WRITE + DIGEST) if key.startswith(CHECKPOINT) and key not in newest else ():
                records.delete(cell, records.with_prefix(start + key))
        elif wanted != place:
            cell.run("UPDATE OR REPLACE records SET key = ? WHERE key = ?", (wanted, place))
    cell.measure()
    return latest_checkpoint(cell)[1] == (history[-1].latest if history else 0)
