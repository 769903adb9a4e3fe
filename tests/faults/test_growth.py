"""What bounds the log while the bucket is away, and the bucket while cells change."""

import asyncio
import os
from contextlib import closing, suppress

import httpx

from cellq_core import cluster
from cellq_core.access import describe_key
from cellq_core.sender import Sender
from tests.faults.load import Caller
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.programs import wait_until
from tests.support.redis_servers import RedisServer

BACKLOG_BYTES = 2**18
EVENT = {"event_type": "t", "payload": "x" * 8000}
VALUE = {"key": "k", "value": 1}


async def add_keys(redis_url, workspaces):
    async with Sender(redis_url) as sender:
        for workspace in workspaces:
            await cluster.add_key(sender, describe_key(f"key-of-{workspace}", workspace, "write"))


def test_a_full_backlog_refuses_writes_and_one_workspace_cannot_fill_it(tmp_path):
    settings = {"CELLQ_SHARDS": 1, "CELLQ_BACKLOG_BYTES": BACKLOG_BYTES, "CELLQ_CONFIRM_SECONDS": 0.5}
    with (
        RedisServer(tmp_path / "redis") as redis,
        SeaweedFS(tmp_path / "seaweed") as s3,
        Fleet(tmp_path, redis, s3.bucket("backlog", relayed=True), **settings) as fleet,
        httpx.Client(base_url=f"{fleet.url}/api/v1/cells", timeout=30) as http,
    ):

        def request(workspace, method, path, body=None):
            return http.request(
                method, path, json=body, headers={"Authorization": f"Bearer key-of-{workspace}"}
            )

        def fill(workspace):
            for accepted in range(100):
                if (response := request(workspace, "POST", "/a/events", EVENT)).status_code != 201:
                    assert (response.status_code, response.json()["code"]) == (429, "backlog_full")
                    assert int(response.headers["Retry-After"]) > 0
                    return accepted
            raise AssertionError("no write was refused")

        asyncio.run(add_keys(redis.url, "abc"))
        wait_until(lambda: http.get("/a").status_code == 401, "the gateway to learn the keys")
        for workspace in "abc":
            wait_until(lambda w=workspace: request(w, "POST", "/a/kv", VALUE).status_code == 200, "a cell")
        with s3.away(hanging=False):
            accepted = {workspace: fill(workspace) for workspace in "abc"}
            assert request("a", "GET", "/a").status_code == 200
            assert fleet.status()[0].backlog_bytes < 1.1 * BACKLOG_BYTES
        share = BACKLOG_BYTES / 2 / len(EVENT["payload"])
        assert abs(accepted["a"] - share) < 2
        assert abs(accepted["b"] - share) < 2
        assert accepted["c"] == 0

        fleet.wait_for_status(lambda shard: shard.backlog_bytes == 0, "the log to be trimmed")
        for workspace, count in accepted.items():
            assert request(workspace, "POST", "/a/events", EVENT).json()["event"]["sequence"] == count + 1


def test_the_size_of_the_bucket_follows_the_live_data(new_stack):
    stack = new_stack(CELLQ_SHARDS="1", CELLQ_CONFIRM_SECONDS="0.5", CELLQ_ERASE_SECONDS="20")

    def bucket_bytes():
        total = 0
        for folder, _, names in os.walk(stack.data / "bucket"):
            for name in names:
                with suppress(FileNotFoundError):
                    total += os.stat(f"{folder}/{name}").st_size
        return total

    with closing(Caller([stack.port], 0)) as caller:
        text = os.urandom(250_000).hex()
        caller.insist("POST", "/a/events", {"event_type": "t", "payload": text})
        caller.insist("POST", "/a/evict")
        one_copy_bytes = bucket_bytes()
        # Each eviction uploads the whole cell again.
        for _ in range(8):
            caller.insist("POST", "/a/events", {"event_type": "t", "payload": "more"})
            caller.insist("POST", "/a/evict")
        wait_until(
            lambda: bucket_bytes() < 2 * one_copy_bytes, "superseded replicas to go", pause_seconds=0.2
        )
        assert caller.insist("GET", "/a/events")["events"][0]["payload"] == text
        caller.insist("DELETE", "/a")
        wait_until(lambda: bucket_bytes() < one_copy_bytes / 2, "the deleted cell to go", pause_seconds=0.2)
