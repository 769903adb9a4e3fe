"""The ops of `cell.commit`. Those on history take what the cell's methods of the same names take."""

from collections.abc import Iterable
from typing import Any

from msgspec import UNSET, UnsetType

from cellq.models import to_json, to_metadata
from cellq_core.api.cells import Create, Patch, Redact
from cellq_core.api.kv import DeleteKv, SetKv
from cellq_core.api.records import AppendOp, CollectRecords, DeleteRecords, PutRecord

put_record = PutRecord
delete_records = DeleteRecords
collect_records = CollectRecords


def append(
    event_type: str,
    payload: Any,
    *,
    turn_id: str | None = None,
    key: str | None = None,
    parent_sequence: int | None = None,
) -> AppendOp:
    return AppendOp(event_type, to_json(payload), turn_id, key, parent_sequence)


def set(key: str, value: Any, *, expected_version: int | None = None) -> SetKv:
    return SetKv(key, to_json(value), expected_version)


def unset(key: str) -> DeleteKv:
    return DeleteKv(key)


def update(
    *,
    name: str | None = None,
    metadata: Any = None,
    summary: str | UnsetType | None = UNSET,
    ttl_seconds: int | UnsetType | None = UNSET,
    caller_id: str | UnsetType | None = UNSET,
    idle_seconds: int | UnsetType | None = UNSET,
) -> Patch:
    replacement = None if metadata is None else to_metadata(metadata)
    return Patch(name, replacement, summary, ttl_seconds, caller_id, idle_seconds)


def redact(sequences: Iterable[int] = (), keys: Iterable[str] = ()) -> Redact:
    return Redact(list(sequences), [keys] if isinstance(keys, str) else list(keys))


def create(
    *,
    name: str | None = None,
    metadata: Any = None,
    kind: str = "session",
    caller_id: str | None = None,
    ttl_seconds: int | None = None,
    idle_seconds: int | None = None,
) -> Create:
    """For a commit's `create`: how to describe the cell if it is missing."""
    return Create(name, to_metadata(metadata), kind, caller_id, ttl_seconds, idle_seconds)
