"""A simulated owner: the real `Tenure` and its `Ledger`, with models for their I/O."""

from functools import partial
from itertools import count

from cellq_worker.protocol.tenure import Deposed, Opened, Restored, Setback, Stopped
from tests.simulation.clock import sleep
from tests.simulation.judge import Violation
from tests.simulation.slot import Slot
from tests.simulation.stores import Catalog

ROUND_SECONDS = 4


class Owner:
    """The `World` of a tenure."""

    def __init__(self, worker, holder, epoch):
        self.worker, self.sim, self.holder = worker, worker.sim, holder
        self.redis = worker.cluster.redis
        self.tenure = self.sim.rules.tenure(self, epoch)
        self.deposed = False
        self.catalog = None
        self.ledger = self.tenure.ledger
        self.slots, self.uploaded, self.txids = {}, {}, {}
        # What the next round writes.
        self.rows, self.outlines = {}, {}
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

    def slot(self, name):
        if name not in self.slots:
            self.slots[name] = Slot(self, name, self.catalog.rows.get(name), self.catalog.outlines.get(name))
        return self.slots[name]

    def apply(self, name, command):
        slot = self.slot(name)
        if command[0] <= slot.state.covered:
            self.ledger.cover(name, command[0])
        slot.write(command)

    def resume(self):
        for name in list(self.ledger.accounts):
            self.slot(name).wake()
        self.sim.clock.spawn(self.worker, self._replicate())

    def next_command(self, name, position):
        carried, held = self.ledger.next_after(name, position, 1, 1)
        if carried and carried[0] not in self.catalog.commands:
            raise Violation("the ledger takes a command for carried that the catalog lacks")
        if not (carried or held):
            raise Violation(f"{name} has been answered beyond its replica and its commands")
        return held[0] if held else (carried[0], self.catalog.commands[carried[0]])

    async def _replicate(self):
        """Cells get replicas at any time, in some runs hardly ever. Files close, go or fail as freely."""
        random = self.sim.random
        while self.current:
            await sleep(random.expovariate(self.sim.replicas_a_second))
            if self.tenure.answering and self.slots:
                slot = random.choice(list(self.slots.values()))
                random.choice((slot.shelve, slot.shelve, slot.evict, slot.evict, slot.reopen))()
                await random.choice(list(self.slots.values())).replicate()

    def add_row(self, slot, row, outline):
        if slot.state.note(outline.position):
            self.outlines[slot.name] = outline
        self.rows[slot.name] = row, slot.state.replicated(row.position, self.ledger.last(slot.name))
        self.ledger.cover(slot.name, row.position)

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
        if self.tenure.answering and self.tenure.cursor >= position:
            self.slot(name).when_ready(lambda keys: self.reply(partial(deliver, keys)))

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
        carried = {}
        for position, write in self.catalog.carried():
            carried.setdefault(write.cell, []).append((position, len(write)))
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

    def note_outlines(self):
        self.round_began = self.sim.clock.now
        for name, slot in self.slots.items():
            if (outline := slot.read_outline()) and slot.state.may_store_outline:
                slot.state.note(outline.position)
                self.outlines[name] = outline

    async def sync_cells(self):
        for slot in list(self.slots.values()) if self.tenure.answering else ():
            if self.sim.random.random() < self.sim.replicas_a_second / 4:
                await slot.replicate()

    async def write_catalog(self, round):
        old, bucket = self.catalog, self.bucket
        rows = old.rows | {name: row for name, (row, _) in self.rows.items()}
        garbage = {row.prefix for name, row in old.rows.items() if row.prefix != rows[name].prefix}
        garbage |= {epoch for epoch in bucket.catalogs if epoch < round.epoch}
        commands = old.commands if round.epoch == self.catalog_epoch else dict(old.carried())
        commands = commands | dict(command for held in round.carried.values() for command in held)
        outlines = {
            name: outline
            for name, outline in (old.outlines | self.outlines).items()
            if name not in self.rows or outline.position >= self.rows[name][1]
        }
        self.catalog = Catalog(
            round.watermark, round.highest, rows, commands, outlines, old.garbage | garbage
        )
        self.rows, self.outlines = {}, {}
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
