"""`CellqStore`: LangGraph's long-term store, as the documents of one cell.

The cell filters, ranks and expires them. Texts are embedded here, by the store's own `index`. As in
LangGraph's stores, a batch's reads see none of its writes.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    get_text_at_path,
    validate_op_namespace,
)

from cellq import background
from cellq.adapters.base import Server, batches, connect, defaults_of, escape
from cellq.adapters.langgraph import copying
from cellq.adapters.langgraph.callers import caller_in
from cellq.adapters.langgraph.copying import Blocking
from cellq.cell.documents import Documents
from cellq_core.api.documents import (
    Document,
    DocumentQuery,
    Found,
    GetDocument,
    ListNamespaces,
    Name,
    NewDocument,
    SearchDocuments,
    WriteDocuments,
)
from cellq_core.api.records import MOST_QUERIES
from cellq_core.errors import CellNotFound, InvalidRequest
from cellq_core.json import jsontext

_PREFIX = "langgraph-store/"
# A write holds up its cell's shard, so a long batch goes as several.
_WRITE_AT_ONCE = 500

# Gives the end user whose items a namespace holds, or None.
Whose = Callable[[tuple[str, ...]], str | None]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _labels(namespace: Iterable[str]) -> list[bytes]:
    return list(map(_bytes, namespace))


def _json(what: str, value: Mapping[str, Any]) -> bytes:
    """Refuses what would come back as something else, such as bytes, a time or a tuple."""
    text = jsontext.dumps(given := dict(value))
    if jsontext.loads(text) != given:
        raise InvalidRequest(
            f"The {what} would not come back from JSON as it is: make each tuple a list, and each key text."
        )
    return text


def _ms(moment: datetime) -> int:
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def _fields(document: Document) -> dict[str, Any]:
    return {
        "namespace": tuple(map(_text, document.namespace)),
        "key": _text(document.key),
        "value": jsontext.loads(bytes(document.value)),
        "created_at": datetime.fromisoformat(document.created_at),
        "updated_at": datetime.fromisoformat(document.updated_at),
    }


def _result(op: Op, found: Found) -> Result:
    if isinstance(op, GetOp):
        return Item(**_fields(found.documents[0])) if found.documents else None
    if isinstance(op, SearchOp):
        return [SearchItem(**_fields(document), score=document.score) for document in found.documents]
    return [tuple(map(_text, labels)) for labels in found.namespaces]


def _size_of(name: Name) -> int:
    held = len(name.value) + sum(map(len, name.vectors)) if isinstance(name, NewDocument) else 0
    return held + len(name.key) + sum(map(len, name.namespace))


class _Copied(PutOp):
    """A put that keeps the times of another store's item."""

    item: Item


def _put_of(item: Item, target: BaseStore) -> PutOp:
    """No store tells how long an item has left, so it gets the target's default."""
    ttl = (target.ttl_config or {}).get("default_ttl") if target.supports_ttl else None
    op = _Copied(tuple(item.namespace), item.key, item.value, None, ttl)
    op.item = item
    return op if isinstance(target, CellqStore) else PutOp(*op)


async def _copy(source: Any, target: BaseStore, writer: Any) -> int:
    count = 0
    async for items in copying.items_in(source):
        for some in batches(items, lambda _: 0, _WRITE_AT_ONCE):
            await writer.abatch([_put_of(item, target) for item in some])
        count += len(items)
    return count


class _Batch:
    """A batch's ops, and the texts that have to be embedded before it can be sent."""

    def __init__(self, ops: Iterable[Op], index: IndexConfig | None, whose: Whose) -> None:
        self.ops, self._index, self._whose = list(ops), index, whose
        for op in self.ops:
            validate_op_namespace(op)
        last = {(tuple(op.namespace), op.key): op for op in self.ops if isinstance(op, PutOp)}
        self.deletes = [
            Name(_labels(op.namespace), _bytes(op.key)) for op in last.values() if op.value is None
        ]
        values = [(op, dict(op.value)) for op in last.values() if op.value is not None]
        self._puts = [(op, _json("value", value), self._texts_in(op, value)) for op, value in values]
        self.texts = list(dict.fromkeys(text for _, _, texts in self._puts for text in texts))
        searches = [op for op in self.ops if isinstance(op, SearchOp)] if index else []
        self.questions = list(dict.fromkeys(op.query for op in searches if op.query))

    def puts(self, embedded: Sequence[Sequence[float]]) -> list[NewDocument]:
        vectors = self._packed(self.texts, embedded)
        return [
            NewDocument(
                _labels(op.namespace),
                _bytes(op.key),
                value,
                [vectors[text] for text in texts],
                None if op.ttl is None else math.ceil(op.ttl * 60_000),
                _ms(op.item.created_at) if isinstance(op, _Copied) else None,
                _ms(op.item.updated_at) if isinstance(op, _Copied) else None,
                caller_id=self._whose(tuple(op.namespace)),
            )
            for op, value, texts in self._puts
        ]

    def queries(self, embedded: Sequence[Sequence[float]]) -> list[DocumentQuery]:
        vectors = self._packed(self.questions, embedded)
        return [self._query(op, vectors) for op in self.ops if not isinstance(op, PutOp)]

    def _texts_in(self, op: PutOp, value: Any) -> list[str]:
        if not self._index or op.index is False:
            return []
        paths = (self._index.get("fields") or ["$"]) if op.index is None else op.index
        return list(dict.fromkeys(text for path in paths for text in get_text_at_path(value, path)))

    def _packed(self, texts: list[str], vectors: Sequence[Sequence[float]]) -> dict[str, bytes]:
        if len(vectors) != len(texts):
            raise ValueError(f"The index's embed gave {len(vectors)} vectors for {len(texts)} texts.")
        for vector in vectors:
            if len(vector) != (dims := (self._index or {}).get("dims", len(vector))):
                raise ValueError(f"The index's dims is {dims}, but its embed gave {len(vector)} numbers.")
        return {text: struct.pack(f"<{len(v)}f", *v) for text, v in zip(texts, vectors, strict=True)}

    def _query(self, op: GetOp | SearchOp | ListNamespacesOp, vectors: dict[str, bytes]) -> DocumentQuery:
        if isinstance(op, GetOp):
            return GetDocument(_labels(op.namespace), _bytes(op.key))
        if isinstance(op, SearchOp):
            wanted, vector = _json("filter", op.filter or {}), vectors.get(op.query or "")
            return SearchDocuments(
                _labels(op.namespace_prefix), wanted, vector, limit=op.limit, offset=op.offset
            )
        patterns: dict[str, list[list[bytes]]] = {"prefix": [], "suffix": []}
        for condition in op.match_conditions or ():
            patterns[condition.match_type].append(_labels(condition.path))
        return ListNamespaces(
            patterns["prefix"], patterns["suffix"], op.max_depth, limit=op.limit, offset=op.offset
        )


class CellqStore(BaseStore):
    """Stores with different `name`s are different cells. `index` and `ttl` are as for LangGraph's stores.

    An item belongs to `caller_id`, or without one to the caller of the run that put it last. `idle_seconds`
    is the default of `ttl`.
    """

    supports_ttl = True

    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        name: str = "default",
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        caller_id: str | Whose | None = None,
        idle_seconds: int | None = None,
    ) -> None:
        defaults_of(None if callable(caller_id) else caller_id, idle_seconds)
        if idle_seconds is not None:
            if ttl and ttl.get("default_ttl") is not None:
                raise InvalidRequest("Give a store idle_seconds or a default_ttl, not both.")
            ttl = (ttl or TTLConfig()) | TTLConfig(default_ttl=idle_seconds / 60)
        self._caller_id = caller_id
        self.cell = connect(url, api_key).cell(_PREFIX + escape(name, 400))
        self._documents = Documents(self.cell)
        self.index_config, self.ttl_config = index, ttl
        self.embeddings = ensure_embeddings(index.get("embed")) if index else None

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        batch, model = _Batch(ops, self.index_config, self._whose), self.embeddings
        texts = model.embed_documents(batch.texts) if model and batch.texts else []
        questions = [model.embed_query(text) for text in batch.questions] if model else []
        return background.run(self._run(batch, batch.queries(questions), batch.puts(texts)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        batch, model = _Batch(ops, self.index_config, self._whose), self.embeddings
        texts = await model.aembed_documents(batch.texts) if model and batch.texts else []
        questions = [await model.aembed_query(text) for text in batch.questions] if model else []
        return await self._run(batch, batch.queries(questions), batch.puts(texts))

    def copy_from(self, source: BaseStore) -> int:
        """Copy every item of another store, with its times, and count them. It can be run again."""
        return copying.finish(_copy(Blocking(source), self, Blocking(self)))

    def copy_to(self, target: BaseStore) -> int:
        """The other way."""
        return copying.finish(_copy(Blocking(self), target, Blocking(target)))

    async def acopy_from(self, source: BaseStore) -> int:
        return await _copy(source, self, self)

    async def acopy_to(self, target: BaseStore) -> int:
        return await _copy(self, target, target)

    def _whose(self, namespace: tuple[str, ...]) -> str | None:
        given = self._caller_id(namespace) if callable(self._caller_id) else self._caller_id
        if self._caller_id is None:
            return caller_in((var_child_runnable_config.get() or {}).get("configurable", {}))
        return None if given is None else str(given)

    async def _run(
        self, batch: _Batch, queries: list[DocumentQuery], puts: list[NewDocument]
    ) -> list[Result]:
        requests = batches(queries, lambda query: len(msgspec.msgpack.encode(query)), MOST_QUERIES)
        answers = iter([found for some in requests for found in await self._read(some)])
        results: list[Result] = []
        refreshes: list[Name] = []
        for op in batch.ops:
            if isinstance(op, PutOp):
                results.append(None)
                continue
            found = next(answers)
            results.append(_result(op, found))
            if not isinstance(op, ListNamespacesOp) and op.refresh_ttl:
                refreshes += (Name(d.namespace, d.key) for d in found.documents if d.ttl_ms is not None)
        changes = [
            *(("refresh", n) for n in refreshes),
            *(("delete", n) for n in batch.deletes),
            *(("put", n) for n in puts),
        ]
        for some in batches(changes, lambda change: _size_of(change[1]), _WRITE_AT_ONCE):
            command = WriteDocuments()
            for field, name in some:
                getattr(command, field).append(name)
            await self._documents.write(command)
        return results

    async def _read(self, queries: list[DocumentQuery]) -> list[Found]:
        try:
            return await self._documents.read(queries)
        except CellNotFound:
            return [Found() for _ in queries]
