"""A simulated owner: the real `Tenure`, with models for its I/O and for cells."""

from functools import partial
from itertools import count

from cellq_worker.protocol.tenure import Deposed, Opened, Restored, Setback, Stopped
from tests.simulation.clock import sleep
from tests.simulation.judge import Violation
from tests.simulation.stores import Catalog

ROUND_SECONDS = 4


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
        self.redis = worker.cluster.redis
        self.tenure = self.sim.rules.tenure(self, epoch)
        self.deposed = False
        self.catalog = None
        self.cells, self.rows, self.uploaded = {}, {}, {}
        self.catalog_epoch, self.daemon_died = 0, False
        self.serials = count()
        self.round_began = 0

    @property
    def current(self):
        return self.worker.owner is self

    @property
    def bucket(self):
        return self.worker.route.bucket

    async def read_log(self):
        redis, worker, tenure = self.redis, self.worker, self.tenure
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
                self.reply(
                    partial(self.worker.cluster.judge.acknowledged, message, cell.keys.index(message.key))
                )
        return cell

    async def _restore(self, name, cell):
        prefix, txid, _ = self.catalog.rows[name]
        while self.current and not cell.local:
            try:
                versions = await self.worker.bucket(lambda: self.bucket.replicas.get(prefix))
            except Setback:
                continue
            if versions and txid < len(versions):
                (cell.position, cell.keys), cell.local = versions[txid], True
                self.catch_up(name)
            elif self.bucket is self.sim.bucket and self.bucket.highest_claim() == self.tenure.epoch:
                raise Violation(f"the replica of {name} was deleted while the catalog named it")
            else:
                return

    def reply(self, deliver):
        async def publish(link):
            def fenced():
                if self.redis.holds_open(self.holder) or not self.sim.rules.replies_are_fenced:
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

    async def check_bucket(self):
        await self.worker.pairing.look()
        return self.worker.pairing.strays

    async def seal(self):
        await self.worker.pairing.seal(self.worker.pairing.newest)

    async def record_loss(self, watermark):
        since_ms = max(self.redis.logged_ms.get(watermark, 0), self.worker.pairing.newest.safe_ms)
        await self.worker.write(lambda: self.bucket.losses.append(since_ms))

    async def claim(self, epoch):
        return await self.worker.write(
            lambda: self.bucket.claims.setdefault(epoch, self.holder) == self.holder
        )

    async def has_higher_claim(self, epoch):
        return await self.worker.bucket(lambda: self.bucket.highest_claim()) > epoch

    async def restore_catalog(self):
        epoch = await self.worker.bucket(lambda: max(self.bucket.catalogs, default=None))
        self.catalog = await self.worker.bucket(
            lambda: self.bucket.catalogs.get(epoch) if epoch else Catalog()
        )
        if self.catalog is None:
            raise Setback("the catalog was replaced while it was being restored")
        carried = {name: list(commands) for name, commands in self.catalog.carried.items()}
        return Restored(self.catalog.watermark, self.catalog.highest, carried)

    def needs_epoch(self):
        return self.daemon_died and self.catalog_epoch == self.tenure.epoch

    async def open_log(self, cursor, floor):
        link = self.worker.link
        outcome, position = await self.worker.redis(link, lambda: self.redis.open(self.holder, cursor, floor))
        if outcome not in ("whole", "doubted"):
            raise (Stopped if outcome == "trimmed" else Setback)(outcome)
        return Opened(link, position, outcome == "whole")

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
                    await self.worker.write(lambda c=cell: self._upload(c)),
                    position,
                )
        return {name: position for name, (_, _, position) in self.rows.items()}

    def _upload(self, cell):
        versions = self.bucket.replicas.setdefault(cell.prefix, [])
        versions.append((cell.position, cell.keys))
        return len(versions) - 1

    async def write_catalog(self, round):
        old, bucket = self.catalog, self.bucket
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
        await self.worker.write(partial(self._upload_catalog, round.epoch, self.catalog))

    def _upload_catalog(self, epoch, catalog):
        """Litestream sends only what has changed since its last upload."""
        bucket, last = self.bucket, self.uploaded.get(epoch)
        if last and bucket is self.sim.bucket and bucket.catalogs.get(epoch, last) != last:
            raise Violation("a catalog has a gap, because part of it went to another bucket")
        bucket.catalogs[epoch] = self.uploaded[epoch] = catalog

    async def trim(self, run, watermark):
        return await self.worker.redis(run, lambda: self.redis.trim(self.holder, watermark))

    def confirmed(self, round):
        self.worker.cluster.round_completed(self)
        self.collect_garbage()

    def collect_garbage(self):
        async def sweep(garbage):
            if self.bucket.holds(self.redis.data.pulse):
                self.bucket.delete(garbage)

        self.sim.clock.spawn(self.sim, sweep(self.catalog.garbage), self.sim.random.random() / 2)

    def started_answering(self):
        """The simulated senders resend by the clock alone."""

    async def release(self):
        try:
            await self.worker.redis(
                self.worker.link, lambda: self.redis.release(self.holder, self.tenure.epoch)
            )
        except Setback:
            return

    async def back_off(self, setback):
        await self._pause(0.1)
