"""Removing some of a thread's checkpoints, so that those that stay read as they did.

A delta channel's value is rebuilt from the writes of a checkpoint's ancestors. So a checkpoint that is about
to lose its parent first gets a digest of them. Then the checkpoints go, newest first, and at last the cell
frees the pieces that nothing leads to. A thread reads right after each commit, and may be written meanwhile.

Acknowledged writes can be lost between two steps. What is lost is always the newest, so each step that
depends on what stays first has the cell confirm the newest record of that.
"""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from cellq.adapters.base import batches
from cellq.adapters.langgraph import layout
from cellq.adapters.langgraph.layout import DIGEST, WRITE, Stored
from cellq.adapters.langgraph.ledger import delta_channels
from cellq.adapters.langgraph.pieces import PIECE, pack
from cellq.adapters.langgraph.thread import Thread, run_mark
from cellq_core.api.records import (
    MOST_OPS,
    MOST_QUERIES,
    CollectRecords,
    DeleteRecords,
    Node,
    PutRecord,
    RecordQuery,
)
from cellq_core.errors import CellClosed, KeyNotFound, VersionConflict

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
        kept = sorted((each for each in checkpoints if each.key not in doomed), key=lambda each: each.version)
        proof = [_unchanged(stored.key, stored.version) for stored in kept[-1:]]
        for stored in kept:
            if stored.node.parent in doomed:
                proof = await _digest_ancestors(thread, stored, proof)
        keys = [stored.key for stored in checkpoints if stored.key in doomed]
        for some in batches(keys, len, _DELETE_AT_ONCE):
            deletions = [op for key in some for op in (DeleteRecords(key=key), *_belongings(key))]
            try:
                await thread.cell.commit([*proof, *deletions])
            except CellClosed:
                # It takes no put. But its closing came after every put, and has not been lost.
                await thread.cell.commit(deletions)
        if checkpoints:
            await thread.cell.commit([CollectRecords(PIECE)])
        thread.forget()
        return True
    return False


def _unchanged(key: bytes, version: int) -> PutRecord:
    """Changes nothing, and fails its commit unless the record is at that version."""
    return PutRecord(key, b"", version, if_absent=True)


def _belongings(key: bytes) -> list[DeleteRecords]:
    return [DeleteRecords(prefix=start + key) for start in (WRITE, DIGEST, WRITE + DIGEST)]


async def _digest_ancestors(thread: Thread, stored: Stored, proof: list[PutRecord]) -> list[PutRecord]:
    """Returns the proof for the next step."""
    channels = delta_channels(thread.metadata(stored), stored.node.named)
    if not channels:
        return proof
    (records,) = await thread.read([RecordQuery(key=stored.key, join=WRITE, lineage=channels)])
    seeds, writes = layout.history_in(layout.gather(records)[1:], channels)
    key = DIGEST + stored.key
    changes: list[PutRecord] = [
        *(
            layout.put_write(key, write._replace(task_path=f"{n:010}", number=n))
            for n, write in enumerate(writes)
        ),
        PutRecord(key, pack(Node(b"", named=seeds)), linked=True),
        PutRecord(stored.key, pack(replace(stored.node, parent=key)), stored.version),
    ]
    for some in batches(changes, lambda _: len(key) + 400, MOST_OPS - 1):
        done = await thread.cell.commit([*proof, *some])
        last = some[-1]
        proof = [_unchanged(last.key, done.results[-1].version or 0)]
    return proof
