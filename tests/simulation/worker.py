"""A simulated worker: the real `Joining`, `Pairing`, `Watch` and `assign`, with models for their I/O."""

from contextlib import suppress

from cellq_worker.protocol.joining import InUse
from cellq_worker.protocol.lease import BEATS_PER_LEASE, Watch, assign
from cellq_worker.protocol.pulse import Superseded, WrongBucket
from cellq_worker.protocol.tenure import Deposed, Setback, Stopped
from tests.simulation.clock import Process, sleep
from tests.simulation.judge import Violation
from tests.simulation.owner import Owner
from tests.simulation.stores import LEASE_SECONDS

# Few, so that a pause can outlast them.
KEPT_PULSES = 3


class Worker(Process):
    """Also the `World` of its pairing."""

    def __init__(self, cluster, route, name):
        self.sim, self.cluster, self.route, self.name = cluster.sim, cluster, route, name
        self.owner = None
        self.admitted = self.stopping = self.contending = False
        self.cut_off_until = 0
        # The run that the worker's connections lead to, or None while it has none.
        self.link = None
        self.pairing = self.sim.rules.pairing(self, LEASE_SECONDS, KEPT_PULSES)
        self.sim.clock.spawn(self, self._beat())
        self.sim.clock.spawn(self, self._stay_admitted())

    @property
    def is_member(self):
        return self.pairing.may_serve and not self.stopping

    async def redis(self, link, call):
        """Run a script over a connection. If that breaks, the script may or may not have run."""
        redis = self.cluster.redis
        await sleep(self.sim.random.random() / 100)
        if redis.up and link == redis.run and not self.sim.drops():
            result = call()
            await sleep(self.sim.random.random() / 100)
            if not self.sim.drops():
                return result
        if self.link == link:
            self.link = None
        raise Setback("no connection")

    async def bucket(self, call):
        route = self.route
        await sleep(self.sim.random.random() * route.slowness / 20)
        if route.up and self.sim.clock.now > self.cut_off_until and not self.sim.drops():
            result = call()
            await sleep(self.sim.random.random() * route.slowness / 20)
            if not self.sim.drops():
                return result
        raise Setback("no bucket")

    async def write(self, call):
        def judged():
            self.sim.before_write(self)
            return call()

        return await self.bucket(judged)

    async def _stay_admitted(self):
        joining = self.sim.rules.joining(self.pairing)
        try:
            while not self.admitted:
                try:
                    self.admitted = await joining.step()
                except (WrongBucket, Superseded):
                    raise
                except Setback:
                    pass
                await sleep(0 if self.admitted else joining.pause_seconds)
            await self.pairing.keep()
        except (InUse, WrongBucket, Superseded) as refusal:
            self.sim.refused(self, refusal)

    async def _beat(self):
        sim, cluster, watch = self.sim, self.cluster, None
        while self.owner or not self.stopping:
            if self.link is None:
                await sleep(sim.random.random() / 5)
                self.link, watch = (cluster.redis.run if cluster.redis.up else None), Watch(LEASE_SECONDS)
                continue
            link, owner = self.link, self.owner
            held = owner and not owner.deposed and not owner.tenure.released
            lease = held and (owner.holder, owner.tenure.epoch, owner.tenure.claimed)
            try:
                live, renewal, lease = await self.redis(
                    link, lambda lease=lease: cluster.redis.beat(self.name, self.is_member, lease)
                )
                if held:
                    owner.tenure.renewed(link, renewal)
            except Setback:
                continue
            except Deposed:
                owner.deposed = True
            wanted = assign(live, 1)[0] == self.name
            if self.owner:
                self.owner.tenure.leaving = not wanted
            watch.look(0, lease, sim.clock.now)
            if (
                wanted
                and not self.contending
                and (lease.vacant or watch.stood_still(0, lease, sim.clock.now))
            ):
                self.contending = True
                sim.clock.spawn(self, self._contend(link, watch, lease))
            await sleep(LEASE_SECONDS / BEATS_PER_LEASE)
        if self.admitted:
            with suppress(Setback):
                await self.redis(self.link, lambda: cluster.redis.beat(self.name, False, None))
                await self.pairing.mark_stop()
        self.alive = False

    async def _contend(self, link, watch, lease):
        sim, cluster = self.sim, self.cluster
        holder = f"{self.name}/{sim.clock.now}"
        try:
            claimed = await self.bucket(lambda: self.route.bucket.highest_claim())
            watch.note_claim(0, lease, claimed)
            epoch = sim.rules.next_epoch(lease, claimed, watch.stood_still(0, lease, sim.clock.now))
            if epoch and await self.redis(link, lambda: cluster.redis.take(lease, holder, epoch)):
                self.owner = Owner(self, holder, epoch)
                sim.clock.spawn(self, self.owner.read_log())
                await self.owner.tenure.hold()
        except (Setback, Deposed):
            pass
        except Stopped as cause:
            raise Violation(f"a shard stopped though nothing was damaged: {cause}") from None
        if self.owner:
            self.owner.tenure.redis_changed()
        self.owner, self.contending = None, False

    async def check_store(self):
        await self.write(lambda: None)

    async def read_pulse(self, number):
        return await self.bucket(lambda: self.route.bucket.pulses.get(number))

    async def newest_pulse(self):
        return await self.bucket(lambda: self.route.bucket.newest_pulse())

    async def create_pulse(self, pulse):
        return await self.write(lambda: self.sim.create_pulse(self, pulse))

    def prune(self, below):
        async def delete():
            with suppress(Setback):
                for number in sorted(number for number in self.route.bucket.pulses if number < below):
                    await self.bucket(lambda number=number: pulses.pop(number, None))

        pulses = self.route.bucket.pulses
        self.sim.clock.spawn(self, delete())

    async def read_record(self):
        return await self.redis(self.link, self.cluster.redis.read_record)

    async def survey(self):
        return await self.redis(self.link, self.cluster.survey)

    async def propose(self, seen, afresh):
        return await self.redis(
            seen.run, lambda: self.cluster.redis.propose(seen.pulse, self.token(), afresh)
        )

    async def record(self, seen, pulse, lost_tail):
        return await self.redis(seen.run, lambda: self.cluster.redis.record(seen.pulse, pulse, lost_tail))

    def token(self):
        return f"token-{next(self.sim.serials)}"

    async def sleep(self, seconds):
        await sleep(seconds)
