"""Operations on a cell's records, and `commit`, which applies several writes as one."""

from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import asdict

from cellq.calls import Call, Request, body, cell_path, key_for, operation
from cellq.handle import Handle
from cellq.models import Event, reader
from cellq_core.commands.cells import Create, Patch
from cellq_core.commands.history import Append, SetKv
from cellq_core.commands.records import Commit, CommitOp, ReadRecords, RecordQuery, RecordsRead
from cellq_core.positions import rfc3339


class OpResult(Struct):
    """An append gives its `event`, a KV or record write its `version`, a deletion how many it `deleted`."""

    event: Event | None = None
    version: int | None = None
    deleted: int | None = None


class CommitResult(Struct):
    results: list[OpResult]
    event_sequence: int


_COMMITTED = reader(CommitResult)
_RECORDS = msgspec.json.Decoder(RecordsRead).decode


def _described(command: Create | Patch) -> dict[str, object]:
    fields = asdict(command) | {"metadata": UNSET if command.metadata is None else Raw(command.metadata)}
    return {name: value for name, value in fields.items() if value is not UNSET}


def _http_form(op: CommitOp) -> object:
    """JSON stands as itself in a request, where a command holds it as bytes."""
    if isinstance(op, Append):
        (event,) = op.events
        return {"op": "append", **asdict(event), "payload": Raw(event.payload)}
    if isinstance(op, SetKv):
        return {"op": "set_kv", **asdict(op), "value": Raw(op.value)}
    return {"op": "patch", **_described(op)} if isinstance(op, Patch) else op


class Records(Handle):
    @operation
    def commit(
        self,
        ops: Iterable[CommitOp],
        *,
        expected_sequence: int | None = None,
        expected_event_id: str | None = None,
        expected_updated_at: datetime | None = None,
        create: Create | None = None,
        idempotency_key: str | None = None,
    ) -> Call[CommitResult]:
        """Apply all of the ops, which `cellq.ops` makes, or none.

        `expected_event_id` must be the id of the cell's newest event, and `expected_updated_at` its
        `updated_at`. `create` describes a missing cell.
        """
        updated_at = rfc3339(round(expected_updated_at.timestamp() * 1000)) if expected_updated_at else None
        command = Commit(list(ops), expected_sequence, expected_event_id, create, updated_at)

        def http() -> Request:
            fields = body(
                ops=list(map(_http_form, command.ops)),
                expected_sequence=expected_sequence,
                expected_event_id=expected_event_id,
                expected_updated_at=updated_at,
                create=_described(create) if create else None,
            )
            return Request("POST", cell_path(self.id, "/commit"), fields)

        return Call(self.id, command, http, _COMMITTED, key_for(idempotency_key))

    @operation
    def read(self, queries: Iterable[RecordQuery], *, known: Iterable[bytes] = ()) -> Call[RecordsRead]:
        """Answer the queries from one state of the cell. Links are not followed into `known` records."""
        command = ReadRecords(list(queries), list(known))

        def http() -> Request:
            fields = body(queries=command.queries, known=command.known)
            return Request("POST", cell_path(self.id, "/read"), fields)

        return Call(self.id, command, http, _RECORDS)
