"""Operations on a cell as a whole: its description, its end, and its copies."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Raw, UnsetType

from cellq import transfer
from cellq.calls import Call, Request, body, cell_path, check, key_for, operation, task
from cellq.handle import Handle
from cellq.models import CellInfo, RawCellInfo, field_reader, nothing, to_json
from cellq_core import jsontext, operations
from cellq_core.commands import cells as commands
from cellq_core.commands.history import Redact
from cellq_core.errors import CellNotFound

T = TypeVar("T")

_INFO = field_reader("cell", CellInfo)
_RAW_INFO = field_reader("cell", RawCellInfo, raw=True)
_FORKS = field_reader("forks", list[str])
_STATUS = field_reader("status", str)
_TOKEN = field_reader("token", str)


class Lifecycle(Handle):
    @operation
    def info(self, *, raw: bool = False) -> Call[CellInfo]:
        """The cell's description. With `raw`, its metadata stays JSON."""
        return self._get(commands.GetCell(), "", _RAW_INFO if raw else _INFO)

    @task
    async def exists(self) -> bool:
        try:
            await self._connection.run(self._get(commands.GetCell(), "", nothing))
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
        idempotency_key: str | None = None,
    ) -> Call[CellInfo]:
        """Change the fields that are given. Metadata is replaced whole; None clears a summary or a TTL."""
        command = commands.Patch(name, None if metadata is None else to_json(metadata), summary, ttl_seconds)
        fields = {
            "name": UNSET if name is None else name,
            "metadata": UNSET if command.metadata is None else Raw(command.metadata),
            "summary": summary,
            "ttl_seconds": ttl_seconds,
        }

        def http() -> Request:
            given = {field: value for field, value in fields.items() if value is not UNSET}
            return Request("PATCH", cell_path(self.id), msgspec.json.encode(given))

        return Call(self.id, command, http, _INFO, key_for(idempotency_key))

    @operation
    def close(
        self,
        outcome: Literal["success", "failure", "aborted"],
        summary: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Call[CellInfo]:
        """End the session. A closed cell refuses appends, KV writes and restores."""
        command = commands.Close(outcome, summary)
        return self._post(command, "/close", _INFO, idempotency_key, outcome=outcome, summary=summary)

    @operation
    def reopen(self, *, idempotency_key: str | None = None) -> Call[CellInfo]:
        return self._post(commands.Reopen(), "/reopen", _INFO, idempotency_key)

    @operation
    def delete(self, *, idempotency_key: str | None = None) -> Call[None]:
        return self._delete(commands.Delete(), "", idempotency_key)

    @operation
    def redact(
        self, sequences: Iterable[int] = (), keys: Iterable[str] = (), *, idempotency_key: str | None = None
    ) -> Call[list[str]]:
        """Erase these events' payloads and KV keys' values. Returns the forks, which keep their copies."""
        command = Redact(list(sequences), [keys] if isinstance(keys, str) else list(keys))
        check(command)
        key = key_for(idempotency_key)
        call = self._post(command, "/redact", _FORKS, key, sequences=command.sequences, keys=command.keys)
        call.direct = lambda sender, workspace: operations.redact(sender, workspace, self.id, command, key)
        return call

    def _backup(self, route: str, evict: bool, read: Callable[[bytes], T]) -> Call[T]:
        request = Request("POST", cell_path(self.id, route), body())
        return Call(self.id, commands.Backup(evict), lambda: request, read, slow=True)

    @operation
    def backup(self) -> Call[None]:
        """Return once the bucket alone holds the cell."""
        return self._backup("/backup", evict=False, read=nothing)

    @operation
    def evict(self) -> Call[bool]:
        """Back the cell up and take it off its worker, unless it is in use. Returns whether it has left."""
        return self._backup("/evict", evict=True, read=lambda result: _STATUS(result) == "evicted")

    @operation
    def token(self, ttl_seconds: int | None = None) -> Call[str]:
        """A token that can read this cell and nothing else, for a browser. Only over HTTP."""
        request = Request("POST", cell_path(self.id, "/tokens"), body(ttl_seconds=ttl_seconds))
        return Call(self.id, None, lambda: request, _TOKEN)

    @operation
    def export(self) -> Call[dict[str, Any]]:
        """The export document, whole. For a large cell, use `export_to`."""
        return self._get(commands.Export(), "/export", jsontext.loads)

    @task
    async def export_to(self, file: transfer.File, *, progress: transfer.Progress | None = None) -> int:
        """Write the export document to a path or a binary file, in bounded memory. Returns its size."""
        return await transfer.export_to(self._connection, self.id, file, progress)
