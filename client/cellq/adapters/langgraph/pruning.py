"""Removing some of a thread's checkpoints, so that those that stay read as they did.

A delta channel's value is rebuilt from the writes of a checkpoint's ancestors. So a checkpoint that is about
to lose its parent first gets a digest of them, without the text of removed messages. Then the checkpoints go,
newest first, and at last the cell frees the pieces that nothing leads to. A thread reads right after each
commit, and may be written meanwhile.

What a restore has left on other branches goes by the same rule, but gets no digest.

Acknowledged writes can be lost between two steps. What is lost is always the newest, so each step that
depends on what stays first has the cell confirm the newest record of that.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID, uuid5

from msgspec.structs import replace

from cellq.adapters.base import batches
from cellq.adapters.langgraph import layout, pieces, removals, transcripts
from cellq.adapters.langgraph.layout import Stored, Write
from cellq.adapters.langgraph.ledger import delta_channels
from cellq.adapters.langgraph.pieces import Fetched, Piece
from cellq.adapters.langgraph.thread import Thread
from cellq.cell.records import CommitResult
from cellq_core import threads
from cellq_core.api.records import (
    MOST_OPS,
    MOST_QUERIES,
    AskedOp,
    CollectRecords,
    DeleteRecords,
    Node,
    PutRecord,
    Record,
    RecordQuery,
)
from cellq_core.errors import KeyNotFound, VersionConflict
from cellq_core.threads import CHECKPOINT, DIGEST, PIECE, SHELF, WRITE, pack

# The receipt of a larger commit would take a page of the cell's file for itself.
_DELETE_AT_ONCE = 200
_ATTEMPTS = 50


class _Contents(NamedTuple):
    # Newest first in each namespace: those of the active branch, and those of the others.
    checkpoints: list[Stored]
    shelved: list[Stored]
    segments: list[Record]


# The keys of the checkpoints that go, and what else to delete once they have gone.
_Plan = tuple[set[bytes], list[DeleteRecords]]


async def keep_latest(thread: Thread) -> None:
    def plan(contents: _Contents) -> _Plan:
        latest = {stored.address[0]: stored for stored in reversed(contents.checkpoints)}
        kept = {stored.key for stored in latest.values() if not _has_returned(thread, stored, latest)}
        more = [DeleteRecords(prefix=SHELF + WRITE)]
        if root := latest.get(""):
            # A write may have come after its checkpoint was pruned.
            more.append(DeleteRecords(prefix=WRITE + threads.namespace_key(""), end=WRITE + root.key))
        return {stored.key for stored in (*contents.checkpoints, *contents.shelved)} - kept, more

    await _carry_out(thread, plan)


def _has_returned(thread: Thread, stored: Stored, latest: dict[str, Stored]) -> bool:
    """Whether the checkpoint is of one call of a subgraph, and a graph around that has moved on since.

    Such a call has a namespace of its own, with its task's id after a colon, which no later run reads.
    """
    namespace = stored.address[0]
    return ":" in namespace and any(
        (not outer or namespace.startswith(f"{outer}|")) and outer in latest and at < latest[outer].address[1]
        for outer, at in layout.enclosing(thread.metadata(stored)).items()
    )


async def remove_runs(thread: Thread, run_ids: Collection[str]) -> None:
    def plan(contents: _Contents) -> _Plan:
        every = {each.key: each for each in (*contents.checkpoints, *contents.shelved)}
        runs = {key: thread.metadata(each).get("run_id") for key, each in every.items()}
        doomed = {key for key, run_id in runs.items() if run_id is not None and str(run_id) in run_ids}
        for stored in reversed(contents.shelved):
            if stored.node.parent in doomed and delta_channels(thread.metadata(stored), stored.node.named):
                doomed.add(stored.key)
        needed = {each.node.parent for each in every.values() if each.key not in doomed}
        starts = {every[key].node.parent for key in doomed} - doomed - needed
        return doomed, [op for key in starts if key in every for op in _run_writes(thread, every[key])]

    queries = [RecordQuery(key=threads.run_key(run_id), values=False) for run_id in run_ids]
    if any([any(await thread.read(some)) for some in batches(queries, lambda _: 0, MOST_QUERIES)]):
        await _carry_out(thread, plan)


def _run_writes(thread: Thread, start: Stored) -> list[DeleteRecords]:
    """What a run stores for its delta channels on the checkpoint that it starts from.

    That is its input, or with `durability="exit"` all its writes. LangGraph makes up their tasks' ids.
    """
    step = thread.metadata(start).get("step")
    tasks = ["ffffffff-", f"{step + 1:08d}-", f"{step + 2:08d}-"] if isinstance(step, int) else []
    with suppress(ValueError):
        tasks.append(str(uuid5(UUID(start.address[1]), "__input__")))
    return [DeleteRecords(prefix=WRITE + start.key + task.encode()) for task in tasks]


async def _carry_out(thread: Thread, plan: Callable[[_Contents], _Plan]) -> None:
    """If someone else changes a checkpoint meanwhile, the work is planned again."""
    for attempt in range(1, _ATTEMPTS + 1):
        contents = await _contents(thread)
        try:
            await _remove(thread, contents, *plan(contents))
            return
        except (VersionConflict, KeyNotFound):
            if attempt == _ATTEMPTS:
                raise
        finally:
            thread.forget()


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


async def _remove(thread: Thread, contents: _Contents, doomed: set[bytes], more: list[DeleteRecords]) -> None:
    every = [*contents.checkpoints, *contents.shelved]
    kept = sorted(
        (each for each in contents.checkpoints if each.key not in doomed), key=lambda each: each.version
    )
    proof = [_unchanged(stored.key, stored.version) for stored in kept[-1:]]
    for stored in kept:
        if stored.node.parent in doomed or stored.node.parent == DIGEST + stored.key:
            proof = await _digest_ancestors(thread, stored, proof)
    keys = [stored.key for stored in every if stored.key in doomed]
    # Another branch may share a segment in place, but no checkpoint in place needs one on the shelf.
    for is_shelved, users in ((False, every), (True, contents.shelved)):
        segments = [each for each in contents.segments if each.key.startswith(SHELF) == is_shelved]
        keys += await transcripts.unneeded(
            thread, segments, (each for each in users if each.key not in doomed)
        )
    for some in batches(keys, len, _DELETE_AT_ONCE):
        deletions = [op for key in some for op in (DeleteRecords(key=key), *_belongings(key))]
        await _commit(thread, [*proof, *deletions])
    last: list[AskedOp] = [*more, CollectRecords(PIECE)] if every else []
    for ops in batches(last, lambda _: 0, _DELETE_AT_ONCE):
        await _commit(thread, [*proof, *ops])


async def _commit(thread: Thread, ops: list[AskedOp]) -> CommitResult:
    return await thread.cell.commit(ops, thread=True, maintenance=True)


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
    found, fetched = await thread.lineage(*stored.address, channels)
    history = layout.history_in(found[1:], channels)
    seeds, writes, roots = _without_removed(thread, fetched, *history)
    key = DIGEST + stored.key
    if stored.node.parent == key and (seeds, writes) == history:
        return proof
    numbered = (write._replace(task_path=f"{n:010}", number=n) for n, write in enumerate(writes))
    changes: list[PutRecord] = [
        *(piece.put() for piece in pieces.unsent(roots, thread.memo.stored)),
        *(replace(layout.put_write(key, write), if_absent=False) for write in numbered),
        PutRecord(key, pack(Node(b"", named=seeds)), linked=True),
        PutRecord(stored.key, pack(replace(stored.node, parent=key)), stored.version),
    ]
    for some in batches(changes, lambda put: len(put.key) + len(put.value), MOST_OPS - 1):
        done = await _commit(thread, [*proof, *some])
        proof = [_unchanged(some[-1].key, done.results[-1].version or 0)]
    return proof


def _without_removed(
    thread: Thread, fetched: Fetched, seeds: dict[str, bytes], writes: list[Write]
) -> tuple[dict[str, bytes], list[Write], list[Piece]]:
    """The same history without the text of removed messages, and the pieces that it links to."""
    seeds, writes, roots = dict(seeds), list(writes), []
    for channel in {write.channel for write in writes}:
        places = [at for at, write in enumerate(writes) if write.channel == channel]
        seed = fetched[seeds[channel]] if channel in seeds else None
        seed, values = removals.erased(
            thread.codec, channel, seed, [fetched[writes[at].piece_key] for at in places]
        )
        for at, value in zip(places, values, strict=True):
            writes[at] = writes[at]._replace(piece_key=value.key)
        if seed:
            seeds[channel] = seed.key
        roots += [*values, seed] if seed else values
    return seeds, writes, roots
