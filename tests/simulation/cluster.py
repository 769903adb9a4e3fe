"""A simulated cluster: one Redis, its workers, and the callers who write to it."""

from tests.simulation.clock import sleep
from tests.simulation.judge import Judge, Write
from tests.simulation.stores import Redis
from tests.simulation.worker import Worker

CELLS = "a", "b", "c"
CALLERS = 6


class Cluster:
    def __init__(self, sim):
        self.sim, self.clock, self.random = sim, sim.clock, sim.random
        self.redis, self.judge = Redis(sim.clock, sim.rules), Judge(sim.clock)
        self.workers = []
        self.latest_owner, self.latest_round_began = None, 0
        self.waiting = 0
        # Whether the callers send nothing for now.
        self.hushed = False
        # When a worker last found no other running.
        self.deserted_at = -1
        self.add_callers(0)

    def add_callers(self, seconds):
        """They call for so long, or until the storm is over."""
        for _ in range(CALLERS):
            self.clock.spawn(self.sim, self._call(self.clock.now + seconds))

    def add_worker(self, route=None):
        self.workers.append(Worker(self, route or self.sim.route, f"worker-{next(self.sim.serials)}"))
        return self.workers[-1]

    def running(self):
        return [worker for worker in self.workers if worker.alive]

    def owners(self):
        return [worker.owner for worker in self.running() if worker.owner]

    def survey(self):
        if not (survey := self.redis.survey()).has_workers:
            self.deserted_at = self.clock.now
        return survey

    def lose(self, worker):
        if self.latest_owner and worker is self.latest_owner.worker:
            self.judge.worker_lost(self.clock.now)

    def round_completed(self, owner):
        latest = all(other.tenure.epoch <= owner.tenure.epoch for other in self.owners())
        self.judge.round_completed(owner.round_began, latest)
        self.latest_owner, self.latest_round_began = owner, owner.round_began

    def new_write(self, cell=None):
        return Write(cell or self.random.choice(CELLS), f"key-{next(self.sim.serials)}")

    def queue(self, write):
        if self.redis.up and self.redis.enqueue(write):
            self.judge.queued.add(write)
            self._read(write.cell)

    async def _call(self, until):
        while self.sim.storm or self.clock.now < until:
            write = self.new_write()
            kind = self.random.random()
            if self.hushed:
                pass
            elif kind < 0.3:
                self._read(write.cell)
            elif kind < 0.5:
                self.queue(write)
            else:
                await self._write(write)
            await sleep(self.random.random() / 2)

    async def _write(self, write):
        self.waiting += 1
        while write not in self.judge.indexes:
            if self.redis.up and not self.hushed:
                self.redis.enqueue(write)
            await sleep(0.1 + self.random.random() / 2)
        self.waiting -= 1

    def _read(self, cell):
        async def arrive(owner, position, finish):
            owner.read(cell, position, finish)

        position = self.redis.data.last if self.sim.rules.reads_carry_position else 0
        for owner in self.owners() if self.redis.up else ():
            request = arrive(owner, position, self.judge.start_read(cell))
            self.clock.spawn(owner.worker, request, self.random.random() / 5)
