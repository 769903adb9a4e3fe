"""What a released cellq stored opens whole, and what a later one stored is refused."""

import json
import re
import shutil
import threading
from base64 import b64decode
from contextlib import closing
from functools import partial
from pathlib import Path

import apsw
import msgspec
import pytest

from cellq import Client, Unauthorized
from cellq.adapters.langgraph import CellqSaver
from cellq_core.errors import SetupError
from cellq_core.redis import names
from cellq_worker.cell import BadCellFile, CellFile
from cellq_worker.cell.handlers.documents.layout import ORDER
from cellq_worker.cluster import read_record
from cellq_worker.protocol.tenure import Stopped
from cellq_worker.storage.catalog import Catalog
from cellq_worker.storage.opening import open_bucket
from tests.migration.contents import graph, observe, thread
from tests.migration.freeze import SHARDS
from tests.support.aws_mock import AwsMock
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.programs import wait_until
from tests.support.redis_servers import RedisServer

HERE = Path(__file__).parent
SETTINGS = {"CELLQ_SHARDS": SHARDS, "CELLQ_LEASE_SECONDS": 1}


def load_redis(frozen, redis):
    logs = msgspec.msgpack.decode((HERE / frozen / "logs.msgpack").read_bytes())
    assert all(logs)
    if (pulse := HERE / frozen / "pulse.json").exists():
        redis.call("HSET", names.CLUSTER, "pulse", pulse.read_bytes())
    for shard, entries in enumerate(logs):
        for stream_id, fields in entries:
            assert redis.call("XADD", names.log(shard), stream_id, *fields.popitem())


def as_stored(seen):
    """Leaves out what is worked out from stored data, and has since been added to."""
    for document in seen["cells"].values():
        export = document["export"]
        export["meta"].setdefault("idle_seconds", None)
        export["messages"] = [
            {k: v for k, v in each.items() if k != "sequence"} for each in export["messages"]
        ]
        if export["meta"]["kind"] in ("langgraph", "documents"):
            # A thread has gained events, and a store another index of its order. Their contents are the same.
            rows = {b64decode(each["key"]): each["value"] for each in export["records"]}
            described = {
                name: export["meta"][name] for name in ("id", "metadata", "created_at", "updated_at")
            }
            document["export"] = described, {key: value for key, value in rows.items() if key[:2] != ORDER}
    return seen | {"store": sorted(seen["store"])}


def assert_is_a_real_cell(client, part):
    cell, compiled = client.cell(f"langgraph/{part}"), graph(CellqSaver(client))
    assert cell.context() == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    cell.restore(sequence=1)
    assert [message.content for message in compiled.get_state(thread(part)).values["messages"]] == ["Hi"]


def assert_summaries_are_their_callers(client):
    """The branch `queued` has a copy of one."""
    for branch, count in ("trunk", 2), ("queued", 1):
        found = partial(client.memory().on(branch).search, "done", semantic=False)
        assert found() == found(caller_id="another") == []
        wait_until(
            lambda f=found, n=count: len(f(caller_id="caller")) == n, "the summaries to get their owner"
        )


def assert_whole(frozen, fleet):
    expected = json.loads((HERE / frozen / "expected.json").read_text())
    with Client(fleet.url, api_key=expected["key"]) as client:
        if frozen != "format-1":
            # From the frozen outline and the receipts behind it, before a read makes the cell's file.
            assert client.cell("carried/plain").append("note", 1, key="carried-1").sequence == 2
            assert client.queue("frozen").due == 2
            assert [wake.state for wake in client.cell("queued/会话").wakes()] == ["due", "scheduled"]
        assert as_stored(observe(client)) == as_stored(expected["seen"])
        assert_summaries_are_their_callers(client)
        cells = client.list_cells(kind="*", order="updated")
        assert [info.updated_at for info in cells] == sorted(
            (info.updated_at for info in cells), reverse=True
        )
        assert {c.cell_id: c.cell for c in client.feed(follow=False)} == {info.id: info for info in cells}
        said = {
            (i.id, e.sequence) for i in cells for e in client.cell(i.id).events() if "Hello" in str(e.payload)
        }
        assert {(hit.cell_id, hit.sequence) for hit in client.search("hello", limit=None)} == said
        assert ("langgraph/replicated", 2) in said
        for part in ("replicated", "queued"):
            assert_is_a_real_cell(client, part)
            assert client.cell(f"{part}/child").append("note", "still writable").sequence == 7
    with Client(fleet.url, api_key=expected["revoked_key"]) as client, pytest.raises(Unauthorized):
        client.list_cells()
    assert [shard.parked for shard in fleet.status()] == [[]] * SHARDS


@pytest.mark.parametrize("frozen", ["format-1", "format-2", "format-3"])
def test_a_frozen_bucket_and_log_open_whole(frozen, tmp_path):
    bucket = FileBucket(tmp_path / "bucket")
    shutil.copytree(HERE / frozen / "bucket", tmp_path / "bucket", dirs_exist_ok=True)
    with RedisServer(tmp_path / "redis") as redis:
        load_redis(frozen, redis)
        with Fleet(tmp_path, redis, bucket, **SETTINGS) as fleet:
            assert_whole(frozen, fleet)


def test_the_threads_of_format_1_get_their_events_though_nobody_reads_them(tmp_path):
    bucket, key = (
        FileBucket(tmp_path / "bucket"),
        json.loads((HERE / "format-1/expected.json").read_text())["key"],
    )
    shutil.copytree(HERE / "format-1" / "bucket", tmp_path / "bucket", dirs_exist_ok=True)
    with RedisServer(tmp_path / "redis") as redis:
        load_redis("format-1", redis)
        with Fleet(tmp_path, redis, bucket, **SETTINGS) as fleet, Client(fleet.url, api_key=key) as client:

            def counts():
                return [cell.event_sequence for cell in client.list_cells(kind="langgraph")]

            wait_until(lambda: counts() == [2, 2], counts)


def kill_at_the_catalogs(fleet, fates, and_once=lambda: True):
    """Start the worker, and kill it once each shard's new catalog has met its fate.

    A catalog is `lost` on its way, `stored` with no answer to the worker, or `answered`.
    """
    aws, (worker,), met, killed = fleet.bucket, fleet.workers, set(), threading.Event()

    def hold(request):
        found = re.fullmatch(r"root/shards/(\d)/.*\.ltx", request.key)
        if request.command != "PUT" or not found:
            return False
        data, fate = bytes(request.body()), fates[int(found[1])]
        if fate == "stored":
            aws.objects[request.key] = data
        met.add(found[1])
        return fate != "answered" and killed.wait()

    usual, aws.meddle = aws.meddle, hold
    worker.start()
    try:
        wait_until(lambda: len(met) == SHARDS and and_once(), worker.describe)
    finally:
        worker.kill_with_disk()
        aws.meddle = usual
        killed.set()


def test_format_1_opens_whole_though_its_worker_is_killed_at_each_step_of_the_migration(tmp_path):
    with AwsMock() as aws, RedisServer(tmp_path / "redis") as redis:
        folder = HERE / "format-1" / "bucket"
        for path in filter(Path.is_file, folder.rglob("*")):
            # Litestream calls a level `0000` on S3, and `ltx/0` in a directory.
            aws.objects[f"root/{path.relative_to(folder)}".replace("/ltx/0/", "/0000/")] = path.read_bytes()
        frozen = set(aws.objects)
        load_redis("format-1", redis)
        fleet = Fleet(tmp_path, redis, aws, **SETTINGS)

        def migrated():
            return {int(key.split("/")[2]) for key in aws.objects.keys() - frozen if key.endswith(".ltx")}

        def trimmed(shard):
            return not redis.call("XLEN", names.log(shard))

        kill_at_the_catalogs(fleet, ["lost", "lost"])
        assert migrated() == set()
        kill_at_the_catalogs(fleet, ["stored", "lost"])
        assert (migrated(), trimmed(0)) == ({0}, False)
        kill_at_the_catalogs(fleet, ["answered", "lost"], lambda: trimmed(0))
        assert (migrated(), trimmed(1)) == ({0}, False)
        kill_at_the_catalogs(fleet, ["lost", "stored"])
        assert migrated() == {0, 1}
        with fleet:
            assert_whole("format-1", fleet)
            verified = fleet.cli("verify")
            assert verified.returncode == 0, verified.stdout + verified.stderr


def as_written_by_a_later_release(path, version=4):
    with closing(apsw.Connection(str(path))) as db:
        db.pragma("user_version", version)


def test_a_newer_bucket_is_refused(tmp_path):
    (tmp_path / "cluster.json").write_text('{"version": 2}')
    with pytest.raises(SetupError, match=r"format 2.*upgrade cellq"):
        read_record(open_bucket(tmp_path.as_uri()))


def test_a_newer_catalog_is_refused(tmp_path):
    Catalog(tmp_path / "db", 0).close()
    as_written_by_a_later_release(tmp_path / "db")
    with pytest.raises(Stopped, match=r"format 4.*upgrade cellq"):
        Catalog(tmp_path / "db", 0)


def test_a_newer_cell_is_refused(tmp_path):
    CellFile(tmp_path / "db", "w", "c").close()
    as_written_by_a_later_release(tmp_path / "db")
    with pytest.raises(BadCellFile, match="format 4"):
        CellFile(tmp_path / "db", "w", "c")
