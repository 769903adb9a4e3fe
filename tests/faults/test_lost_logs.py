"""A log that loses entries while Redis goes on running is told as a possible loss."""

import os
import signal
from datetime import UTC, datetime

import pytest

from cellq_core.redis import names
from tests.faults.test_one_bucket import SETTINGS, back_up, payloads, post, write
from tests.faults.test_told_failures import queue
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer

LOG = names.log(0)
MISTAKES = {
    "deleted": lambda redis: redis.call("DEL", LOG),
    "trimmed": lambda redis: redis.call("XTRIM", LOG, "MAXLEN", 0),
    "one entry deleted": lambda redis: redis.call("XDEL", LOG, redis.call("HGET", names.state(0), "last")),
    "flushed": lambda redis: redis.call("FLUSHALL"),
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("logs"), SETTINGS | {"CELLQ_SHARDS": "1"}
    with (
        RedisServer(folder / "redis") as redis,
        Fleet(folder, redis, FileBucket(folder / "bucket"), **settings) as running,
    ):
        yield running


@pytest.mark.parametrize(
    ("mistake", "written_after"), [*((mistake, False) for mistake in MISTAKES), ("deleted", True)]
)
def test_a_write_that_its_owner_never_saw_is_told_as_possibly_lost(fleet, mistake, written_after):
    cell = f"{mistake} {written_after}"
    write(fleet, cell, "kept")
    back_up(fleet, cell)
    assert not fleet.status()[0].possible_loss
    pid = fleet.workers[0].process.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        # This one may go to a read of the log that was waiting.
        queue(fleet, "another", 1)
        queue(fleet, cell, "lost")
        lost_at = datetime.now(UTC)
        MISTAKES[mistake](fleet.redis)
        if written_after:
            queue(fleet, cell, "later")
    finally:
        os.kill(pid, signal.SIGCONT)
    fleet.wait_for(lambda: any(shard.possible_loss for shard in fleet.status()), "the report", 20)
    (shard,) = fleet.wait_for_status(lambda shard: shard.state == "serving", "the shard to serve")
    assert datetime.fromisoformat(shard.possible_loss.since) <= lost_at
    assert payloads(fleet, cell) == ["kept", "later"][: 1 + written_after]
    assert fleet.cli("acknowledge").returncode == 0


def test_a_restart_of_redis_from_a_rewritten_file_is_no_loss(fleet):
    write(fleet, "restarted", 1)
    back_up(fleet, "restarted")
    fleet.redis.call("BGREWRITEAOF")
    fleet.wait_for(
        lambda: not fleet.redis.call("INFO", "persistence")["aof_rewrite_in_progress"], "the rewrite"
    )
    write(fleet, "restarted", 2)
    back_up(fleet, "restarted")
    fleet.redis.kill()
    fleet.redis.start()
    back_up(fleet, "restarted")
    assert not fleet.wait_for_status(lambda shard: shard.state == "serving", "the shard")[0].possible_loss


def test_eviction_is_refused_while_running_even_if_durability_is_handled_elsewhere(tmp_path):
    settings = SETTINGS | {"CELLQ_REDIS_DURABILITY_EXTERNAL": "true"}
    with (
        RedisServer(tmp_path / "redis", {"appendonly": "no"}) as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket"), **settings) as fleet,
    ):
        redis.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
        fleet.wait_for(lambda: "noeviction" in str(fleet.status()), "the refusal", 20)
        assert (refused := post(fleet, "a/events", 1)).status_code == 503
        assert "`maxmemory-policy noeviction`" in refused.text
        redis.call("CONFIG", "SET", "maxmemory-policy", "noeviction")
        fleet.wait_for(lambda: post(fleet, "a/events", 1).is_success, "writes to be taken again")
