"""The search index outlives its worker, spares a search the cells with no hit, and is never trusted."""

import secrets
import shutil

import pytest

from cellq import Client, NewEvent
from cellq_core.identity import DEFAULT_WORKSPACE, cell_name
from cellq_ops.data_dir import DataDir
from tests.support.fleet import read_status
from tests.support.programs import paths_in, wait_until
from tests.support.stack import Stack

IDS = [f"cell-{number}" for number in range(6)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """No round comes by itself, and so the index is saved only at an orderly stop."""
    settings = {"CELLQ_SHARDS": "1", "CELLQ_LEASE_SECONDS": "1", "CELLQ_CONFIRM_SECONDS": "400"}
    with Stack(tmp_path_factory.mktemp("index") / "data", **settings) as running:
        yield running


@pytest.fixture
def client(stack):
    with Client(stack.url) as client:
        yield client


def plant(client):
    """A new word for each cell."""
    words = {cell: secrets.token_hex(6) for cell in IDS}
    for cell, word in words.items():
        client.cell(cell).append("note", f"common {word}")
    return words


def assert_found(client, words):
    assert {cell: [hit.cell_id for hit in client.search(word)] for cell, word in words.items()} == {
        cell: [cell] for cell in words
    }


def on_worker(stack):
    return [c for c in IDS if any(paths_in(stack.data, f"workers/**/{cell_name(DEFAULT_WORKSPACE, c)}.*/db"))]


def wait_for_index(stack, client):
    client.search("absent")
    wait_until(lambda: not read_status(stack.redis_url)[0].unindexed_cells, "the index to catch up")


def copies(stack):
    return sorted(paths_in(stack.data, "bucket/shards/0/index/*"))


def test_a_cluster_given_only_the_bucket_opens_just_the_cells_with_hits(stack, client):
    words = plant(client)
    for cell in IDS:
        client.cell(cell).evict()
    stack.stop()
    shutil.rmtree(stack.data / "redis")
    shutil.rmtree(DataDir(stack.data).worker(0))
    stack.start()
    assert (client.search("absent"), client.search("common", event_type="other"), on_worker(stack)) == (
        [],
        [],
        [],
    )
    assert_found(client, {IDS[2]: words[IDS[2]]})
    assert on_worker(stack) == [IDS[2]]


def test_a_successor_indexes_carried_commands_without_their_files(stack, client):
    words = plant(client)
    client.cell("other").append("note", 1)
    client.cell("other").backup()
    stack.kill_worker()
    stack.wait_ready()
    wait_for_index(stack, client)
    assert on_worker(stack) == []
    assert_found(client, words)


def test_what_only_a_replica_has_is_read_from_it_in_parts(stack, client):
    words, large = plant(client), client.cell("large")
    for _ in range(3):
        large.append_batch([NewEvent("note", f"{secrets.token_hex(6)} {'.' * 2**20}") for _ in range(3)])
    ends = [event.payload[:12] for event in large.events()[::4]]
    for cell in (*IDS, "large"):
        client.cell(cell).evict()
    stack.kill_worker()
    stack.wait_ready()
    assert_found(client, words)
    wait_for_index(stack, client)
    assert_found(client, words)
    assert [[hit.sequence for hit in client.search(word)] for word in ends] == [[1], [5], [9]]


@pytest.mark.parametrize("harm", ["lost", "damaged", "lost on the worker"])
def test_an_index_that_is_harmed_is_made_again(stack, client, harm):
    words = plant(client)
    assert_found(client, words)
    if harm == "lost on the worker":
        for path in paths_in(stack.data, "workers/**/index/*"):
            path.unlink()
    else:
        stack.stop()
        for path in copies(stack):
            path.unlink() if harm == "lost" else path.write_bytes(path.read_bytes()[:-64] + bytes(64))
        stack.start()
    assert_found(client, words)
    wait_for_index(stack, client)
    assert_found(client, words)


def test_a_parked_cell_is_named_and_holds_up_no_search(stack, client):
    plant(client)
    client.cell(IDS[0]).evict()
    for path in paths_in(stack.data, f"bucket/cells/0/{cell_name(DEFAULT_WORKSPACE, IDS[0])}.*/**/*.ltx"):
        path.write_bytes(b"damaged")
    hits = client.search("common", limit=None)
    assert ({hit.cell_id for hit in hits}, hits.unread_cells) == (set(IDS[1:]), (IDS[0],))
    printed = stack.cli("search", "common", "--limit", "999")
    assert (printed.returncode, "common" in printed.stdout, IDS[0] in printed.stderr) == (1, True, True)
