"""One bucket, one log: a second cluster, a copy of the bucket, and a bucket that goes back in time."""

import json
import os
import shutil
import signal

import httpx
import pytest

from cellq_core.redis import names
from tests.faults.mistakes import contents, refusal_of
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet, read_status
from tests.support.programs import clean_env, free_port, run_cellq, wait_until
from tests.support.redis_servers import RedisServer

SETTINGS = {"CELLQ_SHARDS": "2", "CELLQ_LEASE_SECONDS": "1", "CELLQ_CONFIRM_SECONDS": "600"}


def post(server, path, payload=None):
    body = None if payload is None else {"event_type": "t", "payload": payload}
    return httpx.post(f"{server.url}/api/v1/cells/{path}", json=body, timeout=60, trust_env=False)


def write(server, cell, payload):
    post(server, f"{cell}/events", payload).raise_for_status()


def back_up(server, cell):
    wait_until(lambda: post(server, f"{cell}/backup").status_code == 200, "a backup")


def payloads(server, cell):
    page = httpx.get(f"{server.url}/api/v1/cells/{cell}/events", timeout=60, trust_env=False)
    return [event["payload"] for event in page.raise_for_status().json()["events"]]


def status_of(server):
    return json.loads(server.cli("status", "--json").stdout)


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def fleet(tmp_path, bucket):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, FileBucket(bucket), CELLQ_REQUEST_SECONDS="3", **SETTINGS) as running,
    ):
        yield running


def copy_of(fleet, bucket, name="copy"):
    """A copy that is as good as one can be: the worker stands still while it is made."""
    fleet.workers[0].process.send_signal(signal.SIGSTOP)
    try:
        return shutil.copytree(bucket, bucket.with_name(name))
    finally:
        fleet.workers[0].process.send_signal(signal.SIGCONT)


@pytest.mark.soak
def test_a_second_up_on_a_running_clusters_bucket_is_refused(new_stack, tmp_path):
    first = new_stack(**SETTINGS | {"CELLQ_LEASE_SECONDS": "2"})
    write(first, "a", 1)
    # Or a round of its own might fall in the meantime.
    back_up(first, "a")
    before = contents(first.data / "bucket/shards")
    env = clean_env(CELLQ_BUCKET_URL=(first.data / "bucket").as_uri(), **SETTINGS)
    second = run_cellq("up", "--data", tmp_path / "second", "--port", free_port(), env=env, timeout=60)
    assert "A running cluster on another Redis is using this bucket" in refusal_of(second)
    assert contents(first.data / "bucket/shards") == before
    write(first, "a", 2)
    assert payloads(first, "a") == [1, 2]
    assert status_of(first)["healthy"]


@pytest.mark.parametrize("role", ["worker", "jobs"])
@pytest.mark.soak
def test_a_process_on_a_copy_of_the_bucket_is_refused_and_leaves_it_untouched(fleet, bucket, tmp_path, role):
    # Each restart leaves catalogs behind as garbage, which no job removes from here on.
    fleet.jobs.kill()
    for number in range(2):
        write(fleet, "a", number)
        fleet.workers[0].stop()
        fleet.workers[0].start()
        back_up(fleet, "a")
    before = contents(copy := copy_of(fleet, bucket))
    options = ["--data", tmp_path / "stray"] if role == "worker" else []
    refused = run_cellq(role, *options, env=fleet.env | {"CELLQ_BUCKET_URL": copy.as_uri()}, timeout=60)
    assert "a copy" in refusal_of(refused)
    assert contents(copy) == before
    assert payloads(fleet, "a") == [0, 1]


@pytest.mark.parametrize("how", ["emptied", "rolled back"])
@pytest.mark.soak
def test_nothing_is_trimmed_or_called_backed_up_until_the_right_bucket_is_back(fleet, bucket, how):
    write(fleet, "a", 1)
    back_up(fleet, "a")
    other = copy_of(fleet, bucket)
    if how == "emptied":
        shutil.rmtree(other)
        other.mkdir()
    for cell in "ab":
        write(fleet, cell, 2)
        back_up(fleet, cell)
    right = bucket.rename(bucket.with_name("right"))
    other.rename(bucket)

    write(fleet, "a", 3)
    # One of these has a write that is in no bucket, and the other was backed up in the one that is gone.
    assert [post(fleet, f"{cell}/backup").status_code for cell in "ab"] == [503, 503]
    status = status_of(fleet)
    assert not status["healthy"]
    assert all("an older state" in str(shard["problems"]) for shard in status["shards"])
    assert any(fleet.redis.call("XLEN", names.log(shard)) for shard in range(2))

    bucket.rename(other)
    right.rename(bucket)
    back_up(fleet, "a")
    fleet.wait_for(lambda: status_of(fleet)["healthy"], "the cluster to be healthy")
    fleet.stop()
    fleet.redis.wipe()
    fleet.redis.start()
    fleet.start()
    assert [payloads(fleet, cell) for cell in "ab"] == [[1, 2, 3], [2]]


def test_a_cluster_that_was_taken_over_stops_for_good_and_its_log_can_be_replayed(new_stack):
    first = new_stack(**SETTINGS)
    write(first, "a", "in the bucket")
    back_up(first, "a")
    write(first, "a", "only in the log")
    worker = first.pids()["worker-0"]
    os.kill(worker, signal.SIGSTOP)
    try:
        second = new_stack(CELLQ_BUCKET_URL=(first.data / "bucket").as_uri(), **SETTINGS)
        write(second, "b", "on the second")
        back_up(second, "b")
    finally:
        os.kill(worker, signal.SIGCONT)
    assert first.process.wait(60) == 1
    assert "cellq replay" in first.output().splitlines()[-1]
    assert payloads(second, "a") == ["in the bucket"]
    assert all(shard.possible_loss for shard in read_status(second.redis_url))

    again = run_cellq(
        "up", "--data", first.data, "--port", free_port(), env=clean_env(**SETTINGS), timeout=60
    )
    assert "Another cluster has taken over the bucket" in refusal_of(again)
    assert "not been superseded" in refusal_of(second.cli("replay", second.redis_url))
    for count in (1, 0):
        replayed = second.cli("replay", first.data, "--json")
        assert json.loads(replayed.stdout) == {"replayed": count, "refused": []}, replayed.stderr
    assert payloads(second, "a") == ["in the bucket", "only in the log"]
    assert payloads(second, "b") == ["on the second"]

    # With nothing left in its log, the first may have the bucket back.
    second.stop()
    assert payloads(first.start(), "b") == ["on the second"]
