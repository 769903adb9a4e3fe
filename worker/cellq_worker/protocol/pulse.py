"""One bucket, one log: how a worker knows that its Redis and its bucket belong together.

A copy of a bucket has the cluster's id, and so does a second cluster on the same bucket. What neither has is
the *pulse*: a numbered chain of small objects, each made with a create-only PUT, that names the live log.
Workers add one every few seconds and after every round, and then record it in Redis.

- A bucket that lacks the pulse that Redis has recorded is a copy or an older state, and is left alone.
- A bucket whose newest pulse names another log has been taken over. This log is kept as it is.
- A round trims only once Redis has recorded a pulse that is newer than the round's catalog. So any bucket
  that holds Redis's pulse also holds all that Redis has trimmed.

`joining` decides when a starting worker may begin a new log. Like a tenure, both await only their world.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol

from cellq_worker.protocol.tenure import Setback

_TICKS_A_PULSE = 3
# A worker on the wrong bucket gives up once Redis has shown so many pulses: the cluster goes on elsewhere.
_PULSES_ELSEWHERE = 4

_number = attrgetter("number")

# After `stopped` the bucket holds everything. `whole` begins a log to which nothing can be missing.
Mark = Literal["", "stopped", "whole"]


class WrongBucket(Setback):
    def __str__(self) -> str:
        return (
            "The bucket is not the one that this Redis's cluster writes to, but a copy, an older state or "
            "another cluster's: check CELLQ_BUCKET_URL or put the right bucket back, or else give this one "
            "an empty Redis to go on from it as it is."
        )


class Superseded(Setback):
    def __str__(self) -> str:
        return (
            "Another cluster has taken over the bucket, so this one takes no more writes: keep this Redis, "
            "and give it to `cellq replay` on the other cluster to recover the writes that only it holds."
        )


@dataclass(frozen=True)
class Pulse:
    number: int
    log: str
    # Random, so that two copies of a bucket never make the same pulse.
    token: str
    # The time between two pulses.
    seconds: float
    # The highest number that Redis was known to hold. A Redis with a lower one has gone back in time.
    recorded: int
    # The bucket holds every write that was logged before this time.
    safe_ms: int
    mark: Mark = ""


class Record(NamedTuple):
    """What one run of Redis holds of the pulse."""

    run: str
    pulse: Pulse | None
    # The id that starting workers have agreed on for a new log, and whether they did so in this run. One
    # from another run is never taken up, since a clone of Redis has it too.
    proposed: str
    proposed_here: bool
    # Whether the pulse was recorded in this run. No log opens before that.
    current: bool
    # Whether this run may lack the last writes of the one before, as after a failover.
    doubtful: bool


class Survey(NamedTuple):
    """What Redis holds of the workers and of all the shards."""

    has_workers: bool
    has_entries: bool
    # Whether every shard has had a round in this run, and whether every lease has been released.
    confirmed: bool
    released: bool
    # The time of the oldest entry, or with none the present.
    oldest_ms: int


class World(Protocol):
    """Any call that waits may raise `Setback`, with or without having taken effect."""

    async def check_store(self) -> None:
        """Refuse a store without create-only PUT. This writes to the bucket, if only for a moment."""

    async def read_pulse(self, number: int) -> Pulse | None: ...

    async def newest_pulse(self) -> Pulse | None: ...

    async def create_pulse(self, pulse: Pulse) -> bool:
        """False if the bucket holds another of that number."""

    def prune(self, below: int) -> None:
        """Start to delete the pulses below a number, strictly from the lowest up."""

    async def read_record(self) -> Record: ...

    async def survey(self) -> Survey: ...

    async def propose(self, seen: Record, afresh: bool) -> str:
        """The id for a new log, or nothing if Redis has changed. `afresh` first drops its empty shards."""

    async def record(self, seen: Record, pulse: Pulse, lost_tail: bool) -> bool:
        """Record the pulse unless Redis has changed. With `lost_tail`, no shard counts as confirmed."""

    def token(self) -> str: ...

    async def sleep(self, seconds: float) -> None: ...


class Pairing:
    """One worker's knowledge of the pulse. Its calls may overlap."""

    def __init__(self, world: World, seconds: float, kept: int = 32) -> None:
        """A pulse is made every so many `seconds`, and so many are `kept` below the recorded one."""
        self.world, self.seconds, self._kept = world, seconds, kept
        # What the last look found wrong, and how many looks have found the wrong bucket.
        self.trouble: WrongBucket | Superseded | None = None
        self.strays = 0
        # The newest pulses of this log that the bucket and Redis have shown.
        self._known: Pulse | None = None
        self._recorded: Pulse | None = None
        # The highest number that both Redis and the bucket have shown.
        self._sealed = 0
        # Why this worker's last try at a pulse failed, and the pulse that it was to follow.
        self._failure: tuple[str, Pulse | None] = "", None

    @property
    def failure(self) -> str:
        """Why the pulse stands still, or nothing. An idle cluster has no other sign of a failing bucket."""
        cause, last = self._failure
        return cause if last == self._latest() else ""

    @property
    def newest(self) -> Pulse:
        assert self._known, "the worker has not joined"
        return self._known

    @property
    def has_joined(self) -> bool:
        return self._known is not None

    @property
    def may_serve(self) -> bool:
        """A worker on the wrong bucket must not keep out one that starts on the right bucket."""
        return self.has_joined and self.trouble is None

    async def look(self) -> Pulse:
        """The newest pulse, if the bucket is this log's. A Redis that lacks it is given it."""
        try:
            newest = await self._look()
        except (WrongBucket, Superseded) as trouble:
            self.trouble = trouble
            self.strays += isinstance(trouble, WrongBucket)
            raise
        self.trouble = None
        return newest

    async def _look(self) -> Pulse:
        while True:
            recorded = self._recorded
            record = await self._hear()
            latest = self._latest()
            newest = await self.find_newest([latest, self._recorded, record and record.pulse])
            if newest and latest and newest.log in (latest.log, record and record.proposed):
                await self.adopt(newest, record, recorded.number if recorded else 0)
                return newest
            # A worker on this same Redis may have begun the new log since Redis was read.
            if record is None:
                raise Setback("the bucket names a new log, and Redis cannot say whose it is")
            if await self.world.read_record() == record and self._latest() == latest:
                raise Superseded

    async def _hear(self) -> Record | None:
        """Redis may be away: the pulse must go on then, or a new Redis would be taken for the only one."""
        try:
            record = await self.world.read_record()
        except Setback:
            return None
        self._recorded = _highest([self._recorded, record.pulse])
        return record

    def _latest(self) -> Pulse | None:
        return _highest([self._recorded, self._known])

    async def find_newest(self, expected: list[Pulse | None]) -> Pulse | None:
        """The bucket's newest pulse. Raises `WrongBucket` if an expected one is missing, and not pruned."""
        world, newest = self.world, _highest(expected)
        # Pulses go from the lowest up, so one that is there after its successor was not is the newest.
        if not newest or await world.read_pulse(newest.number + 1) or not await self._holds(newest):
            newest = await world.newest_pulse()
        for pulse in dict.fromkeys(each for each in expected if each and each != newest):
            if not newest or pulse.number >= newest.number:
                raise WrongBucket
            if not await self._holds(pulse) and not await self._was_pruned(pulse):
                raise WrongBucket
            if not await self._holds(newest):
                raise Setback("the bucket changed while it was being read")
        return newest

    async def _was_pruned(self, pulse: Pulse) -> bool:
        newest = await self.world.newest_pulse()
        return newest is not None and pulse.number < newest.recorded - self._kept

    async def _holds(self, pulse: Pulse) -> bool:
        return await self.world.read_pulse(pulse.number) == pulse

    async def adopt(self, newest: Pulse, record: Record | None, once_recorded: int = 0) -> None:
        """Take the bucket's newest pulse for this log's, and have Redis record it."""
        self._known = _highest([self._known, newest])
        if record is None:
            return
        held = record.pulse.number if record.pulse else 0
        lost_tail = record.doubtful or held < max(newest.recorded, once_recorded)
        if (record.pulse == newest and record.current) or await self.world.record(record, newest, lost_tail):
            self._recorded = _highest([self._recorded, newest])
            self._sealed = max(self._sealed, newest.number)

    async def follow(self, last: Pulse | None, log: str, mark: Mark, survey: Survey | None) -> Pulse | None:
        """Create the pulse after `last`. Returns None if another worker was first."""
        # An empty log says nothing of the bucket while a shard may have lost its entries.
        safe_ms = survey.oldest_ms if survey and (survey.confirmed or mark == "whole") else 0
        number, recorded = 1, self._sealed
        if last:
            number, recorded = last.number + 1, max(last.recorded, recorded)
            safe_ms = max(last.safe_ms, safe_ms)
        pulse = Pulse(number, log, self.world.token(), self.seconds, recorded, safe_ms, mark)
        if not await self.world.create_pulse(pulse):
            return None
        # The number may have been free only in another bucket, or because its pulse was pruned long ago.
        if last and not (await self._holds(last) and await self._holds(pulse)):
            return None
        if number % self._kept == 0:
            self.world.prune(recorded - self._kept)
        return pulse

    async def _beat(self, last: Pulse) -> None:
        survey = None
        with suppress(Setback):
            survey = await self.world.survey()
        await self._add(last, "", survey)

    async def _add(self, last: Pulse, mark: Mark, survey: Survey | None) -> bool:
        if pulse := await self.follow(last, last.log, mark, survey):
            self._known = _highest([self._known, pulse])
            if (record := await self._hear()) and record.pulse == last:
                await self.adopt(pulse, record)
        return pulse is not None

    async def seal(self, last: Pulse) -> None:
        """Return once Redis has recorded a pulse after `last`, which a look has found to be the newest."""
        if self._sealed <= last.number:
            await self._beat(last)
        # Another worker may have been first to make the pulse, and then first to record it.
        for _ in range(3):
            if self._sealed <= last.number:
                await self.look()
        if self._sealed <= last.number:
            raise Setback("Redis has not recorded the pulse")

    async def keep(self) -> None:
        """Keep the pulse going. Raises `Superseded` or `WrongBucket` when this worker must stop for good."""
        latest, quiet_ticks = None, 0
        elsewhere: set[Pulse | None] = set()
        while True:
            await self.world.sleep(self.seconds / _TICKS_A_PULSE)
            record = await self._hear()
            quiet_ticks = quiet_ticks + 1 if self._latest() == latest else 1
            latest = self._latest()
            try:
                if quiet_ticks >= _TICKS_A_PULSE:
                    await self._beat(await self.look())
                elif self.trouble or (record and not record.current):
                    await self.look()
                elsewhere.clear()
            except Superseded:
                raise
            except WrongBucket:
                elsewhere.add(record and record.pulse)
                if len(elsewhere - {None}) >= _PULSES_ELSEWHERE:
                    raise
            except Setback as setback:
                self._failure = f"no pulse can be made: {setback}", latest

    async def mark_stop(self) -> None:
        """If no worker is left and the bucket holds everything, say so there."""
        while True:
            # In this order: a worker that starts after the survey makes the next pulse itself.
            last, survey = await self.look(), await self.world.survey()
            quiet = survey.confirmed and survey.released and not (survey.has_workers or survey.has_entries)
            if not quiet or last.mark == "stopped" or await self._add(last, "stopped", survey):
                return


def _highest(pulses: Iterable[Pulse | None]) -> Pulse | None:
    return max(filter(None, pulses), key=_number, default=None)
