"""The largest and most repetitive commands that the limits allow, of every type.

Each *story* gives a cell something large, and then asks for it as often as one command can. `run.chance`
picks the shape of the JSON and the like. A story names the refusals it allows; any other fails it.
At a `run.scale` of 1 the cells are smaller, and so are the few commands that take many seconds.
"""

import asyncio
from contextlib import suppress

import msgspec
from langchain_core.messages import HumanMessage

from cellq.adapters.langgraph.codec import Codec
from cellq.adapters.langgraph.pieces import Memo, unsent
from cellq_core import cluster, limits, threads
from cellq_core.api import (
    adoption,
    branches,
    callers,
    cells,
    changes,
    delivery,
    documents,
    embeddings,
    erasures,
    events,
    kv,
    listing,
    locks,
    queues,
    records,
    redaction,
    retention,
    search,
    seeds,
    shard,
    streams,
    summaries,
    transfer,
    trash,
)
from cellq_core.api.events import Append, NewEvent
from cellq_core.api.keys import describe_key
from cellq_core.api.memory import commands as memory
from cellq_core.api.memory import directory
from cellq_core.api.memory.names import DIRECTORY, TRUNK, TRUNK_ID, branch_cell, derived_id
from cellq_core.api.records import Commit, PutRecord, ReadRecords, RecordQuery
from cellq_core.errors import Refused, TooLarge
from cellq_core.identity import WORKSPACE_CELL, cell_name, shard_of
from tests.support.steps import run_steps
from tests.unit.records.test_thread_records import SERDE, checkpoint

MIB = 2**20
# What is left of a request beside its other fields.
FULL = limits.REQUEST_BYTES - 2**12
MOST = limits.BATCH_EVENTS
LONG_TEXT = "\x01" * limits.TEXT_BYTES
STORIES = []


def story(tell):
    STORIES.append(tell)
    return tell


def array(item, size_bytes):
    return b"[%b]" % b",".join([item] * ((size_bytes - 2) // (len(item) + 1)))


def json_of(run, size_bytes):
    """JSON of about this size. Some shapes take forty times as much once they are parsed."""
    item = run.chance.choice([None, b"0", b"{}", b'"ab"', b"[" * 100 + b"]" * 100, b'{"id":"a"}'])
    return b'"%b"' % (b"x" * (size_bytes - 2)) if item is None else array(item, size_bytes)


def member(run, name, size_bytes):
    return b'{"%b":%b}' % (name, json_of(run, size_bytes - 32))


def embedding(size_bytes):
    return memory.Embedding("m", memory.MOST_DIMENSIONS, b"\x01" * 4100 * max(size_bytes // 4100, 1))


def new_memory(run, size_bytes):
    content = run.chance.choice(["word ", "語", "a b "])
    return memory.NewMemory(
        derived_id(str(run.chance.random())),
        content * (min(size_bytes, memory.CONTENT_BYTES) // len(content.encode())),
        tags=[f"{number:0256}" for number in range(memory.MOST_TAGS)],
        metadata=json_of(run, min(size_bytes, memory.METADATA_BYTES)),
        embedding=embedding(size_bytes),
    )


@story
async def events_that_repeat_a_key(run, cell):
    tiny = NewEvent("t", b"0", key="k")
    await run.send(cell, Append([NewEvent("t", json_of(run, run.chance.choice([MIB, FULL])), key="k")]))
    batch = Append([tiny] * MOST, batch=True)
    await run.send(cell, batch, key="batch")
    await run.send(cell, delivery.FindReceipt("batch", batch.fingerprint()))
    await run.send(cell, Commit([Append([tiny])] * MOST))
    await run.send(cell, streams.ReadStream(0))
    await run.send(cell, cells.Redact([1] * MOST))


@story
async def a_long_history(run, cell):
    event = NewEvent("system_message", member(run, b"content", FULL // MOST - 32))
    for _ in range(run.scale):
        await run.send(cell, Append([event] * MOST, batch=True))
    await run.send(cell, branches.MakeCheckpoint(LONG_TEXT))
    for sequence in (1, MOST):
        await run.send(cell, branches.Restore(branches.Point(sequence)))
    turns = [
        Append([NewEvent("t", b"0")], parent_sequence=MOST - n % 2) for n in range(MOST // 10 * run.scale)
    ]
    await run.send(cell, Commit(turns[:MOST]))
    for op in (
        events.ReadEvents(limit=-1),
        branches.ReadCheckpoints(),
        branches.ReadBranches(),
        transfer.ReadFile(),
    ):
        await run.send(cell, op)
    await run_steps(run.sender, cell, branches.ForkCell(id=f"{cell}-fork", name=LONG_TEXT))
    lives = [callers.Life(f"{number:0512}", 0, None) for number in range(MOST)]
    await run.send(f"{cell}-fork", callers.GiveCaller("c", lives))
    for op in (
        cells.Delete(),
        redaction.RedactCopy(cells.Redact(list(range(1, MOST + 1)))),
        callers.ReadLives("c"),
        erasures.ReadLifetime(),
        trash.Undelete(10**7),
        cells.Delete(),
        trash.Purge(0),
    ):
        await run.send(cell, op)


@story
async def a_long_thread_that_was_never_adopted(run, cell):
    codec, sent, messages, puts = Codec(SERDE, Memo()), {}, [], []
    for number in range(200 * run.scale):
        messages.append(HumanMessage(f"{number} " * 2000, id=str(number)))
        new = list(unsent([value := codec.encode(messages)], sent))
        sent |= {piece.key: piece for piece in new}
        puts += [*(piece.put() for piece in new), checkpoint(number, value)[-1]]
    await run.send(cell, Commit(puts, create=cells.Create(kind=threads.KIND)))
    for op in (adoption.Adopt(), branches.Restore(branches.Point(1)), events.ReadContext(), cells.Clear()):
        await run.send(cell, op)


@story
async def a_message_of_many_parts(run, cell):
    name = run.chance.choice([b"content", b"tool_calls", b"keep_from"])
    event_type = "compaction" if name == b"keep_from" else "agent_message"
    payload = b'{"summary":"s",' + member(run, name, FULL if run.scale > 1 else 2 * MIB)[1:]
    await run.send(cell, Append([NewEvent(event_type, payload)]))
    for op in (events.ReadMessages(), events.ReadContext()):
        await run.send(cell, op, TooLarge)
    longest = search.SearchCell(f'"{"a " * (limits.QUERY_BYTES // 2 - 1)}"', limit=search.MOST_HITS)
    await run.send(cell, longest, TooLarge)
    for number in range(await run.sender.shards()):
        every = listing.ListCells(listing.CellFilter("*"), limits.INTEGER - 1)
        await run.sender.ask(number, "w", search.ListCandidates(every, longest))
    await run.send(cell, cells.Close("success"))
    await run.send(cell, summaries.ReadTranscript())
    await run.send(cell, summaries.Summarized(1, 0, LONG_TEXT))
    await run.send(cell, summaries.ReadSummaryChange())
    await run.send(cell, summaries.SummaryFiled(limits.INTEGER))


@story
async def a_large_description(run, cell):
    await run.send(cell, cells.Create(LONG_TEXT, member(run, b"derived", limits.METADATA_BYTES)))
    small = [cells.Close("success", LONG_TEXT), cells.Reopen(), cells.Patch(ttl_seconds=limits.TTL_SECONDS)]
    await asyncio.gather(*(run.sender.enqueue("w", cell, op) for op in small * 10 * run.scale))
    await run.send(cell, cells.GetCell())
    for number in range(await run.sender.shards()):
        await run.sender.ask(number, "w", listing.ListCells(listing.CellFilter("*"), limits.INTEGER - 1))
        await run.sender.ask(number, "w", changes.ListChanges(listing.CellFilter("*"), changes.MOST_CHANGES))
    await run.send(cell, Commit([kv.SetKv("k", b"1"), cells.Redact(keys=["k"] * MOST)]))
    await run.send(cell, cells.Patch(ttl_seconds=1))
    await run.send(cell, cells.Expire())


@story
async def many_wake_ups(run, cell):
    names = [f"{number:q>128}" for number in range(limits.CELL_QUEUES)]
    wakes = [queues.Wake(names[number % len(names)]) for number in range(2 * limits.CELL_WAKES)]
    await asyncio.gather(*(run.sender.enqueue("w", cell, op) for op in wakes))
    terms = locks.Terms(limits.LOCK_SECONDS, "h" * limits.ID_BYTES)
    await run.send(cell, queues.Take(names[0], terms, "claim"))
    for op in (locks.Acquire(terms), locks.Renew("stale"), locks.Release("stale"), queues.CancelWake("none")):
        await run.send(cell, op, Refused)
    for op in (locks.ReadLock(), queues.ReadWakes()):
        await run.send(cell, op)
    for number in range(await run.sender.shards()):
        for op in (queues.Offer(names[1], MOST, True, ["claim"] * MOST), queues.CountQueues()):
            await run.sender.ask(number, "w", op)


@story
async def many_keys(run, cell):
    await run.send(cell, kv.SetKv("k" * limits.KV_KEY_BYTES, json_of(run, FULL)))
    await run.send(cell, kv.GetKv("k" * limits.KV_KEY_BYTES))
    await run.send(cell, kv.DeleteKv("k" * limits.KV_KEY_BYTES))
    keys = [f"{number:01024}" for number in range(MOST)]
    await run.send(cell, Commit([kv.SetKv(key, b"0") for key in keys]))
    await run.send(cell, kv.ReadKv())
    await run.send(cell, cells.Redact(keys=keys))
    await run.send(cell, cells.Backup(evict=True))


@story
async def linked_records(run, cell):
    connections = [b"p%b" % number.to_bytes(3) for number in range(FULL // 6 if run.scale > 1 else 300_000)]
    await run.send(cell, Commit([PutRecord(b"root", msgspec.msgpack.encode(records.Node(b"", connections)))]))
    await run.send(cell, Commit([PutRecord(key, b"") for key in connections[: 2 * MOST : 2]]))
    await run.send(cell, ReadRecords([RecordQuery(key=b"root", values=False, follow=True)]), TooLarge)
    everything = RecordQuery(prefix=b"", join=b"", values=run.chance.random() < 0.5)
    many = records.MOST_QUERIES if run.scale > 1 else 3
    await run.send(cell, ReadRecords([everything] * many, [b"ab"] * limits.REQUEST_ITEMS), TooLarge)
    await run.send(cell, ReadRecords([RecordQuery(key=b"root")] * records.MOST_QUERIES), TooLarge)
    await run.send(cell, Commit([records.CollectRecords(b"p")]))
    await run.send(cell, Commit([records.DeleteRecords(prefix=b"")] * MOST))


@story
async def a_document_that_is_named_again_and_again(run, cell):
    name, size_bytes = documents.Name([b"n"], b"k"), run.chance.choice([2 * MIB, FULL][: run.scale])
    put = documents.NewDocument([b"n"], b"k", member(run, b"a", size_bytes), ttl_ms=10**7)
    await run.send(cell, documents.WriteDocuments(put=[put]))
    await run.send(cell, documents.WriteDocuments(refresh=[name] * MOST))
    count = limits.REQUEST_ITEMS - 1 if run.scale > 1 else MOST
    vectors = documents.NewDocument([b"n"], b"v", b"{}", [b"\0\0\x80\x3f"] * count)
    await run.send(cell, documents.WriteDocuments(put=[vectors]))
    for queries in (
        [documents.GetDocument([b"n"], b"k")] * records.MOST_QUERIES,
        [documents.SearchDocuments(filter=member(run, b"a", documents.FILTER_BYTES))] * run.scale,
        [documents.SearchDocuments(vector=b"\0\0\x80\x3f")] * run.scale,
        [documents.ListNamespaces([[]] * documents.MOST_PATTERNS)] * records.MOST_QUERIES,
    ):
        await run.send(cell, documents.ReadDocuments(queries), TooLarge)
    await run.send(cell, documents.WriteDocuments(delete=[name] * MOST))
    brief = [documents.NewDocument([b"n"], b"%d" % number, b"{}", ttl_ms=0) for number in range(MOST)]
    await run.send(cell, documents.WriteDocuments(put=brief[: MOST if run.scale > 1 else 500]))
    await run.send(cell, documents.ExpireDocuments())


@story
async def an_import(run, cell):
    await run.send(cell, Append([NewEvent("t", json_of(run, FULL if run.scale > 1 else MIB // 4))]))
    export = await run.send(cell, transfer.Export())
    home = shard_of(cell_name("w", f"{cell}-copy"), await run.sender.shards())
    ignored = array(b'"ab"', 60 * MIB if run.scale > 1 else MIB)
    pieces = b'{"unknown": [%b],%b' % (ignored, export.removeprefix(b'{"export":{')[:-1])
    parts = [
        (await run.sender.ask(home, "w", transfer.StagePart(f"{cell}-copy", pieces[at : at + FULL]))).decode()
        for at in range(0, len(pieces), FULL)
    ]
    await run_steps(run.sender, f"{cell}-copy", transfer.FinishImport(parts))
    with suppress(Refused):
        await run_steps(run.sender, f"{cell}-copy", transfer.FinishImport(parts[:1] * 10 * run.scale))


@story
async def large_memories(run, cell):
    branch, step = branch_cell(derived_id(cell)), {"transaction": cell, "agent_id": "a"}
    large = new_memory(run, 13 * MIB)
    await run.send(TRUNK, memory.PlantTrunk())
    await run.send(TRUNK, memory.Remember(large))
    read, fork = memory.ReadBranchSeed(target=branch), memory.ForkBranch(TRUNK, seed=seeds.NO_SEED)
    await seeds.copy(run.sender, "w", TRUNK, read, fork, None)
    await run.send(branch, memory.EditMemory(large.id, "e " * (MIB // 2)))
    await run.send(branch, memory.Begin(10**7, **step))
    for _ in range(run.scale):
        await run.send(branch, memory.Stage(new_memory(run, 4 * MIB), **step))
    await run.send(branch, memory.CommitStaged.of(**step))
    await run.send(branch, memory.Begin(10**7, **step))
    await run.send(branch, memory.Rollback(**step))
    await run.send(branch, memory.DropAbandoned())
    await run.send(branch, memory.StoreVectors("s", [(large.id, 0, embedding(0))] * 4000))
    query = " ".join(["word", "語語", *map(str, range(1500))])
    for op in (
        memory.SearchMemories(query, memory.MOST_HITS, memory.Filter(), embedding(FULL - MIB)),
        memory.ListMemories(memory.Filter()),
        memory.GetMemory(large.id),
        memory.CountMemories(),
        memory.ReadBacklog("another"),
        memory.ReadFingerprints(),
        memory.ReadPasts([large.id] * MOST),
        memory.ReadUnknown(""),
        memory.GiveOwners({f"{number:0512}": "c" for number in range(MOST)}, True),
        memory.ExpireMemories(),
    ):
        await run.send(branch, op)
    read, merge = (
        memory.ReadBranchSeed(target=TRUNK),
        memory.MergeBranch(branch, "union", seed=seeds.NO_SEED),
    )
    await seeds.copy(run.sender, "w", branch, read, merge, None)
    await run.send(TRUNK, memory.DeleteMemory(large.id))
    await run.send(branch, memory.DeleteMemories(memory.Filter(tag=large.tags)))
    await run.send(branch, callers.ForgetCaller("c", sessions=[f"{number:0512}" for number in range(MOST)]))
    await run.send(TRUNK, summaries.FileSummary(cell, summaries.SummaryChange(1, LONG_TEXT)))
    state = summaries.SummaryState(2, 2, LONG_TEXT, "c", 1, [], is_gone=False)
    for op in summaries.FollowSummary(cell, state, 0), summaries.HasSummary(cell), summaries.ReadUnchecked():
        await run.send(TRUNK, op)


@story
async def the_directory_of_memories(run, cell):
    ids = [derived_id(f"{cell} {number}") for number in range(20 * run.scale)]
    reserve = [directory.ReserveBranch(each, f"{each:x>256}", TRUNK_ID) for each in ids]
    await asyncio.gather(*(run.send(DIRECTORY, op) for op in reserve))
    for op in (
        directory.PublishBranch(ids[0]),
        directory.FindBranch(ids[0]),
        directory.ListBranches(),
        directory.RetireBranch(ids[0]),
        directory.CollectBranches(ids[:1] * MOST),
        directory.RevokeSession(cell, limits.INTEGER),
        directory.Admit("s" * FULL),
    ):
        await run.send(DIRECTORY, op)


@story
async def a_workspaces_own_cell(run, cell):
    report = callers.DeletedCaller([f"{number:0512}" for number in range(MOST)])
    for op in (
        retention.SetRetention(retention.Retention(limits.TTL_SECONDS, 0)),
        retention.ReadRetention(),
        retention.RetentionApplied(),
        callers.CallerForgotten(b"digest", report),
    ):
        await run.send(WORKSPACE_CELL, op)
    for op in (
        retention.CountCells(retention.idle_for(1)),
        trash.ReadTrashTime(),
        memory.ReadTransactionTime(),
        shard.ReadCut(),
    ):
        await run.sender.ask(0, "w", op)
    await run.sender.ask(0, "w", embeddings.Embed(["word " * (MIB // 500 * run.scale)] * 10, "backlog"))


@story
async def an_operator(run, cell):
    key = describe_key(f"cq_{cell:x>40}", "w", "read", "x" * 100)
    await cluster.add_key(run.sender, key)
    await cluster.revoke_key(run.sender, key.id)
    await asyncio.gather(*(cluster.check_ready(run.sender, 60) for _ in range(100)))
    await cluster.repair_shard(run.sender, 0, accept_loss=False)
    await run.sender.ask(0, "w", shard.AcknowledgeLoss())
    await run.sender.ask(0, "w", delivery.ReadPending([cell_name("w", cell)] * (FULL // 34)))
