"""`CellqSaver`: LangGraph's checkpoint saver. Each method is written once, async; its twin waits for it."""

import asyncio
import builtins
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
from itertools import groupby
from typing import Any, Self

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

from cellq import background
from cellq.adapters.base import Server, connect, escape, member, unescape
from cellq.adapters.langgraph import listing, pruning
from cellq.adapters.langgraph.ledger import Ledger
from cellq.adapters.langgraph.pieces import Memos
from cellq.adapters.langgraph.thread import Thread
from cellq_core import limits
from cellq_core.errors import CellNotFound

_PREFIX_BYTES = 40
_THREADS_AT_ONCE = 8


def _namespace(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_ns") or ""


class CellqSaver(BaseCheckpointSaver[Any]):
    """Keeps each thread in a cell. Threads and event loops can share one saver.

    Savers with different `prefix`es see none of each other's threads. `cache_bytes` bounds what it remembers
    of the threads that it used last, so as not to send or fetch their messages again.
    """

    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        serde: SerializerProtocol | None = None,
        prefix: str = "langgraph",
        cache_bytes: int = 128 * 2**20,
    ) -> None:
        super().__init__(serde=serde)
        self._client = connect(url, api_key)
        self._owns_client = isinstance(url, str | None)
        self._prefix = escape(prefix, _PREFIX_BYTES, slashes=False) + "/"
        self._memos = Memos(cache_bytes)
        self._ledger = Ledger()

    def cell_id(self, thread_id: Any) -> str:
        return self._prefix + escape(str(thread_id), limits.ID_BYTES - _PREFIX_BYTES - 1)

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
        """A thread's checkpoints, newest first. With no thread, those of each thread in turn."""
        given = (config or {}).get("configurable", {})
        before_id = get_checkpoint_id(before) if before else None
        wanted = listing.Wanted(
            given.get("checkpoint_ns"), given.get("checkpoint_id"), before_id, filter or {}
        )
        for thread_id in [given["thread_id"]] if "thread_id" in given else await self.athread_ids():
            thread = self._thread(thread_id)
            async for keys in listing.find(thread, wanted, limit):
                async for found in thread.tuples(keys):
                    yield found
                    limit = None if limit is None else limit - 1
            if limit is not None and limit <= 0:
                return

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        metadata, parent_id = get_checkpoint_metadata(config, metadata), get_checkpoint_id(config)
        return await self._thread_in(config).put(
            _namespace(config), parent_id, checkpoint, metadata, new_versions
        )

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        checkpoint_id = config["configurable"]["checkpoint_id"]
        await self._thread_in(config).put_writes(
            _namespace(config), checkpoint_id, writes, task_id, task_path
        )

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
        """Without `thread_ids`, this asks every thread whether it has one of the runs."""
        if runs := set(map(str, _several(run_ids))):
            threads = await self.athread_ids() if thread_ids is None else thread_ids
            await self._each(threads, lambda thread: pruning.remove_runs(thread, runs))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the thread's cell. Raises `CellExists` if the target is in use."""
        source = self._client.cell(self.cell_id(source_thread_id))
        with suppress(CellNotFound):
            target = await source.fork(self.cell_id(target_thread_id))
            metadata = (await target.info()).metadata
            kept = metadata if isinstance(metadata, dict) else {}
            await target.update(metadata=kept | {"thread_id": str(target_thread_id)})

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"The strategy is 'keep_latest' or 'delete', not {strategy!r}.")
        await self._each(thread_ids, _delete if strategy == "delete" else pruning.keep_latest)

    async def athread_ids(self) -> builtins.list[str]:
        """Every thread's id, newest first."""
        cells = await self._client.list_cells(kind="*", id_prefix=self._prefix)
        return [unescape(c.id.removeprefix(self._prefix), member(c.metadata, "thread_id")) for c in cells]

    async def acopy_from(
        self, source: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None
    ) -> int:
        """`copy_from`, for a saver that is async only."""
        count = 0
        for config in _configs(thread_ids):
            async for found in source.alist(config):
                await self._adopt(found)
                count += 1
        return count

    def copy_from(self, source: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None = None) -> int:
        """Copy these threads, or all, from another saver, and count the checkpoints. It can be run again."""
        count = 0
        for config in _configs(thread_ids):
            for found in source.list(config):
                background.run(self._adopt(found))
                count += 1
        return count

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
        return background.run(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        background.run(self.aput_writes(config, writes, task_id, task_path))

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

    def _thread(self, thread_id: Any) -> Thread:
        cell = self._client.cell(self.cell_id(thread_id))
        return Thread(thread_id, cell, self.serde, self._memos, self._ledger)

    def _thread_in(self, config: RunnableConfig) -> Thread:
        return self._thread(config["configurable"]["thread_id"])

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

    async def _adopt(self, found: CheckpointTuple) -> None:
        thread, namespace, checkpoint = (
            self._thread_in(found.config),
            _namespace(found.config),
            found.checkpoint,
        )
        # A copy goes from the newest checkpoint back, so it cannot rely on a parent being there.
        thread.ledger = Ledger()
        # A saver tells the order of its writes but not the paths that gave it, so numbers stand in for those.
        for number, (task_id, writes) in enumerate(
            groupby(found.pending_writes or (), lambda write: write[0])
        ):
            values = [(channel, value) for _, channel, value in writes]
            await thread.put_writes(namespace, checkpoint["id"], values, task_id, f"{number:010}")
        parent_id = get_checkpoint_id(found.parent_config) if found.parent_config else None
        await thread.put(namespace, parent_id, checkpoint, found.metadata, checkpoint["channel_versions"])


def _several(ids: Iterable[str]) -> Iterable[str]:
    """One id must not be taken for its letters, which could be the ids of other threads."""
    return [ids] if isinstance(ids, str) else ids


def _configs(thread_ids: Iterable[str] | None) -> Iterable[RunnableConfig | None]:
    return (
        [None] if thread_ids is None else ({"configurable": {"thread_id": t}} for t in _several(thread_ids))
    )


async def _delete(thread: Thread) -> None:
    with suppress(CellNotFound):
        await thread.cell.delete()
    thread.forget()
    thread.ledger.forget(thread.cell.id)


async def _next(tuples: AsyncIterator[CheckpointTuple]) -> CheckpointTuple | None:
    return await anext(tuples, None)
