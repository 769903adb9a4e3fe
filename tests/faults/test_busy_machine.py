"""Scaling on a machine that has far more to do than it has cores."""

import os
import random
import sys
from contextlib import contextmanager

import pytest

from tests.faults.faults import Trial, scaled_one_to_four_to_one, spread_cells
from tests.faults.load import Load
from tests.support.buckets import SeaweedFS
from tests.support.fleet import Fleet
from tests.support.programs import spawn, wait_until
from tests.support.redis_servers import RedisServer

LOAD_AVERAGE = 20
_SPIN = "import time\nend = time.monotonic() + 900\nwhile time.monotonic() < end: pass"


@contextmanager
def busy_machine(folder):
    spinners = [spawn([sys.executable, "-c", _SPIN], folder / "spin.log") for _ in range(LOAD_AVERAGE + 2)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_scaling_from_one_worker_to_four_and_back_fails_no_request_on_a_busy_machine(tmp_path):
    with (
        RedisServer(tmp_path / "redis") as redis,
        SeaweedFS(tmp_path / "seaweed") as s3,
        Fleet(tmp_path, redis, s3.bucket("busy"), 3, 2, CELLQ_SHARDS=16) as fleet,
        Load(fleet.ports, spread_cells("busy", per_shard=12)) as load,
        busy_machine(tmp_path),
    ):
        wait_until(lambda: os.getloadavg()[0] >= LOAD_AVERAGE, "the load average to rise", 300, 1)
        Trial(fleet, load, random.Random(1)).strike(scaled_one_to_four_to_one)
        print(
            f"\nAt a load average of {os.getloadavg()[0]:.0f}: {dict(load.totals())}, and no failed request."
        )
