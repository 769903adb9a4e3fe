"""Documents: JSON objects under a namespace and a key, which the cell can filter, rank and expire.

They are kept in records, so forks, exports and deletion cover them. Labels and keys are bytes, so that any
string of any language can be one.
"""

from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import CELL, Read, Write, check_count, check_filter, check_items, declare
from cellq_core.api.forms import Json
from cellq_core.api.records import KEY_BYTES, MOST_OPS, MOST_QUERIES
from cellq_core.api.shapes import Done
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.json import jsontext

KIND = "documents"
OPERATORS = ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")
JOINERS = ("$and", "$or")
FILTER_BYTES = 2**20
MOST_PATTERNS = 1000
LATEST_MS = 2**47 - 1
_NAME_BYTES = KEY_BYTES - 96


def _check_name(namespace: list[bytes], key: bytes = b"") -> None:
    if not all(label and b"\0" not in label for label in namespace):
        raise InvalidRequest("A namespace's label is empty or holds a NUL.")
    if sum(map(len, namespace)) + len(namespace) + len(key) > _NAME_BYTES:
        raise InvalidRequest(f"A document's namespace and key are over {_NAME_BYTES} bytes long.")


def _check_vectors(vectors: list[bytes]) -> None:
    if any(not vector or len(vector) % 4 for vector in vectors):
        raise InvalidRequest("A vector is one or more little-endian 32-bit floats.")


def _check_object(what: str, text: bytes) -> None:
    if not text.lstrip().startswith(b"{"):
        raise InvalidRequest(f"A {what} is a JSON object.")


def is_comparison(wanted: dict[str, Any]) -> bool:
    return any(name.startswith("$") for name in wanted)


def _check_operators(wanted: Any) -> None:
    if isinstance(wanted, dict) and is_comparison(wanted):
        if not set(wanted).issubset(OPERATORS):
            raise InvalidRequest(f"A filter's operators are {', '.join(OPERATORS)}.")
    elif isinstance(wanted, dict | list):
        for part in wanted.values() if isinstance(wanted, dict) else wanted:
            _check_operators(part)


def _check_filter(wanted: dict[str, Any]) -> None:
    for name, part in wanted.items():
        if not name.startswith("$"):
            _check_operators(part)
        elif name not in JOINERS:
            raise InvalidRequest(
                f"At the top of a filter stand the names of fields, {' and '.join(JOINERS)}."
            )
        elif not (isinstance(part, list) and part and all(isinstance(each, dict) and each for each in part)):
            raise InvalidRequest(f"A filter's {name} is a list of one or more filters, none of them empty.")
        else:
            for each in part:
                _check_filter(each)


class Document(Struct):
    namespace: list[bytes]
    key: bytes
    value: Raw
    created_at: str
    updated_at: str
    ttl_ms: int | None
    score: float | None


class Found(Struct):
    documents: list[Document] = []
    namespaces: list[list[bytes]] = []


class DocumentsRead(Struct):
    results: list[Found]


class Name(Struct, omit_defaults=True, forbid_unknown_fields=True):
    namespace: list[bytes]
    key: bytes


class NewDocument(Name):
    value: Json
    vectors: list[bytes] = []
    ttl_ms: int | None = None
    # For a document that is copied from elsewhere: its times there, in ms since 1970.
    created_ms: int | None = None
    updated_ms: int | None = None
    # The end user whose it is.
    caller_id: str | None = None


@declare("write_documents", "POST", f"{CELL}/documents", Done)
class WriteDocuments(Write, tag="write_documents"):
    """Start the TTL of some documents again, delete others, and then store the last: all or none."""

    refresh: list[Name] = []
    delete: list[Name] = []
    put: list[NewDocument] = []

    def check(self) -> None:
        if len(self.refresh) + len(self.delete) + len(self.put) > MOST_OPS:
            raise TooLarge(f"A write names at most {MOST_OPS} documents.")
        names = (*self.refresh, *self.delete, *self.put)
        vectors = sum(len(document.vectors) for document in self.put)
        check_items("labels and vectors", sum(len(name.namespace) for name in names) + vectors)
        for name in names:
            _check_name(name.namespace, name.key)
        for document in self.put:
            _check_object("document's value", document.value)
            _check_vectors(document.vectors)
            check_filter("caller_id", document.caller_id)
            check_count("ttl_ms", document.ttl_ms, 0, 1000 * limits.TTL_SECONDS)
            check_count("created_ms", document.created_ms, 0, LATEST_MS)
            check_count("updated_ms", document.updated_ms, 0, LATEST_MS)

    def request(self) -> object:
        return replace(self, put=[replace(each, value=jsontext.canonical(each.value)) for each in self.put])

    @property
    def audit(self) -> str:
        return "delete_documents" if self.delete else ""


class ExpireDocuments(Write, tag="expire_documents"):
    """Deletes some of the documents whose time is up at this position. Answers `Expired`."""


class GetDocument(Name, tag_field="op", tag="get"):
    def check(self) -> None:
        _check_name(self.namespace, self.key)


class _Paged(Struct, tag_field="op", kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    limit: int = 10
    offset: int = 0

    def check(self) -> None:
        check_count("limit", self.limit, 0, limits.INTEGER // 2)
        check_count("offset", self.offset, 0, limits.INTEGER // 2)


class SearchDocuments(_Paged, tag="search"):
    """The documents under a namespace that pass a filter: nearest to `vector` first, or else last put."""

    namespace: list[bytes] = []
    filter: Json = b"{}"
    vector: bytes | None = None

    def check(self) -> None:
        super().check()
        _check_name(self.namespace)
        _check_vectors([] if self.vector is None else [self.vector])
        if len(self.filter) > FILTER_BYTES:
            raise TooLarge(f"A filter is over {FILTER_BYTES // 2**20} MiB.")
        _check_object("filter", self.filter)
        jsontext.check_nesting(self.filter)
        _check_filter(jsontext.loads(self.filter))


class ListNamespaces(_Paged, tag="namespaces"):
    """The namespaces that fit every pattern, in order and cut to `depth`. The label `*` fits any."""

    prefixes: list[list[bytes]] = []
    suffixes: list[list[bytes]] = []
    depth: int | None = None

    def check(self) -> None:
        super().check()
        check_count("depth", self.depth)
        if len(self.prefixes) + len(self.suffixes) > MOST_PATTERNS:
            raise TooLarge(f"A query holds at most {MOST_PATTERNS} prefixes and suffixes.")
        for pattern in (*self.prefixes, *self.suffixes):
            _check_name(pattern)


DocumentQuery = GetDocument | SearchDocuments | ListNamespaces


def _items_in(query: DocumentQuery) -> int:
    if isinstance(query, ListNamespaces):
        return sum(1 + len(pattern) for pattern in (*query.prefixes, *query.suffixes))
    return len(query.namespace)


@declare("read_documents", "POST", f"{CELL}/documents/read", DocumentsRead)
class ReadDocuments(Read, tag="read_documents"):
    """Get documents, search them and list their namespaces, from one state of the cell."""

    queries: list[DocumentQuery]

    def check(self) -> None:
        if len(self.queries) > MOST_QUERIES:
            raise TooLarge(f"A read holds at most {MOST_QUERIES} queries.")
        check_items("labels and patterns", sum(map(_items_in, self.queries)))
        for query in self.queries:
            query.check()


class Expired(Struct):
    has_more: bool
