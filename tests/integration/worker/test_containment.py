"""What fails for one cell, wherever a shard goes over its cells, stops nothing else."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from cellq import Client, Unavailable
from tests.support.fleet import read_status
from tests.support.programs import wait_until
from tests.support.stack import Stack

PARKED = ["bad-round", "bad-outline", "bad-listing", "bad-queue", "bad-timers", "bad-chore"]
SERVED = ["bad-index", "bad-takeover"]


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


def start(folder, switches, confirm_seconds="0.3"):
    settings = {"CELLQ_CONFIRM_SECONDS": confirm_seconds, "CELLQ_LEASE_SECONDS": "1", "CELLQ_SHARDS": "1"}
    settings |= {"PYTHONPATH": Path(__file__).with_name("bad_cells"), "BAD_CELLS": switches}
    return Stack(folder / "data", **settings)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, switches):
    with start(tmp_path_factory.mktemp("containment"), switches) as running:
        yield running


@pytest.fixture
def client(stack):
    with Client(stack.url) as client:
        yield client


@contextmanager
def failing(switches, *steps):
    for step in steps:
        (switches / step).touch()
    try:
        yield
    finally:
        for step in steps:
            (switches / step).unlink()


def parked_in(shard):
    return {cell.id for cell in shard.parked}


def status_where(stack, holds, what):
    def look():
        return next((s for s in read_status(stack.redis_url) if s.state == "serving" and holds(s)), None)

    return wait_until(look, lambda: f"{what}: {read_status(stack.redis_url)}\n{stack.output()[-3000:]}", 30)


def is_parked(client, cell_id):
    try:
        client.cell(cell_id).info()
    except Unavailable as error:
        return "parked" in str(error)
    return False


def check_served(client, cell_id):
    """Every part of the shard works for the cell, which has an event and a wake-up named after it."""
    client.cell(cell_id).backup()
    assert cell_id in [cell.id for cell in client.list_cells()]
    assert cell_id in [change.cell_id for change in client.changes()]
    assert [hit.cell_id for hit in client.search(f'"said {cell_id} here"')] == [cell_id]
    with client.take(cell_id, wait_seconds=10) as locked:
        assert locked.id == cell_id


def write(client, cell_id):
    client.cell(cell_id).append("note", f"said {cell_id} here")
    client.cell(cell_id).wake(cell_id)


def check_neighbour(client, cell_id):
    write(client, cell_id)
    check_served(client, cell_id)


@pytest.mark.parametrize("step", PARKED)
def test_the_cell_is_parked_and_named_until_its_fault_is_gone(stack, switches, client, step):
    number = PARKED.index(step)
    with failing(switches, step), Client(stack.url, timeout_seconds=1) as impatient:
        write(client, step)
        check_neighbour(client, f"before-{number}")
        status = status_where(stack, lambda shard: shard.parked, "the cell to be parked")
        assert parked_in(status) == {step}
        wait_until(lambda: is_parked(impatient, step), "reads to be refused")
        check_neighbour(client, f"beside-{number}")
        assert stack.cli("repair", step).returncode != 0
    assert stack.cli("repair", step).returncode == 0
    status_where(stack, lambda shard: not (shard.parked or shard.problems), "a healthy shard")
    check_served(client, step)


def test_a_successor_finds_the_cells_that_the_catalog_lacks_and_loses_nothing(tmp_path):
    cells = [*PARKED, *SERVED]
    with start(tmp_path, tmp_path) as stack, Client(stack.url) as client:
        with failing(tmp_path, *cells):
            for cell_id in cells:
                write(client, cell_id)
                # Enough for a replica, after which no command would be left to replay.
                client.cell(cell_id).append("padding", "x" * 300_000)
            check_neighbour(client, "first-owner")
            status_where(stack, lambda shard: parked_in(shard) == {*PARKED}, "the cells to be parked")
            stack.kill_worker()
            check_neighbour(client, "second-owner")
            # A successor loads its queues from the catalog, and so may have no trouble with that one.
            expected = {*PARKED} - {"bad-queue"}
            status_where(stack, lambda shard: parked_in(shard) - {"bad-queue"} == expected, "the same cells")
            assert client.cell("bad-takeover").info().event_sequence == 2
        stack.kill_worker()
        status_where(stack, lambda shard: not (shard.parked or shard.problems), "a healthy shard")
        for cell_id in cells:
            check_served(client, cell_id)


def test_a_write_that_takes_the_cause_away_frees_the_cell(stack, switches, client):
    with failing(switches, "bad-name"):
        cell = client.create("renamed", name="bad-name")
        status_where(stack, lambda shard: shard.parked, "the cell to be parked")
        cell.update(name="fine")
        status_where(stack, lambda shard: not shard.parked, "the cell to be freed")
        assert cell.info().name == "fine"
        assert [each.name for each in client.list_cells(id_prefix="renamed")] == ["fine"]


def test_it_does_so_too_if_a_round_comes_while_that_write_waits_for_the_cells_next_try(tmp_path):
    with (
        start(tmp_path, tmp_path, "0.02") as stack,
        Client(stack.url) as client,
        failing(tmp_path, "bad-name"),
    ):
        for number in range(5):
            cell = client.create(f"renamed-{number}", name="bad-name")
            client.list_cells()
            cell.update(name="fine")
            status_where(stack, lambda shard: not shard.parked, "the cell to be freed")
            assert cell.info().name == "fine"


def test_a_cell_that_cannot_be_indexed_is_named_but_still_served_and_found(stack, switches, client):
    with failing(switches, "bad-index"):
        write(client, "bad-index")
        check_neighbour(client, "in-its-batch")
        status = status_where(stack, lambda shard: "'bad-index' in" in str(shard.problems), "its name")
        assert not status.parked
        check_neighbour(client, "in-a-later-batch")
        status_where(stack, lambda shard: shard.unindexed_cells == 1, "all others to be indexed")
        check_served(client, "bad-index")
    status_where(stack, lambda shard: not (shard.problems or shard.unindexed_cells), "it to be indexed")
