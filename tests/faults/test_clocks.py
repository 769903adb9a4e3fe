"""One clock decides expiry, locks and timers, whichever machine has the wrong time."""

import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from cellq import CellLocked, Client
from cellq_core.redis import names
from tests.support.buckets import FileBucket
from tests.support.clocks import RedisClock, python_ahead_by
from tests.support.fleet import Fleet, Role, Worker
from tests.support.programs import clean_env, wait_until
from tests.support.redis_servers import RedisServer

HOUR = 3600
NOTE = {"event_type": "note", "payload": 1}


@contextmanager
def cluster(folder, worker_ahead_seconds=0):
    clock = RedisClock(folder / "clock")
    settings = {"CELLQ_SHARDS": 1, "CELLQ_LEASE_SECONDS": 1, "CELLQ_CONFIRM_SECONDS": 0.5}
    with RedisServer(folder / "redis", env=clean_env(**clock.settings)) as redis:
        fleet = Fleet(folder, redis, FileBucket(folder / "bucket"), CELLQ_ERASE_SECONDS=60, **settings)
        env = fleet.env | python_ahead_by(worker_ahead_seconds, folder / "python")
        fleet.workers, fleet.jobs = [Worker(folder, "worker", env)], Role(folder, "jobs", ["jobs"], env)
        with fleet, Client(fleet.url) as client:
            yield fleet, client, clock


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("clocks")) as running:
        yield running


def is_now(moment):
    return abs(moment - datetime.now(UTC)) < timedelta(seconds=55)


def check_time_is_kept(fleet, client, name):
    brief = client.create(f"{name}-brief", idle_seconds=100)
    brief.append("note", "x" * 300_000)
    assert is_now(brief.info().updated_at)
    assert brief.id in [cell.id for cell in client.list_cells()]
    assert brief.fork().info().event_sequence == 1

    timed = client.cell(f"{name}-timed")
    later = timed.wake(f"{name}-later", at=datetime.now(UTC) + timedelta(seconds=100))
    timed.wake(name, delay_seconds=0.2)
    assert client.take(f"{name}-later", wait_seconds=0) is None
    assert [wake.state for wake in timed.wakes() if wake.queue != name] == ["scheduled"]
    timed.cancel_wake(later.id)
    with client.take(name, wait_seconds=30):
        assert timed.holder().queue == name
        with pytest.raises(CellLocked), timed.lock(wait_seconds=0):
            pass

    left = httpx.post(f"{fleet.url}/api/v1/cells/{timed.id}/lock", json={"ttl_seconds": 0.2})
    assert left.status_code == 201
    with timed.lock(wait_seconds=30):
        pass

    client.create(f"{name}-ended", ttl_seconds=1)
    wait_until(lambda: list(client.trash(id_prefix=f"{name}-ended")), "the cell to expire", 20)
    fleet.wait_for_status(lambda shard: not shard.problems, "a healthy status")


@pytest.mark.parametrize(("seconds", "word"), [(HOUR, "ahead"), (-HOUR, "behind")])
def test_a_jump_of_redis_clock_is_named_and_never_reaches_the_log(running, seconds, word):
    fleet, client, clock = running
    cell = client.create(word, idle_seconds=HOUR // 2)
    cell.wake(f"{word}-queue", delay_seconds=HOUR // 4)
    client.create(f"{word}-erased").delete(now=True)
    try:
        clock.set(seconds)
        refused = httpx.post(f"{fleet.url}/api/v1/cells/{word}/events", json=NOTE, timeout=30)
        assert (refused.status_code, refused.json().get("code")) == (503, "unavailable")
        assert "clock" in refused.text
        fleet.wait_for_status(lambda shard: f"3600 seconds {word}" in str(shard.problems), "the jump")
        assert cell.info().event_sequence == 0
        assert client.take(f"{word}-queue", wait_seconds=0) is None
    finally:
        clock.set(0)
    assert is_now(cell.append("note", 1).created_at)
    check_time_is_kept(fleet, client, word)


@pytest.mark.parametrize("seconds", [120, -120])
def test_a_worker_with_a_wrong_clock_goes_by_the_clusters(tmp_path, seconds):
    with cluster(tmp_path, seconds) as (fleet, client, _):
        check_time_is_kept(fleet, client, "a")
        client.set_retention(1)
        wait_until(lambda: not client.cell("a-timed").exists(), "the jobs to apply the retention", 30)


def test_a_loss_after_a_jump_is_told_with_the_true_times(tmp_path):
    with cluster(tmp_path, worker_ahead_seconds=-120) as (fleet, client, clock):
        client.cell("a").append("note", 1)
        fleet.wait_for_status(lambda shard: not shard.backlog_bytes, "a round")
        clock.set(HOUR)
        for _ in range(2):
            pulse = fleet.redis.call("HGET", names.CLUSTER, "pulse")
            wait_until(lambda p=pulse: fleet.redis.call("HGET", names.CLUSTER, "pulse") != p, "a pulse")
        clock.set(0)
        written_at = client.cell("a").append("note", 2).created_at
        fleet.workers[0].kill_with_disk()
        fleet.redis.wipe()
        fleet.redis.start()
        fleet.workers[0].start()
        (shard,) = fleet.wait_for_status(lambda shard: shard.possible_loss, "the loss to be told")
        since, until = map(datetime.fromisoformat, (shard.possible_loss.since, shard.possible_loss.until))
        assert is_now(since)
        assert written_at < until


def test_a_client_with_a_wrong_clock_is_served(running, monkeypatch):
    fleet, _, _ = running
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() - HOUR * 10**9)
    with Client(fleet.redis.url) as direct:
        assert is_now(direct.cell("direct").append("note", 1).created_at)


def test_a_log_that_is_ahead_of_the_clock_is_named(tmp_path):
    with cluster(tmp_path) as (fleet, client, clock):
        clock.set(50)
        client.cell("early").append("note", 1)
        clock.set(0)
        fleet.wait_for_status(lambda shard: "ahead of Redis's clock" in str(shard.problems), "the problem")
