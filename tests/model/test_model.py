"""The whole product against one plain model.

| File | Has |
|---|---|
| `model.py` | What the cluster should hold |
| `steps/` | What users do, by feature. Each step calls the cluster, changes the model, and compares the two |
| `checks.py` | The comparisons that steps share |
| `values.py` | What steps write |
| `run.py`, `step.py` | The order of steps, and what each has to work with |
| `cluster.py`, `graphs.py`, `faults.py` | The real side, and what strikes it |
| `traffic.py` | Which routes a run has called |
"""

import os
from contextlib import contextmanager
from itertools import cycle

import pytest

from cellq_gateway.routing import route_table
from tests.model.cluster import Cluster
from tests.model.faults import FAULTS, stop_redis_under_a_browser
from tests.model.run import Run
from tests.model.steps.expiry import fail_a_job_five_times
from tests.model.steps.listings import search_beside_a_text_that_swells
from tests.model.traffic import Traffic

_SHORT_STEPS, _MOST_SHORT_STEPS = 2000, 6000
_FAULTS = 18
# Each takes many seconds, so a long run has it once.
_RARE_STEPS = fail_a_job_five_times, search_beside_a_text_that_swells, stop_redis_under_a_browser


@contextmanager
def running(folder, monkeypatch, seed, workers):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with Cluster(folder, workers) as cluster:
        run = Run(cluster, Traffic(monkeypatch), seed)
        try:
            yield run
            run.check_everything()
        except BaseException as failure:
            failure.add_note(run.describe())
            raise


def missed(run):
    run.traffic.count_served(run.cluster)
    return run.untaken() + run.traffic.uncalled(route_table())


def test_a_short_run_agrees_with_the_model_and_calls_every_route(tmp_path, monkeypatch):
    with running(tmp_path, monkeypatch, seed=1, workers=1) as run:
        assert {"POST /api/v1/cells", "create_cell, direct"} <= set(missed(run))
        while run.count < _SHORT_STEPS or (run.count < _MOST_SHORT_STEPS and missed(run)):
            run.take_steps(quick=40)
        assert missed(run) == [], "Each route needs a step in `steps/` that calls it."


@pytest.mark.soak
def test_a_long_run_with_faults_agrees_with_the_model(tmp_path, monkeypatch):
    seed, steps = int(os.environ.get("SOAK_SEED", "2")), int(os.environ.get("SOAK_STEPS", "100000"))
    between_faults, faults = max(steps // _FAULTS, min(steps // len(FAULTS), 1000)), cycle(FAULTS)
    with running(tmp_path, monkeypatch, seed, workers=2) as run:
        while run.count < steps:
            until = run.count + between_faults
            while run.count < until:
                run.take_steps(quick=250)
            run.take(fault := next(faults), None)
            run.check_everything()
            print(f"Seed {seed}: {run.count} steps agree, the last after {fault.__name__}.")
        for rare in _RARE_STEPS:
            run.take(rare, None)
