"""One seeded run: callers, workers and faults on one shard, then calm, and then the verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from cellq_worker.protocol import lease
from cellq_worker.protocol.joining import Joining
from cellq_worker.protocol.pulse import Pairing, Superseded
from cellq_worker.protocol.slot import SlotState
from cellq_worker.protocol.tenure import Tenure
from tests.simulation import faults, openings
from tests.simulation.clock import Clock, Process, sleep
from tests.simulation.cluster import CELLS, Cluster
from tests.simulation.judge import Violation
from tests.simulation.stores import LEASE_SECONDS, Bucket, Route

STORM_SECONDS, CALM_SECONDS, SERVING_SECONDS = 40, 90, 4


@dataclass(frozen=True)
class Rules:
    """The protocol as it is. Changing a field removes a rule."""

    tenure: type = Tenure
    slot: type = SlotState
    pairing: type = Pairing
    joining: type = Joining
    next_epoch: Callable = lease.next_epoch
    enqueue_needs_open_log: bool = True
    lease_is_written_back: bool = True
    replies_are_fenced: bool = True
    reads_carry_position: bool = True
    receipts: bool = True
    log_opens_after_the_pulse: bool = True
    a_superseded_log_is_kept: bool = True
    a_failover_is_doubted: bool = True


class Simulation(Process):
    """`cluster` and `bucket` are the live ones, and change if a second cluster or a copy takes over."""

    def __init__(self, seed, rules):
        self.clock, self.rules = Clock(seed), rules
        self.random = self.clock.random
        self.storm = True
        self.drop_rate = self.random.choice((0, 0.002, 0.02))
        self.replicas_a_second = self.random.choice((0.05, 0.5, 4))
        self.sync_seconds = self.random.choice((0, 0, 1))
        self.parked = None
        self.serials = count()
        self.bucket = Bucket()
        self.route = Route(self.bucket)
        self.cluster = Cluster(self)
        self.clusters = [self.cluster]
        self.takeovers = 0
        self._pulsed_at = 0
        self._copy_worker = self._copied_at = None

    def drops(self):
        return self.storm and self.random.random() < self.drop_rate

    def add_cluster(self, cluster):
        self.clusters.append(cluster)
        return cluster

    def add_copy(self, worker):
        self._copy_worker, self._copied_at = worker, self.clock.now

    def before_write(self, worker):
        if (
            worker is self._copy_worker
            and worker.cluster.deserted_at < self._copied_at
            and self.bucket.pulses
        ):
            raise Violation("a copy of the bucket was written to, beside the running workers")

    def create_pulse(self, worker, pulse):
        bucket = worker.route.bucket
        last = bucket.newest_pulse()
        if bucket.pulses.setdefault(pulse.number, pulse) != pulse:
            return False
        if bucket is self.bucket and bucket.newest_pulse() == pulse:
            if worker.cluster is not self.cluster:
                self._take_over(worker.cluster, last)
            self._pulsed_at = self.clock.now
        return True

    def _take_over(self, cluster, last):
        # A clone that holds the newest pulse cannot know that it is one.
        allowed = last is None or last.mark == "stopped" or last == cluster.redis.data.pulse
        if not allowed and self.clock.now - self._pulsed_at < 2 * LEASE_SECONDS:
            raise Violation("a second cluster took the bucket from a running one")
        self.cluster.judge.worker_lost(self.clock.now)
        self.cluster = cluster
        self.takeovers += 1

    def refused(self, worker, refusal):
        """The operator does as the refusal says, and a supervisor starts the worker again."""

        async def restart(cluster):
            self._follow_the_pulse()
            if cluster is self.cluster and isinstance(refusal, Superseded) and not worker.admitted:
                await faults.redis_flush(cluster)
            if cluster is self.cluster or self.storm:
                cluster.add_worker()

        worker.alive = False
        worker.cluster.lose(worker)
        self.clock.spawn(self, restart(worker.cluster), self.random.uniform(1, 3))

    def _follow_the_pulse(self):
        copy, pulse = self._copy_worker and self._copy_worker.route, self.cluster.redis.data.pulse
        if (
            copy
            and copy is not self.route
            and pulse
            and not self.bucket.holds(pulse)
            and copy.bucket.holds(pulse)
        ):
            self.route, self.bucket = copy, copy.bucket
            self.takeovers += 1

    async def _faults(self):
        opening, kinds, mistake = openings.draw(self.random)
        if opening:
            await opening(self.cluster)
        if mistake:
            self.clock.spawn(self, mistake(self.cluster), self.random.uniform(0, 20))
        while self.storm:
            self._follow_the_pulse()
            self.clock.spawn(self, self.random.choice(kinds)(self.cluster))
            await sleep(self.random.expovariate(self.random.choice((0.3, 1, 4))))

    def run(self):
        clock = self.clock
        for _ in range(self.random.randint(1, 3)):
            self.cluster.add_worker()
        clock.spawn(self, self._faults(), self.random.random() * 3)
        clock.run_until(STORM_SECONDS)
        self.storm = False
        self._settle()
        # What a storm has left wrong in an outline or a file shows only when the cell is used again.
        self.cluster.add_callers(SERVING_SECONDS)
        clock.run_until(clock.now + SERVING_SECONDS)
        self._settle()
        self._judge()

    def _settle(self):
        clock, settled_at, limit = self.clock, None, self.clock.now + CALM_SECONDS
        while settled_at is None or self.cluster.latest_round_began <= settled_at:
            clock.run_until(clock.now + 1)
            self._follow_the_pulse()
            cluster = self.cluster
            if clock.now > limit:
                raise Violation("the shard did not recover")
            if not any(not worker.stopping for worker in cluster.running()):
                cluster.add_worker()
            if (
                cluster.waiting
                or self.parked
                or not any(owner.tenure.answering for owner in cluster.owners())
            ):
                settled_at = None
            elif settled_at is None:
                settled_at = clock.now + 1

    def _judge(self):
        history = {cell: self._from_bucket(cell) for cell in CELLS}
        for cluster in self.clusters:
            kept = {write for _, write in cluster.redis.data.log if cluster is not self.cluster}
            cluster.judge.check(history, self.bucket.losses, kept)
        lost_data = any(cluster.judge.redis_lost_at is not None for cluster in self.clusters)
        if self.bucket.losses and not (lost_data or self.takeovers):
            raise Violation("a loss was reported though Redis lost nothing")

    def _from_bucket(self, cell):
        catalog = self.bucket.newest_catalog()
        position, keys = 0, ()
        if cell in catalog.rows:
            if (replica := self.bucket.replica(catalog.rows[cell])) is None:
                raise Violation(f"the replica of {cell} is gone")
            position, keys = replica
        for carried_position, write in catalog.carried():
            if write.cell == cell and carried_position > position and write.key not in keys:
                keys += (write.key,)
        return keys


def simulate(seed, rules):
    """Raises `Violation`, or returns the finished run."""
    simulation = Simulation(seed, rules)
    try:
        simulation.run()
    except Violation as violation:
        raise Violation(f"seed {seed}, at {simulation.clock.now:.2f} s: {violation}") from None
    finally:
        simulation.clock.close()
    return simulation
