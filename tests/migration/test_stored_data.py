"""What a released cellq stored opens whole, and what a later one stored is refused."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import msgspec
import pytest

from cellq import Client, Unauthorized
from cellq_core import names
from cellq_core.errors import SetupError
from cellq_worker.cell import BadCellFile, CellFile
from cellq_worker.cluster import read_record
from cellq_worker.protocol.tenure import Stopped
from cellq_worker.storage.bucket import open_bucket
from cellq_worker.storage.catalog import Catalog
from tests.migration.contents import observe
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer

HERE = Path(__file__).parent


@pytest.mark.parametrize("frozen", ["format-1", "format-2"])
def test_a_frozen_bucket_and_log_open_whole(frozen, tmp_path):
    expected = json.loads((HERE / frozen / "expected.json").read_text())
    logs = msgspec.msgpack.decode((HERE / frozen / "logs.msgpack").read_bytes())
    assert all(logs)
    bucket = FileBucket(tmp_path / "bucket")
    shutil.copytree(HERE / frozen / "bucket", tmp_path / "bucket", dirs_exist_ok=True)
    with RedisServer(tmp_path / "redis") as redis:
        if (pulse := HERE / frozen / "pulse.json").exists():
            redis.call("HSET", names.CLUSTER, "pulse", pulse.read_bytes())
        for shard, entries in enumerate(logs):
            for stream_id, fields in entries:
                assert redis.call("XADD", names.log(shard), stream_id, *fields.popitem())
        with Fleet(tmp_path, redis, bucket, CELLQ_SHARDS=len(logs), CELLQ_LEASE_SECONDS=1) as fleet:
            with Client(fleet.url, api_key=expected["key"]) as client:
                assert observe(client) == expected["seen"]
                for part in ("replicated", "queued"):
                    assert client.cell(f"{part}/child").append("note", "still writable").sequence == 7
            with Client(fleet.url, api_key=expected["revoked_key"]) as client, pytest.raises(Unauthorized):
                client.list_cells()
            assert [shard.parked for shard in fleet.status()] == [[]] * len(logs)


def as_written_by_a_later_release(path, version=3):
    with closing(apsw.Connection(str(path))) as db:
        db.pragma("user_version", version)


def test_a_newer_bucket_is_refused(tmp_path):
    (tmp_path / "cluster.json").write_text('{"version": 2}')
    with pytest.raises(SetupError, match=r"format 2.*upgrade cellq"):
        read_record(open_bucket(tmp_path.as_uri()))


def test_a_newer_catalog_is_refused(tmp_path):
    Catalog(tmp_path / "db", 0).close()
    as_written_by_a_later_release(tmp_path / "db")
    with pytest.raises(Stopped, match=r"format 3.*upgrade cellq"):
        Catalog(tmp_path / "db", 0)


def test_a_newer_cell_is_refused(tmp_path):
    CellFile(tmp_path / "db", "w", "c").close()
    as_written_by_a_later_release(tmp_path / "db")
    with pytest.raises(BadCellFile, match="format 3"):
        CellFile(tmp_path / "db", "w", "c")
