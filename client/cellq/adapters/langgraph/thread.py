"""One LangGraph thread, in one cell. A put is one commit, and a get is one read."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from cellq import ops
from cellq.adapters.base import batches
from cellq.adapters.langgraph import layout, pieces
from cellq.adapters.langgraph.codec import Codec
from cellq.adapters.langgraph.layout import CHECKPOINT, WRITE, Saved, Stored, Write
from cellq.adapters.langgraph.ledger import Ledger, delta_channels
from cellq.adapters.langgraph.pieces import Fetched, Head, Memos, Piece, pack
from cellq.cell import AsyncCell
from cellq_core.api.records import MOST_QUERIES, Node, PutRecord, Record, RecordQuery
from cellq_core.errors import CellNotFound, CheckpointNotFound, KeyNotFound

KIND = "langgraph"

_PAGE_RECORDS = 1000
_PAGE_CHECKPOINTS = 32
_ATTEMPTS = 4


def run_mark(run_id: object) -> Piece:
    """A piece that a run's checkpoints link to, so that one lookup tells whether a thread has any."""
    return Piece(b"r" + str(run_id).encode(errors="surrogatepass"))


class Thread:
    """Made for one call. `id` is as the caller gave it, which need not be text."""

    def __init__(
        self, thread_id: Any, cell: AsyncCell, serde: SerializerProtocol, memos: Memos, ledger: Ledger
    ) -> None:
        self.id, self.cell, self.serde = thread_id, cell, serde
        self._memos, self.ledger = memos, ledger
        self._memo = memos.get(cell.id)
        self._codec = Codec(serde, self._memo)
        memos.settle(cell.id)

    def config(self, namespace: str, checkpoint_id: str) -> RunnableConfig:
        return {
            "configurable": {"thread_id": self.id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        }

    def forget(self) -> None:
        self._memos.forget(self.cell.id)

    async def put(
        self,
        namespace: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        rest: dict[str, Any] = dict(checkpoint)
        values, versions = rest.pop("channel_values"), dict(checkpoint["channel_versions"])
        parent = self._memo.heads.get((namespace, parent_id or ""), Head({}, {}))
        channels = {
            name: piece
            for name, piece in parent.channels.items()
            if name not in new_versions and name in versions and versions[name] == parent.versions.get(name)
        }
        channels |= {
            name: self._codec.encode(value) for name, value in values.items() if name not in channels
        }
        marks = [run_mark(run_id)] if (run_id := metadata.get("run_id")) is not None else []
        node = Node(
            pack(Saved(parent_id, self.serde.dumps_typed(rest), self.serde.dumps_typed(metadata))),
            [mark.key for mark in marks],
            {name: piece.key for name, piece in channels.items()},
            layout.checkpoint_key(namespace, parent_id) if parent_id else None,
        )
        record = PutRecord(layout.checkpoint_key(namespace, checkpoint["id"]), pack(node), linked=True)
        parent_key = node.parent or b""
        relied_on = self.ledger.relied_on(self.cell.id, parent_key, delta_channels(metadata, channels))
        # The cell refuses a link to nothing. So the checkpoint first links to these, and is then replaced.
        proof = [PutRecord(record.key, pack(Node(b"", relied_on)), linked=True)] if relied_on else []
        # Noted first, so that a run which goes on after a failed put is refused too.
        self.ledger.note(self.cell.id, record.key, {})
        await self._store([*channels.values(), *marks], [*proof, record], relied_on)
        self.ledger.forget_checkpoint(self.cell.id, parent_key)
        self._memo.note_head(namespace, checkpoint["id"], Head(versions, channels))
        return self.config(namespace, checkpoint["id"])

    async def put_writes(
        self, namespace: str, checkpoint_id: str, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> None:
        owner = layout.checkpoint_key(namespace, checkpoint_id)
        roots, records = [], []
        for index, (channel, value) in enumerate(writes):
            roots.append(self._codec.encode(value))
            write = Write(path, task_id, WRITES_IDX_MAP.get(channel, index), channel, roots[-1].key)
            records.append(layout.put_write(owner, write))
        await self._store(roots, records)
        self.ledger.note(self.cell.id, owner, {r.key: w[0] for r, w in zip(records, writes, strict=True)})

    async def get(self, namespace: str, checkpoint_id: str | None) -> CheckpointTuple | None:
        (found,), fetched = await self._fetch(namespace, [self._query(namespace, checkpoint_id)])
        if not found:
            return None
        head = found[0]
        self.ledger.note(
            self.cell.id, head.key, {layout.write_key(head.key, w): w.channel for w in head.writes}
        )
        return self._tuple(head, fetched, is_head=True)

    async def tuples(self, keys: list[bytes]) -> AsyncIterator[CheckpointTuple]:
        for at in range(0, len(keys), _PAGE_CHECKPOINTS):
            page = keys[at : at + _PAGE_CHECKPOINTS]
            queries = [RecordQuery(key=key, join=WRITE, follow=True) for key in page]
            results, fetched = await self._fetch(layout.address_in(page[0])[0], queries)
            for found in results:
                if found:
                    yield self._tuple(found[0], fetched, is_head=False)

    async def history(
        self, namespace: str, checkpoint_id: str | None, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        query = self._query(namespace, checkpoint_id)
        query.lineage = list(channels)
        (found,), fetched = await self._fetch(namespace, [query])
        if not found and query.key and self.ledger.relied_on(self.cell.id, query.key, channels):
            raise self._gone(query.key)
        seeds, writes = layout.history_in(found[1:], query.lineage)
        histories: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        for channel, key in seeds.items():
            histories[channel]["seed"] = self._codec.decode(fetched[key])
        for write in writes:
            histories[write.channel]["writes"].append(self._pending(write, fetched))
        self._memos.settle(self.cell.id)
        return histories

    async def read(self, queries: list[RecordQuery]) -> list[list[Record]]:
        """A missing cell has no records."""
        try:
            return [page.records for page in (await self.cell.read(queries)).results]
        except CellNotFound:
            return [[] for _ in queries]

    async def scan(
        self, prefix: bytes = CHECKPOINT, end: bytes | None = None, *, values: bool = True, first: int = 0
    ) -> AsyncIterator[list[Record]]:
        """Pages of records, from the highest key down. `first` is how many the first page needs."""
        limit = min(first or _PAGE_RECORDS, _PAGE_RECORDS)
        while True:
            query = RecordQuery(prefix=prefix, end=end, descending=True, limit=limit, values=values)
            (records,) = await self.read([query])
            yield records
            if len(records) < limit:
                return
            end, limit = records[-1].key, _PAGE_RECORDS

    def metadata(self, stored: Stored) -> CheckpointMetadata:
        metadata: CheckpointMetadata = self.serde.loads_typed(stored.saved.metadata)
        return metadata

    def _query(self, namespace: str, checkpoint_id: str | None) -> RecordQuery:
        if checkpoint_id:
            return RecordQuery(key=layout.checkpoint_key(namespace, checkpoint_id), join=WRITE, follow=True)
        prefix = layout.namespace_key(namespace)
        return RecordQuery(prefix=prefix, descending=True, limit=1, join=WRITE, follow=True)

    async def _fetch(self, namespace: str, queries: list[RecordQuery]) -> tuple[list[list[Stored]], Fetched]:
        known = self._memo.known(namespace)
        try:
            result = await self.cell.read(queries, known=known)
        except CellNotFound:
            self.forget()
            return [[] for _ in queries], Fetched(self._memo, {}, [])
        found = [layout.gather(page.records) for page in result.results]
        return found, Fetched(self._memo, known, result.linked)

    def _pending(self, write: Write, fetched: Fetched) -> tuple[str, str, Any]:
        return write.task_id, write.channel, self._codec.decode(fetched[write.piece_key])

    def _tuple(self, stored: Stored, fetched: Fetched, *, is_head: bool) -> CheckpointTuple:
        saved, (namespace, checkpoint_id) = stored.saved, stored.address
        channels = {name: fetched[key] for name, key in stored.node.named.items()}
        checkpoint = self.serde.loads_typed(saved.checkpoint)
        checkpoint["channel_values"] = {name: self._codec.decode(piece) for name, piece in channels.items()}
        writes = [self._pending(write, fetched) for write in stored.writes]
        if is_head:
            self._memo.note_head(
                namespace, checkpoint_id, Head(dict(checkpoint["channel_versions"]), channels)
            )
        self._memos.settle(self.cell.id)
        return CheckpointTuple(
            self.config(namespace, checkpoint_id),
            checkpoint,
            self.serde.loads_typed(saved.metadata),
            self.config(namespace, saved.parent_id) if saved.parent_id else None,
            writes,
        )

    def _gone(self, checkpoint: bytes) -> CheckpointNotFound:
        """The run that gets this ends. The next starts from what is there, and so relies on none of it."""
        self.ledger.forget_checkpoint(self.cell.id, checkpoint)
        return CheckpointNotFound(
            "The checkpoint that this run builds on, or a write to it, has been lost or deleted, and its "
            "delta channels need it. Run the graph again from the thread's present state."
        )

    async def _has_all(self, keys: Sequence[bytes]) -> bool:
        requests = batches((RecordQuery(key=key, values=False) for key in keys), lambda _: 0, MOST_QUERIES)
        return all([all(await self.read(some)) for some in requests])

    async def _store(
        self, roots: list[Piece], records: list[PutRecord], relied_on: Sequence[bytes] = ()
    ) -> None:
        create = ops.create(kind=KIND, metadata={"thread_id": str(self.id)})
        for attempt in range(1, _ATTEMPTS + 1):
            new = pieces.unsent(roots, self._memo.stored if attempt == 1 else {})
            puts = [piece.put() for piece in new]
            commits = list(batches(puts + records, _size_of))
            if len(commits) > 1:
                # The pieces go ahead, so that the records still apply all at once.
                commits = [*batches(puts, _size_of), records]
            try:
                for commit in commits:
                    await self.cell.commit(commit, create=create)
                break
            except KeyNotFound:
                # Since the memo was made, the thread was pruned, deleted or replaced, or writes were lost.
                if not await self._has_all(relied_on):
                    raise self._gone(relied_on[0]) from None
                if attempt == _ATTEMPTS:
                    raise
                self._memo.stored = {}
        self._memo.note_stored(new)
        self._memos.settle(self.cell.id)


def _size_of(put: PutRecord) -> int:
    return len(put.key) + len(put.value)
