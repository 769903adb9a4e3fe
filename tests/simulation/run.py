"""One seeded run: callers, workers and faults on one shard, then calm, and then the verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from cellq_worker.protocol import lease
from cellq_worker.protocol.tenure import Tenure
from tests.simulation.clock import Clock, Process, sleep
from tests.simulation.judge import Judge, Violation, Write
from tests.simulation.stores import LEASE_SECONDS, Bucket, Redis
from tests.simulation.worker import Worker

CELLS = "a", "b", "c"
STORM_SECONDS, CALM_SECONDS = 40, 60


@dataclass(frozen=True)
class Rules:
    """The protocol as it is. Changing a field removes a rule."""

    tenure: type = Tenure
    next_epoch: Callable = lease.next_epoch
    enqueue_needs_open_log: bool = True
    lease_is_written_back: bool = True
    replies_are_fenced: bool = True
    reads_carry_position: bool = True
    receipts: bool = True


class Simulation(Process):
    def __init__(self, seed, rules):
        self.clock, self.rules = Clock(seed), rules
        self.random = self.clock.random
        self.redis, self.bucket, self.judge = Redis(self.clock, rules), Bucket(), Judge(self.clock)
        self.storm = self.calling = True
        self.drop_rate = self.random.choice((0, 0.002, 0.02))
        self.parked = None
        self.workers, self.serials = [], count()
        self.latest_owner, self.latest_round_began = None, 0
        self.waiting = 0

    def drops(self):
        return self.storm and self.random.random() < self.drop_rate

    def owners(self):
        return [worker.owner for worker in self.workers if worker.alive and worker.owner]

    def round_completed(self, owner):
        latest = all(other.tenure.epoch <= owner.tenure.epoch for other in self.owners())
        self.judge.round_completed(owner.round_began, latest)
        self.latest_owner, self.latest_round_began = owner, owner.round_began

    async def _call(self):
        while self.calling:
            write = Write(self.random.choice(CELLS), f"key-{next(self.serials)}")
            kind = self.random.random()
            if kind < 0.3:
                self._read(write.cell)
            elif kind < 0.5:
                if self.redis.up and self.redis.enqueue(write):
                    self.judge.queued.add(write)
                    self._read(write.cell)
            else:
                await self._write(write)
            await sleep(self.random.random() / 2)

    async def _write(self, write):
        self.waiting += 1
        while write not in self.judge.indexes:
            if self.redis.up:
                self.redis.enqueue(write)
            await sleep(0.1 + self.random.random() / 2)
        self.waiting -= 1

    def _read(self, cell):
        async def arrive(owner, position, finish):
            owner.read(cell, position, finish)

        position = self.redis.data.last if self.rules.reads_carry_position else 0
        for owner in self.owners() if self.redis.up else ():
            request = arrive(owner, position, self.judge.start_read(cell))
            self.clock.spawn(owner.worker, request, self.random.random() / 5)

    async def _faults(self):
        faults = [getattr(self, name) for name in dir(self) if name.startswith("fault_")]
        # Each run draws from a few kinds, so that rare sequences of them come up.
        faults = self.random.sample(faults, self.random.randint(2, 6))
        while self.storm:
            self.clock.spawn(self, self.random.choice(faults)())
            await sleep(self.random.expovariate(self.random.choice((0.3, 1, 4))))

    def _victim(self):
        workers = [owner.worker for owner in self.owners()]
        if not workers or self.random.random() < 0.2:
            workers = [worker for worker in self.workers if worker.alive]
        return self.random.choice(workers) if workers else None

    def _lose(self, worker):
        if self.latest_owner and worker is self.latest_owner.worker:
            self.judge.worker_lost(self.clock.now)

    def add_worker(self):
        self.workers.append(Worker(self, f"worker-{next(self.serials)}"))

    async def fault_crash(self):
        if worker := self._victim():
            worker.alive = False
            self._lose(worker)
            await sleep(self.random.random() * 2)
            self.add_worker()

    async def fault_pause(self):
        if (worker := self._victim()) and worker.paused_until < self.clock.now - LEASE_SECONDS:
            seconds = self.random.choice((LEASE_SECONDS / 4, self.random.uniform(2, 12)))
            worker.paused_until = self.clock.now + seconds
            if seconds > LEASE_SECONDS / 4:
                self._lose(worker)

    async def fault_power_cut(self):
        for worker in self.workers:
            worker.alive = False
            self._lose(worker)
        self.add_worker()
        await self.fault_redis_restart()

    async def fault_scale(self):
        if worker := self._victim():
            worker.stopping = self.random.random() < 0.7 or len(self.workers) > 8
            self.add_worker()

    async def fault_litestream(self):
        for owner in self.owners():
            owner.daemon_died = True

    async def fault_park(self):
        self.parked = self.random.choice(CELLS)
        await sleep(self.random.uniform(1, 8))
        self.parked = None

    async def fault_redis_restart(self):
        self.redis.up = False
        self.redis.restart()
        await sleep(self.random.choice((0, self.random.uniform(0, 5))))
        self.redis.up = True

    async def fault_redis_flush(self):
        self.redis.wipe()
        self.judge.redis_lost_data()

    async def fault_redis_replaced(self):
        self.redis.skew = self.random.choice((0, -60))
        await self.fault_redis_flush()
        await self.fault_redis_restart()

    async def fault_redis_failover(self):
        self.redis.skew = self.random.choice((0, -60))
        self.redis.go_back(self.random.uniform(0, 4))
        self.judge.redis_lost_data()
        await self.fault_redis_restart()

    async def fault_flush_as_a_replaced_owner_wakes(self):
        if (worker := self._victim()) and worker.paused_until < self.clock.now:
            seconds = self.random.uniform(5, 8)
            worker.paused_until = self.clock.now + seconds
            self._lose(worker)
            self.add_worker()
            await sleep(seconds - 0.01)
            await self.fault_redis_flush()

    async def fault_failover_after_a_handover(self):
        await self.fault_scale()
        await sleep(self.random.uniform(2, 4))
        self.add_worker()
        await self.fault_redis_failover()

    async def fault_bucket_away(self):
        self.bucket.up = False
        await sleep(self.random.uniform(0, 6))
        self.bucket.up = True

    async def fault_bucket_slow(self):
        self.bucket.slowness = self.random.choice((10, 50))
        await sleep(self.random.uniform(0, 8))
        self.bucket.slowness = 1

    def run(self):
        clock = self.clock
        for _ in range(self.random.randint(1, 3)):
            self.add_worker()
        for _ in range(3):
            clock.spawn(self, self._call())
        clock.spawn(self, self._faults(), self.random.random() * 3)
        clock.run_until(STORM_SECONDS)
        self.storm = self.calling = False
        settled_at = None
        while settled_at is None or self.latest_round_began <= settled_at:
            clock.run_until(clock.now + 1)
            if clock.now > STORM_SECONDS + CALM_SECONDS:
                raise Violation("the shard did not recover")
            if self.waiting or self.parked or not any(owner.tenure.answering for owner in self.owners()):
                settled_at = None
            elif settled_at is None:
                settled_at = clock.now + 1
        self.judge.check({cell: self._from_bucket(cell) for cell in CELLS}, "in the bucket")

    def _from_bucket(self, cell):
        catalog = self.bucket.catalogs[max(self.bucket.catalogs)]
        position, keys = 0, ()
        if cell in catalog.rows:
            prefix, txid, _ = catalog.rows[cell]
            if prefix not in self.bucket.replicas:
                raise Violation(f"the replica of {cell} is gone")
            position, keys = self.bucket.replicas[prefix][txid]
        for carried_position, write in catalog.carried.get(cell, ()):
            if carried_position > position and write.key not in keys:
                keys += (write.key,)
        return keys


def simulate(seed, rules):
    """Raises `Violation`, or returns the judge."""
    simulation = Simulation(seed, rules)
    try:
        simulation.run()
    except Violation as violation:
        raise Violation(f"seed {seed}, at {simulation.clock.now:.2f} s: {violation}") from None
    finally:
        simulation.clock.close()
    return simulation.judge
