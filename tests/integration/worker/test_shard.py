"""A shard's owner, seen through the sender: parking, dead letters, large results, drills and upkeep."""

import asyncio
import json
import shutil
import socket

import httpx
import pytest
from msgspec import Raw

from cellq_core import cluster
from cellq_core.api.cells import Backup, Create, Delete, GetCell, Redact
from cellq_core.api.events import Append, NewEvent, ReadEvents
from cellq_core.api.kv import ReadKv, SetKv
from cellq_core.errors import BacklogFull, CellNotFound, Conflict, Unavailable
from cellq_core.identity import cell_name
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.sender import Sender
from cellq_core.redis.wire import COMMAND_VERSION, Envelope, encode
from tests.support.programs import paths_in
from tests.support.stack import Stack

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {"CELLQ_CONFIRM_SECONDS": "0.5", "CELLQ_OPEN_CELLS": "4", "CELLQ_LEASE_SECONDS": "1"}
    with Stack(tmp_path_factory.mktemp("shard") / "data", CELLQ_SHARDS="1", **settings) as running:
        yield running


@pytest.fixture
async def sender(stack):
    async with Sender(stack.redis_url, request_seconds=60) as sender:
        yield sender


def note(payload):
    return Append([NewEvent("note", json.dumps(payload).encode())])


async def payloads(sender, cell):
    return [
        event["payload"] for event in json.loads(await sender.send("w", cell, ReadEvents(limit=-1)))["events"]
    ]


async def status_when(sender, holds):
    async with asyncio.timeout(60):
        while not holds(status := (await cluster.read_status(sender))[0]):
            await asyncio.sleep(0.1)
    return status


async def log_directly(sender, message):
    await (await sender.connection()).call("XADD", names.log(0), "*", "w", message)


@pytest.mark.parametrize(
    ("version", "op"),
    [(COMMAND_VERSION + 1, encode(note("new"))), (COMMAND_VERSION, encode({"op": "delete", "gently": True}))],
    ids=["version", "field"],
)
async def test_a_newer_command_parks_its_cell_alone_and_is_never_skipped(stack, sender, version, op):
    cell = f"newer-{version}"
    await sender.send("w", cell, note("before"))
    await log_directly(sender, encode(Envelope(version, "w", cell, "", 0, Raw(op), "key")))
    await sender.enqueue("w", cell, note("after"))
    await sender.send("w", f"beside-{version}", note("fine"))
    await status_when(sender, lambda status: status.parked and not status.backlog_bytes)
    stack.kill_worker()
    (parked,) = (await status_when(sender, lambda status: status.state == "serving" and status.parked)).parked
    assert (parked.id, "upgrade cellq" in parked.reason) == (cell, True)
    with pytest.raises(Unavailable, match="parked"):
        await payloads(sender, cell)
    with pytest.raises(Conflict, match="still parked"):
        await cluster.repair_cell(sender, "w", cell, accept_loss=False)
    assert "is given up" in await cluster.repair_cell(sender, "w", cell, accept_loss=True)
    assert await payloads(sender, cell) == ["before", "after"]


async def test_a_parked_cell_takes_commands_only_up_to_its_cap(sender):
    await log_directly(
        sender, encode(Envelope(COMMAND_VERSION + 1, "w", "capped", "", 0, Raw(encode(Delete()))))
    )
    taken = 0
    with pytest.raises(BacklogFull, match="parked"):  # noqa: PT012
        for _ in range(50):
            await sender.enqueue("w", "capped", note("x" * 4 * 2**20 if taken < 4 else "x"))
            taken += 1
            await asyncio.sleep(0.1)
    await cluster.repair_cell(sender, "w", "capped", accept_loss=True)
    assert len(await payloads(sender, "capped")) == taken


async def test_an_entry_that_names_no_cell_is_kept_as_a_dead_letter(stack, sender):
    await log_directly(sender, b"\xc1 not msgpack")
    await sender.send("w", "after-the-letter", note(1))
    await status_when(sender, lambda status: status.dead_letters == 1 and not status.backlog_bytes)
    stack.kill_worker()
    assert (await status_when(sender, lambda status: status.state == "serving")).dead_letters == 1
    assert "1 dead letters" in await cluster.repair_shard(sender, 0, accept_loss=True)
    assert (await cluster.read_status(sender))[0].dead_letters == 0


async def test_a_read_sees_the_writes_queued_before_it_while_cells_are_closed_and_opened(sender):
    async def write_and_read(cell):
        for number in range(10):
            await sender.enqueue("w", cell, note(number))
            assert await payloads(sender, cell) == list(range(number + 1))
            await sender.enqueue("w", cell, SetKv("k", b"%d" % number))
            assert json.loads(await sender.send("w", cell, ReadKv()))["kv"] == {"k": number}

    await asyncio.gather(*(write_and_read(f"lru-{number}") for number in range(12)))


async def test_a_large_result_comes_in_pieces_and_never_rests_in_redis(sender):
    texts = [str(number) * 2**21 for number in range(4)]
    for text in texts:
        assert json.loads(await sender.send("w", "large", note(text)))["event"]["payload"] == text
    pieces = [piece async for piece in sender.stream("w", "large", ReadEvents())]
    assert [event["payload"] for event in json.loads(b"".join(pieces))["events"]] == texts
    assert max(map(len, pieces)) <= 2**20
    keys = {key.decode() for key in await (await sender.connection()).call("KEYS", "cellq:*")}
    assert keys <= {
        names.CLUSTER,
        names.WORKERS,
        names.PROBLEMS,
        names.log(0),
        names.state(0),
        names.swept(0),
    }


async def test_evicting_removes_the_local_file_and_a_missing_cell_cannot_be_evicted(stack, sender):
    def folders():
        return paths_in(stack.data / "workers", f"**/{cell_name('w', 'evicted')}.*")

    await sender.send("w", "evicted", note(1))
    await sender.send("w", "evicted", GetCell())
    assert folders()
    await sender.send("w", "evicted", Backup(evict=True))
    await status_when(sender, lambda _: not folders())
    assert await payloads(sender, "evicted") == [1]
    with pytest.raises(CellNotFound):
        await sender.send("w", "never", Backup(evict=True))


async def test_plain_appends_and_reads_of_the_newest_need_no_file_and_never_show_what_was_redacted(
    stack, sender
):
    def has_file():
        return any(paths_in(stack.data / "workers", f"**/{cell_name('w', 'fileless')}.*"))

    async def newest(limit):
        page = json.loads(await sender.send("w", "fileless", ReadEvents(limit=limit, descending=True)))
        return page["events"]

    stored = []
    for number in range(30):
        stored.insert(0, json.loads(await sender.send("w", "fileless", note(number)))["event"])
        if number == 24:
            await status_when(sender, lambda status: not status.backlog_bytes)
    assert (await newest(28), await newest(50), has_file()) == (stored[:28], stored, False)
    await sender.send("w", "fileless", Redact([30]))
    await sender.send("w", "fileless", note(30))
    for number in range(5):
        await sender.send("w", f"crowd-{number}", Create(), key="once")
        await sender.send("w", f"crowd-{number}", GetCell())
    assert [event["payload"] for event in await newest(3)] == [30, {"redacted": True}, 28]


async def test_a_local_file_that_vanishes_is_restored_and_not_taken_for_an_empty_cell(stack, sender):
    await sender.send("w", "vanishing", note(1))
    await sender.send("w", "vanishing", Backup())
    for number in range(5):
        await sender.send("w", f"crowd-{number}", note(number))
        await sender.send("w", f"crowd-{number}", GetCell())
    (folder,) = paths_in(stack.data / "workers", f"**/{cell_name('w', 'vanishing')}.*")
    for file in paths_in(folder, "db*"):
        file.unlink()
    await sender.send("w", "vanishing", note(2))
    assert await payloads(sender, "vanishing") == [1, 2]


async def test_a_drill_finds_a_damaged_replica_and_the_owner_uploads_it_again(new_stack):
    stack = new_stack(CELLQ_SHARDS="1", CELLQ_DRILL_SECONDS="1", CELLQ_CONFIRM_SECONDS="0.5")
    async with Sender(stack.redis_url) as sender:
        await sender.send("w", "drilled", Create(name="kept"))
        await sender.send("w", "drilled", Backup())
        replicas = stack.data / "bucket" / "cells" / "0"
        (damaged,) = replicas.iterdir()
        shutil.rmtree(damaged)
        await status_when(sender, lambda status: "drill failed" in str(status.problems))
        await status_when(sender, lambda status: not status.problems)
        await sender.send("w", "drilled", Backup(evict=True))
        assert json.loads(await sender.send("w", "drilled", GetCell()))["cell"]["name"] == "kept"
        assert list(replicas.iterdir()) != [damaged]


async def test_a_tombstone_leaves_the_bucket_a_day_after_its_last_command(new_stack):
    stack = new_stack(CELLQ_SHARDS="1", CELLQ_ERASE_SECONDS="10", CELLQ_CONFIRM_SECONDS="0.2")
    async with Sender(stack.redis_url) as sender:
        # The log is still empty, so a command can be put in it as of long ago.
        old = Envelope(COMMAND_VERSION, "w", "old", "", 0, Raw(encode(Delete())), "key")
        await (await sender.connection()).call("XADD", names.log(0), "1000-0", "w", encode(old))
        with pytest.raises(CellNotFound):
            await sender.send("w", "recent", Delete())
        replicas = stack.data / "bucket" / "cells" / "0"

        def replicated():
            return {path.name.partition(".")[0] for path in paths_in(replicas, "*")}

        await status_when(sender, lambda _: cell_name("w", "old") in replicated())
        await status_when(sender, lambda _: replicated() == {cell_name("w", "recent")})


async def test_rounds_go_on_while_no_job_can_be_queued_and_garbage_goes_while_rounds_never_pause(
    stack, sender
):
    connection, replicas = await sender.connection(), stack.data / "bucket" / "cells" / "0"

    async def back_up_until(holds):
        async with asyncio.timeout(60):
            while not holds((await cluster.read_status(sender))[0]):
                await sender.send("w", "restless", note(1))
                await sender.send("w", "restless", Backup(evict=True))

    await connection.call("ACL", "SETUSER", "default", "-rpush")
    try:
        await back_up_until(lambda status: "upkeep failed" in str(status.problems))
        garbage = sorted(paths_in(replicas, f"{cell_name('w', 'restless')}.*"))
        await back_up_until(
            lambda _: len(paths_in(replicas, f"{cell_name('w', 'restless')}.*")) > len(garbage) + 3
        )
    finally:
        await connection.call("ACL", "SETUSER", "default", "+rpush")
    await back_up_until(lambda _: not any(prefix.exists() for prefix in garbage))


async def test_a_catalog_without_its_last_files_stops_the_shard_until_they_are_put_back(new_stack):
    stack = new_stack(CELLQ_SHARDS="1", CELLQ_LEASE_SECONDS="1")
    async with Sender(stack.redis_url) as sender:
        await sender.send("w", "first", note(1))
        await sender.send("w", "first", Backup())
        catalog = stack.data / "bucket" / "shards" / "0" / "0000000001"
        earlier = set(paths_in(catalog, "**/*.ltx"))
        await sender.send("w", "second", note(2))
        await sender.send("w", "second", Backup())
        last = {path: path.read_bytes() for path in set(paths_in(catalog, "**/*.ltx")) - earlier}
        for path in last:
            path.unlink()
        stack.kill_worker()
        status = await status_when(sender, lambda status: status.state == "stopped")
        assert "its log was trimmed" in status.problems[0]
        for path, data in last.items():
            path.write_bytes(data)
        await cluster.repair_shard(sender, 0, accept_loss=False)
        assert await payloads(sender, "second") == [2]


async def test_an_idle_gateway_follows_redis_when_its_first_replica_attaches(stack, sender):
    connection = await sender.connection()
    # This makes Redis start a replication backlog, under a new replication id, with no connection broken.
    with socket.socket(socket.AF_UNIX) as replica:
        replica.connect(parse_address(stack.redis_url).path)
        replica.sendall(b"PSYNC ? -1\r\n")
        async with asyncio.timeout(30):
            while await connection.call("HGET", names.CLUSTER, "run") == connection.run.encode():
                await asyncio.sleep(0.1)
    # Until the gateway's reading of the keys is too old to use.
    await asyncio.sleep(3.5)
    assert httpx.get(f"{stack.url}/api/v1/cells", trust_env=False, timeout=30).status_code == 200
