"""Which of a thread's checkpoints a listing wants. Their values are fetched only once that is known."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from cellq.adapters.langgraph import layout
from cellq.adapters.langgraph.thread import Thread
from cellq_core import threads
from cellq_core.api.records import Record


class Wanted(NamedTuple):
    namespace: str | None
    checkpoint_id: str | None
    before_id: str | None
    metadata: dict[str, Any]
    # No thread was named. One that another serializer wrote, such as an encrypting one, then fits no filter.
    is_anywhere: bool


def _contains(whole: Any, part: Any) -> bool:
    """As PostgreSQL's `@>`, by which its saver filters."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(k in whole and _contains(whole[k], v) for k, v in part.items())
    if isinstance(part, list | tuple):
        return isinstance(whole, list | tuple) and all(any(_contains(w, p) for w in whole) for p in part)
    return bool(whole == part) and isinstance(whole, bool) == isinstance(part, bool)


def _fits(thread: Thread, wanted: Wanted, record: Record) -> bool:
    _, checkpoint_id = threads.address_in(record.key)
    if (wanted.checkpoint_id or checkpoint_id) != checkpoint_id:
        return False
    if wanted.before_id and checkpoint_id >= wanted.before_id:
        return False
    try:
        metadata = thread.metadata(layout.gather([record])[0]) if wanted.metadata else {}
    except Exception:
        if wanted.is_anywhere:
            return False
        raise
    return _contains(metadata, wanted.metadata)


async def find(thread: Thread, wanted: Wanted, limit: int | None) -> AsyncIterator[list[bytes]]:
    """Pages of checkpoints' keys, newest first."""
    if limit is not None and limit <= 0:
        return
    values = bool(wanted.metadata)
    if wanted.namespace is None:
        # Keys are in order within a namespace only.
        keys = [r.key async for page in thread.scan(values=values) for r in page if _fits(thread, wanted, r)]
        yield sorted(keys, key=lambda key: threads.address_in(key)[1], reverse=True)[:limit]
        return
    prefix = threads.namespace_key(wanted.namespace)
    if wanted.checkpoint_id:
        prefix = threads.checkpoint_key(wanted.namespace, wanted.checkpoint_id)
    end = threads.checkpoint_key(wanted.namespace, wanted.before_id) if wanted.before_id else None
    async for page in thread.scan(prefix, end, values=values, first=limit or 0):
        keys = [record.key for record in page if _fits(thread, wanted, record)][:limit]
        yield keys
        if limit is not None and not (limit := limit - len(keys)):
            return
