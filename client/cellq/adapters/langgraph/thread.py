"""One LangGraph thread, in one cell: reading it, which takes one request, and storing records in it."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from cellq import ops
from cellq.adapters.base import batches
from cellq.adapters.langgraph import layout, pieces
from cellq.adapters.langgraph.codec import Codec
from cellq.adapters.langgraph.layout import Stored, Write
from cellq.adapters.langgraph.ledger import Ledger
from cellq.adapters.langgraph.pieces import Fetched, Head, Memos, Piece
from cellq.cell import AsyncCell
from cellq_core import threads
from cellq_core.api.cells import Create, Defaults
from cellq_core.api.records import MOST_QUERIES, PutRecord, Record, RecordQuery
from cellq_core.errors import CellNotFound, CheckpointNotFound, KeyNotFound
from cellq_core.threads import CHECKPOINT, DIGEST, WRITE

_PAGE_RECORDS = 1000
_PAGE_CHECKPOINTS = 32
_ATTEMPTS = 4
# How long a write may wait to see the put that it has overtaken, which another thread is about to call.
_PUT_SECONDS = 5
# A digest can be read as a checkpoint, for whoever walks from parent to parent. Its id sorts first.
_DIGEST_ID = "0-before-"


def description_of(thread_id: Any) -> Create:
    return ops.create(kind=threads.KIND, metadata={"thread_id": str(thread_id)})


class Thread:
    """Made for one call. `id` is as the caller gave it, which need not be text."""

    def __init__(
        self,
        thread_id: Any,
        cell: AsyncCell,
        serde: SerializerProtocol,
        memos: Memos,
        ledger: Ledger,
        defaults: Defaults | None,
    ) -> None:
        self.id, self.cell, self.serde = thread_id, cell, serde
        self._memos, self.ledger, self._defaults = memos, ledger, defaults
        self.memo = memos.get(cell.id, serde)
        self.codec = Codec(serde, self.memo)
        memos.settle(cell.id)

    def config(self, namespace: str, checkpoint_id: str) -> RunnableConfig:
        return {
            "configurable": {"thread_id": self.id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        }

    def forget(self) -> None:
        self._memos.forget(self.cell.id)

    async def has_checkpoints(self) -> bool:
        async for page in self.scan(values=False, first=1):
            if page:
                return True
        return False

    async def get(self, namespace: str, checkpoint_id: str | None) -> CheckpointTuple | None:
        (found,), fetched = await self._fetch(namespace, [self._query(namespace, checkpoint_id)])
        if not found:
            if not (namespace or checkpoint_id):
                self.ledger.note_empty(self.cell.id)
            is_digest = checkpoint_id and checkpoint_id.startswith(_DIGEST_ID)
            return await self._digest(namespace, checkpoint_id) if checkpoint_id and is_digest else None
        head = found[0]
        self.ledger.note_stored(self.cell.id, head.key, is_latest=not checkpoint_id)
        self.ledger.note(
            self.cell.id, head.key, {layout.write_key(head.key, w): w.channel for w in head.writes}
        )
        return self._tuple(head, fetched, is_head=True)

    async def tuples(self, keys: list[bytes]) -> AsyncIterator[CheckpointTuple]:
        for at in range(0, len(keys), _PAGE_CHECKPOINTS):
            page = keys[at : at + _PAGE_CHECKPOINTS]
            queries = [RecordQuery(key=key, join=WRITE, follow=True) for key in page]
            results, fetched = await self._fetch(threads.address_in(page[0])[0], queries)
            for found in results:
                if found:
                    yield self._tuple(found[0], fetched, is_head=False)

    async def history(
        self, namespace: str, checkpoint_id: str | None, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        found, fetched = await self.lineage(namespace, checkpoint_id, channels)
        key = threads.checkpoint_key(namespace, checkpoint_id or "")
        if not found and self.ledger.relied_on(self.cell.id, key, channels):
            raise self._gone()
        seeds, writes = layout.history_in(found[1:], list(channels))
        histories: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        for channel, key in seeds.items():
            histories[channel]["seed"] = self.codec.decode(fetched[key])
        for write in writes:
            histories[write.channel]["writes"] += self._pending([write], fetched)
        self._memos.settle(self.cell.id)
        return histories

    async def lineage(
        self, namespace: str, checkpoint_id: str | None, channels: Sequence[str]
    ) -> tuple[list[Stored], Fetched]:
        """The checkpoint, and then the ancestors that these delta channels need."""
        query = self._query(namespace, checkpoint_id)
        query.lineage = list(channels)
        (found,), fetched = await self._fetch(namespace, [query])
        return found, fetched

    async def read(self, queries: list[RecordQuery]) -> list[list[Record]]:
        """A missing cell has no records."""
        try:
            return [page.records for page in (await self.cell.read(queries)).results]
        except CellNotFound:
            return [[] for _ in queries]

    async def follow(self, namespace: str, queries: list[RecordQuery]) -> tuple[list[list[Record]], Fetched]:
        """The records, and the pieces that they lead to."""
        known = self.memo.known(namespace)
        try:
            result = await self.cell.read(queries, known=known)
        except CellNotFound:
            self.forget()
            return [[] for _ in queries], Fetched(self.memo, {}, [])
        return [page.records for page in result.results], Fetched(self.memo, known, result.linked)

    async def scan(
        self, prefix: bytes = CHECKPOINT, end: bytes | None = None, *, values: bool = True, first: int = 0
    ) -> AsyncIterator[list[Record]]:
        """Pages of the thread's records, from the highest key down. `first` is how many the first needs."""
        limit = min(first or _PAGE_RECORDS, _PAGE_RECORDS)
        while True:
            query = RecordQuery(prefix=prefix, end=end, descending=True, limit=limit, values=values)
            (records,) = await self.read([query])
            yield [each for each in records if threads.is_tracked(each.key) or threads.is_shelved(each.key)]
            if len(records) < limit:
                return
            end, limit = records[-1].key, _PAGE_RECORDS

    def metadata(self, stored: Stored) -> CheckpointMetadata:
        metadata: CheckpointMetadata = self.serde.loads_typed(stored.saved.metadata)
        return metadata

    async def store(
        self, roots: list[Piece], records: list[PutRecord], checkpoint: bytes, relied_on: Sequence[bytes] = ()
    ) -> None:
        """Put a checkpoint's records all at once, with the pieces under `roots` that the cell lacks."""
        create, ground = description_of(self.id), self.ledger.ground(self.cell.id, checkpoint)
        for attempt in range(1, _ATTEMPTS + 1):
            new = pieces.unsent(roots, self.memo.stored if attempt == 1 else {})
            puts = [piece.put() for piece in new]
            commits = list(batches(puts + records, _size_of))
            if len(commits) > 1:
                # The pieces go ahead, so that the records still apply all at once.
                commits = [*batches(puts, _size_of), records]
            expected = dict.fromkeys([ground, *relied_on] if ground else relied_on)
            try:
                for commit in commits:
                    await self.cell.commit(
                        commit, expected_records=expected, create=create, thread=True, defaults=self._defaults
                    )
                break
            except KeyNotFound:
                # Since the memo was made, the thread was pruned, deleted or replaced, or writes were lost.
                ground = await self.require_ground(checkpoint)
                if len(await self._present(relied_on)) < len(relied_on):
                    # The next run starts from what is there, and so relies on none of them.
                    self.ledger.forget_writes(self.cell.id, relied_on[0])
                    raise self._gone() from None
                if attempt == _ATTEMPTS:
                    raise
                self.memo.stored = {}
        self.memo.note_stored(new)
        self._memos.settle(self.cell.id)

    async def require_ground(self, checkpoint: bytes) -> bytes | None:
        """A ground of the checkpoint that the cell has, or None if it needs none. See `ledger`."""
        until = time.monotonic() + _PUT_SECONDS
        while True:
            may_change = self.ledger.awaits_put(self.cell.id, checkpoint) and time.monotonic() < until
            grounds = self.ledger.grounds(self.cell.id, checkpoint)
            if (present := await self._present(grounds)) or not grounds:
                return present[0] if present else None
            if not may_change:
                raise self._gone() from None
            await asyncio.sleep(_PUT_SECONDS / 100)

    def _query(self, namespace: str, checkpoint_id: str | None) -> RecordQuery:
        if checkpoint_id:
            return RecordQuery(key=threads.checkpoint_key(namespace, checkpoint_id), join=WRITE, follow=True)
        prefix = threads.namespace_key(namespace)
        return RecordQuery(prefix=prefix, descending=True, limit=1, join=WRITE, follow=True)

    async def _fetch(self, namespace: str, queries: list[RecordQuery]) -> tuple[list[list[Stored]], Fetched]:
        pages, fetched = await self.follow(namespace, queries)
        return list(map(layout.gather, pages)), fetched

    def _pending(self, writes: list[Write], fetched: Fetched) -> list[PendingWrite]:
        found = []
        for path, task_id, number, numbers, channel, key in writes:
            value = self.codec.decode(fetched[key])
            each = zip(numbers, value, strict=True) if numbers else [(number, value)]
            found += [((path, task_id, at), (task_id, channel, one)) for at, one in each]
        return [write for _, write in sorted(found, key=lambda pair: pair[0])]

    def _tuple(self, stored: Stored, fetched: Fetched, *, is_head: bool) -> CheckpointTuple:
        saved, (namespace, checkpoint_id) = stored.saved, stored.address
        channels = {name: fetched[key] for name, key in stored.node.named.items()}
        checkpoint = self.serde.loads_typed(saved.checkpoint)
        checkpoint["channel_values"] = {name: self.codec.decode(piece) for name, piece in channels.items()}
        writes = self._pending(stored.writes, fetched)
        if is_head:
            self.memo.note_head(
                namespace, checkpoint_id, Head(dict(checkpoint["channel_versions"]), channels)
            )
        self._memos.settle(self.cell.id)
        parent_id = (
            _DIGEST_ID + checkpoint_id if stored.node.parent == DIGEST + stored.key else saved.parent_id
        )
        return CheckpointTuple(
            self.config(namespace, checkpoint_id),
            checkpoint,
            self.serde.loads_typed(saved.metadata),
            self.config(namespace, parent_id) if parent_id else None,
            writes,
        )

    async def _digest(self, namespace: str, digest_id: str) -> CheckpointTuple | None:
        key = DIGEST + threads.checkpoint_key(namespace, digest_id.removeprefix(_DIGEST_ID))
        (found,), fetched = await self._fetch(namespace, [RecordQuery(key=key, join=WRITE, follow=True)])
        if not found:
            return None
        seeds = found[0].node.named
        checkpoint = Checkpoint(
            v=4,
            id=digest_id,
            ts="1970-01-01T00:00:00+00:00",
            channel_values={name: self.codec.decode(fetched[seed]) for name, seed in seeds.items()},
            channel_versions={name: f"{0:032}.{int.from_bytes(seed[-6:])}" for name, seed in seeds.items()},
            versions_seen={},
            updated_channels=None,
        )
        metadata = CheckpointMetadata(source="update", step=-1, parents={})
        writes = self._pending(found[0].writes, fetched)
        return CheckpointTuple(self.config(namespace, digest_id), checkpoint, metadata, None, writes)

    def _gone(self) -> CheckpointNotFound:
        self.forget()
        return CheckpointNotFound(
            "The checkpoint that this run builds on, or a write to it, has been deleted, pruned, rewound or "
            "lost, so the run stores nothing more. Run the graph again from the thread's present state."
        )

    async def _present(self, keys: Sequence[bytes]) -> list[bytes]:
        requests = batches((RecordQuery(key=key, values=False) for key in keys), lambda _: 0, MOST_QUERIES)
        return [record.key for some in requests for page in await self.read(some) for record in page]


def _size_of(put: PutRecord) -> int:
    return len(put.key) + len(put.value)
