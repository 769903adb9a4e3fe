"""What a shard's owner hands to the jobs, on which queue, and when it does so again."""

from types import SimpleNamespace

import pytest
from rq import Queue

from cellq_core.positions import now_ms
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.connection import RedisFailure
from cellq_worker.jobs.chores import MODELS, UPKEEP
from cellq_worker.jobs.queue import Jobs, Msgpack
from cellq_worker.settings import WorkerSettings
from cellq_worker.shard import upkeep
from cellq_worker.storage.changes import Changes
from tests.support.programs import free_port

pytestmark = pytest.mark.anyio


class Shard:
    """As much of one as its upkeep needs, with a clock that the test moves."""

    def __init__(self, url, redis):
        self.now, self.number, self.changed, self.chores, self.garbage = 0, 0, {}, {}, {}
        self.redis = parse_address(url).blocking_client()
        settings = WorkerSettings(bucket_url="file:///unused")
        self.services = SimpleNamespace(
            settings=settings, shards=1, connection=redis, jobs=Jobs(parse_address(url))
        )
        self.catalog = SimpleNamespace(
            due_chores=lambda chore, _: self.chores.get(chore, []),
            garbage=lambda: self.garbage,
            scrubbed=lambda: (0, 0),
        )
        self.changes = Changes()
        self.upkeep = upkeep.Upkeep(self, self, self, None)

    def forget_old_watches(self):
        pass

    keep_up = forget_old_watches
    clock_ms = staticmethod(now_ms)

    async def handed(self, seconds_later=0, queue=UPKEEP):
        self.now += seconds_later
        await self.upkeep.run()
        waiting = Queue(queue, connection=self.redis, serializer=Msgpack)
        jobs = waiting.jobs
        self.redis.delete(waiting.key)
        return [(job.func_name.removeprefix("cellq_worker.jobs."), *job.args) for job in jobs]


@pytest.fixture
def shard(url, worker, monkeypatch):
    async def no_survey(self):
        return False

    monkeypatch.setattr(upkeep.Upkeep, "_survey", no_survey)
    monkeypatch.setattr(upkeep.Upkeep, "_drill", no_survey)
    shard = Shard(url, worker.connection)
    monkeypatch.setattr(upkeep, "time", SimpleNamespace(monotonic=lambda: shard.now))
    return shard


async def test_a_chore_is_handed_over_again_ever_more_rarely_until_it_is_done(shard):
    shard.chores["expire"] = [("w", "c", 1)]
    job = [("chores.run", "expire", [["w", "c"]])]
    assert [await shard.handed(seconds) for seconds in (0, 29, 1, 59, 1)] == [job, [], job, [], job]
    shard.chores.clear()
    assert await shard.handed(3600) == []


async def test_a_chore_that_falls_due_anew_does_not_wait_for_the_last(shard):
    for due_ms in (1, 2):
        shard.chores["expire"] = [("w", "c", due_ms)]
        assert len(await shard.handed()) == 1


async def test_chores_go_in_batches_and_those_of_a_model_never_wait_before_erasure(shard):
    shard.chores = {"expire": [("w", f"c{n}", 1) for n in range(250)], "embed": [("w", "m", 1)]}
    assert [len(cells) for _, _, cells in await shard.handed()] == [100, 100, 50]
    assert await shard.handed(queue=MODELS) == [("chores.run", "embed", [["w", "m"]])]


async def test_garbage_goes_only_once_confirmed_and_until_it_is_reported_gone(shard):
    shard.garbage = {"cells/0/a/": 0, "cells/0/b/": 0}
    assert await shard.handed() == []
    shard.upkeep.confirmed()
    assert await shard.handed() == [("garbage.sweep", 0, ["cells/0/a/", "cells/0/b/"])]
    shard.redis.sadd(names.swept(0), "cells/0/a/")
    assert await shard.handed(30) == [("garbage.sweep", 0, ["cells/0/b/"])]
    assert shard.changes.swept == {"cells/0/a/"}


async def test_work_that_could_not_be_queued_does_not_wait_as_if_it_had_been(shard):
    shard.chores["expire"], jobs = [("w", "c", 1)], shard.services.jobs
    shard.services.jobs = Jobs(parse_address(f"redis://127.0.0.1:{free_port()}"))
    with pytest.raises(RedisFailure, match="could not be queued"):
        await shard.handed()
    shard.services.jobs = jobs
    assert len(await shard.handed()) == 1
