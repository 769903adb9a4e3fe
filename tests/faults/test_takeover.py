"""A dead worker's cells come back, with the default settings, on S3. The soak prints how long it took."""

import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest

from tests.faults.faults import cells_on
from tests.faults.load import Load, each_cell
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer


@dataclass
class Takeover:
    seconds: float
    cpu_seconds: float
    slowest_write_elsewhere_seconds: float


def append(caller, cell):
    event = {"event_type": "step", "payload": {}}
    return caller.insist("POST", f"/{cell}/events", event, {"Idempotency-Key": str(time.monotonic())})


def cpu_seconds(processes):
    """What these processes, and their children living or dead, have used."""
    roots = [psutil.Process(process.pid) for process in processes]
    used = 0
    for process in (member for root in roots for member in (root, *root.children())):
        with suppress(psutil.NoSuchProcess):
            used += sum(process.cpu_times()[:4])
    return used


def take_over(folder, shards, cells_a_shard):
    """Kill one of two workers, with its disk, and write to each of its cells at once."""
    with (
        RedisServer(folder / "redis") as redis,
        SeaweedFS(folder / "seaweed") as s3,
        Fleet(folder, redis, s3.bucket("takeover"), workers=2, CELLQ_SHARDS=shards) as fleet,
    ):
        victim, survivor = fleet.workers
        busy, others = [], []
        for status in fleet.wait_balanced():
            if victim.owns(status):
                busy += cells_on(status.shard, shards, cells_a_shard, "busy")
            else:
                others += cells_on(status.shard, shards, 1, "other")
        # Each busy cell has a replica to restore, and a newer command to replay on top of it.
        each_cell(fleet.ports, busy, append)
        each_cell(fleet.ports, busy[::cells_a_shard], lambda caller, c: caller.insist("POST", f"/{c}/backup"))
        servers = [survivor.process, fleet.gateways[0].process, fleet.jobs.process, redis.process, s3.process]
        with Load(fleet.ports, others, pause_seconds=0.5) as load:
            each_cell(fleet.ports, busy, append)
            killed_at, cpu_before = time.monotonic(), cpu_seconds(servers)
            victim.kill_with_disk()
            answers = each_cell(fleet.ports, busy, append, threads=len(busy))
            seconds, cpu_after = time.monotonic() - killed_at, cpu_seconds(servers)

    assert [answer["event"]["sequence"] for answer in answers.values()] == [3] * (shards // 2 * cells_a_shard)
    meanwhile = [write for write in load.history.writes if killed_at < write.started < killed_at + seconds]
    assert any(write.outcome == "acknowledged" and write.ended < killed_at + seconds for write in meanwhile)
    assert load.failed_requests == []
    return Takeover(seconds, cpu_after - cpu_before, max(write.ended - write.started for write in meanwhile))


@pytest.mark.soak
def test_200_busy_cells_come_back(tmp_path):
    print(f"\n{take_over(tmp_path, shards=16, cells_a_shard=25)}")
