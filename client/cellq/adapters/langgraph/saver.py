"""`CellqSaver`: LangGraph's checkpoint saver. Each method is written once, async; its twin waits for it."""

import asyncio
import builtins
import copy
import secrets
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, Self, Unpack

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

from cellq import background
from cellq.adapters.base import Server, connect, defaults_of, escape, held, hold_of, member, unescape
from cellq.adapters.langgraph import copying, listing, pruning, transcripts
from cellq.adapters.langgraph.callers import caller_in
from cellq.adapters.langgraph.copying import Blocking
from cellq.adapters.langgraph.ledger import Ledger
from cellq.adapters.langgraph.pieces import Memos
from cellq.adapters.langgraph.putting import CheckpointPut, WritesPut
from cellq.adapters.langgraph.relay import Relay
from cellq.adapters.langgraph.thread import Thread, description_of
from cellq.cell import Locking
from cellq.cell.locking import LockOptions
from cellq_core import limits, threads
from cellq_core.errors import CellNotFound

_PREFIX_BYTES = 40
_THREADS_AT_ONCE = 8


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ""


def _key(config: RunnableConfig) -> bytes:
    return threads.checkpoint_key(_namespace(config), config["configurable"]["checkpoint_id"])


class CellqSaver(BaseCheckpointSaver[Any]):
    """Keeps each thread in a cell. Threads and event loops can share one saver.

    Savers with different `prefix`es see none of each other's threads. `cache_bytes` bounds what it remembers
    of the threads that it used last, so as not to send or fetch their messages again. A run's `caller_id`, in
    its `configurable`, comes before the saver's.
    """

    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        serde: SerializerProtocol | None = None,
        prefix: str = "langgraph",
        cache_bytes: int = 128 * 2**20,
        caller_id: str | None = None,
        idle_seconds: int | None = None,
    ) -> None:
        super().__init__(serde=serde)
        self._defaults = defaults_of(caller_id, idle_seconds)
        self._idle_seconds = idle_seconds
        self._client = connect(url, api_key)
        self._owns_client = isinstance(url, str | None)
        self._prefix = escape(prefix, _PREFIX_BYTES, slashes=False) + "/"
        self._memos = Memos(cache_bytes)
        self._ledger = Ledger()
        self._relay = Relay()

    def cell_id(self, thread_id: Any) -> str:
        return self._prefix + escape(str(thread_id), limits.ID_BYTES - _PREFIX_BYTES - 1)

    def lock(self, thread_id: Any, **options: Unpack[LockOptions]) -> Locking:
        """For `with` and `async with`: one run at a time on the thread, whose writes inside are fenced."""
        cell = self._client.cell(self.cell_id(thread_id))
        return Locking(partial(hold_of, cell, options, description_of(thread_id)))

    def get_next_version(self, current: Any, channel: None) -> Any:
        """In the form of LangGraph's own savers, so that a copied thread's versions go on rising."""
        if current is not None and not isinstance(current, str):
            return current + 1
        return f"{int((current or '0').partition('.')[0]) + 1:032}.{secrets.randbelow(10**8):08}"

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._thread_in(config).get(_namespace(config), get_checkpoint_id(config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[CheckpointTuple, None]:
        """The checkpoints of a thread, or of every thread, newest first."""
        given = (config or {}).get("configurable", {})
        place = (
            given.get("checkpoint_ns"),
            given.get("checkpoint_id"),
            get_checkpoint_id(before) if before else None,
        )
        wanted = listing.Wanted(*place, filter or {}, is_anywhere="thread_id" not in given)
        async for thread, keys in self._find(given.get("thread_id"), wanted, limit):
            async for found in thread.tuples(keys):
                yield found

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._checkpoint_put(config, checkpoint, metadata, new_versions).astore(self._relay)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._writes_put(config, writes, task_id, task_path).astore(self._relay)

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await transcripts.get(self._thread_in(config), _namespace(config), ref)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        if not channels:
            return {}
        return await self._thread_in(config).history(_namespace(config), get_checkpoint_id(config), channels)

    async def adelete_thread(self, thread_id: str) -> None:
        await _delete(self._thread(thread_id))

    async def adelete_for_runs(
        self, run_ids: Sequence[str], *, thread_ids: Sequence[str] | None = None
    ) -> None:
        """The server knows which threads may have a run, so no others are opened."""
        runs = set(map(str, _several(run_ids)))
        if thread_ids is None:
            found = [await self._thread_ids(run if escape(run) == run else None) for run in runs]
            thread_ids = list({thread_id for some in found for thread_id in some})
        await self._each(thread_ids, lambda thread: pruning.remove_runs(thread, runs))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the thread's cell. Raises `CellExists` if the target is in use."""
        source = self._client.cell(self.cell_id(source_thread_id))
        with suppress(CellNotFound):
            target = await source.fork(self.cell_id(target_thread_id))
            metadata = (await target.info()).metadata
            kept = metadata if isinstance(metadata, dict) else {}
            await target.update(metadata=kept | {"thread_id": str(target_thread_id)})

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """The Agent Server says `delete_all` where LangGraph says `delete`."""
        if strategy not in ("keep_latest", "delete", "delete_all"):
            raise ValueError(f"The strategy is 'keep_latest' or 'delete', not {strategy!r}.")
        await self._each(thread_ids, pruning.keep_latest if strategy == "keep_latest" else _delete)

    async def athread_ids(self) -> builtins.list[str]:
        """Every thread's id, newest first."""
        return await self._thread_ids(None)

    async def acopy_from(
        self, source: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None
    ) -> int:
        return await copying.copy_threads(source, _for_copy(self), thread_ids and _several(thread_ids))

    async def acopy_to(
        self, target: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None
    ) -> int:
        wanted = await self.athread_ids() if thread_ids is None else _several(thread_ids)
        return await copying.copy_threads(self, _for_copy(target), wanted)

    def copy_from(self, source: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None) -> int:
        """Copy these threads, or all, from another saver, and count the checkpoints. It can be run again."""
        wanted = thread_ids and _several(thread_ids)
        return copying.finish(copying.copy_threads(Blocking(source), Blocking(_for_copy(self)), wanted))

    def copy_to(self, target: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None) -> int:
        """The other way."""
        wanted = self.thread_ids() if thread_ids is None else _several(thread_ids)
        return copying.finish(copying.copy_threads(Blocking(self), Blocking(_for_copy(target)), wanted))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return background.run(self.aget_tuple(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        tuples = self.alist(config, filter=filter, before=before, limit=limit)
        while found := background.run(_next(tuples)):
            yield found

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._checkpoint_put(config, checkpoint, metadata, new_versions).store(self._relay)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._writes_put(config, writes, task_id, task_path).store(self._relay)

    def get_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return background.run(self.aget_transcript(config=config, ref=ref))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return background.run(self.aget_delta_channel_history(config=config, channels=channels))

    def delete_thread(self, thread_id: str) -> None:
        background.run(self.adelete_thread(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str], *, thread_ids: Sequence[str] | None = None) -> None:
        background.run(self.adelete_for_runs(run_ids, thread_ids=thread_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        background.run(self.acopy_thread(source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        background.run(self.aprune(thread_ids, strategy=strategy))

    def thread_ids(self) -> builtins.list[str]:
        return background.run(self.athread_ids())

    async def aclose(self) -> None:
        """Drop the cache, and close the connections unless they are a client's that was passed in."""
        self._memos.clear()
        if self._owns_client:
            await self._client.close()

    def close(self) -> None:
        background.run(self.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _thread(self, thread_id: Any, caller_id: str | None = None) -> Thread:
        cell = held(self._client.cell(self.cell_id(thread_id)))
        defaults = defaults_of(caller_id, self._idle_seconds) if caller_id else self._defaults
        return Thread(thread_id, cell, self.serde, self._memos, self._ledger, defaults)

    def _thread_in(self, config: RunnableConfig, *metadata: CheckpointMetadata) -> Thread:
        return self._thread(config["configurable"]["thread_id"], caller_in(config["configurable"], *metadata))

    async def _each(self, thread_ids: Sequence[str], work: Callable[[Thread], Awaitable[None]]) -> None:
        waiting = iter(_several(thread_ids))

        async def take_turns() -> None:
            for thread_id in waiting:
                await work(self._thread(thread_id))

        outcomes = await asyncio.gather(
            *(take_turns() for _ in range(_THREADS_AT_ONCE)), return_exceptions=True
        )
        if error := next(filter(None, outcomes), None):
            raise error

    def _checkpoint_put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new: ChannelVersions,
    ) -> CheckpointPut:
        place = self._thread_in(config, metadata), _namespace(config), get_checkpoint_id(config)
        return CheckpointPut(*place, checkpoint, get_checkpoint_metadata(config, metadata), new)

    def _writes_put(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> WritesPut:
        thread = self._thread_in(config)
        if _namespace(config) and (root_id := (config["configurable"].get("checkpoint_map") or {}).get("")):
            self._ledger.note_in_root(thread.cell.id, _key(config), threads.checkpoint_key("", root_id))
        return WritesPut(thread, _key(config), writes, task_id, task_path)

    async def _thread_ids(self, run_id: str | None) -> builtins.list[str]:
        found = []
        for info in await self._client.list_cells(kind="*", id_prefix=self._prefix, run_id=run_id):
            thread_id = unescape(info.id.removeprefix(self._prefix), member(info.metadata, "thread_id"))
            if info.kind == threads.KIND or await self._thread(thread_id).has_checkpoints():
                found.append(thread_id)
        return found

    async def _find(
        self, thread_id: Any, wanted: listing.Wanted, limit: int | None
    ) -> AsyncIterator[tuple[Thread, builtins.list[bytes]]]:
        if not wanted.is_anywhere:
            thread = self._thread(thread_id)
            async for keys in listing.find(thread, wanted, limit):
                yield thread, keys
            return
        found: builtins.list[tuple[str, str, bytes]] = []

        async def look_in(thread: Thread) -> None:
            async for keys in listing.find(thread, wanted, limit):
                found.extend((threads.address_in(key)[1], thread.id, key) for key in keys)

        await self._each(await self.athread_ids(), look_in)
        for each, run in groupby(sorted(found, reverse=True)[:limit], lambda one: one[1]):
            yield self._thread(each), [key for _, _, key in run]


def _for_copy(target: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """A copy builds on nothing that its target has seen, and may bring back what was deleted there."""
    if isinstance(target, CellqSaver):
        target = copy.copy(target)
        target._ledger = Ledger()
    return target


def _several(ids: Iterable[str]) -> Iterable[str]:
    """One id must not be taken for its letters, which could be the ids of other threads."""
    return [ids] if isinstance(ids, str) else ids


async def _delete(thread: Thread) -> None:
    with suppress(CellNotFound):
        # Another adapter's cell may have this id. A thread's is of another kind if it was created by hand.
        if (await thread.cell.info(raw=True)).kind == threads.KIND or await thread.has_checkpoints():
            await thread.cell.delete()
    thread.forget()


async def _next(tuples: AsyncIterator[CheckpointTuple]) -> CheckpointTuple | None:
    return await anext(tuples, None)
