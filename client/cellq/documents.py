"""Calls on a cell's documents, for the LangGraph store."""

from msgspec import Raw
from msgspec.structs import asdict

from cellq.calls import Awaiting, Call, Request, body, cell_path, key_for, operation
from cellq.handle import Handle
from cellq.models import field_reader, nothing
from cellq_core.commands.documents import DocumentQuery, Found, ReadDocuments, SearchDocuments, WriteDocuments

_RESULTS = field_reader("results", list[Found], raw=True)


def _http_form(query: DocumentQuery) -> object:
    if isinstance(query, SearchDocuments):
        return {"op": "search", **asdict(query), "filter": Raw(query.filter)}
    return query


class Documents(Handle, Awaiting):
    def __init__(self, cell: Handle) -> None:
        super().__init__(cell._connection, cell.id)

    @operation
    def write(self, command: WriteDocuments) -> Call[None]:
        def http() -> Request:
            put = [asdict(document) | {"value": Raw(document.value)} for document in command.put]
            fields = body(refresh=command.refresh, delete=command.delete, put=put)
            return Request("POST", cell_path(self.id, "/documents"), fields)

        return Call(self.id, command, http, nothing, key_for(None))

    @operation
    def read(self, queries: list[DocumentQuery]) -> Call[list[Found]]:
        def http() -> Request:
            fields = body(queries=list(map(_http_form, queries)))
            return Request("POST", cell_path(self.id, "/documents/read"), fields)

        return Call(self.id, ReadDocuments(queries), http, _RESULTS)
