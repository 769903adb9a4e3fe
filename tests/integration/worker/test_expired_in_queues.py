"""A cell whose time is up has left its queues, before any job has moved it to the trash."""

from cellq import Client
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.programs import wait_until
from tests.support.redis_servers import RedisServer


def test_no_count_has_a_cell_that_has_expired(tmp_path):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket"), CELLQ_SHARDS="1") as fleet,
        Client(fleet.url) as client,
    ):
        fleet.jobs.kill()
        stays, recent, stored = cells = [client.cell(name) for name in ("stays", "recent", "stored")]
        for cell in cells:
            cell.wake("work")
        stored.update(ttl_seconds=2)
        client.create("round").backup()
        recent.update(ttl_seconds=1)
        wait_until(lambda: not (recent.exists() or stored.exists()), "the cells to expire")
        (status,) = fleet.status()
        assert [queue.due for queue in (*client.queues(), client.queue("work"), *status.queues)] == [1, 1, 1]
        assert client.take("work").cell_id == stays.id
        assert client.take("work") is None
