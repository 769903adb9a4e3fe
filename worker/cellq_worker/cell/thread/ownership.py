"""A thread's records and a user's share one cell. What frees or deletes either leaves the other alone."""

from cellq_core import threads
from cellq_core.api.records import DeleteRecords
from cellq_core.errors import InvalidRequest
from cellq_core.threads import PIECE, PIECE_KEY_BYTES
from cellq_worker.cell import records
from cellq_worker.cell.records import Span
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import marks


def _is_piece(cell: CellState, key: bytes) -> bool:
    row = records.get(cell, key) if len(key) == PIECE_KEY_BYTES and key.startswith(PIECE) else None
    return bool(row and threads.piece_key(row[2]) == key)


def _is_threads(cell: CellState, key: bytes) -> bool:
    return (
        threads.is_tracked(key) or threads.is_shelved(key) or threads.is_digest(key) or _is_piece(cell, key)
    )


def check_key(key: bytes) -> None:
    """The last key with this start is the checkpoint that a run goes on from."""
    if key.startswith(marks.ROOT) and not threads.is_tracked(key):
        raise InvalidRequest(
            "In a LangGraph thread, a key that starts with 'c' and two NULs is a checkpoint's; use another."
        )


def collect(cell: CellState, prefix: bytes) -> int:
    """The prefix of pieces collects only those, and any other only a user's records."""
    if prefix == PIECE:
        return records.collect(cell, prefix, spares=lambda key: not _is_piece(cell, key))
    return records.collect(cell, prefix, spares=lambda key: _is_threads(cell, key))


def is_for_thread(op: DeleteRecords) -> bool:
    """Whether the deletion names records of the thread, or every record."""
    if op.key is not None:
        return threads.is_tracked(op.key)
    return threads.is_own_prefix(op.prefix or b"") or records.span_of(op) == (b"", None)


def delete_users(cell: CellState, op: DeleteRecords) -> int:
    """Returns how many records there were. A value that 0.2.0 shelved goes with its key."""
    span = start, end = records.span_of(op)
    for shelved in _users_keys(cell, marks.shelf_span(span)):
        key = threads.shelved_in(shelved)
        is_copy = shelved == threads.shelf_key(key, records.version_of(cell, shelved))
        if is_copy and start <= key and (end is None or key < end):
            records.delete_key(cell, shelved)
    keys = _users_keys(cell, span) if op.key is None else [op.key]
    return sum(records.delete_key(cell, key) for key in keys)


def _users_keys(cell: CellState, span: Span) -> list[bytes]:
    return [key for key, _, _ in records.scan(cell, span, values=False) if not _is_threads(cell, key)]
