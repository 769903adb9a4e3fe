"""Which of a thread's checkpoints a listing wants. Their values are fetched only once that is known."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from cellq.adapters.langgraph import layout
from cellq.adapters.langgraph.thread import Thread
from cellq_core.api.records import Record


class Wanted(NamedTuple):
    namespace: str | None
    checkpoint_id: str | None
    before_id: str | None
    metadata: dict[str, Any]


def _fits(thread: Thread, wanted: Wanted, record: Record) -> bool:
    _, checkpoint_id = layout.address_in(record.key)
    if (wanted.checkpoint_id or checkpoint_id) != checkpoint_id:
        return False
    if wanted.before_id and checkpoint_id >= wanted.before_id:
        return False
    metadata = thread.metadata(layout.gather([record])[0]) if wanted.metadata else {}
    return all(metadata.get(name) == value for name, value in wanted.metadata.items())


async def find(thread: Thread, wanted: Wanted, limit: int | None) -> AsyncIterator[list[bytes]]:
    """Pages of checkpoints' keys, newest first."""
    if limit is not None and limit <= 0:
        return
    values = bool(wanted.metadata)
    if wanted.namespace is None:
        # Keys are in order within a namespace only.
        keys = [r.key async for page in thread.scan(values=values) for r in page if _fits(thread, wanted, r)]
        yield sorted(keys, key=lambda key: layout.address_in(key)[1], reverse=True)[:limit]
        return
    prefix = layout.namespace_key(wanted.namespace)
    if wanted.checkpoint_id:
        prefix = layout.checkpoint_key(wanted.namespace, wanted.checkpoint_id)
    end = layout.checkpoint_key(wanted.namespace, wanted.before_id) if wanted.before_id else None
    async for page in thread.scan(prefix, end, values=values, first=limit or 0):
        keys = [record.key for record in page if _fits(thread, wanted, record)][:limit]
        yield keys
        if limit is not None and not (limit := limit - len(keys)):
            return
