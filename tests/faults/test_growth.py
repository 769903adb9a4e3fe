"""What bounds the log and a worker while the bucket fails, and the bucket and its bill while cells change."""

import asyncio
import os
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import repeat

import httpx
import pytest

from cellq_core import cluster
from cellq_core.api.events import Append, NewEvent
from cellq_core.api.keys import describe_key
from cellq_core.errors import BacklogFull
from cellq_core.identity import DEFAULT_WORKSPACE, cell_name
from cellq_core.redis.sender import Sender
from tests.faults.load import Caller
from tests.support.aws_mock import AwsMock
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.programs import wait_until
from tests.support.redis_servers import RedisServer

BACKLOG_BYTES = 2**18
CARRY_BYTES = 2**19
# A cell counts as at least 8 KiB.
MOST_CELLS = CARRY_BYTES // 2**13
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
            (shard,) = fleet.status()
            assert shard.backlog_bytes < 1.1 * BACKLOG_BYTES
            assert sum(accepted.values()) * len(EVENT["payload"]) < shard.carried_bytes < 1.1 * BACKLOG_BYTES
        share = BACKLOG_BYTES / 2 / len(EVENT["payload"])
        assert abs(accepted["a"] - share) < 2
        assert abs(accepted["b"] - share) < 2
        assert accepted["c"] == 0

        fleet.wait_for_status(lambda shard: shard.backlog_bytes == 0, "the log to be trimmed")
        for workspace, count in accepted.items():
            assert request(workspace, "POST", "/a/events", EVENT).json()["event"]["sequence"] == count + 1


@contextmanager
def fleet_on_a_mock(folder, **settings):
    with (
        AwsMock() as aws,
        RedisServer(folder / "redis") as redis,
        Fleet(folder, redis, aws, CELLQ_SHARDS=1, CELLQ_LEASE_SECONDS=1, **settings) as fleet,
        closing(Caller(fleet.ports, 0)) as caller,
    ):
        yield fleet, caller


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    settings = {"CELLQ_CARRY_BYTES": CARRY_BYTES, "CELLQ_CONFIRM_SECONDS": 0.3}
    with fleet_on_a_mock(tmp_path_factory.mktemp("cramped"), **settings) as running:
        yield running


@contextmanager
def refusing_uploads(aws, prefix):
    def refuse(request):
        if request.command == "PUT" and request.key.startswith(f"root/{prefix}"):
            request.body()
            return request.refuse(403, "AccessDenied")
        return False

    usual, aws.meddle = aws.meddle, refuse
    try:
        yield
    finally:
        aws.meddle = usual


def note(payload):
    return {"event_type": "t", "payload": payload}


def payloads(caller, cell):
    return [event["payload"] for event in caller.insist("GET", f"/{cell}/events?limit=-1")["events"]]


def append_until_refused(caller, cells, size_bytes, pause_seconds):
    """Returns each acknowledged cell and payload. It pauses, since a bound acts from the next lease on."""
    written = []
    for cell in cells:
        payload = f"{len(written):0{size_bytes}}"
        status, answer = caller.request("POST", f"/{cell}/events", note(payload))
        if status == 429:
            assert answer["code"] == "backlog_full"
            return written
        assert status == 201, answer
        written.append((cell, payload))
        time.sleep(pause_seconds)
    raise AssertionError("no write was refused")


def wait_for_a_round(fleet):
    return fleet.wait_for_status(lambda shard: not shard.backlog_bytes, "the log to be trimmed")[0]


def replace_worker(fleet):
    fleet.workers[0].kill_with_disk()
    fleet.workers[0].start()
    fleet.wait_balanced()


@pytest.mark.soak
def test_a_cell_that_cannot_sync_is_refused_alone_until_it_can(cramped):
    fleet, caller = cramped
    with refusing_uploads(fleet.bucket, f"cells/0/{cell_name(DEFAULT_WORKSPACE, 'stuck')}"):
        written = append_until_refused(caller, repeat("stuck", 200), 4000, 0.03)
        for number in range(20):
            assert caller.request("POST", "/stuck/events", note("refused"))[0] == 429
            assert caller.request("POST", "/neighbour/events", note(number))[0] == 201
        caller.insist("POST", "/neighbour/backup")
        shard = wait_for_a_round(fleet)
        assert shard.carried_cells == 1
        assert CARRY_BYTES / 4 <= shard.carried_bytes < CARRY_BYTES
        assert "could not be synced" in str(shard.problems)
        assert payloads(caller, "stuck") == [payload for _, payload in written]

    caller.insist("POST", "/stuck/events", note("resumed"))
    fleet.wait_for_status(lambda shard: not shard.problems, "the problem to clear")
    assert wait_for_a_round(fleet).carried_bytes < CARRY_BYTES / 8
    replace_worker(fleet)
    assert payloads(caller, "stuck") == [*(payload for _, payload in written), "resumed"]
    assert payloads(caller, "neighbour") == list(range(20))


def test_status_names_a_cell_that_cannot_sync(cramped):
    fleet, caller = cramped
    with refusing_uploads(fleet.bucket, f"cells/0/{cell_name(DEFAULT_WORKSPACE, 'unlucky')}"):
        caller.insist("POST", "/unlucky/events", note("x" * (CARRY_BYTES // 4)))
        fleet.wait_for_status(lambda shard: "could not be synced" in str(shard.problems), "the problem")
        shown = fleet.cli("status").stdout
    fleet.wait_for_status(lambda shard: not shard.problems, "the problem to clear")
    assert "unlucky" in shown


@pytest.mark.parametrize(
    ("size_bytes", "pause_seconds", "most_cells"),
    [(32_000, 0.1, MOST_CELLS), pytest.param(10, 0.02, 2 * MOST_CELLS, marks=pytest.mark.soak)],
    ids=["many_bytes", "many_cells"],
)
def test_a_shard_whose_cells_cannot_sync_refuses_writes_until_they_can(
    cramped, size_bytes, pause_seconds, most_cells
):
    fleet, caller = cramped
    cells = [f"{size_bytes}-{number}" for number in range(most_cells)]
    with refusing_uploads(fleet.bucket, "cells/"):
        written = append_until_refused(caller, cells, size_bytes, pause_seconds)
        shard = wait_for_a_round(fleet)
        assert "CELLQ_CARRY_BYTES" in str(shard.problems)
        assert shard.carried_bytes >= CARRY_BYTES or shard.carried_cells > MOST_CELLS
        assert shard.carried_bytes < 2 * CARRY_BYTES
        for cell in cells:
            assert caller.request("POST", f"/{cell}/events", note("refused"))[0] == 429
        assert fleet.status()[0].carried_bytes == shard.carried_bytes

    caller.insist("POST", f"/{cells[-1]}/events", note("resumed"))
    fleet.wait_for_status(lambda shard: not shard.problems, "the problems to clear")
    assert wait_for_a_round(fleet).carried_bytes <= CARRY_BYTES / 2
    replace_worker(fleet)
    for cell, payload in [*written, (cells[-1], "resumed")]:
        assert payloads(caller, cell) == [payload]


@pytest.mark.parametrize(
    ("cells", "size_bytes"), [(2 * MOST_CELLS, 10), (6, CARRY_BYTES // 5)], ids=["many_cells", "many_bytes"]
)
def test_a_workspace_that_fills_what_a_shard_may_carry_slows_only_itself(cramped, cells, size_bytes):
    fleet, caller = cramped

    async def flood(count):
        async with Sender(fleet.redis.url) as sender:
            event = Append([NewEvent("t", b'"%b"' % (b"x" * size_bytes))])
            await asyncio.gather(
                *(sender.enqueue("greedy", f"{size_bytes}-{n}", event) for n in range(count))
            )

    with refusing_uploads(fleet.bucket, "cells/"):
        asyncio.run(flood(cells))
        (shard,) = fleet.wait_for_status(
            lambda shard: "CELLQ_CARRY_BYTES" in str(shard.problems), "the bound"
        )

        def is_refused():
            try:
                asyncio.run(flood(1))
            except BacklogFull:
                return True

        wait_until(is_refused, "the greedy workspace to be refused")
        for number in range(3):
            assert caller.request("POST", f"/modest-{size_bytes}-{number}/events", note(number))[0] == 201
            wait_for_a_round(fleet)
        assert "workspace 'greedy'" in str(shard.problems)
        replace_worker(fleet)
        wait_until(is_refused, "the next owner to refuse it too")
        assert caller.request("POST", "/modest/events", note(size_bytes))[0] == 201

    fleet.wait_for_status(lambda shard: not shard.problems, "the problems to clear")
    wait_until(lambda: not is_refused(), "the greedy workspace to be served again")


@pytest.mark.soak
def test_small_appends_cost_no_request_for_their_cells_and_few_bytes(tmp_path):
    touched, uploaded = [], Counter()

    def count(request):
        path = (request.key or request.query.get("prefix", "")).removeprefix("root/")
        # A survey lists the whole shard, however few cells have changed.
        if path.startswith("cells/") and path != "cells/0/":
            touched.append(path)
        if request.command == "PUT":
            uploaded[path.partition("/")[0]] += len(request.body())

    with fleet_on_a_mock(tmp_path, CELLQ_CONFIRM_SECONDS=1) as (fleet, caller):
        fleet.bucket.meddle = count
        for number in range(200):
            caller.insist("POST", f"/small-{number}/events", note(number))
        assert wait_for_a_round(fleet).carried_cells == 200
        assert touched == []
        assert uploaded["shards"]

        texts = [os.urandom(2**19).hex() for _ in range(4)]
        for text in texts:
            caller.insist("POST", "/large/events", note(text))
        caller.insist("POST", "/large/evict")
        assert uploaded["cells"] > 2 * 2**20
        wait_for_a_round(fleet)
        uploaded.clear()
        for number in range(3):
            caller.insist("POST", "/large/events", note(number))
            caller.insist("POST", "/large/backup")
        assert 0 < uploaded.total() < 2**18, uploaded

        fleet.workers[0].kill_with_disk()
        fleet.redis.wipe()
        fleet.redis.start()
        fleet.workers[0].start()
        assert payloads(caller, "large") == [*texts, 0, 1, 2]
        assert payloads(caller, "small-199") == [199]


@pytest.mark.soak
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
