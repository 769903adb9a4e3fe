"""A simulated worker: the real `Tenure`, `Watch` and `assign`, with models for their I/O and for cells."""

from functools import partial
from itertools import count

from cellq_worker.protocol.lease import BEATS_PER_LEASE, Watch, assign
from cellq_worker.protocol.tenure import Deposed, Restored, Setback, Stopped
from tests.simulation.clock import Process, sleep
from tests.simulation.judge import Violation
from tests.simulation.stores import LEASE_SECONDS, Catalog

ROUND_SECONDS = 4


class Worker(Process):
    def __init__(self, sim, name):
        self.sim, self.name = sim, name
        self.owner = None
        self.stopping = self.contending = False
        # The run that the worker's connections lead to, or None while it has none.
        self.link = None
        sim.clock.spawn(self, self._beat())

    async def redis(self, link, call):
        """Run a script over a connection. If that breaks, the script may or may not have run."""
        redis = self.sim.redis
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
        bucket = self.sim.bucket
        await sleep(self.sim.random.random() * bucket.slowness / 20)
        if bucket.up and not self.sim.drops():
            result = call()
            await sleep(self.sim.random.random() * bucket.slowness / 20)
            if not self.sim.drops():
                return result
        raise Setback("no bucket")

    async def _beat(self):
        sim, watch = self.sim, None
        while not self.stopping or self.owner:
            if self.link is None:
                await sleep(sim.random.random() / 5)
                self.link, watch = (sim.redis.run if sim.redis.up else None), Watch(LEASE_SECONDS)
                continue
            link, owner = self.link, self.owner
            held = owner and not owner.deposed and not owner.tenure.released
            lease = held and (owner.holder, owner.tenure.epoch, owner.tenure.claimed)
            try:
                live, renewal, lease = await self.redis(
                    link, lambda lease=lease: sim.redis.beat(self.name, not self.stopping, lease)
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
        self.alive = False

    async def _contend(self, link, watch, lease):
        sim = self.sim
        holder = f"{self.name}/{sim.clock.now}"
        try:
            claimed = await self.bucket(sim.bucket.highest_claim)
            watch.note_claim(0, lease, claimed)
            epoch = sim.rules.next_epoch(lease, claimed, watch.stood_still(0, lease, sim.clock.now))
            if epoch and await self.redis(link, lambda: sim.redis.take(lease, holder, epoch)):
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


class Cell:
    """A cell's local file: the keys that it has applied, in order, which are also its receipts."""

    def __init__(self):
        self.position, self.keys = 0, ()
        self.local = self.restoring = False
        self.prefix = None


class Owner:
    """The `World` of a tenure."""

    def __init__(self, worker, holder, epoch):
        self.worker, self.sim, self.holder = worker, worker.sim, holder
        self.tenure = self.sim.rules.tenure(self, epoch)
        self.deposed = False
        self.catalog = None
        self.cells, self.rows = {}, {}
        self.catalog_epoch, self.daemon_died = 0, False
        self.serials = count()
        self.round_began = 0

    @property
    def current(self):
        return self.worker.owner is self

    async def read_log(self):
        redis, worker, tenure = self.sim.redis, self.worker, self.tenure
        while self.current:
            link, cursor = worker.link, tenure.cursor
            if link and tenure.may_read(link) and redis.data.last > cursor:
                try:
                    entries = await worker.redis(
                        link, lambda c=cursor: [e for e in redis.data.log if e[0] > c]
                    )
                except Setback:
                    continue
                for position, message in entries:
                    if tenure.may_read(link):
                        tenure.admit(message.cell, (position, message))
            await sleep(self.sim.random.random() / 8)

    def apply(self, name, command):
        self.catch_up(name)

    def catch_up(self, name):
        cell = self.cells.setdefault(name, Cell())
        if not cell.local and name in self.catalog.rows:
            if not cell.restoring:
                cell.restoring = True
                self.sim.clock.spawn(self.worker, self._restore(name, cell))
            return None
        cell.local = True
        if self.sim.parked == name:
            return None
        for position, message in self.tenure.held.get(name, ()):
            if position > cell.position:
                cell.position = position
                if message.key not in cell.keys or not self.sim.rules.receipts:
                    cell.keys += (message.key,)
                self.reply(partial(self.sim.judge.acknowledged, message, cell.keys.index(message.key)))
        return cell

    async def _restore(self, name, cell):
        prefix, txid, _ = self.catalog.rows[name]
        while self.current and not cell.local:
            try:
                versions = await self.worker.bucket(lambda: self.sim.bucket.replicas.get(prefix))
            except Setback:
                continue
            if versions:
                (cell.position, cell.keys), cell.local = versions[txid], True
                self.catch_up(name)
            elif self.sim.bucket.highest_claim() == self.tenure.epoch:
                raise Violation(f"the replica of {name} was deleted while the catalog named it")
            else:
                return

    def reply(self, deliver):
        async def publish(link):
            def fenced():
                if self.sim.redis.holds_open(self.holder) or not self.sim.rules.replies_are_fenced:
                    deliver()

            try:
                await self.worker.redis(link, fenced)
            except Setback:
                return

        if self.tenure.answering and self.worker.link and self.sim.random.random() > 0.05:
            self.sim.clock.spawn(self.worker, publish(self.worker.link))

    def read(self, name, position, deliver):
        if self.tenure.answering and self.tenure.cursor >= position and (cell := self.catch_up(name)):
            self.reply(lambda keys=cell.keys: deliver(keys))

    async def _pause(self, seconds):
        await sleep(seconds)
        if self.deposed:
            raise Deposed("another worker holds the lease")

    async def claim(self, epoch):
        claims = self.sim.bucket.claims
        return await self.worker.bucket(lambda: claims.setdefault(epoch, self.holder) == self.holder)

    async def has_higher_claim(self, epoch):
        return await self.worker.bucket(self.sim.bucket.highest_claim) > epoch

    async def restore_catalog(self):
        catalogs = self.sim.bucket.catalogs
        epoch = await self.worker.bucket(lambda: max(catalogs, default=None))
        self.catalog = await self.worker.bucket(lambda: catalogs.get(epoch) if epoch else Catalog())
        if self.catalog is None:
            raise Setback("the catalog was replaced while it was being restored")
        carried = {name: list(commands) for name, commands in self.catalog.carried.items()}
        return Restored(self.catalog.watermark, self.catalog.highest, carried)

    def needs_epoch(self):
        return self.daemon_died and self.catalog_epoch == self.tenure.epoch

    async def open_log(self, cursor, floor):
        link = self.worker.link
        outcome, position = await self.worker.redis(
            link, lambda: self.sim.redis.open(self.holder, cursor, floor)
        )
        if outcome != "open":
            raise (Stopped if outcome == "trimmed" else Setback)(outcome)
        return link, position

    async def read_up_to(self, position):
        while self.tenure.cursor < position and self.tenure.run:
            await self._pause(0.05)

    async def wait_for_round(self):
        due = self.sim.clock.now + self.sim.random.random() * ROUND_SECONDS
        while self.sim.clock.now < due and self.tenure.run and not self.tenure.leaving:
            await self._pause(0.2)

    async def sync_cells(self):
        self.round_began = self.sim.clock.now
        for name, cell in list(self.cells.items()):
            self.catch_up(name)
            _, _, position = self.rows.get(name) or self.catalog.rows.get(name) or (None, 0, 0)
            if cell.local and cell.position > position and self.sim.random.random() > 0.1:
                if cell.prefix is None or self.daemon_died or self.sim.random.random() < 0.5:
                    cell.prefix = f"{name}.{self.holder}.{next(self.serials)}"
                position = cell.position
                self.rows[name] = (
                    cell.prefix,
                    await self.worker.bucket(lambda c=cell: self._upload(c)),
                    position,
                )
        return {name: position for name, (_, _, position) in self.rows.items()}

    def _upload(self, cell):
        versions = self.sim.bucket.replicas.setdefault(cell.prefix, [])
        versions.append((cell.position, cell.keys))
        return len(versions) - 1

    async def write_catalog(self, round):
        old, bucket = self.catalog, self.sim.bucket
        rows = old.rows | self.rows
        garbage = {prefix for name, (prefix, _, _) in old.rows.items() if prefix != rows[name][0]}
        garbage |= {epoch for epoch in bucket.catalogs if epoch < round.epoch}
        carried = {}
        for name in sorted({*old.carried, *round.carried}):
            commands = dict([*old.carried.get(name, ()), *round.carried.get(name, ())])
            carried[name] = sorted(c for c in commands.items() if c[0] > rows.get(name, (0, 0, 0))[2])
        self.catalog = Catalog(round.watermark, round.highest, rows, carried, old.garbage | garbage)
        self.rows = {}
        if round.epoch != self.catalog_epoch:
            self.catalog_epoch, self.daemon_died = round.epoch, False
        if self.daemon_died:
            raise Setback("Litestream died")
        await self.worker.bucket(lambda catalog=self.catalog: bucket.catalogs.update({round.epoch: catalog}))

    async def trim(self, run, watermark):
        return await self.worker.redis(run, lambda: self.sim.redis.trim(self.holder, watermark))

    def confirmed(self, round):
        self.sim.round_completed(self)
        self.collect_garbage()

    def collect_garbage(self):
        async def sweep(garbage):
            self.sim.bucket.delete(garbage)

        self.sim.clock.spawn(self.sim, sweep(self.catalog.garbage), self.sim.random.random() / 2)

    def started_answering(self):
        """The simulated senders resend by the clock alone."""

    async def release(self):
        try:
            await self.worker.redis(
                self.worker.link, lambda: self.sim.redis.release(self.holder, self.tenure.epoch)
            )
        except Setback:
            return

    async def back_off(self, setback):
        await self._pause(0.1)
