"""Storing a checkpoint, or a task's writes, in one commit.

The graph runs on meanwhile, and may change a value in place. So each of these takes the values when it is
made, on its caller's thread, and only `store` waits for anything.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    TranscriptConflictError,
)

from cellq.adapters.langgraph import layout, transcripts
from cellq.adapters.langgraph.layout import Write
from cellq.adapters.langgraph.ledger import delta_channels
from cellq.adapters.langgraph.pieces import Head, Piece
from cellq.adapters.langgraph.relay import Relay
from cellq.adapters.langgraph.thread import Thread
from cellq_core import threads
from cellq_core.api.records import Node, PutRecord, RecordQuery
from cellq_core.errors import KeyNotFound, VersionConflict
from cellq_core.threads import Saved, pack

# A task's writes must all fit one commit, so past this many they share a record for each channel.
_MOST_WRITE_RECORDS = 1000
_NO_PARENT = Head({}, {})


class CheckpointPut:
    """A channel whose version is its parent's has its parent's value, whatever the graph did to it since."""

    def __init__(
        self,
        thread: Thread,
        namespace: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> None:
        self._thread, self._namespace, self._id, self._metadata = (
            thread,
            namespace,
            checkpoint["id"],
            metadata,
        )
        self._key = threads.checkpoint_key(namespace, self._id)
        self._parent_key = threads.checkpoint_key(namespace, parent_id) if parent_id else None
        rest: dict[str, Any] = dict(checkpoint)
        self._values, self._versions = dict(rest.pop("channel_values")), dict(checkpoint["channel_versions"])
        self._transcripts = transcripts.Put(thread, namespace, self._values, new_versions)
        self._old = [name for name in self._versions if name not in new_versions]
        self._new = self._encode(self._old)
        self._saved = pack(
            Saved(parent_id, thread.serde.dumps_typed(rest), thread.serde.dumps_typed(metadata))
        )
        self._parent_id = parent_id
        # A subgraph's first checkpoint has its input, which comes from the root graph's.
        root_id = layout.enclosing(metadata).get("") if namespace else None
        in_root = threads.checkpoint_key("", root_id) if root_id else None
        thread.ledger.note_pending(thread.cell.id, self._key, self._parent_key or in_root)
        self._places = (thread.cell.id, self._key), (thread.cell.id, self._parent_key)
        # LangGraph answers a transcript's conflict only if the put itself raises it.
        self._may_pass = not self._transcripts.channels

    async def astore(self, relay: Relay) -> RunnableConfig:
        await relay.aput(*self._places, self._commit, may_pass=self._may_pass)
        return self._thread.config(self._namespace, self._id)

    def store(self, relay: Relay) -> RunnableConfig:
        relay.put(*self._places, self._commit, may_pass=self._may_pass)
        return self._thread.config(self._namespace, self._id)

    async def _commit(self) -> None:
        thread, parent_id = self._thread, self._parent_id
        parent = thread.memo.heads.get((self._namespace, parent_id)) if parent_id else _NO_PARENT
        try:
            is_new = await self._transcripts.check(self._key, self._parent_key, parent)
        except ValueError:
            # The transcript may have gone with its thread.
            await thread.require_ground(self._key)
            raise
        if is_new:
            await self._store_on(parent)
        thread.ledger.note_stored(thread.cell.id, self._key, is_latest=True)
        thread.ledger.forget_checkpoint(thread.cell.id, self._parent_key or b"")

    async def _store_on(self, parent: Head | None) -> None:
        if parent is None and self._old:
            # What the cell holds is known only by name, and cannot be sent again if it has gone.
            with suppress(KeyNotFound):
                await self._store(await self._read_parent())
                return
        channels = await self._store(parent or _NO_PARENT)
        self._thread.memo.note_head(self._namespace, self._id, Head(self._versions, channels))

    def _encode(self, but: Sequence[str]) -> dict[str, Piece]:
        skipped = {*but, *self._transcripts.channels}
        return {name: self._thread.codec.encode(v) for name, v in self._values.items() if name not in skipped}

    async def _read_parent(self) -> Head:
        (records,) = await self._thread.read([RecordQuery(key=self._parent_key)])
        for stored in layout.gather(records):
            versions = self._thread.serde.loads_typed(stored.saved.checkpoint)["channel_versions"]
            return Head(versions, {name: Piece(b"", key=key) for name, key in stored.node.named.items()})
        return _NO_PARENT

    async def _store(self, parent: Head) -> dict[str, Piece]:
        thread, parent_key = self._thread, self._parent_key or b""
        same = [name for name in self._old if self._versions[name] == parent.versions.get(name)]
        channels = {name: parent.channels[name] for name in same if name in parent.channels}
        channels |= self._new | self._encode([*same, *self._new]) | self._transcripts.pointers
        run_id = self._metadata.get("run_id")
        marks = [] if run_id is None else [Piece(threads.run_mark(run_id))]
        named = {name: piece.key for name, piece in channels.items()}
        node = Node(self._saved, [mark.key for mark in marks], named, self._parent_key)
        relied_on = thread.ledger.relied_on(
            thread.cell.id, parent_key, delta_channels(self._metadata, channels)
        )
        roots = [*channels.values(), *self._transcripts.lists, *marks]
        records = [*self._transcripts.records, PutRecord(self._key, pack(node), linked=True)]
        try:
            await thread.store(roots, records, self._key, relied_on)
        except VersionConflict:
            raise TranscriptConflictError("Another run has appended to the transcript meanwhile.") from None
        return channels


class WritesPut:
    def __init__(
        self, thread: Thread, owner: bytes, writes: Sequence[tuple[str, Any]], task_id: str, path: str
    ) -> None:
        self._thread, self._owner = thread, owner
        groups: defaultdict[str | int, list[tuple[int, str, Piece]]] = defaultdict(list)
        for index, (channel, value) in enumerate(writes):
            number = WRITES_IDX_MAP.get(channel, index)
            shares = len(writes) > _MOST_WRITE_RECORDS and number >= 0
            group = groups[channel if shares else number]
            group[len(group) if shares else 0 :] = [(number, channel, thread.codec.encode(value))]
        self._roots: list[Piece] = []
        self._writes: list[Write] = []
        for group in groups.values():
            (number, channel, piece), numbers = group[0], [each[0] for each in group] if group[1:] else []
            self._roots.append(thread.codec.list_of([each[2] for each in group]) if numbers else piece)
            self._writes.append(Write(path, task_id, number, numbers, channel, self._roots[-1].key))

    async def astore(self, relay: Relay) -> None:
        await relay.aput_writes((self._thread.cell.id, self._owner), self._commit)

    def store(self, relay: Relay) -> None:
        relay.put_writes((self._thread.cell.id, self._owner), self._commit)

    async def _commit(self) -> None:
        thread, records = self._thread, [layout.put_write(self._owner, write) for write in self._writes]
        await thread.store(self._roots, records, self._owner)
        channels = {record.key: write.channel for record, write in zip(records, self._writes, strict=True)}
        thread.ledger.note(thread.cell.id, self._owner, channels)
