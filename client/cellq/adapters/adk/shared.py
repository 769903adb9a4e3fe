"""The `app:` and `user:` state, which spans sessions. Each key is a document in one cell of the app.

A session's commit cannot change that cell too. So the commit leaves the change in a record of the session's,
which is emptied once the change is made. Whoever next reads the session finishes a change that was cut short,
and its idempotency key lets it apply only once.
"""

from contextlib import suppress
from typing import Any

import msgspec

from cellq import ops
from cellq.adapters.adk import names
from cellq.cell import AsyncCell
from cellq.cell.documents import Documents
from cellq.client import AsyncClient
from cellq.models import to_json
from cellq_core.api.documents import NewDocument, SearchDocuments, WriteDocuments
from cellq_core.api.records import PutRecord, RecordQuery
from cellq_core.errors import CellClosed, CellNotFound, VersionConflict
from cellq_core.identity import new_key
from cellq_core.json import jsontext

_PENDING = b"adk/pending"
_ALL = 2**31


class _Change(msgspec.Struct):
    key: str
    # For a fork under another app's or user's name, whose change this is not.
    namespace: list[bytes]
    caller_id: str | None
    deltas: dict[str, dict[str, bytes]]


class SharedState:
    """As one user of an app sees it."""

    def __init__(self, client: AsyncClient, app_name: str, user_id: str) -> None:
        self._documents = Documents(client.cell(names.path(names.STATE, app_name)))
        self._namespaces = {"app": [b"app"], "user": [b"user", names.part(user_id).encode()]}
        self._whose = [self._documents.id.encode(), *self._namespaces["user"]]

    async def read(self) -> dict[str, Any]:
        """With their prefixes."""
        queries = [SearchDocuments(namespace, limit=_ALL) for namespace in self._namespaces.values()]
        with suppress(CellNotFound):
            return {
                f"{scope}:{document.key.decode()}": jsontext.loads(document.value)["value"]
                for scope, found in zip(self._namespaces, await self._documents.read([*queries]), strict=True)
                for document in reversed(found.documents)
            }
        return {}

    def pending(self, deltas: dict[str, dict[str, Any]], caller_id: str | None) -> list[PutRecord]:
        """For the session's commit: the record of a change, if there is one. A bad one is refused now."""
        packed = {
            scope: {key: to_json({"value": value}) for key, value in deltas[scope].items()}
            for scope in self._namespaces
            if deltas[scope]
        }
        self._command(change := _Change(new_key(), self._whose, caller_id, packed)).check()
        return [ops.put_record(_PENDING, msgspec.msgpack.encode(change))] if packed else []

    async def finish(self, session: AsyncCell) -> None:
        for record in (await session.read([RecordQuery(key=_PENDING)])).results[0].records:
            await self.apply(session, record.value, record.version)

    async def apply(self, session: AsyncCell, pending: bytes, version: int | None) -> None:
        if pending:
            change = msgspec.msgpack.decode(pending, type=_Change)
            if change.namespace == self._whose:
                await self._documents.write(self._command(change), change.key)
            with suppress(VersionConflict, CellClosed):
                await session.commit([ops.put_record(_PENDING, b"", expected_version=version)])

    def _command(self, change: _Change) -> WriteDocuments:
        owners = {"app": None, "user": change.caller_id}
        return WriteDocuments(
            put=[
                NewDocument(self._namespaces[scope], key.encode(), value, caller_id=owners[scope])
                for scope, delta in change.deltas.items()
                for key, value in delta.items()
            ]
        )
