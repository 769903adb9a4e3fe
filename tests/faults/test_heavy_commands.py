"""No command that the limits allow kills a worker that has 1 GiB, or moves a lease."""

import asyncio
import os
import random
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from cellq_core import cluster
from cellq_core.api import op_decoder
from cellq_core.api.base import Op
from cellq_core.redis import names
from cellq_core.redis.sender import Sender
from tests.faults.heavy import STORIES
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.redis_servers import RedisServer

CAP_BYTES = 2**30


def command_types(kind=Op):
    op_decoder()
    return {leaf for child in kind.__subclasses__() for leaf in command_types(child)} or {kind}


class NotingSender(Sender):
    def __init__(self, url):
        super().__init__(url, request_seconds=200)
        self.sent = set()

    def _post(self, workspace, cell, shard, op, *rest, **options):
        posted = super()._post(workspace, cell, shard, op, *rest, **options)
        self.sent.add(type(op))
        return posted


class Run:
    def __init__(self, sender, seed, scale):
        self.sender, self.chance, self.scale = sender, random.Random(seed), scale

    async def send(self, cell, op, *refusals, key=None):
        # A command that is past the limits would test nothing.
        op.check()
        with suppress(*refusals):
            return await self.sender.send("w", cell, op, key)


@contextmanager
def capped(workers):
    """As a container would, kill a worker that is over the cap with its children. Yields the peaks."""
    peaks, done = dict.fromkeys(workers, 0), threading.Event()

    def resident_bytes(process):
        with suppress(psutil.Error):
            return process.memory_info().rss
        return 0

    def watch():
        while not done.wait(0.03):
            for worker in workers:
                with suppress(psutil.Error):
                    root = psutil.Process(worker.process.pid)
                    peaks[worker] = max(peaks[worker], sum(map(resident_bytes, [root, *root.children()])))
                    if peaks[worker] > CAP_BYTES:
                        worker.process.kill()

    for worker in workers:
        # This catches an allocation that comes and goes between two looks.
        psutil.Process(worker.process.pid).rlimit(psutil.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def leases(fleet, shards):
    """Each taking of a lease has a holder of its own. The epoch also rises when a catalog is rewritten."""
    holders = [fleet.redis.call("HGET", names.state(shard.shard), "holder") for shard in shards]
    assert all(holders)
    return holders, [(shard.state, shard.owner, shard.parked) for shard in shards]


async def tell_stories(fleet, seeds, scale):
    first = leases(fleet, await asyncio.to_thread(fleet.wait_balanced))
    async with NotingSender(fleet.redis.url) as sender:
        for seed in seeds:
            run = Run(sender, seed, scale)
            for story in run.chance.sample(STORIES, len(STORIES)):
                where = f"{story.__name__}-{seed}"
                telling = asyncio.create_task(story(run, where))
                while not telling.done():
                    await asyncio.wait([telling], timeout=0.5)
                    for worker in fleet.workers:
                        assert worker.process.poll() is None, f"{where} killed a worker:\n{worker.describe()}"
                await telling
                assert leases(fleet, await cluster.read_status(sender)) == first, where
        return sender.sent


def survive(folder, seeds, scale):
    settings = {"CELLQ_SHARDS": 2, "CELLQ_REQUEST_SECONDS": 200}
    with (
        RedisServer(folder / "redis") as redis,
        Fleet(folder, redis, FileBucket(folder / "bucket"), workers=2, **settings) as fleet,
        capped(fleet.workers) as peaks,
    ):
        sent = asyncio.run(tell_stories(fleet, seeds, scale))
    assert command_types() - sent == set(), "These types of command need a story."
    assert 0 < max(peaks.values()) <= CAP_BYTES
    return max(peaks.values())


@pytest.mark.soak
def test_the_heaviest_commands_kill_no_worker_and_move_no_lease(tmp_path):
    survive(tmp_path, [1], scale=1)


@pytest.mark.soak
def test_many_rounds_of_them_on_larger_cells(tmp_path):
    first = int(os.environ.get("SOAK_SEED", "1"))
    peak_bytes = survive(tmp_path, range(first, first + 3), scale=5)
    print(f"A worker with its children took at most {peak_bytes // 2**20} MiB.")
