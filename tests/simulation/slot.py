"""A simulated slot: the real `SlotState`, with models for a cell's file, its outline and its replica."""

from functools import partial
from typing import NamedTuple

from cellq_worker.protocol.slot import File, Step, Work
from cellq_worker.protocol.tenure import Setback
from tests.simulation.clock import sleep
from tests.simulation.judge import Violation
from tests.simulation.stores import Row


class Cell(NamedTuple):
    """The keys that a file has applied, in order, which are also its receipts. An outline has the same."""

    position: int = 0
    keys: tuple = ()


class Slot:
    def __init__(self, owner, name, row, outline):
        self.owner, self.sim, self.name, self.row = owner, owner.sim, name, row
        self.outline = outline or (None if row else Cell())
        answered = outline.position if outline else 0
        self.state = self.sim.rules.slot(row.position if row else 0, answered, self.outline is not None)
        # The file as it is committed, and as its connection has it.
        self.on_disk = self.file = None
        self.prefix = None
        self.working = self.syncing = False
        self.waiters = []

    def write(self, command):
        step = self.state.on_command(command[0])
        if step is Step.USE_FILE:
            self._use_file(command)
        elif step is Step.USE_OUTLINE:
            self._use_outline(command)
        if self.state.answered < command[0]:
            self.wake()

    def when_ready(self, then):
        if self.state.work is Work.LEVEL and self.state.file_is_level:
            then(self.file.keys)
        elif self.state.work is not Work.PARKED:
            self.waiters.append((self.owner.ledger.last(self.name), then))
        self.wake()

    def wake(self):
        if not self.working:
            self.working = True
            self.state.woken()
            self.sim.clock.spawn(self.owner.worker, self._work())

    def read_outline(self):
        if self.state.outlined != self.state.answered and self.state.file_is_level:
            self.outline = self.file
            self.state.outline_read()
        return self.outline

    def shelve(self):
        if self.state.is_open:
            self._commit()
            self.state.closed()

    def reopen(self):
        """A commit has failed, so the file loses its last commands and the outline is not read."""
        if self.state.is_open and self.sim.storm:
            self.state.closed()
            self._fail()
            self.wake()

    def evict(self):
        if not (self.working or self.state.borrowers):
            self.shelve()
            self.state.discarded()
            self.on_disk = self.prefix = None

    async def replicate(self):
        if self.state.borrowers:
            return
        random, pairing = self.sim.random, self.owner.worker.pairing
        self.state.lend()
        try:
            # A recent look stands for a new one.
            if pairing.trouble or random.random() < 0.5:
                await pairing.look()
            self.when_ready(lambda keys: None)
            await sleep(random.random() / 10)
            # The pool may close the file before the sync has it. Opened again, it may lag.
            if random.random() < 0.2:
                self.shelve()
                await sleep(random.random() / 4)
            if self.state.file is File.CLOSED:
                self._connect()
            if self.state.is_open:
                self._commit()
            if self.on_disk and (position := self.state.committed) > self.state.covered:
                if self.prefix is None or self.owner.daemon_died or random.random() < 0.5:
                    self.prefix = f"{self.name}.{self.owner.holder}.{next(self.owner.serials)}"
                self.syncing, outline = True, self.on_disk
                await sleep(random.random() * self.sim.sync_seconds)
                self.row = Row(self.prefix, await self.owner.worker.write(self._upload), position)
                self.owner.add_row(self, self.row, outline)
        except Setback:
            pass
        self.syncing = False
        self.state.take_back()

    def _upload(self):
        txid = self.owner.txids[self.prefix] = self.owner.txids.get(self.prefix, -1) + 1
        self.owner.bucket.replicas.setdefault(self.prefix, {})[txid] = self.on_disk
        return txid

    def _commit(self):
        self.on_disk = self.file
        self.state.commit()
        self.read_outline()

    def _applied(self, cell, position, write):
        is_repeat = write.key in cell.keys and self.sim.rules.receipts
        return Cell(position, cell.keys if is_repeat else (*cell.keys, write.key))

    def _answer(self, write, cell):
        judge = self.owner.worker.cluster.judge
        self.owner.reply(partial(judge.acknowledged, write, cell.keys.index(write.key)))

    def _use_outline(self, command):
        position, write = command
        if write.key in self.outline.keys or self.sim.random.random() < 0.1:
            self.state.outline_refused(position)
            return
        self.outline = self._applied(self.outline, *command)
        self.state.outline_took(position)
        self._answer(write, self.outline)

    def _use_file(self, command):
        if self.sim.parked == self.name or self.sim.drops():
            self.state.closed()
            self._fail()
            return
        self.file = self._applied(self.file, *command)
        if self.state.file_took(command[0]):
            self._answer(command[1], self.file)
        if self.syncing:
            self._commit()

    def _fail(self):
        self.state.failed()
        if self.state.work is Work.PARKED:
            self.waiters.clear()

    async def _work(self):
        state, ledger = self.state, self.owner.ledger
        while self.owner.current:
            while self.waiters and state.is_open and self.waiters[0][0] <= state.stored:
                self.waiters.pop(0)[1](self.file.keys)
            step = state.next_step(ledger.last(self.name), bool(self.waiters))
            if step is Step.NOTHING:
                state.caught_up()
                break
            if step is Step.OPEN:
                await self._open()
            elif step is Step.USE_OUTLINE:
                self._use_outline(self.owner.next_command(self.name, state.answered))
            else:
                self._use_file(self.owner.next_command(self.name, state.stored))
            if state.failures or self.sim.random.random() < 0.1:
                await sleep(self.sim.random.random() / (50 if state.is_open else 5))
        self.working = False

    async def _open(self):
        if self.state.file is File.AWAY:
            if (restored := await self._restore() if self.row else Cell()) is None:
                return self._fail()
            self.on_disk = restored
            self.state.fetched(self.state.covered)
        return self._connect()

    def _connect(self):
        self.file = self.on_disk
        self.state.opened(self.file.position, shared=self.state.borrowers > 0)

    async def _restore(self):
        try:
            return await self.owner.worker.bucket(partial(self._download, self.row))
        except Setback:
            return None

    def _download(self, row):
        bucket = self.owner.bucket
        # An owner that has been on another bucket is about to stand down, and its last rows go with it.
        named = bucket is self.sim.bucket and bucket.newest_catalog().rows.get(self.name) == row
        if (cell := bucket.replica(row)) is None and named:
            raise Violation(f"the bucket lacks the replica of {self.name} that its catalog names")
        return cell
