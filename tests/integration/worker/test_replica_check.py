"""A replica that would not restore to its file is found out while its commands are still held elsewhere."""

import asyncio
import io
import os
import random
import re
import signal
import struct
from contextlib import closing, suppress
from pathlib import Path
from zlib import crc32

import apsw
import httpx
import pytest

from cellq_worker.storage import ltx, replica_check
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.replica_check import BadReplica
from tests.support.aws_mock import AwsMock
from tests.support.fleet import Fleet
from tests.support.programs import paths_in
from tests.support.redis_servers import RedisServer
from tests.support.replicas import replicating

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(tmp_path):
    with replicating(open_bucket((tmp_path / "bucket").as_uri()), tmp_path) as rig:
        yield rig


def large(size_bytes):
    return b'"%s"' % os.urandom(size_bytes // 2).hex().encode()


def split(data):
    """A file of Litestream's as its header, each page's entry, and the rest."""
    at, entries = 100, []
    while (start := struct.unpack_from(">IHI", data, at))[0]:
        entries.append(data[at : (at := at + 10 + start[2])])
    return data[:100], entries, data[at:]


def with_a_page_left_out(data):
    header, entries, rest = split(data)
    return b"".join([header, *entries[:1], *entries[2:], rest])


def with_a_wrong_page(data):
    header, entries, rest = split(data)
    return b"".join([header, entries[0], entries[1][:4] + entries[0][4:], *entries[2:], rest])


def without_the_last_commit(data):
    return data[:56] + bytes(8) + data[64:]


def garble_uploads(rig, monkeypatch, garble):
    """From now on it is as if Litestream had itself written `garble` of each file."""
    upload = rig.daemon._upload

    async def garbled(registration, size_bytes):
        txid = await upload(registration, size_bytes)
        copies = paths_in(rig.path.parents[1], f"**/{ltx.file_name(txid)}")
        assert len(copies) == 2
        for path in copies:
            path.write_bytes(garble(path.read_bytes()))
        return txid

    monkeypatch.setattr(rig.daemon, "_upload", garbled)


@pytest.mark.parametrize("garble", [with_a_page_left_out, with_a_wrong_page, without_the_last_commit])
@pytest.mark.parametrize("syncs_before", [0, 2])
async def test_a_file_that_litestream_gets_wrong_fails(rig, monkeypatch, garble, syncs_before):
    registration = await rig.daemon.register(rig.path, "one/")
    for _ in range(syncs_before):
        await rig.round_trip(registration)
    passed = registration.txid
    garble_uploads(rig, monkeypatch, garble)
    rig.append(large(10_000))
    with pytest.raises(BadReplica):
        await rig.sync(registration)
    assert registration.txid == passed


async def test_writes_that_litestream_misses_in_a_checkpoint_fail_the_check(rig):
    """A sync with a timeout makes the real Litestream drop its read lock, and with it a commit."""
    registration = await rig.daemon.register(rig.path, "one/")
    body = {"path": str(rig.path), "wait": True, "timeout": 30}
    await registration.process.call("POST", "/sync", body, 60)
    await rig.round_trip(registration)
    with closing(apsw.Connection(str(rig.path))) as db:
        db.set_busy_timeout(10_000)
        db.execute("CREATE TABLE missed (x)")
        await rig.sync(registration)
        # Stopped, Litestream cannot come upon the commit by itself.
        os.kill(registration.process._child.pid, signal.SIGSTOP)
        db.execute("INSERT INTO missed VALUES (1)")
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        rig.append()
        rig.file.commit()
        os.kill(registration.process._child.pid, signal.SIGCONT)
    with pytest.raises(BadReplica, match="differs from its file"):
        await rig.sync(registration)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
async def test_a_file_that_the_bucket_does_not_keep_fails(rig, monkeypatch, change):
    monkeypatch.setattr(rig.bucket, "settle", lambda prefix: change(rig.files(prefix)[0]))
    with pytest.raises(BadReplica):
        await rig.round_trip()


async def test_a_damaged_local_file_does_not_become_a_replica(rig):
    rig.append(large(50_000))
    rig.file.commit()
    rig.file.checkpoint()
    with rig.path.open("r+b") as file:
        file.seek(-4096 * 5, io.SEEK_END)
        file.write(bytes(4096))
    with pytest.raises(apsw.CorruptError):
        await rig.sync(await rig.daemon.register(rig.path, "one/"))


async def test_a_check_reads_what_is_new_and_leaves_the_files_locks_alone(rig, monkeypatch):
    def locks():
        return re.findall(rf" {os.getpid()} \S+:{rig.path.stat().st_ino} ", Path("/proc/locks").read_text())

    rig.append(large(1_000_000))
    registration = await rig.round_trip()
    assert locks()
    read, downloaded, checksums = rig.bucket.read, [], []
    monkeypatch.setattr(rig.bucket, "read", lambda path: (downloaded.extend(read(path)), read(path))[1])
    monkeypatch.setattr(replica_check, "crc32", lambda page: (checksums.append(1), crc32(page))[1])
    rig.append()
    await rig.sync(registration)
    assert 0 < sum(map(len, downloaded)) < 30_000
    assert 0 < len(checksums) < 40


async def test_a_sound_replica_passes_while_its_file_grows_shrinks_and_is_checkpointed(rig, tmp_path):
    chance, salts = random.Random(1), set()
    db = apsw.Connection(str(path := tmp_path / "busy"))
    db.execute(
        "PRAGMA auto_vacuum = incremental; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;"
        "PRAGMA synchronous = OFF; PRAGMA cache_size = 20; CREATE TABLE t (k INTEGER PRIMARY KEY, v)"
    ).fetchall()

    async def write():
        for _ in range(8):
            with suppress(apsw.BusyError):
                db.execute("BEGIN IMMEDIATE")
                value = chance.randbytes(chance.choice([10, 5000, 400_000]))
                db.execute("REPLACE INTO t VALUES (?, ?)", (chance.randrange(20), value))
                db.execute(
                    "DELETE FROM t WHERE k = ?; PRAGMA incremental_vacuum", (chance.randrange(20),)
                ).fetchall()
                db.execute("ROLLBACK" if chance.random() < 0.2 else "COMMIT")
            await asyncio.sleep(0.002)

    with closing(db):
        registration = await rig.daemon.register(path, "one/")
        for _ in range(200):
            await asyncio.gather(write(), rig.daemon.sync(registration, 0))
            await rig.daemon.sync(registration, 0)
            salts.add(Path(f"{path}-wal").read_bytes()[16:24])
            if len(salts) == 3:
                return
    pytest.fail("the WAL never started again")


def test_bad_replicas_of_a_cell_and_of_a_catalog_are_replaced_and_the_bucket_alone_holds_everything(tmp_path):
    spoiled = {"cells": [], "shards": []}

    def spoil_uploads(request):
        wanted = spoiling if request.command == "PUT" and request.key.endswith(".ltx") else ""
        if (kind := request.key.partition("/")[2].partition("/")[0]) and kind == wanted:
            request.body()[120:160] = bytes(40)
            spoiled[kind].append(request.key)

    def append(cell, payload):
        http.post(f"/{cell}/events", json={"event_type": "t", "payload": payload}).raise_for_status()

    spoiling, settings = "", {"CELLQ_SHARDS": "1", "CELLQ_CONFIRM_SECONDS": "0.2", "CELLQ_LEASE_SECONDS": "1"}
    with (
        AwsMock() as aws,
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, aws, **settings) as fleet,
        httpx.Client(base_url=f"{fleet.url}/api/v1/cells", trust_env=False, timeout=60) as http,
    ):
        aws.meddle = spoil_uploads
        append("c", "first")
        http.post("/c/backup").raise_for_status()

        spoiling = "cells"
        append("c", "second")
        http.post("/c/backup").raise_for_status()
        fleet.wait_for_status(lambda shard: not shard.backlog_bytes, "the log to be trimmed")
        assert spoiled["cells"]
        spoiling = "shards"
        append("d", "third")
        fleet.wait_for(lambda: len(spoiled["shards"]) > 1, "two catalogs to be spoiled")
        assert fleet.status()[0].backlog_bytes
        spoiling = "cells"
        fleet.wait_for_status(lambda shard: not shard.backlog_bytes, "the log to be trimmed")
        assert not aws.objects.keys() & spoiled["shards"]
        append("c", "fourth")
        fleet.wait_for_status(
            lambda shard: not shard.backlog_bytes and "not what was uploaded" in str(shard.problems),
            "the log to be trimmed, and the status to tell",
        )

        (worker,) = fleet.workers
        worker.kill_with_disk()
        spoiling = ""
        worker.start()
        for cell, payloads in {"c": ["first", "second", "fourth"], "d": ["third"]}.items():
            assert [event["payload"] for event in http.get(f"/{cell}/events").json()["events"]] == payloads
            http.post(f"/{cell}/backup").raise_for_status()
        assert fleet.cli("verify").returncode == 0
