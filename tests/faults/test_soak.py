"""Random faults under load, for `make soak`. SOAK_SEED, SOAK_FAULTS and SOAK_WRITES change the run.

The seed fixes the faults, their order and their victims. It cannot fix how real processes interleave.
"""

import os
import random
import time
from collections import Counter
from itertools import count

import pytest

from tests.faults.faults import (
    FAULTS,
    Trial,
    bucket_away,
    check_the_bucket_alone,
    full_fleet,
    spread_cells,
)
from tests.faults.load import Load

_FAULTS_A_LOAD = 5


def shuffled_faults(choices):
    """Deck after deck, so that every fault comes about equally often."""
    while True:
        yield from choices.sample(FAULTS, len(FAULTS))


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_random_faults_lose_nothing(tmp_path):
    seed = int(os.environ.get("SOAK_SEED", 1))
    least_faults = int(os.environ.get("SOAK_FAULTS", 100))
    least_writes = int(os.environ.get("SOAK_WRITES", 100_000))
    choices = random.Random(seed)
    faults = shuffled_faults(choices)
    struck, totals, final, started = Counter(), Counter(), {}, time.monotonic()
    print(f"\nSeed {seed}. The servers' logs are in {tmp_path}.")
    with full_fleet(tmp_path) as fleet:
        for number in count():
            if struck.total() >= least_faults and totals["acknowledged"] >= least_writes:
                break
            with Load(fleet.ports, spread_cells(f"load{number}"), f"{seed}-{number}") as load:
                for _ in range(_FAULTS_A_LOAD):
                    fault = next(faults)
                    print(f"{time.monotonic() - started:5.0f} s  {struck.total() + 1:3}  {fault.__name__}")
                    away_seconds = 30 if struck[bucket_away.__name__] < 2 else 3
                    Trial(fleet, load, random.Random(choices.random()), away_seconds).strike(fault)
                    struck[fault.__name__] += 1
                    # Keep the writes in step with the faults, so that both reach their goals together.
                    due = least_writes * min(1, struck.total() / least_faults) - totals["acknowledged"]
                    fleet.wait_for(lambda due=due: load.totals()["acknowledged"] >= due, "more writes", 300)
            totals += load.totals()
            final |= load.final
        check_the_bucket_alone(fleet, final)
    print(f"Clean: {struck.total()} faults and {len(final)} cells in {time.monotonic() - started:.0f} s.")
    for name, number in [*sorted(totals.items()), *sorted(struck.items())]:
        print(f"{number:9,}  {name}")
