"""When a starting worker may write to the bucket. Until then it only reads.

Beside running workers, it waits until its own bucket gains one of their pulses, as no copy does.

With none running it begins a new log, so that no two Redis servers ever share one, not even a server and its
clone. It does that at once if the bucket is new, was left in order, or is just as Redis knows it. Otherwise
the bucket's workers may be alive on another Redis, so it watches the pulse, and refuses if that moves.
"""

from contextlib import suppress

from cellq_worker.protocol.pulse import Pairing, Pulse, Record, Superseded, Survey, WrongBucket
from cellq_worker.protocol.tenure import Setback

_LOOKS_A_PULSE = 12
# A pulse that has stood still for so many of its own intervals has no workers behind it.
_STILL_PULSES = 3


class InUse(Exception):
    def __str__(self) -> str:
        return (
            "A running cluster on another Redis is using this bucket: set CELLQ_REDIS_URL to that Redis to "
            "join it, or stop it first, or give this cluster a bucket of its own."
        )


class Joining:
    def __init__(self, pairing: Pairing) -> None:
        # Why the last step did not join.
        self.waiting = ""
        self.pause_seconds = pairing.seconds / _LOOKS_A_PULSE
        self._pairing, self._world = pairing, pairing.world
        # The number of the newest pulse at the first look.
        self._first: int | None = None
        self._newest: Pulse | None = None
        # Time is counted in looks, so that a pause or an outage of this worker's own proves nothing.
        self._still_looks = 0
        self._looks_since_moved: int | None = None

    async def step(self) -> bool:
        """Look once. Returns whether the worker has joined; if not, pause and step again.

        Raises `InUse`, `WrongBucket` or `Superseded` to refuse. Any other `Setback` is passing.
        """
        record, survey = await self._world.read_record(), await self._world.survey()
        newest = await self._look(record)
        if self._first is None:
            self._first = _number(newest)
        if newest is None:
            return await self._begin(None, record, survey)
        ours = _is_ours(newest, record)
        has_advanced = _number(record.pulse) > self._first and record.pulse and record.pulse.log == newest.log
        # A copy may have the new log's first pulse too, so beside running workers that shows nothing.
        starts_together = record.proposed_here and record.proposed == newest.log and not survey.has_workers
        if has_advanced or starts_together:
            await self._world.check_store()
            return await self._join(newest, record)
        if await self._world.read_record() != record:
            return False
        if survey.has_workers:
            if record.pulse and not ours:
                raise WrongBucket
            self._looks_since_moved = None
            self.waiting = "the running workers have made no pulse yet to show that this is their bucket"
            return False
        if survey.has_entries and not ours:
            raise Superseded
        if newest.mark == "stopped" or newest == record.pulse or self._has_stood_still(newest):
            return await self._begin(newest, record, survey)
        self.waiting = "the bucket was not left in order, so its pulse is watched for another cluster"
        return False

    async def _look(self, record: Record) -> Pulse | None:
        before = self._newest
        self._newest = newest = await self._pairing.find_newest([record.pulse, before])
        self._still_looks = self._still_looks + 1 if newest == before else 0
        if self._looks_since_moved is not None:
            self._looks_since_moved += 1
        elif before and newest != before:
            self._looks_since_moved = 0
        return newest

    def _has_stood_still(self, newest: Pulse) -> bool:
        # Workers that have lost this Redis for a moment get the time of one pulse to come back to it.
        if self._still_looks == 0 and (self._looks_since_moved or 0) >= _LOOKS_A_PULSE:
            raise InUse
        return self._still_looks * self.pause_seconds >= _STILL_PULSES * newest.seconds

    async def _begin(self, last: Pulse | None, record: Record, survey: Survey) -> bool:
        await self._world.check_store()
        afresh = last is not None and not _is_ours(last, record)
        if not (log := await self._world.propose(record, afresh)):
            return False
        # Nothing is acknowledged before a round, whose pulse has no mark.
        whole = last is None or last.mark != ""
        # What another log left in this Redis says nothing of the bucket.
        survey = survey._replace(confirmed=False)
        if (pulse := await self._pairing.follow(last, log, "whole" if whole else "", survey)) is None:
            return False
        return await self._join(pulse, record)

    async def _join(self, pulse: Pulse, record: Record) -> bool:
        # If this fails, the next look records it.
        with suppress(Setback):
            await self._pairing.adopt(pulse, record)
        return True


def _is_ours(pulse: Pulse, record: Record) -> bool:
    return pulse.log in (record.pulse and record.pulse.log, record.proposed)


def _number(pulse: Pulse | None) -> int:
    return pulse.number if pulse else 0
