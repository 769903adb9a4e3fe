"""An index that 0.2.0 made knows other words, so it is made again. Searches are right meanwhile."""

import json
import shutil
from functools import partial

from cellq import Client
from tests.migration.test_stored_data import HERE, SETTINGS, load_redis
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer

FROZEN = HERE / "format-2"
# Each is in cells that the frozen index has, and in cells that only the frozen log has.
WORDS = "Hello", "So far", "root"


def formats_in(bucket):
    return {path.read_bytes()[:8] for path in bucket.glob("shards/*/index/*")}


def hits(client):
    search = partial(client.search, limit=None)
    return [{(hit.cell_id, hit.sequence) for hit in search(f'"{word}"')} for word in WORDS]


def test_the_index_of_format_2_is_made_again(tmp_path):
    bucket, key = FileBucket(tmp_path / "bucket"), json.loads((FROZEN / "expected.json").read_text())["key"]
    shutil.copytree(FROZEN / "bucket", tmp_path / "bucket", dirs_exist_ok=True)
    old = formats_in(FROZEN / "bucket")
    with RedisServer(tmp_path / "redis") as redis:
        load_redis("format-2", redis)
        fleet = Fleet(tmp_path, redis, bucket, **SETTINGS, CELLQ_CONFIRM_SECONDS=0.5)
        with fleet, Client(fleet.url, api_key=key) as client:
            answers = []

            def is_indexed():
                answers.append(hits(client))
                return not any(shard.unindexed_cells for shard in fleet.status())

            fleet.wait_for(is_indexed, "the index to be made again")
            answers.append(hits(client))
            cells = [client.cell(info.id) for info in client.list_cells(kind="*")]
            events = [(cell.id, event) for cell in cells for event in cell.events()]
            said = [{(id, each.sequence) for id, each in events if w in str(each.payload)} for w in WORDS]
            assert all(said)
            assert answers == [said] * len(answers)
            fleet.wait_for(lambda: formats_in(tmp_path / "bucket") - old, "the new index to be saved", 30)
