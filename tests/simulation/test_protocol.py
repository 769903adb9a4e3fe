"""The protocol keeps the promise on every seed, and each variant with a rule removed breaks it on some."""

import pytest

from cellq_worker.protocol.joining import Joining
from cellq_worker.protocol.lease import next_epoch
from cellq_worker.protocol.pulse import Pairing, Superseded
from cellq_worker.protocol.slot import SlotState
from cellq_worker.protocol.tenure import Tenure
from tests.simulation.judge import Violation
from tests.simulation.run import Rules, simulate


def keep_the_promise(seeds):
    acknowledged = forgiven = takeovers = 0
    for seed in seeds:
        run = simulate(seed, Rules())
        acknowledged += sum(len(cluster.judge.indexes) for cluster in run.clusters)
        forgiven += sum(len(cluster.judge.forgiven) for cluster in run.clusters)
        takeovers += bool(run.takeovers)
    print(f"{len(seeds)} seeds: {acknowledged} acknowledged writes, {forgiven} exposed to a double loss")
    print(
        f"In {takeovers}, a second cluster or a copy of the bucket took over from workers that stood still."
    )
    # Forgiving everything, or serving nothing, would pass too.
    assert acknowledged > 50 * len(seeds)
    assert forgiven < acknowledged / 10
    assert takeovers > len(seeds) / 20


def test_the_promise_holds():
    keep_the_promise(range(200))


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_promise_holds_on_ten_thousand_seeds():
    keep_the_promise(range(10_000))


def test_a_seed_replays():
    assert simulate(7, Rules()).cluster.judge.indexes == simulate(7, Rules()).cluster.judge.indexes


async def nothing(*_):
    pass


class NeverClaims(Tenure):
    async def _claim(self, epoch):
        self.epoch, self.claimed = epoch, True


class IgnoresHigherClaims(Tenure):
    async def _check_claims(self):
        pass


class AnswersBeforeConfirming(Tenure):
    async def _open(self):
        await super()._open()
        await self._world.read_up_to(self._replay_to)
        self.answering = self.run is not None


class LeavesPositionsLow(Tenure):
    async def _open(self):
        await self._check_bucket()
        await self._check_claims()
        self.run, self._replay_to, self._log_is_whole = await self._world.open_log(self.cursor, 0)


class CarriesNothing(Tenure):
    def __init__(self, world, epoch):
        super().__init__(world, epoch)
        self.ledger.to_carry = lambda watermark: {}


class NotesOutlinesLate(Tenure):
    async def _write_round(self, watermark):
        self._world.note_outlines()
        await self._world.sync_cells()
        began = self._world.round_began
        self._world.note_outlines()
        self._world.round_began = began
        return await self._write(watermark)


class CarriesBeforeTheCatalog(Tenure):
    async def _write(self, watermark):
        try:
            return await super()._write(watermark)
        finally:
            self.ledger.carry(watermark)


class KeepsAnEarlyOutline(SlotState):
    def replicated(self, position, last):
        return super().replicated(position, 0)


class UsesAStaleOutline(SlotState):
    def closed(self):
        super().closed()
        self.outlined = self.answered if self.outlined >= 0 else self.outlined


class ReadsALaggingFile(SlotState):
    @property
    def file_is_level(self):
        return self.is_open


class KeepsWhatWasNotCommitted(SlotState):
    def opened(self, position, shared):
        stored = self.stored
        super().opened(position, shared)
        self.stored = max(position, stored)

    def closed(self):
        self.commit()
        super().closed()


class TrimsBeforeTheCatalog(Tenure):
    async def _write(self, watermark):
        if self.run:
            await self._world.trim(self.run, watermark)
        return await super()._write(watermark)


class CollectsBeforeCheckingClaims(Tenure):
    async def _write(self, watermark):
        round = await super()._write(watermark)
        self._world.collect_garbage()
        return round


class ReleasesWithoutARound(Tenure):
    async def _hand_over(self):
        self.answering, self.released = False, True
        await self._world.release()


class AnswersDuringItsLastRound(Tenure):
    async def _hand_over(self):
        await self._confirm()
        self.answering, self.released = False, True
        await self._world.release()


class KeepsThePreviousCatalog(Tenure):
    async def _adopt_catalog(self):
        pass


class NeverSeals(Tenure):
    def __init__(self, world, epoch):
        world.seal = nothing
        super().__init__(world, epoch)


class NeverTellsALoss(Tenure):
    def __init__(self, world, epoch):
        world.record_loss = nothing
        super().__init__(world, epoch)


class CarriesOnAfterAnotherBucket(Tenure):
    async def _check_bucket(self):
        await self._world.check_bucket()


class NamesReplicasWithoutALook(Tenure):
    async def _write(self, watermark):
        self._check_bucket = nothing
        try:
            return await super()._write(watermark)
        finally:
            del self._check_bucket


class TakesAnyBucket(Pairing):
    async def find_newest(self, expected):
        return await self.world.newest_pulse()


class TakesAnyLog(Pairing):
    async def _look(self):
        try:
            return await super()._look()
        except Superseded:
            await self.adopt(newest := await self.world.newest_pulse(), await self.world.read_record())
            return newest


class OverlooksMissingPulses(Pairing):
    async def adopt(self, newest, record, once_recorded=0):
        self._known = max(self._known or newest, newest, key=lambda pulse: pulse.number)
        if record and await self.world.record(record, newest, record.doubtful):
            self._recorded, self._sealed = self._known, max(self._sealed, newest.number)


class StaysAMemberOnAnotherBucket(Pairing):
    may_serve = Pairing.has_joined


class DoesNotWatchThePulse(Joining):
    def _has_stood_still(self, newest):
        return True


class WantsNoNewPulse(Joining):
    async def step(self):
        self._first = 0
        return await super().step()


class KeepsTheLogsId(Joining):
    async def _begin(self, last, record, survey):
        if last and record.pulse and record.pulse.log == last.log:
            return await self._join(last, record)
        return await super()._begin(last, record, survey)


VARIANTS = {
    "never claims an epoch": Rules(tenure=NeverClaims),
    "ignores higher claims": Rules(tenure=IgnoresHigherClaims),
    "answers before confirming": Rules(tenure=AnswersBeforeConfirming),
    "opens the log without raising its last ID": Rules(tenure=LeavesPositionsLow),
    "carries no commands in the catalog": Rules(tenure=CarriesNothing),
    "lets go of commands that a failed round lacks": Rules(tenure=CarriesBeforeTheCatalog),
    "stores outlines above the watermark": Rules(tenure=NotesOutlinesLate),
    "keeps an outline that its replica may have passed": Rules(slot=KeepsAnEarlyOutline),
    "answers from a stale outline": Rules(slot=UsesAStaleOutline),
    "takes a lagging file for level": Rules(slot=ReadsALaggingFile),
    "counts what a closed file did not commit": Rules(slot=KeepsWhatWasNotCommitted),
    "trims before the catalog is written": Rules(tenure=TrimsBeforeTheCatalog),
    "collects garbage before checking claims": Rules(tenure=CollectsBeforeCheckingClaims),
    "releases without a round": Rules(tenure=ReleasesWithoutARound),
    "answers during its last round": Rules(tenure=AnswersDuringItsLastRound),
    "opens the log before adopting the catalog": Rules(tenure=KeepsThePreviousCatalog),
    "takes a missing lease at once": Rules(
        next_epoch=lambda lease, claim, still: next_epoch(lease, claim, still or not lease.holder)
    ),
    "takes any released lease at once": Rules(
        next_epoch=lambda lease, claim, still: next_epoch(lease, claim, still or lease.released)
    ),
    "enqueues before the log is open": Rules(enqueue_needs_open_log=False),
    "does not write its lease back": Rules(lease_is_written_back=False),
    "replies without the lease check": Rules(replies_are_fenced=False),
    "reads without the log's position": Rules(reads_carry_position=False),
    "keeps no receipts": Rules(receipts=False),
    "takes any bucket for its own": Rules(pairing=TakesAnyBucket),
    "goes on when the bucket names another log": Rules(pairing=TakesAnyLog),
    "trims without a new pulse": Rules(tenure=NeverSeals),
    "carries on after a time on another bucket": Rules(tenure=CarriesOnAfterAnotherBucket),
    "names replicas without a look at the bucket": Rules(tenure=NamesReplicasWithoutALook),
    "stays a member while on another bucket": Rules(pairing=StaysAMemberOnAnotherBucket),
    "begins a log without watching the pulse": Rules(joining=DoesNotWatchThePulse),
    "joins running workers without seeing a new pulse": Rules(joining=WantsNoNewPulse),
    "keeps the log's id when it starts alone": Rules(joining=KeepsTheLogsId),
    "begins again on a superseded log": Rules(a_superseded_log_is_kept=False),
    "never tells a loss": Rules(tenure=NeverTellsALoss),
    "takes a failover for a restart": Rules(a_failover_is_doubted=False),
    "overlooks that Redis lacks pulses": Rules(pairing=OverlooksMissingPulses),
    "opens the log before recording a pulse": Rules(log_opens_after_the_pulse=False),
}


def breaks(seed, rules):
    try:
        simulate(seed, rules)
    except Violation as violation:
        print(violation)
        return True
    return False


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_without_a_rule_breaks_the_promise(variant):
    seed = next((seed for seed in range(2000) if breaks(seed, VARIANTS[variant])), None)
    assert seed is not None
    simulate(seed, Rules())
