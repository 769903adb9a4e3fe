"""Each fault once, on one fleet. Leaving a `Load` checks all that its clients saw."""

import random
from contextlib import ExitStack, closing

import pytest

from cellq import Client
from tests.faults.agents import Agents
from tests.faults.faults import (
    FAULTS,
    Trial,
    check_the_bucket_alone,
    full_fleet,
    scaled_one_to_four_to_one,
    spread_cells,
)
from tests.faults.load import Load
from tests.faults.mirror import Mirror
from tests.faults.snapshots import Snapshot


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with full_fleet(tmp_path_factory.mktemp("fleet")) as running:
        yield running, []


@pytest.fixture
def fleet(shared, request):
    """After one failure the rest fail at once, rather than each waiting minutes on a broken fleet."""
    running, failed = shared
    assert not failed, f"{failed[0]} may have left the fleet broken"
    failures_before = request.session.testsfailed
    yield running
    if request.session.testsfailed > failures_before:
        failed.append(request.node.name)


@pytest.fixture(scope="module")
def final():
    """Every cell's history, as its own test left it."""
    return {}


@pytest.fixture(scope="module")
def agents(shared):
    """They work through all the faults."""
    with closing(Agents(shared[0].ports, "agents").start()) as running:
        yield running


# First, while the fleet has few cells to copy.
def test_snapshots_taken_through_faults_restore_all_that_was_acknowledged(fleet, final):
    on_s3 = fleet.bucket.settings["CELLQ_BUCKET_URL"]
    with ExitStack() as snapshots:

        def begin(url, name):
            return snapshots.enter_context(closing(Snapshot(fleet, load, url, name)))

        with Load(fleet.ports, spread_cells("snapshots", per_shard=2)) as load:
            trial = Trial(fleet, load, random.Random(0))
            trial.wait_for_writes()
            in_folder = begin((fleet.folder / "snapshots").as_uri(), "from-a-folder")
            in_bucket = begin(on_s3.replace("/fleet?", "/snapshots?"), "from-s3")
            trial.strike(FAULTS[0])
        in_folder.check(on_s3.replace("/fleet?", "/restored?"))
        in_bucket.check()
    final.update(load.final)


# Scaling takes long, and `make soak` has it twice over.
@pytest.mark.parametrize(
    "fault",
    [each for each in FAULTS if each is not scaled_one_to_four_to_one],
    ids=lambda fault: fault.__name__,
)
def test_clients_see_one_history_through(fault, fleet, final, agents):
    with (
        Mirror(fleet.ports, f"mirrored-{fault.__name__}-") as mirror,
        Load(fleet.ports, spread_cells(fault.__name__, per_shard=2)) as load,
    ):
        Trial(fleet, load, random.Random(fault.__name__)).strike(fault)
    assert {"acknowledged", "reads", "streamed"} <= load.totals().keys()
    assert mirror.deletions > 0 < len(mirror.known)
    final.update(load.final)


def test_no_locks_overlapped_and_every_wake_up_was_delivered_in_its_time(fleet, agents):
    fleet.wait_for(lambda: min(agents.totals["crashes"], agents.totals["refused"]), "agents to fail")
    agents.check()


def test_a_new_cluster_given_only_the_bucket_serves_every_cell(fleet, final):
    with Load(fleet.ports, spread_cells("last", per_shard=1)) as load:
        fleet.wait_for(load.progress(), "every cell to take a write")
    with Client(fleet.url) as client:
        cursor, cells = client.changes("now").cursor, {info.id for info in client.list_cells()}
        client.cell(cells.pop()).update(name="renamed")
    check_the_bucket_alone(fleet, final | load.final)
    with Client(fleet.url) as client:
        assert [change.cell.name for change in client.feed(cursor, follow=False)] == ["renamed"]
        assert cells < {change.cell_id for change in client.feed(follow=False)}
