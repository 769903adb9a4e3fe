"""Removing some of a thread's checkpoints, so that those that stay read as they did.

A delta channel's value is rebuilt from the writes of a checkpoint's ancestors. So a checkpoint that is about
to lose its parent first gets a digest of them. Then the checkpoints go, newest first, and at last the cell
frees the pieces that nothing leads to. A thread reads right after each commit, and may be written meanwhile.
"""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from cellq.adapters.base import batches
from cellq.adapters.langgraph import layout
from cellq.adapters.langgraph.layout import DIGEST, WRITE, Stored
from cellq.adapters.langgraph.pieces import PIECE, pack
from cellq.adapters.langgraph.thread import Thread, run_mark
from cellq_core.commands.records import (
    MOST_QUERIES,
    CollectRecords,
    DeleteRecords,
    Node,
    PutRecord,
    RecordQuery,
    RecordWrite,
)
from cellq_core.errors import KeyNotFound, VersionConflict

_DELETE_AT_ONCE = 250


async def keep_latest(thread: Thread) -> None:
    while True:
        checkpoints = await _checkpoints(thread)
        latest = {stored.address[0]: stored.key for stored in reversed(checkpoints)}
        if await _remove(thread, checkpoints, {stored.key for stored in checkpoints} - set(latest.values())):
            return


async def remove_runs(thread: Thread, run_ids: Collection[str]) -> None:
    queries = [RecordQuery(key=run_mark(run_id).key, values=False) for run_id in run_ids]
    if not any([any(await thread.read(some)) for some in batches(queries, lambda _: 0, MOST_QUERIES)]):
        return
    while True:
        checkpoints = await _checkpoints(thread)
        runs = {stored.key: thread.metadata(stored).get("run_id") for stored in checkpoints}
        doomed = {key for key, run_id in runs.items() if run_id is not None and str(run_id) in run_ids}
        if await _remove(thread, checkpoints, doomed):
            return


async def _checkpoints(thread: Thread) -> list[Stored]:
    """Newest first in each namespace."""
    return [stored async for page in thread.scan() for stored in layout.gather(page)]


async def _remove(thread: Thread, checkpoints: list[Stored], doomed: set[bytes]) -> bool:
    """False if someone else changed a checkpoint meanwhile, and the work has to be planned again."""
    with suppress(VersionConflict, KeyNotFound):
        for stored in checkpoints:
            if stored.key not in doomed and stored.node.parent in doomed:
                await _digest_ancestors(thread, stored)
        keys = [stored.key for stored in checkpoints if stored.key in doomed]
        for some in batches(keys, len, _DELETE_AT_ONCE):
            await thread.cell.commit(
                [op for key in some for op in (DeleteRecords(key=key), *_belongings(key))]
            )
        if checkpoints:
            await thread.cell.commit([CollectRecords(PIECE)])
        thread.forget()
        return True
    return False


def _belongings(key: bytes) -> list[DeleteRecords]:
    return [DeleteRecords(prefix=start + key) for start in (WRITE, DIGEST, WRITE + DIGEST)]


async def _digest_ancestors(thread: Thread, stored: Stored) -> None:
    # LangGraph counts the steps since each delta channel's last snapshot, which is what marks it as one.
    counted = thread.metadata(stored).get("counters_since_delta_snapshot") or {}
    channels = [name for name in counted if name not in stored.node.named]
    if not channels:
        return
    (records,) = await thread.read([RecordQuery(key=stored.key, join=WRITE, lineage=channels)])
    seeds, writes = layout.history_in(layout.gather(records)[1:], channels)
    key = DIGEST + stored.key
    changes: list[RecordWrite] = [
        *(
            layout.put_write(key, write._replace(task_path=f"{n:010}", number=n))
            for n, write in enumerate(writes)
        ),
        PutRecord(key, pack(Node(b"", named=seeds)), linked=True),
        PutRecord(stored.key, pack(replace(stored.node, parent=key)), stored.version),
    ]
    for some in batches(changes, lambda _: len(key) + 400):
        await thread.cell.commit(some)
