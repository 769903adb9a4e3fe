"""Copying threads from any saver to any other, and items from store to store, by LangGraph's own interfaces.

Each copy is written once, async. For a saver or store that blocks, it runs with no event loop.
"""

from collections.abc import AsyncIterator, Coroutine, Iterable
from itertools import groupby
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.types import _TranscriptRef
from langgraph.store.base import Item, ListNamespacesOp, SearchOp

T = TypeVar("T")

# The most that every store takes as a limit.
_ALL = 2**31 - 1


class Blocking:
    """The async methods of a saver or a store, which call its blocking ones."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        async def call(*args: Any, **options: Any) -> Any:
            return getattr(self._inner, name.removeprefix("a"))(*args, **options)

        return call

    async def alist(self, config: RunnableConfig | None) -> AsyncIterator[CheckpointTuple]:
        for found in self._inner.list(config):
            yield found


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run a copy that awaits only what is `Blocking`."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("A blocking copy has waited for an event loop.")


def _address(config: RunnableConfig) -> tuple[str, str]:
    return config["configurable"]["checkpoint_id"], config["configurable"].get("checkpoint_ns") or ""


async def copy_threads(source: Any, target: Any, thread_ids: Iterable[str] | None) -> int:
    """Returns how many checkpoints the source lists."""
    count = 0
    for config in [None] if thread_ids is None else ({"configurable": {"thread_id": t}} for t in thread_ids):
        # A saver may hold its lock while it lists.
        listed: dict[Any, list[RunnableConfig]] = {}
        async for found in source.alist(config):
            listed.setdefault(found.config["configurable"]["thread_id"], []).append(found.config)
        for configs in listed.values():
            await _Thread(source, target).copy(configs)
            count += len(configs)
    return count


class _Thread:
    def __init__(self, source: Any, target: Any) -> None:
        self._source, self._target = source, target
        # Of each checkpoint copied: every channel's version, and whether it has a value.
        self._copied: dict[tuple[str, str], set[tuple[str, Any, bool]]] = {}

    async def copy(self, configs: list[RunnableConfig]) -> None:
        """From the oldest, so that what is copied can be read at every moment."""
        for config in sorted(configs, key=_address):
            if found := await self._source.aget_tuple(config):
                # A pruned thread may keep what its delta channels need in a parent that no listing shows.
                parent = found.parent_config
                if (
                    parent
                    and _address(parent) not in self._copied
                    and (kept := await self._source.aget_tuple(parent))
                ):
                    await self._put(kept)
                await self._put(found)

    async def _put(self, found: CheckpointTuple) -> None:
        checkpoint, values = found.checkpoint, found.checkpoint["channel_values"]
        states = {(name, version, name in values) for name, version in checkpoint["channel_versions"].items()}
        before = self._copied.get(_address(found.parent_config), set()) if found.parent_config else set()
        self._copied[_address(found.config)] = states
        for name, value in values.items():
            if isinstance(value, _TranscriptRef):
                # Few savers store transcripts, and the channel takes a plain list as well.
                transcript = await self._source.aget_transcript(config=found.config, ref=value)
                values[name] = [entry.value for entry in transcript.entries]
        given = {
            "thread_id": found.config["configurable"]["thread_id"],
            "checkpoint_ns": _address(found.config)[1],
        }
        parent = {"checkpoint_id": _address(found.parent_config)[0]} if found.parent_config else {}
        changed = {name: version for name, version, _ in states - before}
        stored = await self._target.aput(
            {"configurable": given | parent}, checkpoint, found.metadata, changed
        )
        # A saver tells the order of its writes but not the paths that gave it, so numbers stand in for those.
        for number, (task_id, writes) in enumerate(
            groupby(found.pending_writes or (), lambda write: write[0])
        ):
            pairs = [(channel, value) for _, channel, value in writes]
            for is_special in (False, True):
                if some := [pair for pair in pairs if (pair[0] in WRITES_IDX_MAP) == is_special]:
                    await self._target.aput_writes(stored, some, task_id, f"{number:010}")


async def items_in(store: Any) -> AsyncIterator[list[Item]]:
    """Each namespace's items, from the one put first. Pages by offset could skip some of equal age."""
    (namespaces,) = await store.abatch([ListNamespacesOp(limit=_ALL)])
    for namespace in map(tuple, namespaces):
        (found,) = await store.abatch([SearchOp(namespace, limit=_ALL, refresh_ttl=False)])
        own = [item for item in reversed(found) if tuple(item.namespace) == namespace]
        yield sorted(own, key=lambda item: item.updated_at)
