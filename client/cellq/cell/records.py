"""Operations on a cell's records, and `commit`, which applies several writes as one."""

from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import Struct

from cellq.cell.handle import Handle
from cellq.methods import operation
from cellq.models import Event, reader
from cellq.transports.call import Call
from cellq_core.api.cells import Create, Defaults
from cellq_core.api.records import AskedOp, CommitOps, ReadRecords, RecordQuery, RecordsRead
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


class Records(Handle):
    @operation
    def commit(
        self,
        ops: Iterable[AskedOp],
        *,
        expected_sequence: int | None = None,
        expected_event_id: str | None = None,
        expected_updated_at: datetime | None = None,
        expected_records: Iterable[bytes] = (),
        create: Create | None = None,
        thread: bool = False,
        defaults: Defaults | None = None,
        preempt: bool = False,
        maintenance: bool = False,
        idempotency_key: str | None = None,
    ) -> Call[CommitResult]:
        """Apply all of the ops, which `cellq.ops` makes, or none.

        `expected_event_id` must be the id of the cell's newest event, and `expected_updated_at` its
        `updated_at`. `expected_records` are keys that must exist. `create` describes a missing cell. `thread`
        is for LangGraph's saver. `preempt` is as for `append`. A `maintenance` commit only changes records,
        and leaves `updated_at` and the idle time as they are.
        """
        updated_at = rfc3339(round(expected_updated_at.timestamp() * 1000)) if expected_updated_at else None
        options = thread, defaults, preempt, list(expected_records), maintenance
        request = CommitOps(list(ops), expected_sequence, expected_event_id, create, updated_at, *options)
        return self._call(request, _COMMITTED, idempotency_key)

    @operation
    def read(self, queries: Iterable[RecordQuery], *, known: Iterable[bytes] = ()) -> Call[RecordsRead]:
        """Answer the queries from one state of the cell. Links are not followed into `known` records."""
        return self._call(ReadRecords(list(queries), list(known)), _RECORDS)
