"""Operations on a cell as a whole: its description, its end, and its copies."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from msgspec import UNSET, UnsetType

from cellq import ops
from cellq.cell import transfer
from cellq.cell.handle import Handle
from cellq.filters import as_time
from cellq.methods import operation, task
from cellq.models import CellInfo, ForkList, RawCellInfo, field_reader, nothing
from cellq.transports.call import Call
from cellq_core.api import cells as api
from cellq_core.api.keys import TokenScope
from cellq_core.api.redaction import RedactCell
from cellq_core.api.shapes import Cause
from cellq_core.api.transfer import Export
from cellq_core.api.trash import UndeleteCell
from cellq_core.errors import CellNotFound
from cellq_core.json import jsontext

_INFO = field_reader("cell", CellInfo)
_RAW_INFO = field_reader("cell", RawCellInfo, raw=True)
_STATUS = field_reader("status", str)
_TOKEN = field_reader("token", str)


def _copy(deleted_at: datetime | None) -> str | None:
    return None if deleted_at is None else as_time("deleted_at", deleted_at)


class Lifecycle(Handle):
    @operation
    def info(self, *, raw: bool = False) -> Call[CellInfo]:
        """The cell's description. With `raw`, its metadata stays JSON."""
        return self._call(api.GetCell(), _RAW_INFO if raw else _INFO)

    @task
    async def exists(self) -> bool:
        try:
            await self._connection.run(self._call(api.GetCell(), nothing))
        except CellNotFound:
            return False
        return True

    @operation
    def update(
        self,
        *,
        name: str | None = None,
        metadata: Any = None,
        summary: str | UnsetType | None = UNSET,
        ttl_seconds: int | UnsetType | None = UNSET,
        caller_id: str | UnsetType | None = UNSET,
        idle_seconds: int | UnsetType | None = UNSET,
        idempotency_key: str | None = None,
    ) -> Call[CellInfo]:
        """Change the fields that are given. Metadata is replaced whole; None clears any of the last four."""
        patch = ops.update(
            name=name,
            metadata=metadata,
            summary=summary,
            ttl_seconds=ttl_seconds,
            caller_id=caller_id,
            idle_seconds=idle_seconds,
        )
        return self._call(patch, _INFO, idempotency_key)

    @operation
    def close(
        self,
        outcome: Literal["success", "failure", "aborted"],
        summary: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Call[CellInfo]:
        """End the session. A closed cell refuses appends, KV writes and restores."""
        return self._call(api.Close(outcome, summary), _INFO, idempotency_key)

    @operation
    def reopen(self, *, idempotency_key: str | None = None) -> Call[CellInfo]:
        return self._call(api.Reopen(), _INFO, idempotency_key)

    @operation
    def delete(
        self,
        *,
        now: bool = False,
        deleted_at: datetime | None = None,
        expected_event_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> Call[None]:
        """Into the trash, or with `now` for good. The cell's lock and wake-ups go with it.

        With `deleted_at`, `now` erases that copy from the trash, and leaves a live cell alone.
        `expected_event_id` must be the id of the cell's newest event.
        """
        hold = None if deleted_at else self._hold
        request = api.Delete(now, _copy(deleted_at), expected_event_id)
        return self._call(request, lambda _: hold.end() if hold else None, idempotency_key)

    @operation
    def undelete(
        self,
        *,
        deleted_at: datetime | None = None,
        replace: bool = False,
        unless: Iterable[Cause] = (),
        idempotency_key: str | None = None,
    ) -> Call[CellInfo]:
        """Bring back the id's latest copy in the trash, or that of `deleted_at`. Raises `CellNotFound`.

        If the id is in use it raises `CellExists`, or with `replace` moves that cell to the trash. It raises
        `Conflict` if one of the causes in `unless` holds for the copy.
        """
        return self._call(UndeleteCell(_copy(deleted_at), replace, list(unless)), _INFO, idempotency_key)

    @operation
    def clear(self, *, preempt: bool = False, idempotency_key: str | None = None) -> Call[CellInfo]:
        """Erase all that the cell holds, and keep its name, metadata, kind, caller and expiry.

        While another holds the cell's lock this raises `CellLocked`; `preempt` ends that lock instead.
        """
        return self._call(api.ClearCell(preempt), _INFO, idempotency_key)

    @operation
    def redact(
        self,
        sequences: Iterable[int] = (),
        keys: Iterable[str] = (),
        *,
        deleted_at: datetime | None = None,
        idempotency_key: str | None = None,
    ) -> Call[ForkList]:
        """Erase these events' payloads and KV keys' values. Returns the forks, which keep their copies.

        If the cell is in the trash, it is redacted there. `deleted_at` chooses among the id's copies.
        """
        op = ops.redact(sequences, keys)
        return self._call(
            RedactCell(op.sequences, op.keys, _copy(deleted_at)), ForkList.read, idempotency_key
        )

    @operation
    def backup(self) -> Call[None]:
        """Return once the bucket alone holds the cell."""
        return self._call(api.BackUpCell(), nothing)

    @operation
    def evict(self) -> Call[bool]:
        """Back the cell up and take it off its worker, unless it is in use. Returns whether it has left."""
        return self._call(api.EvictCell(), lambda result: _STATUS(result) == "evicted")

    @operation
    def token(
        self,
        ttl_seconds: int | None = None,
        *,
        scope: TokenScope = "events",
        event_types: str | Iterable[str] | None = None,
    ) -> Call[str]:
        """A token for a browser, which reads this cell's events, or with `scope="all"` all of it.

        With `event_types`, it shows no event of another type. Only over HTTP.
        """
        if event_types is not None:
            event_types = [event_types] if isinstance(event_types, str) else list(event_types)
        return self._call(api.IssueToken(ttl_seconds, scope, event_types), _TOKEN)

    @operation
    def export(self) -> Call[dict[str, Any]]:
        """The export document, whole. For a large cell, use `export_to`."""
        return self._call(Export(), jsontext.loads)

    @task
    async def export_to(
        self,
        file: transfer.File,
        *,
        format: Literal["json", "sqlite"] = "json",
        progress: transfer.Progress | None = None,
    ) -> int:
        """Write the export document, or the cell's own file, in bounded memory. Returns its size."""
        return await transfer.export_to(self._connection, self.id, file, format, progress)
