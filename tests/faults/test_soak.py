"""Random faults under load, for `make soak`. SOAK_SEED, SOAK_FAULTS, SOAK_WRITES and SOAK_CELLS change it.

A few hot cells take every kind of write. A crowd of others is written slowly, so that most are carried.

The seed fixes the faults, their order and their victims. It cannot fix how real processes interleave.
"""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count
from statistics import mean

import pytest

from tests.faults.agents import Agents
from tests.faults.faults import (
    FAULTS,
    Trial,
    bucket_away,
    check_the_bucket_alone,
    full_fleet,
    spread_cells,
)
from tests.faults.load import Crowd, Load
from tests.faults.snapshots import Snapshot

_FAULTS_A_LOAD, _LOADS_A_SNAPSHOT = 5, 8
# A lap and a fault together are under the 30 rounds after which a quiet cell gets a replica.
_LAP_SECONDS, _ROUND_SECONDS = 40, 3
# The crowd's files must fit on one worker's small disk.
_CACHE_BYTES = 64 * 2**20


def shuffled_faults(choices):
    """Deck after deck, so that every fault comes about equally often."""
    while True:
        yield from choices.sample(FAULTS, len(FAULTS))


def wait_until_most_are_carried(fleet, least_cells):
    """Returns the share of the cells that have commands which no replica holds."""

    def share():
        shards = fleet.status()
        carried, cells = sum(shard.carried_cells for shard in shards), sum(shard.cells for shard in shards)
        return cells >= least_cells and carried > cells / 2 and carried / cells

    return fleet.wait_for(share, "most cells to be carried")


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_random_faults_lose_nothing(tmp_path):
    seed = int(os.environ.get("SOAK_SEED", 1))
    least_faults = int(os.environ.get("SOAK_FAULTS", 100))
    least_writes = int(os.environ.get("SOAK_WRITES", 100_000))
    cells = [f"crowd-{number}" for number in range(int(os.environ.get("SOAK_CELLS", 3000)))]
    choices, shares, snapshots = random.Random(seed), [], []
    faults = shuffled_faults(choices)
    struck, totals, final, started = Counter(), Counter(), {}, time.monotonic()
    print(f"\nSeed {seed}. The servers' logs are in {tmp_path}.")
    with (
        full_fleet(tmp_path, CELLQ_CACHE_BYTES=_CACHE_BYTES, CELLQ_CONFIRM_SECONDS=_ROUND_SECONDS) as fleet,
        Crowd(fleet.ports, cells, _LAP_SECONDS) as crowd,
        closing(Agents(fleet.ports, "agents").start()) as agents,
        ExitStack() as running,
    ):
        for number in count():
            if struck.total() >= least_faults and totals["acknowledged"] >= least_writes:
                break
            with Load(fleet.ports, spread_cells(f"load{number}"), f"{seed}-{number}") as load:
                fleet.wait_for(load.progress(), "every cell to take a write")
                if number % _LOADS_A_SNAPSHOT == 1:
                    place = (tmp_path / "snapshots").as_uri()
                    snapshots.append(
                        running.enter_context(closing(Snapshot(fleet, load, place, f"snapshot-{number}")))
                    )
                for _ in range(_FAULTS_A_LOAD):
                    fault = next(faults)
                    shares.append(wait_until_most_are_carried(fleet, len(cells)))
                    when = f"{time.monotonic() - started:5.0f} s  {struck.total() + 1:3}"
                    print(f"{when}  {shares[-1]:4.0%} carried  {fault.__name__}")
                    away_seconds = 30 if struck[bucket_away.__name__] < 2 else 3
                    Trial(fleet, load, random.Random(choices.random()), away_seconds).strike(fault)
                    struck[fault.__name__] += 1
                    # Keep the writes in step with the faults, so that both reach their goals together.
                    due = least_writes * min(1, struck.total() / least_faults) - totals["acknowledged"]
                    fleet.wait_for(lambda due=due: load.totals()["acknowledged"] >= due, "more writes", 300)
            totals += load.totals()
            final |= load.final
        agents.check()
        totals += Counter({f"agents: {fate}": count for fate, count in agents.totals.items()})
        crowd.read_all()
        wait_until_most_are_carried(fleet, len(cells))
        crowd.stop()
        for snapshot in snapshots:
            snapshot.check()
        totals["snapshots restored"] = len(snapshots)
        # Leaving the crowd then checks its cells as the new fleet serves them.
        check_the_bucket_alone(fleet, final, len(cells))
    seconds = time.monotonic() - started
    print(f"Clean: {struck.total()} faults and {len(final) + len(cells)} cells in {seconds:.0f} s.")
    print(f"Carried at a fault: at least {min(shares):.0%} of the cells, and {mean(shares):.0%} on average.")
    totals["acknowledged in the crowd"] = crowd.totals()["acknowledged"]
    for name, number in [*sorted(totals.items()), *sorted(struck.items())]:
        print(f"{number:9,}  {name}")
