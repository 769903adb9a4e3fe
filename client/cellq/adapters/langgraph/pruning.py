"""Removing some of a thread's checkpoints, so that those that stay read as they did.

A delta channel's value is rebuilt from the writes of a checkpoint's ancestors. So a checkpoint that is about
to lose its parent first gets a digest of them. Then the checkpoints go, newest first, and at last the cell
frees the pieces that nothing leads to. A thread reads right after each commit, and may be written meanwhile.

What a restore has left on other branches goes by the same rule, but gets no digest.

Acknowledged writes can be lost between two steps. What is lost is always the newest, so each step that
depends on what stays first has the cell confirm the newest record of that.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from cellq.adapters.base import batches
from cellq.adapters.langgraph import layout, transcripts
from cellq.adapters.langgraph.layout import Stored
from cellq.adapters.langgraph.ledger import delta_channels
from cellq.adapters.langgraph.thread import Thread
from cellq_core import threads
from cellq_core.api.records import (
    MOST_OPS,
    MOST_QUERIES,
    CollectRecords,
    DeleteRecords,
    Node,
    PutRecord,
    Record,
    RecordQuery,
)
from cellq_core.errors import CellClosed, KeyNotFound, VersionConflict
from cellq_core.threads import CHECKPOINT, DIGEST, PIECE, SHELF, WRITE, pack

# The receipt of a larger commit would take a page of the cell's file for itself.
_DELETE_AT_ONCE = 200


class _Contents(NamedTuple):
    # Newest first in each namespace: those of the active branch, and those of the others.
    checkpoints: list[Stored]
    shelved: list[Stored]
    segments: list[Record]


async def keep_latest(thread: Thread) -> None:
    while True:
        contents = await _contents(thread)
        latest = {stored.address[0]: stored.key for stored in reversed(contents.checkpoints)}
        doomed = {stored.key for stored in (*contents.checkpoints, *contents.shelved)} - set(latest.values())
        if await _remove(thread, contents, doomed, [DeleteRecords(prefix=SHELF + WRITE)]):
            return


async def remove_runs(thread: Thread, run_ids: Collection[str]) -> None:
    queries = [RecordQuery(key=threads.run_key(run_id), values=False) for run_id in run_ids]
    if not any([any(await thread.read(some)) for some in batches(queries, lambda _: 0, MOST_QUERIES)]):
        return
    while True:
        contents = await _contents(thread)
        runs = {
            each.key: thread.metadata(each).get("run_id")
            for each in (*contents.checkpoints, *contents.shelved)
        }
        doomed = {key for key, run_id in runs.items() if run_id is not None and str(run_id) in run_ids}
        for stored in reversed(contents.shelved):
            if stored.node.parent in doomed and delta_channels(thread.metadata(stored), stored.node.named):
                doomed.add(stored.key)
        if await _remove(thread, contents, doomed, []):
            return


async def _contents(thread: Thread) -> _Contents:
    # A segment is stored with its checkpoint, so each that is seen here has that seen too.
    segments = await transcripts.segments(thread)
    active, shelf = [
        [stored async for page in thread.scan(start + CHECKPOINT) for stored in layout.gather(page)]
        for start in (b"", SHELF)
    ]
    shelved = {threads.shelved_in(stored.key): stored for stored in shelf}
    for stored in active:
        shelved.pop(stored.key, None)
    return _Contents(active, [stored._replace(key=key) for key, stored in shelved.items()], segments)


async def _remove(thread: Thread, contents: _Contents, doomed: set[bytes], more: list[DeleteRecords]) -> bool:
    """False if someone else changed a checkpoint meanwhile, and the work has to be planned again."""
    every = [*contents.checkpoints, *contents.shelved]
    with suppress(VersionConflict, KeyNotFound):
        kept = sorted(
            (each for each in contents.checkpoints if each.key not in doomed), key=lambda each: each.version
        )
        proof = [_unchanged(stored.key, stored.version) for stored in kept[-1:]]
        for stored in kept:
            if stored.node.parent in doomed:
                proof = await _digest_ancestors(thread, stored, proof)
        keys = [stored.key for stored in every if stored.key in doomed]
        keys += await transcripts.unneeded(
            thread, contents.segments, (e for e in every if e.key not in doomed)
        )
        for some in batches(keys, len, _DELETE_AT_ONCE):
            deletions = [op for key in some for op in (DeleteRecords(key=key), *_belongings(key))]
            try:
                await thread.cell.commit([*proof, *deletions])
            except CellClosed:
                # It takes no put. But its closing came after every put, and has not been lost.
                await thread.cell.commit(deletions)
        if every:
            await thread.cell.commit([*more, CollectRecords(PIECE)])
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
