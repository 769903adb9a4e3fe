"""`cellq status` tells what fails in the background, and does not make up what it cannot know."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cellq import Client
from tests.faults.test_one_bucket import back_up, write
from tests.faults.test_told_losses import gauges
from tests.support.aws_mock import AwsMock
from tests.support.fleet import Fleet
from tests.support.programs import clean_env, run_cellq
from tests.support.redis_servers import RedisServer

METRICS = "replication_lag_seconds", "cells", "parked_cells", "possible_loss_since_seconds"
NO_CHECKSUM = "Content-MD5 OR x-amz-checksum- HTTP header is required"


def queue(server, cell, payload):
    answer = httpx.post(
        f"{server.url}/api/v1/cells/{cell}/events",
        json={"event_type": "t", "payload": payload},
        headers={"Prefer": "respond-async"},
        timeout=60,
        trust_env=False,
    )
    assert answer.status_code == 202


def object_lock(request):
    has_checksum = any(
        name.lower().startswith(("x-amz-checksum-", "content-md5")) for name in request.headers
    )
    if request.command == "PUT" and not has_checksum:
        request.body()
        return request.answer(
            400, f"<Error><Code>InvalidRequest</Code><Message>{NO_CHECKSUM}</Message></Error>"
        )
    return False


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    settings = {
        "CELLQ_SHARDS": "1",
        "CELLQ_LEASE_SECONDS": "1",
        "CELLQ_DRILL_SECONDS": "0.5",
        "CELLQ_ERASE_SECONDS": "10",
    }
    with (
        AwsMock() as aws,
        RedisServer(folder / "redis") as redis,
        Fleet(folder, redis, aws, **settings) as fleet,
    ):
        yield fleet


@pytest.fixture
def fleet(running):
    yield running
    running.bucket.meddle = lambda request: False
    running.wait_for_status(
        lambda shard: shard.state == "serving" and not shard.problems, "the report to end"
    )


def told(fleet, *words):
    def tells(shard):
        return any(all(word in problem for word in words) for problem in shard.problems)

    fleet.wait_for(lambda: any(map(tells, fleet.status())), f"a problem with {words}", 30)


def test_with_frozen_workers_the_lag_comes_from_the_log_and_the_counts_are_unknown(fleet):
    write(fleet, "a", 1)
    pid = fleet.workers[0].process.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        queue(fleet, "a", 2)
        with ThreadPoolExecutor() as threads:
            table = threads.submit(fleet.cli, "status")
            metrics = [threads.submit(gauges, fleet.url, f"cellq_shard_{name}") for name in METRICS]
            (shard,) = httpx.get(f"{fleet.url}/api/v1/cluster", timeout=30, trust_env=False).json()["shards"]
    finally:
        os.kill(pid, signal.SIGCONT)
    (lag_seconds,), *unknown = (each.result() for each in metrics)
    # The route itself waits this long for the owner.
    assert min(shard["replication_lag_seconds"], lag_seconds) > 1.5
    assert (shard["cells"], shard["carried_bytes"], shard["pending_erasures"]) == (None, None, None)
    assert table.result().stdout.count("unknown") == 4
    assert unknown == [[], [], []]


def test_a_drill_that_cannot_download_is_told_until_one_passes(fleet):
    write(fleet, "drilled", 1)
    back_up(fleet, "drilled")
    fleet.bucket.meddle = lambda r: (
        r.command == "GET" and "/cells/" in r.key and r.refuse(403, "AccessDenied")
    )
    told(fleet, "restore drill failed", "AccessDenied")


@pytest.mark.soak
def test_garbage_that_cannot_be_removed_is_told(fleet):
    write(fleet, "erased", 1)
    back_up(fleet, "erased")
    fleet.bucket.meddle = lambda r: "delete" in r.query and r.refuse(403, "AccessDenied")
    with Client(fleet.url) as client:
        client.cell("erased").delete(now=True)
    told(fleet, "removal of garbage", "AccessDenied")


def test_an_idle_cluster_tells_why_its_bucket_refuses_the_pulse(fleet):
    fleet.bucket.meddle = lambda request: "/pulses/" in request.key and object_lock(request)
    told(fleet, "no pulse can be made", NO_CHECKSUM)


@pytest.mark.soak
def test_rounds_that_the_bucket_refuses_are_told_and_tried_ever_more_rarely(fleet):
    tries = []

    def refuse_catalogs(request):
        return "/shards/" in request.key and object_lock(request) and not tries.append(time.monotonic())

    fleet.bucket.meddle = refuse_catalogs
    write(fleet, "refused", 1)
    told(fleet, "Litestream", NO_CHECKSUM)
    fleet.wait_for(lambda: time.monotonic() > tries[-1] + 2, "a long pause between two tries", 30)


def test_a_worker_ends_with_the_reason_of_a_bucket_that_refuses_every_put(tmp_path):
    with AwsMock() as aws, RedisServer(tmp_path / "redis") as redis:
        aws.meddle = object_lock
        env = clean_env(CELLQ_REDIS_URL=redis.url, **aws.settings)
        worker = run_cellq("worker", "--data", tmp_path / "worker", env=env, timeout=30)
    assert (worker.returncode, NO_CHECKSUM in worker.stderr) == (1, True)
    assert len(aws.requests) < 20


def test_snapshots_work_under_object_lock_and_a_refusal_has_the_stores_reason(fleet):
    write(fleet, "kept", 1)
    with AwsMock() as place:
        place.meddle = lambda request: (
            request.command == "PUT" and request.refuse(400, "KMS.DisabledException")
        )
        refused = fleet.cli("snapshot", "create", place.bucket_url)
        assert (refused.returncode, "KMS.DisabledException" in refused.stderr) == (1, True)
        assert "Run it again" not in refused.stderr
        assert [method for method, _ in place.requests].count("PUT") == 1

        place.meddle = object_lock
        taken = fleet.cli("snapshot", "create", place.bucket_url, "--json")
        assert json.loads(taken.stdout)["copied_cells"] > 0, taken.stderr
