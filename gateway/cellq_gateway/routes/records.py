"""Routes that change a cell in several ways at once, and read its records."""

from collections.abc import AsyncIterator

from msgspec import UNSET, Raw, Struct, UnsetType

from cellq_core.commands.cells import Create, Patch
from cellq_core.commands.history import Append, DeleteKv, NewEvent, Redact, SetKv
from cellq_core.commands.records import (
    Commit,
    CommitOp,
    Committed,
    ReadRecords,
    RecordQuery,
    RecordsRead,
    RecordWrite,
)
from cellq_gateway.call import IDEMPOTENT, Call
from cellq_gateway.routing import CELL, route


def _metadata(given: Raw) -> bytes:
    return b"{}" if bytes(given) == b"null" else bytes(given)


class _HistoryOp(Struct, tag_field="op", forbid_unknown_fields=True):
    def command(self) -> CommitOp:
        raise NotImplementedError


class AppendOp(_HistoryOp, tag="append"):
    event_type: str
    payload: Raw
    turn_id: str | None = None
    key: str | None = None

    def command(self) -> Append:
        return Append([NewEvent(self.event_type, bytes(self.payload), self.turn_id, self.key)])


class SetKvOp(_HistoryOp, tag="set_kv"):
    key: str
    value: Raw
    expected_version: int | None = None

    def command(self) -> SetKv:
        return SetKv(self.key, bytes(self.value), self.expected_version)


class DeleteKvOp(_HistoryOp, tag="delete_kv"):
    key: str

    def command(self) -> DeleteKv:
        return DeleteKv(self.key)


class PatchOp(_HistoryOp, tag="patch"):
    name: str | None = None
    metadata: Raw | UnsetType = UNSET
    summary: str | UnsetType | None = UNSET
    ttl_seconds: int | UnsetType | None = UNSET

    def command(self) -> Patch:
        metadata = None if self.metadata is UNSET else _metadata(self.metadata)
        return Patch(self.name, metadata, self.summary, self.ttl_seconds)


class RedactOp(_HistoryOp, tag="redact"):
    sequences: list[int] = []
    keys: list[str] = []

    def command(self) -> Redact:
        return Redact(self.sequences, self.keys)


class IfMissing(Struct, forbid_unknown_fields=True):
    name: str | None = None
    metadata: Raw | UnsetType = UNSET
    kind: str = "session"
    caller_id: str | None = None
    ttl_seconds: int | None = None

    def command(self) -> Create:
        metadata = b"{}" if self.metadata is UNSET else _metadata(self.metadata)
        return Create(self.name, metadata, self.kind, self.caller_id, self.ttl_seconds)


class CommitBody(Struct):
    ops: list[AppendOp | SetKvOp | DeleteKvOp | PatchOp | RedactOp | RecordWrite]
    expected_sequence: int | None = None
    expected_event_id: str | None = None
    expected_updated_at: str | None = None
    create: IfMissing | None = None


class ReadBody(Struct):
    queries: list[RecordQuery]
    known: list[bytes] = []


@route("POST", f"{CELL}/commit", needs="write", answers=Committed, headers=IDEMPOTENT)
async def commit(call: Call, body: CommitBody) -> bytes:
    """Apply appends, KV and record writes, redactions and patches, all or none."""
    ops = [op.command() if isinstance(op, _HistoryOp) else op for op in body.ops]
    create = body.create.command() if body.create else None
    return await call.write(
        Commit(ops, body.expected_sequence, body.expected_event_id, create, body.expected_updated_at)
    )


@route("POST", f"{CELL}/read", needs="read", answers=RecordsRead)
async def read_records(call: Call, body: ReadBody) -> AsyncIterator[bytes]:
    """Answer several record queries from one state of the cell."""
    return call.read_pieces(ReadRecords(body.queries, body.known))
