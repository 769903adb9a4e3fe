"""The protocol keeps the promise on every seed, and each variant with a rule removed breaks it on some."""

import pytest

from cellq_worker.protocol.lease import next_epoch
from cellq_worker.protocol.tenure import Tenure
from tests.simulation.judge import Violation
from tests.simulation.run import Rules, simulate


def keep_the_promise(seeds):
    judges = [simulate(seed, Rules()) for seed in seeds]
    acknowledged = sum(len(judge.indexes) for judge in judges)
    forgiven = sum(len(judge.forgiven) for judge in judges)
    print(f"{len(judges)} seeds: {acknowledged} acknowledged writes, {forgiven} exposed to a double loss")
    # Forgiving everything, or serving nothing, would pass too.
    assert acknowledged > 50 * len(judges)
    assert forgiven < acknowledged / 10


def test_the_promise_holds():
    keep_the_promise(range(200))


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_promise_holds_on_ten_thousand_seeds():
    keep_the_promise(range(10_000))


def test_a_seed_replays():
    assert simulate(7, Rules()).indexes == simulate(7, Rules()).indexes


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
        await self._check_claims()
        self.run, self._replay_to = await self._world.open_log(self.cursor, 0)


class CarriesNothing(Tenure):
    def _to_carry(self, watermark):
        return {}


class TrimsBeforeTheCatalog(Tenure):
    async def _write(self, watermark, rows):
        if self.run:
            await self._world.trim(self.run, watermark)
        return await super()._write(watermark, rows)


class CollectsBeforeCheckingClaims(Tenure):
    async def _write(self, watermark, rows):
        round = await super()._write(watermark, rows)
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


VARIANTS = {
    "never claims an epoch": Rules(tenure=NeverClaims),
    "ignores higher claims": Rules(tenure=IgnoresHigherClaims),
    "answers before confirming": Rules(tenure=AnswersBeforeConfirming),
    "opens the log without raising its last ID": Rules(tenure=LeavesPositionsLow),
    "carries no commands in the catalog": Rules(tenure=CarriesNothing),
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
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_without_a_rule_breaks_the_promise(variant):
    with pytest.raises(Violation):  # noqa: PT012
        for seed in range(2000):
            simulate(seed, VARIANTS[variant])
