"""Writing the export document, a section at a time."""

from collections.abc import Iterator

from msgspec import UNSET, Raw
from msgspec.structs import replace

from cellq_core import exports
from cellq_core.api.transfer import Export
from cellq_core.exports import ExportedChange, ExportedCheckpoint, ExportedEvent, ExportedRecord
from cellq_core.positions import rfc3339
from cellq_worker.cell import events, paths, records
from cellq_worker.cell.changes import KV
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.handlers import branches, kv, messages
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread.marks import MARK

_EVENT_COLUMNS = f"{events.COLUMNS}, key, (SELECT parent_version FROM runs WHERE runs.first = sequence)"


def _is_active(cell: CellState, within: str) -> str:
    """SQL for whether a row is on the active branch, given that for lying `within` its run's stretch."""
    stretch = f"(SELECT {within} FROM {{}} WHERE first <= sequence ORDER BY first DESC LIMIT 1)"
    on_path = stretch.format("path")
    return on_path if cell.header.tail is None else f"ifnull({stretch.format(paths.TAIL_RUNS)}, {on_path})"


def _events(cell: CellState, *, active: bool) -> Iterator[bytes]:
    where = "1" if active else f"NOT {_is_active(cell, 'sequence <= last_sequence')}"
    for row in events.scan(cell, _EVENT_COLUMNS, where=where, all_branches=not active):
        sequence, event_id, turn_id, event_type, payload, created_at, parent, key, version = row
        yield encode(
            ExportedEvent(
                sequence=sequence,
                id=event_id,
                cell_id=cell.id,
                turn_id=turn_id,
                event_type=event_type,
                payload=Raw(payload),
                created_at=created_at,
                parent_sequence=parent,
                key=UNSET if key is None else key,
                kv_version=UNSET if version is None else version,
            )
        )


def _checkpoints(cell: CellState, *, active: bool) -> Iterator[bytes]:
    is_active = _is_active(cell, "sequence <= last_sequence AND version <= last_version")
    rows = cell.db.execute(
        f"SELECT * FROM checkpoints WHERE {is_active} = ? ORDER BY sequence, number", (active,)
    )
    for checkpoint_id, number, sequence, version, created_at, label in rows:
        yield encode(
            ExportedCheckpoint(
                id=checkpoint_id,
                cell_id=cell.id,
                sequence=sequence,
                label=label,
                created_at=created_at,
                kv_version=version,
                number=number,
            )
        )


def _changes(cell: CellState, kind: str) -> Iterator[bytes]:
    rows = cell.db.execute(
        "SELECT version, sequence, key, created_at, value FROM changes WHERE kind = ? ORDER BY version",
        (kind,),
    )
    for version, sequence, key, created_at, value in rows:
        change = ExportedChange(version, sequence, key, created_at)
        if value is not None:
            change.value = Raw(value)
        yield encode(change)


def _records(cell: CellState) -> Iterator[bytes]:
    for row in records.scan(cell, (b"", None)):
        yield encode(ExportedRecord(*row))


@reads(Export)
def export(cell: CellState, op: Export) -> Iterator[bytes]:
    version = exports.THREAD_FORMAT_VERSION if cell.header.thread else exports.FORMAT_VERSION
    # An import counts the idle time afresh, so only a fixed expiry goes with it.
    fixed_ms = cell.description.expires_ms
    meta = replace(cell.shape(), expires_at=None if fixed_ms is None else rfc3339(fixed_ms))
    yield b'{"export":{"meta":%b,"format_version":%d' % (encode(meta), version)
    yield from joined(b',"events":[', _events(cell, active=True), b"]")
    yield from joined(b',"messages":[', messages.messages(cell), b"]")
    yield from joined(b',"kv":{', kv.members(cell), b"}")
    yield from joined(b',"checkpoints":[', _checkpoints(cell, active=True), b"]")
    yield from joined(b',"other_events":[', _events(cell, active=False), b"]")
    yield from joined(b',"other_checkpoints":[', _checkpoints(cell, active=False), b"]")
    yield from joined(b',"branches":[', branches.branches(cell), b"]")
    yield from joined(b',"kv_history":[', _changes(cell, KV), b"]")
    if cell.header.thread:
        yield from joined(b',"record_marks":[', _changes(cell, MARK), b"]")
    yield from joined(b',"records":[', _records(cell), b"]")
    yield b',"record_version":%d}}' % cell.header.record_version
