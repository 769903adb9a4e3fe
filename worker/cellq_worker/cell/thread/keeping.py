"""Keeping a thread in step with its history: when it is adopted, after a commit, and when the head moves."""

from collections.abc import Iterable
from contextlib import suppress
from uuid import UUID

from msgspec.structs import replace

from cellq_core import threads
from cellq_core.errors import CheckpointNotFound
from cellq_core.positions import rfc3339
from cellq_core.threads import CHECKPOINT, PIECE, SHELF, WRITE
from cellq_worker.cell import records, schema, tree
from cellq_worker.cell.state import CellState, Thread
from cellq_worker.cell.thread import conversation, marks, ownership, runs
from cellq_worker.cell.thread.marks import ROOT, Mark

# A version 6 UUID counts tenths of a microsecond from the year 1582.
_UUID_EPOCH_MS = 12_219_292_800_000


def _run_keys(checkpoints: Iterable[bytes]) -> Iterable[bytes]:
    nodes = filter(None, map(records.node_in, checkpoints))
    return (link for node in nodes for link in node.links if link.startswith(PIECE))


def _begin(cell: CellState) -> None:
    spans = map(records.with_prefix, (CHECKPOINT, SHELF + CHECKPOINT))
    checkpoints = (value for span in spans for _, _, value in records.scan(cell, span))
    revised = (cell.header.thread or Thread()).revised
    cell.header.thread = Thread(runs=runs.with_runs(b"", _run_keys(checkpoints)), revised=revised)
    cell.run(f"PRAGMA main.user_version = {schema.SECOND_FORMAT_VERSION}")
    conversation.start(cell)


def _made_at(cell: CellState, key: bytes) -> str:
    """A checkpoint's time, from its id, which no serializer hides."""
    with suppress(ValueError):
        if (made := UUID(threads.address_in(key)[1])).version == 6:
            ms = (made.int >> 80 << 12 | made.int >> 64 & 0xFFF) // 10_000 - _UUID_EPOCH_MS
            return rfc3339(min(max(ms, cell.description.created_ms), cell.ms))
    return rfc3339(cell.ms)


def _show_new(cell: CellState, key: bytes, version: int) -> None:
    sequence = cell.header.event_sequence
    conversation.show(cell, key, version)
    if cell.header.event_sequence > sequence:
        marks.mark_early_records(cell, key, version)


def revise(cell: CellState) -> None:
    """From now on the thread's records are told from a user's by the whole form of their keys, and those that
    overtake a checkpoint are marked after it. See `cellq_core.api.adoption`.
    """
    thread = cell.header.thread or Thread()
    if not thread.revised:
        marks.return_users_records(cell)
        cell.header.thread = replace(thread, revised=True)


def adopt(cell: CellState) -> None:
    """Give the thread the history that it would have if it had been adopted from the start."""
    header, now, updated_at = cell.header, cell.now, cell.header.updated_at
    cell.spend_on_file()
    _begin(cell)
    # The cell's own checkpoints so far named none of the thread. Each goes where its time belongs.
    named = cell.run(
        "SELECT created_at, id FROM checkpoints WHERE (sequence, version) = (?, ?) ORDER BY 1 DESC",
        tree.head(cell),
    ).fetchall()
    found = sorted((row[1], row[0]) for row in records.scan(cell, records.with_prefix(ROOT), values=False))
    mark, latest, last_version = Mark(0, 0, 0), b"", header.record_version

    def mark_up_to(version: int, latest_version: int) -> None:
        nonlocal mark
        if version > mark.last:
            marks.add(cell, mark := Mark(mark.last, version, latest_version))

    def place_named(before: str, version: int) -> None:
        while named and str(named[-1][0]) < before:
            mark_up_to(version, mark.latest)
            cell.run(
                "UPDATE checkpoints SET sequence = ?, version = ? WHERE id = ?",
                (*tree.head(cell), named.pop()[1]),
            )

    for version, key in found:
        if key > latest:
            latest, cell.now = key, _made_at(cell, key)
            place_named(cell.now, version - 1)
            mark_up_to(version, version)
            _show_new(cell, key, version)
    cell.now = now
    mark_up_to(last_version, mark.latest)
    place_named("9", last_version)
    header.updated_at = updated_at


def after_commit(cell: CellState, marked: int, put: dict[bytes, bytes]) -> None:
    """The commit has `put` these tracked records, or has deleted some. Earlier ones had up to `marked`."""
    thread = cell.header.thread
    assert thread
    key, version = marks.latest_checkpoint(cell)
    marks.add(cell, Mark(marked, cell.header.record_version, version))
    checkpoints = (value for name, value in put.items() if name.startswith(CHECKPOINT))
    thread = replace(thread, runs=runs.with_runs(thread.runs, _run_keys(checkpoints)))
    if thread.revised:
        thread = replace(thread, newest_id=max([thread.newest_id, *map(marks.checkpoint_id_in, put)]))
    # A delta channel's value changes with a write that comes after the checkpoint which has used it.
    if thread.is_delta and any(n.startswith(WRITE + ROOT) and not n.startswith(WRITE + key) for n in put):
        thread = replace(thread, checkpoint_version=0)
    cell.header.thread = thread
    if version != thread.checkpoint_version:
        (_show_new if key in put else conversation.show)(cell, key, version)


def follow_head(cell: CellState, *, is_fork: bool = False, may_be_pruned: bool = False) -> None:
    """Make the thread what it was at the head's new place. A fork keeps nothing of any other."""
    cell.spend_on_file()
    size_bytes = cell.header.size_bytes
    if not marks.settle(cell, drop_others=is_fork) and not may_be_pruned:
        raise CheckpointNotFound(
            "The thread's checkpoint at that point has been pruned, or deleted with its run."
        )
    if is_fork and cell.header.size_bytes < size_bytes:
        thread = cell.header.thread
        (ownership.collect if thread and thread.revised else records.collect)(cell, PIECE)
    _begin(cell)
    conversation.show(cell, *marks.latest_checkpoint(cell))
