"""Routes on a cell's documents."""

from collections.abc import AsyncIterator

from msgspec import UNSET, Raw, Struct, UnsetType

from cellq_core.commands.documents import (
    DocumentsRead,
    GetDocument,
    ListNamespaces,
    Name,
    NewDocument,
    ReadDocuments,
    SearchDocuments,
    WriteDocuments,
)
from cellq_core.shapes import Done
from cellq_gateway.call import IDEMPOTENT, Call
from cellq_gateway.routing import CELL, route


class DocumentBody(Name):
    value: Raw
    vectors: list[bytes] = []
    ttl_ms: int | None = None


class WriteDocumentsBody(Struct):
    refresh: list[Name] = []
    delete: list[Name] = []
    put: list[DocumentBody] = []


class SearchBody(Struct, tag_field="op", tag="search", forbid_unknown_fields=True):
    namespace: list[bytes] = []
    filter: Raw | UnsetType = UNSET
    vector: bytes | None = None
    limit: int = 10
    offset: int = 0

    def query(self) -> SearchDocuments:
        wanted = b"{}" if self.filter is UNSET else bytes(self.filter)
        return SearchDocuments(self.namespace, wanted, self.vector, limit=self.limit, offset=self.offset)


class ReadDocumentsBody(Struct):
    queries: list[GetDocument | SearchBody | ListNamespaces]


@route("POST", f"{CELL}/documents", needs="write", answers=Done, headers=IDEMPOTENT)
async def write_documents(call: Call, body: WriteDocumentsBody) -> bytes:
    """Refresh, delete and store documents, all or none."""
    put = [NewDocument(d.namespace, d.key, bytes(d.value), d.vectors, d.ttl_ms) for d in body.put]
    return await call.write(WriteDocuments(body.refresh, body.delete, put))


@route("POST", f"{CELL}/documents/read", needs="read", answers=DocumentsRead)
async def read_documents(call: Call, body: ReadDocumentsBody) -> AsyncIterator[bytes]:
    """Get documents, search them and list their namespaces, from one state of the cell."""
    queries = [each.query() if isinstance(each, SearchBody) else each for each in body.queries]
    return call.read_pieces(ReadDocuments(queries))
