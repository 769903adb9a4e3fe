"""One worker's hold on one shard, from the claim of an epoch to the release of the lease.

The log is the write-ahead log, and local files are only a cache. An acknowledged write is therefore safe
while it is in Redis *and* on its worker, or else in the bucket. The owner keeps that true:

- It answers only while the log is open in the run of Redis that it last confirmed in. When Redis comes back
  changed, the worker may hold the only copy of acknowledged writes, so they go to the bucket first.
- A confirm round writes a catalog that accounts for every command up to its watermark: each is in its cell's
  replica, or is carried in the catalog itself. Only then is the log trimmed.
- Nothing is trimmed, deleted or called backed up without a check, made after the catalog was written, that
  the bucket holds no higher claim. A successor claims before it reads, so it has either seen that catalog
  or stopped this round.
- Nothing is written before the bucket has shown that it is this log's, and nothing is trimmed before it has
  shown that again (see `pulse`). So a watermark is never held against the entries of another log.
- A new owner whose log may have lost entries since the last round records that before it answers.

`Tenure` awaits nothing but its `World`, so a simulation can stop it at every step.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, Protocol

from cellq_worker.protocol.ledger import Command, Ledger


class Setback(Exception):
    """Redis, the bucket or the disk failed. The step is tried again."""


@contextmanager
def setbacks(*kinds: type[Exception]) -> Iterator[None]:
    """For a world: raises errors of these kinds as a `Setback`."""
    try:
        yield
    except kinds as error:
        raise Setback(str(error)) from error


class Deposed(Exception):
    """Another worker has the shard. This one stands down, and leaves the lease alone."""


class Stopped(Exception):
    """Going on would lose writes. The shard waits for an operator."""


class Renewal(IntEnum):
    """What renewing the lease found."""

    LOST = 0
    # The lease is held, perhaps because it was just written back, but the log is not open in this run.
    CLOSED = 1
    OPEN = 2


class Restored(NamedTuple):
    watermark: int
    highest: int
    # By cell, the position and size of each command that the catalog carries.
    carried: Mapping[str, Iterable[tuple[int, int]]]


class Opened(NamedTuple):
    run: str
    # The position of the log's last entry.
    last: int
    # Whether Redis has kept every entry since the shard's last round.
    whole: bool


class Round(NamedTuple):
    """One catalog transaction, beside the rows of the replicas that were made since the last."""

    epoch: int
    watermark: int
    # No replica that this catalog names holds a later position.
    highest: int
    # Commands at or below the watermark that are in no replica and in no earlier transaction.
    carried: Mapping[str, list[Command]]


class World(Protocol):
    """What a tenure acts on. Any call that waits may raise `Setback`, with or without having taken effect."""

    async def check_bucket(self) -> int:
        """Raise `Setback` unless the bucket is this log's. Returns how often the worker has found it not."""

    async def seal(self) -> None:
        """Make Redis refuse, from now on, any copy of the bucket that is older than the last check."""

    async def record_loss(self, watermark: int) -> None:
        """Note in the bucket that acknowledged writes above the watermark may be missing."""

    async def claim(self, epoch: int) -> bool:
        """Create the epoch's claim in the bucket. False if another holder has."""

    async def has_higher_claim(self, epoch: int) -> bool: ...

    async def restore_catalog(self) -> Restored:
        """Restore the highest epoch that holds a catalog."""

    def resume(self) -> None:
        """The ledger is loaded. Start on the commands in it that were never answered."""

    def needs_epoch(self) -> bool:
        """Whether the catalog needs a new prefix: a prefix has one writer, ever."""

    async def open_log(self, cursor: int, floor: int) -> Opened:
        """Let senders enqueue, at positions above `floor`.

        Raises `Stopped` if the log has been trimmed past `cursor`.
        """

    def apply(self, name: str, command: Command) -> None:
        """Apply the command to its cell, now or as soon as the cell can take it."""

    async def read_up_to(self, position: int) -> None:
        """Wait until the cursor has reached `position`, or Redis has changed."""

    async def wait_for_round(self) -> None:
        """Wait until a round is due, Redis has changed, or the shard should be handed over."""

    def note_outlines(self) -> None:
        """Take the changed cells' outlines for the next catalog, which carries all that they rest on."""

    async def sync_cells(self) -> None:
        """Wait a while for replicas that would save carrying much. Others are made apart from the rounds."""

    async def write_catalog(self, round: Round) -> None:
        """Commit the round, with the rows and outlines so far, and wait until the bucket holds them."""

    async def trim(self, run: str, watermark: int) -> bool:
        """Trim the log, if the lease is held and the log is still open in `run`."""

    def confirmed(self, round: Round) -> None:
        """The bucket alone now holds the round: backups may be acknowledged and garbage removed."""

    def started_answering(self) -> None: ...

    async def release(self) -> None: ...

    async def back_off(self, setback: Setback) -> None: ...


class Tenure:
    def __init__(self, world: World, epoch: int) -> None:
        self.epoch = epoch
        # Whether the bucket holds this tenure's claim. Only then may it write its lease back.
        self.claimed = False
        # The last position read.
        self.cursor = 0
        # The run of Redis in which this tenure opened the log, or None. Only then may the log be read.
        self.run: str | None = None
        self.answering = False
        self.leaving = False
        self.released = False
        self.ledger = Ledger()
        self._world = world
        self._loaded = False
        self._claiming = epoch
        self._written_epoch = 0
        self._watermark = 0
        self._highest = 0
        self._replay_to = 0
        self._strays: int | None = None
        self._log_is_whole = False
        # Whether every acknowledged write is in the bucket, held here, or recorded as perhaps lost.
        self._accounted = False
        self._confirmed_run: str | None = None

    def admit(self, name: str, command: Command) -> None:
        """Take the log's next entry. The caller has checked `may_read`."""
        self.cursor = command[0]
        self.ledger.hold(name, command)
        self._world.apply(name, command)

    def may_read(self, run: str) -> bool:
        return run == self.run

    def renewed(self, run: str, renewal: Renewal) -> None:
        """Take the outcome of a lease renewal, made over a connection to `run`."""
        if renewal is Renewal.LOST:
            self.redis_changed()
            raise Deposed("another worker holds the lease")
        if renewal is Renewal.CLOSED or run != self.run:
            self.redis_changed()

    def redis_changed(self) -> None:
        self.run = self._confirmed_run = None
        self.answering = False

    async def hold(self) -> None:
        """Serve the shard until it has been handed over. Raises `Deposed` or `Stopped`."""
        while not self.released:
            try:
                await self._step()
            except Setback as setback:
                await self._world.back_off(setback)

    async def _step(self) -> None:
        if not self._loaded:
            await self._take_over()
        elif self.run is None:
            await self._open()
        elif self._confirmed_run is None:
            await self._replay()
            await self._confirm()
            self._answer()
        elif self.leaving:
            await self._hand_over()
        else:
            await self._world.wait_for_round()
            if self.run is not None and not self.leaving:
                await self._confirm()

    async def _take_over(self) -> None:
        await self._check_bucket()
        await self._claim(self.epoch)
        self._watermark, self._highest, carried = await self._world.restore_catalog()
        self.ledger.load(carried)
        self.cursor = self._watermark
        self._loaded = True
        self._world.resume()

    async def _claim(self, epoch: int) -> None:
        self._claiming = epoch
        if not await self._world.claim(epoch):
            raise Deposed(f"another worker claimed epoch {epoch}")
        self.epoch, self.claimed = epoch, True

    async def _check_bucket(self) -> None:
        before, self._strays = self._strays, await self._world.check_bucket()
        # Litestream may have sent some of its files to the other bucket.
        if before not in (None, self._strays):
            raise Deposed("the right bucket is back, and the shard starts again from it and the log")

    async def _check_claims(self) -> None:
        # A claim whose answer was lost may be in the bucket, and must not be taken for a successor's.
        if self._claiming > self.epoch:
            await self._claim(self._claiming)
        if await self._world.has_higher_claim(self.epoch):
            raise Deposed("the bucket holds a higher claim")

    async def _open(self) -> None:
        # Another cluster names its log before it claims, so this also tells whose catalog was restored.
        await self._check_bucket()
        if not self._written_epoch:
            await self._adopt_catalog()
        await self._check_claims()
        opened = await self._world.open_log(self.cursor, max(self.cursor, self._highest))
        self.run, self._replay_to, self._log_is_whole = opened

    async def _adopt_catalog(self) -> None:
        # The previous owner may still be writing its catalog, from a log that Redis no longer has. Once this
        # log takes commands, no successor may restore that one, whose watermark could skip them.
        await self._write(self.cursor)

    async def _replay(self) -> None:
        # The first epoch has no owner before it who could have acknowledged anything.
        if not (self._accounted or self._log_is_whole or self.epoch == 1):
            await self._world.record_loss(self._watermark)
            self._log_is_whole = True
        await self._world.read_up_to(self._replay_to)
        self._accounted |= self.run is not None

    def _answer(self) -> None:
        if self._confirmed_run is not None:
            self.answering = True
            self._world.started_answering()

    async def _hand_over(self) -> None:
        # This round keeps the quiet one short, and fails first if the bucket is away.
        await self._confirm()
        self.answering = False
        try:
            await self._confirm()
        except Setback:
            self._answer()
            raise
        # From here the lease is never written back, even if the release is lost.
        self.released = True
        await self._world.release()

    async def _confirm(self) -> None:
        await self._check_bucket()
        run, watermark = self.run, self.cursor
        if run is None:
            raise Setback("Redis has changed")
        self.ledger.mark()
        round = await self._write_round(watermark)
        await self._check_claims()
        await self._check_bucket()
        await self._world.seal()
        if not await self._world.trim(run, watermark) or run != self.run:
            self.redis_changed()
            raise Setback("Redis has changed")
        self._confirmed_run = run
        self.ledger.confirm(watermark)
        self._world.confirmed(round)

    async def _write_round(self, watermark: int) -> Round:
        # Before any wait: an outline above the watermark would rest on commands that only the log has.
        self._world.note_outlines()
        await self._world.sync_cells()
        return await self._write(watermark)

    async def _write(self, watermark: int) -> Round:
        if self._world.needs_epoch():
            await self._claim(self.epoch + 1)
        # Replicas may have gone to another bucket since the last look. No catalog in this one may name them.
        await self._check_bucket()
        self._highest = max(self._highest, self.cursor)
        round = Round(self.epoch, watermark, self._highest, self.ledger.to_carry(watermark))
        await self._world.write_catalog(round)
        self.ledger.carry(watermark)
        self._watermark, self._written_epoch = watermark, round.epoch
        return round
