"""`cellq bench` at durations too short to say anything about speed."""

import json
import os
import tempfile
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from xml.etree import ElementTree

import psutil
import pytest
from typer.testing import CliRunner

from cellq_ops.bench import run
from cellq_ops.bench.lab import Measure
from cellq_ops.cli import build_app
from tests.support.programs import clean_env, run_cellq

TRIAL = ["--peers", "--json", "--seconds", "0.1", "--rounds", "1"]
RATIOS = [
    *("fleet_append", "fleet_mixed", "fleet_langgraph", "http_append", "direct_append", "langgraph_turn"),
    *("http_latency_over_peer", "direct_latency_over_peer", "read_last_50", "batch_append"),
]
FLEET_TARGETS = {
    "fleet_steady": {
        "p99_ms": 50,
        "peak_mb": 700,
        "last_over_second_quarter": 1.1,
        "highest_lag_seconds": 15,
    },
    "fleet_on_s3": {"highest_lag_seconds": 15, "puts_and_lists_per_1000": 60},
    "fleet_sessions": {"puts_and_lists_per_1000": 150},
    "large_cell_trickle": {"sent_mib": 60},
    "takeover": {
        "carried_seconds": 15,
        "carried_slowest_other_write_seconds": 1,
        "replicated_seconds": 30,
        "replicated_slowest_other_write_seconds": 1,
    },
    "loaded_takeover": {
        "start_seconds": 15,
        "takeover_seconds": 20,
        "takeover_slowest_other_write_seconds": 1,
    },
    "many_cells": {
        "start_seconds": 15,
        "listing_p50_ms": 50,
        "rare_seconds": 1,
        "common_seconds": 2,
        "absent_seconds": 0.5,
        "latest_timer_seconds": 1,
        "takeover_seconds": 20,
        "takeover_slowest_other_write_seconds": 1,
    },
    "queues": {"wake_to_take_p99_ms": 50, "cycles_per_second": 500},
    "snapshots": {"verify_seconds": 180, "second_copied_over_changed": 1},
}


@pytest.fixture
def data():
    """A folder on a disk that PostgreSQL's unprivileged user can reach, as `tmp_path` need not be."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        os.chmod(name, 0o711)
        yield name
        assert os.listdir(name) == []
        assert [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(name)] == []


@pytest.mark.soak
def test_a_run_compares_every_measure_and_leaves_nothing_behind(data, tmp_path):
    chart = tmp_path / "ratios.svg"
    # The user's own cluster must stay out of it.
    env = clean_env(CELLQ_BUCKET_URL=(tmp_path / "theirs").as_uri())
    done = run_cellq("bench", *TRIAL, "--data", data, "--chart", chart, env=env, timeout=220)
    assert done.returncode == 0, done.stderr + done.stdout
    assert not (tmp_path / "theirs").exists()

    report = json.loads(done.stdout)
    assert list(report["ratios"]) == list(report["targets"]) == RATIOS
    for name, ratio in report["ratios"].items():
        figures = report["comparisons"][name.removesuffix("_over_peer")]
        assert ratio == pytest.approx(figures["cellq"] / figures["postgres"])
    (ours,), (theirs,) = report["comparisons"]["http_append"]["rounds"].values()
    assert ours["cpu_us_each"].keys() >= {
        "gateway",
        "redis",
        "worker",
        "litestream",
        "jobs",
        "load_generator",
    }
    assert theirs["cpu_us_each"].keys() == {"fastapi", "postgres", "load_generator"}
    assert ours["backlog_end_bytes"] > 0
    for name in ("fleet_append", "fleet_mixed"):
        (ours,), (theirs,) = report["comparisons"][name]["rounds"].values()
        assert ours["cells"] == theirs["cells"] == 100
        assert ours["written_bytes"] > 0
        assert theirs["carried_end_bytes"] == 0
    (ours,), (theirs,) = report["comparisons"]["fleet_langgraph"]["rounds"].values()
    assert ours["turns"] == theirs["turns"] == 130
    assert report["setup"]["postgres"]["fsync"] == report["setup"]["postgres"]["synchronous_commit"] == "on"
    assert report["setup"]["mean_payload_bytes"] == pytest.approx(630, abs=15)
    assert report["versions"].keys() >= {"cellq", "redis", "litestream", "postgres"}
    assert report["stored"].keys() == {"cellq", "postgres"}
    for stored in report["stored"].values():
        assert stored["events"] >= stored["events_read_back"] > 0
        assert (stored["threads"], stored["problems"]) == (11, [])
    labels = {text.text for text in ElementTree.parse(chart).findall(".//{*}text")}
    assert labels >= report["comparisons"].keys()


def test_the_fleets_comparisons_lead_and_its_other_measures_have_a_flag():
    def names(**flags):
        flags = dict.fromkeys(["peers", "fleet", "scale", "memory"], False) | flags
        return [measure.name for measure in run.choose([], **flags)]

    assert names() == names(peers=True) == [name.removesuffix("_over_peer") for name in RATIOS]
    assert names(fleet=True) == list(FLEET_TARGETS)
    assert names(peers=True, fleet=True) == names() + names(fleet=True)


def fleet_run(data, groups):
    """Returns the figures. The groups mostly wait, for timers and for SeaweedFS, so they run at once."""

    def take(names):
        options = ["--json", "--seconds", "0.1", "--data", data, *(f"--only={name}" for name in names)]
        options += ["--peers"] if "queues" in names else []
        done = run_cellq("bench", *options, env=clean_env(), timeout=220)
        assert done.returncode == 0, done.stderr + done.stdout
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(take, map(str.split, groups)))
    report = {part: ChainMap(*(one[part] for one in runs)) for part in ("targets", "measures")}
    assert {name: verdict["bound"] for name, verdict in report["targets"].items()} == {
        f"{name}.{figure}": bound
        for name in " ".join(groups).split()
        for figure, bound in FLEET_TARGETS[name].items()
    }
    for stored in (one["stored"]["cellq"] for one in runs):
        assert stored["events"] >= stored["events_read_back"] > 0
        assert stored["problems"] == []
    return report["measures"]


@pytest.mark.soak
def test_a_fleet_run_judges_every_figure_and_loses_nothing(data):
    measures = fleet_run(data, ["fleet_steady many_cells queues"])
    assert measures["many_cells"]["earliest_timer_seconds"] >= 0 < measures["queues"]["over_peer"]


@pytest.mark.soak
def test_so_does_one_on_s3_and_one_that_kills_workers(data):
    measures = fleet_run(
        data, ["fleet_on_s3 fleet_sessions large_cell_trickle", "takeover loaded_takeover snapshots"]
    )
    sessions = measures["fleet_sessions"]
    assert sessions["appends"] / sessions["sessions"] == pytest.approx(26, abs=1)
    assert sessions["puts_and_lists_per_1000"] == sessions["per_1000"]["put"] + sessions["per_1000"]["list"]
    # Every session's replica takes a PUT, and the count goes on until all have one.
    assert sessions["per_1000"]["put"] * sessions["appends"] / 1000 > sessions["sessions"]
    trickle = measures["large_cell_trickle"]
    assert trickle["sent_mib"] > trickle["sent_mib_in_the_hour"]
    assert measures["takeover"]["replicated_cells_ahead_of_replica"] == 0


def test_a_run_fails_when_either_side_loses_or_changes_an_event(data, monkeypatch):
    async def damage(lab):
        ours, theirs = await lab.sides()
        for side in (ours, theirs):
            await side.fill(side.new_cells(3), 4)
        await ours.cell("bench-0-0").redact([2])
        await ours.cell("bench-0-1").delete()
        await theirs.pool.execute("UPDATE events SET payload = '1' WHERE cell_id = 'bench-0-0'")
        await theirs.pool.execute("DELETE FROM events WHERE cell_id = 'bench-0-1' AND sequence = 4")
        return {}

    monkeypatch.setattr(run, "choose", lambda *_: [Measure("damage", damage)])
    with mock.patch.dict(os.environ):
        done = CliRunner().invoke(build_app(), ["bench", *TRIAL, "--data", data], catch_exceptions=False)
    assert done.exit_code == 1
    assert json.loads(done.stdout)["failures"] == [
        "cellq: bench-0-0 holds other events than it was sent.",
        "cellq: bench-0-1 holds 0 events, and acknowledged 4.",
        "postgres: bench-0-0 holds other events than it was sent.",
        "postgres: bench-0-1 holds 3 events, and acknowledged 4.",
    ]
