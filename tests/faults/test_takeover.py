"""How soon a dead worker's cells come back, with the default settings, on S3."""

import time

from tests.faults.faults import cells_on
from tests.faults.load import Load, each_cell
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer

SHARDS = 16


def append(caller, cell):
    event = {"event_type": "step", "payload": {"key": "", "part": 0}}
    return caller.insist("POST", f"/{cell}/events", event, {"Idempotency-Key": str(time.monotonic())})


def test_200_busy_cells_take_writes_within_15_seconds_and_others_are_not_held_up(tmp_path):
    with (
        RedisServer(tmp_path / "redis") as redis,
        SeaweedFS(tmp_path / "seaweed") as s3,
        Fleet(tmp_path, redis, s3.bucket("takeover"), workers=2, CELLQ_SHARDS=SHARDS) as fleet,
    ):
        shards = fleet.wait_balanced()
        victim = fleet.workers.pop()
        busy = [cell for s in shards if victim.owns(s) for cell in cells_on(s.shard, SHARDS, 25, "busy")]
        others = [
            cell for s in shards if not victim.owns(s) for cell in cells_on(s.shard, SHARDS, 1, "other")
        ]
        assert len(busy) == 200
        try:
            # Each busy cell has a replica to restore, and newer commands to replay on top of it.
            each_cell(fleet.ports, busy, append)
            each_cell(fleet.ports, busy[::25], lambda caller, cell: caller.insist("POST", f"/{cell}/backup"))
            each_cell(fleet.ports, busy, append)
            with Load(fleet.ports, others, pause_seconds=0.2) as load:
                killed_at = time.monotonic()
                victim.kill_with_disk()
                answers = each_cell(fleet.ports, busy, append, threads=len(busy))
                seconds = time.monotonic() - killed_at
        finally:
            victim.kill()
    slowest_seconds = max(write.ended - write.started for write in load.history.writes)
    print(f"All took writes after {seconds:.1f} s. The slowest write elsewhere took {slowest_seconds:.2f} s.")
    assert {answer["event"]["sequence"] for answer in answers.values()} == {3}
    assert seconds < 15
    # Whatever waited for the takeover would have waited for at least the lease time.
    assert slowest_seconds < 3
    assert load.failed_requests == []
