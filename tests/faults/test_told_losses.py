"""When acknowledged writes may be lost, every place that an operator looks says so. Otherwise none does."""

import json
import re
import shutil
from datetime import UTC, datetime

import httpx
import pytest
from playwright.sync_api import expect

from cellq import Client, CursorExpired
from tests.acceptance.console.browser import chromium
from tests.faults.test_one_bucket import SETTINGS, back_up, payloads, status_of, write
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.programs import CELLQ, clean_env, free_port, spawn, wait_until
from tests.support.redis_servers import RedisServer, SentinelSet


def gauges(url, name):
    text = httpx.get(f"{url}/metrics", timeout=30, trust_env=False).text
    return [float(value) for value in re.findall(rf"^{name}\S* (\S+)$", text, re.MULTILINE)]


def test_a_double_loss_is_told_until_it_is_acknowledged(tmp_path):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket"), **SETTINGS) as fleet,
        chromium() as browser,
    ):
        (worker,) = fleet.workers
        write(fleet, "a", "kept")
        back_up(fleet, "a")
        kept_at = datetime.now(UTC)
        write(fleet, "a", "lost")
        lost_at = datetime.now(UTC)
        with Client(fleet.url) as client:
            cursor = client.changes().cursor
        worker.kill_with_disk()
        redis.wipe()
        redis.start()
        fleet.env["CELLQ_METRICS_PORT"] = str(port := free_port())
        worker.start()
        fleet.wait_ready()
        assert payloads(fleet, "a") == ["kept"]
        with Client(fleet.url) as client:
            with pytest.raises(CursorExpired, match="may have been lost"):
                client.changes(cursor)
            assert [change.cell.event_sequence for change in client.changes()] == [1]

        status = status_of(fleet)
        assert not status["healthy"]
        since = min(shard["possible_loss"]["since"] for shard in status["shards"])
        assert datetime.fromisoformat(since) <= lost_at
        assert (kept_at - datetime.fromisoformat(since)).total_seconds() < 60
        assert since in fleet.cli("status").stdout
        assert re.search(f'"error".*may be missing.*{since}', worker.log.read_text())
        seconds = datetime.fromisoformat(since).timestamp()
        assert min(gauges(fleet.url, "cellq_shard_possible_loss_since_seconds")) == seconds
        name = "cellq_worker_possible_loss_since_seconds"
        wait_until(lambda: gauges(f"http://127.0.0.1:{port}", name) == [seconds], "the worker's gauge")
        page = browser.new_page()
        page.goto(f"{fleet.url}/#/cluster")
        expect(page.get_by_role("alert")).to_contain_text("may be missing")
        expect(page.get_by_role("alert").locator("time").first).to_have_attribute("datetime", since)

        def restart():
            worker.stop()
            worker.start()
            fleet.wait_ready()

        restart()
        assert [s["possible_loss"] for s in status_of(fleet)["shards"]] == [
            shard["possible_loss"] for shard in status["shards"]
        ]
        assert since in fleet.cli("acknowledge").stdout
        expect(page.get_by_role("alert")).to_have_count(0, timeout=30_000)
        restart()
        assert status_of(fleet)["healthy"]
        assert gauges(fleet.url, "cellq_shard_possible_loss_since_seconds") == [0, 0]
        assert "No possible loss" in fleet.cli("acknowledge").stdout


def test_a_failover_is_told_only_for_the_shards_whose_worker_was_lost_with_it(tmp_path):
    with (
        SentinelSet(tmp_path / "redis") as redis,
        Fleet(
            tmp_path, redis, FileBucket(tmp_path / "b"), 2, **SETTINGS | {"CELLQ_LEASE_SECONDS": "3"}
        ) as fleet,
    ):
        lost = fleet.workers[1]
        its_shards = [shard.shard for shard in fleet.wait_balanced() if lost.owns(shard)]

        def lose_the_worker_with_the_tail():
            for cell in "abcd":
                write(fleet, cell, 1)
            fleet.workers.pop().kill_with_disk()

        redis.fail_over(lose_the_worker_with_the_tail)
        assert [shard.shard for shard in fleet.wait_balanced() if shard.possible_loss] == its_shards


@pytest.mark.soak
def test_a_power_cut_and_an_orderly_move_to_an_empty_redis_raise_no_alarm(new_stack):
    stack = new_stack(**SETTINGS)
    write(stack, "a", 1)
    stack.kill()
    assert status_of(stack.start())["healthy"]
    write(stack, "a", 2)
    stack.stop()
    shutil.rmtree(stack.data / "redis")
    assert status_of(stack.start())["healthy"]
    assert payloads(stack, "a") == [1, 2]
    assert "is watched" not in stack.output()


@pytest.mark.soak
def test_stopping_up_while_the_bucket_is_away_fails_and_says_what_to_keep(new_stack):
    stack = new_stack(**SETTINGS)
    write(stack, "a", 1)
    away = (stack.data / "bucket").rename(stack.data / "away")
    stack.process.terminate()
    assert stack.process.wait(90) == 1
    assert f"keep {stack.data / 'redis'}" in stack.output().splitlines()[-1]
    away.rename(stack.data / "bucket")
    assert payloads(stack.start(), "a") == [1]


def test_up_says_at_once_why_it_cannot_reach_the_bucket(tmp_path):
    port = free_port()
    settings = {
        "CELLQ_BUCKET_URL": f"s3://cellq/a?endpoint=http://127.0.0.1:{port}&region=us-east-1",
        "AWS_ACCESS_KEY_ID": "a-test-key",
        "AWS_SECRET_ACCESS_KEY": "a-test-secret",
    }
    log = tmp_path / "up.log"
    up = spawn([CELLQ, "up", "--data", tmp_path / "data", "--port", free_port()], log, clean_env(**settings))
    try:
        first_line = wait_until(lambda: log.read_text().partition("\n")[0], "a word from `cellq up`")
        up.terminate()
        assert up.wait(60) == 0, log.read_text()
    finally:
        up.kill()
        up.wait()
    assert json.loads(first_line)["message"] == "waiting for the bucket"
    assert f"127.0.0.1:{port}" in first_line
