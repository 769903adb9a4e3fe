"""Calls on a cell's documents, for the adapters."""

from cellq.cell.handle import Handle
from cellq.methods import Awaiting, operation
from cellq.models import field_reader, nothing
from cellq.transports.call import Call
from cellq_core.api.documents import DocumentQuery, Found, ReadDocuments, WriteDocuments

_RESULTS = field_reader("results", list[Found], raw=True)


class Documents(Handle, Awaiting):
    def __init__(self, cell: Handle) -> None:
        super().__init__(cell._connection, cell.id)

    @operation
    def write(self, command: WriteDocuments, idempotency_key: str | None = None) -> Call[None]:
        return self._call(command, nothing, idempotency_key)

    @operation
    def read(self, queries: list[DocumentQuery]) -> Call[list[Found]]:
        return self._call(ReadDocuments(queries), _RESULTS)
