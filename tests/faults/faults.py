"""The faults. Each strikes a fleet that is under load, sees that it has bitten, and then undoes itself.

Faults come one at a time, and `Trial.strike` waits for the fleet to be whole before and after each. That
keeps them inside the promise: an owner confirms before it answers, so Redis's data and a worker are never
both lost within one confirm round.
"""

import json
import random
import signal
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from cellq_core.identity import DEFAULT_WORKSPACE, cell_name, shard_of
from tests.faults.disks import full_disk, small_disk
from tests.faults.load import Load, each_cell, read_cells
from tests.faults.mistakes import MISTAKES
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.programs import run_cellq
from tests.support.redis_servers import SentinelSet

WORKERS, GATEWAYS, SHARDS = 3, 2, 4


@contextmanager
def full_fleet(folder, **settings):
    """Three workers and two gateways, on Sentinel and S3, with rounds so often that faults land in them."""
    with ExitStack() as stack:
        redis = stack.enter_context(SentinelSet(folder / "redis"))
        bucket = stack.enter_context(SeaweedFS(folder / "seaweed")).bucket("fleet", relayed=True)
        settings = {"CELLQ_SHARDS": SHARDS, "CELLQ_CONFIRM_SECONDS": 1} | settings
        fleet = Fleet(folder, redis, bucket, WORKERS, GATEWAYS, **settings)
        for worker in fleet.workers:
            stack.enter_context(small_disk(worker.disk))
        yield stack.enter_context(fleet)


def cells_on(shard, shards, how_many, prefix, workspace=DEFAULT_WORKSPACE):
    ids = (f"{prefix}-{number}" for number in range(100 * shards * how_many))
    on_shard = (cell for cell in ids if shard_of(cell_name(workspace, cell), shards) == shard)
    return [next(on_shard) for _ in range(how_many)]


def spread_cells(prefix, per_shard=3):
    """Ids that take turns over the shards, so that each shard has a followed cell."""
    by_shard = [cells_on(shard, SHARDS, per_shard, prefix) for shard in range(SHARDS)]
    return [cell for turn in zip(*by_shard, strict=True) for cell in turn]


@dataclass
class Trial:
    fleet: Fleet
    load: Load
    random: random.Random
    bucket_away_seconds: float = 3

    def strike(self, fault):
        self.wait_whole()
        fault(self)
        self.wait_whole()
        assert not any(shard.possible_loss for shard in self.fleet.status()), "a false alarm"

    def wait_whole(self):
        self.fleet.wait_balanced()
        self.fleet.wait_ready()
        self.wait_for_writes()

    def wait_for_writes(self, cells=None):
        self.fleet.wait_for(self.load.progress(cells), "every cell to take a write")

    def pick_worker(self):
        return self.random.choice(self.fleet.workers)

    def wait_for_takeover(self, worker):
        self.fleet.wait_for_status(lambda s: s.state == "serving" and not worker.owns(s), "a takeover")
        self.wait_for_writes()

    def pause(self, longest_seconds=0.5):
        time.sleep(self.random.uniform(0, longest_seconds))


def worker_killed_with_its_disk(trial):
    worker = trial.pick_worker()
    worker.kill_with_disk()
    worker.start()


def worker_frozen_past_its_lease(trial):
    """Only the worker stops. Its Litestream goes on, and the worker wakes believing in its leases."""
    worker = trial.pick_worker()
    worker.process.send_signal(signal.SIGSTOP)
    try:
        trial.wait_for_takeover(worker)
        assert worker.litestream()
    finally:
        worker.process.send_signal(signal.SIGCONT)


def worker_restarted(trial):
    worker = trial.pick_worker()
    worker.stop()
    worker.start()


def litestream_killed(trial):
    worker = trial.pick_worker()
    killed = worker.kill_litestream()
    trial.fleet.wait_for(lambda: worker.litestream() not in (None, killed), "another Litestream")
    back_up(trial)


def gateway_killed(trial):
    gateway = trial.random.choice(trial.fleet.gateways)
    gateway.kill()
    gateway.start()


def jobs_killed(trial):
    trial.fleet.jobs.kill()
    trial.fleet.jobs.start()


def redis_killed(trial):
    trial.fleet.redis.kill()
    trial.pause(4)
    trial.fleet.redis.start()


def redis_wiped(trial):
    with _losing_redis(trial):
        trial.fleet.redis.wipe()
        trial.pause()
        trial.fleet.redis.start()


def sentinel_failover_with_a_lost_tail(trial):
    with _losing_redis(trial):
        trial.fleet.redis.fail_over(lose_tail=trial.wait_for_writes)


def sentinel_failover_with_two_masters(trial):
    with _losing_redis(trial):
        trial.fleet.redis.switch_over(meanwhile=lambda: trial.pause(3))


@contextmanager
def _losing_redis(trial):
    with trial.load.losing_redis():
        # Once ready, each owner has read all that was queued before this span.
        trial.fleet.wait_ready()
        yield
        trial.wait_whole()


def bucket_away(trial):
    with trial.fleet.bucket.away(hanging=trial.random.random() < 0.5):
        time.sleep(trial.bucket_away_seconds)
        # Open cells keep working, and the operator can see that the bucket falls behind.
        trial.wait_for_writes()
        lag_seconds = max(shard.replication_lag_seconds for shard in trial.fleet.status())
        assert lag_seconds > trial.bucket_away_seconds / 2
    back_up(trial)


def worker_disk_full(trial):
    worker = trial.pick_worker()

    def troubled():
        shards = trial.fleet.status()
        return any(shard.parked or shard.problems or shard.state != "serving" for shard in shards)

    with full_disk(worker):
        trial.fleet.wait_for(troubled, "the status to show the full disk")
        trial.pause(2)
    trial.fleet.wait_for(lambda: not troubled(), "the trouble to clear")


def cells_evicted(trial):
    each_cell(
        trial.load.ports, trial.load.cells, lambda caller, cell: caller.insist("POST", f"/{cell}/evict")
    )


def scaled_one_to_four_to_one(trial):
    """Every step is a planned handover, so not one request may fail."""
    fleet, failed_before = trial.fleet, len(trial.load.failed_requests)
    usual, spare = list(fleet.workers), fleet.new_worker()
    for workers in ([trial.pick_worker()], [*usual, spare], [trial.pick_worker()]):
        fleet.scale_to(workers)
        trial.wait_whole()
    fleet.scale_to(usual)
    trial.wait_whole()
    failed = trial.load.failed_requests[failed_before:]
    assert not failed, f"{len(failed)} requests failed, such as {failed[:3]}"


def power_cut(trial):
    """Redis and every cellq process die at once. Only Redis's disk and the bucket are left."""
    fleet = trial.fleet
    for role in fleet.roles:
        role.process.send_signal(signal.SIGSTOP)
    fleet.redis.kill()
    for role in fleet.roles:
        role.kill()
    for worker in fleet.workers:
        worker.kill_with_disk()
    fleet.redis.start()
    fleet.start()


def back_up(trial):
    cells = trial.load.cells[:SHARDS]
    each_cell(trial.load.ports, cells, lambda caller, cell: caller.insist("POST", f"/{cell}/backup"))


FAULTS = [
    worker_killed_with_its_disk,
    worker_frozen_past_its_lease,
    worker_restarted,
    litestream_killed,
    gateway_killed,
    jobs_killed,
    redis_killed,
    redis_wiped,
    sentinel_failover_with_a_lost_tail,
    sentinel_failover_with_two_masters,
    bucket_away,
    worker_disk_full,
    cells_evicted,
    scaled_one_to_four_to_one,
    power_cut,
    *MISTAKES,
]


def check_the_bucket_alone(fleet, final, other_cells=0):
    """Stop the fleet and lose all but the bucket. `verify` must pass, and a new fleet must serve `final`."""
    fleet.stop()
    fleet.redis.wipe()
    for worker in fleet.workers:
        worker.kill_with_disk()
    verified = run_cellq("verify", "--json", env=fleet.env, timeout=120 + other_cells / 5)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert json.loads(verified.stdout)["cells"] >= len(final) + other_cells
    fleet.redis.start()
    fleet.start()
    assert read_cells(fleet.ports, list(final)) == final
