"""A bucket that has lost or garbled something: `status`, `verify` and `repair`."""

import asyncio
import json
import shutil
from contextlib import closing

import apsw
import httpx
import pytest

from cellq_core.identity import DEFAULT_WORKSPACE, cell_name
from cellq_worker.storage import layout, litestream
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.restores import Restorer
from tests.faults.faults import cells_on
from tests.support.fleet import read_status
from tests.support.programs import paths_in, wait_until


@pytest.fixture
def stack(new_stack):
    return new_stack(
        CELLQ_SHARDS="2", CELLQ_CONFIRM_SECONDS="0.5", CELLQ_LEASE_SECONDS="1", CELLQ_REQUEST_SECONDS="5"
    )


@pytest.fixture
def http(stack):
    with httpx.Client(base_url=f"{stack.url}/api/v1/cells", timeout=30) as client:
        yield client


def append(http, cell, payload, **headers):
    return http.post(f"/{cell}/events", json={"event_type": "t", "payload": payload}, headers=headers)


def payloads(http, cell):
    return [event["payload"] for event in http.get(f"/{cell}/events").raise_for_status().json()["events"]]


def first_shard(stack, holds, what):
    def check():
        return next((shard for shard in read_status(stack.redis_url)[:1] if holds(shard)), None)

    return wait_until(check, lambda: f"{what}: {read_status(stack.redis_url)}", pause_seconds=0.2)


def wait_for_a_round(stack):
    return first_shard(stack, lambda shard: shard.backlog_bytes == 0, "the log to be trimmed")


def replica_files(stack, cell):
    return paths_in(stack.data, f"bucket/cells/0/{cell_name(DEFAULT_WORKSPACE, cell)}*/**/*.ltx")


def garble(files):
    """Returns the sound bytes of each."""
    sound = {path: path.read_bytes() for path in files}
    assert sound
    for path, data in sound.items():
        path.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
    return sound


def garble_and_park(stack, http, cell):
    """Returns the sound bytes of each file of the cell's replica. A second event waits for the cell."""
    append(http, cell, "first").raise_for_status()
    http.post(f"/{cell}/evict").raise_for_status()
    sound = garble(replica_files(stack, cell))
    assert append(http, cell, "second", Prefer="respond-async").status_code == 202
    first_shard(stack, lambda shard: shard.parked, "the cell to be parked")
    return sound


def test_a_damaged_replica_parks_its_cell_alone_and_loses_nothing_once_it_is_put_back(stack, http):
    damaged, neighbour = cells_on(0, 2, 2, "cell")
    sound = garble_and_park(stack, http, damaged)

    assert http.get(f"/{damaged}/events").status_code == 503
    assert append(http, neighbour, "unharmed").status_code == 201
    shard = wait_for_a_round(stack)
    assert [(cell.id, cell.commands) for cell in shard.parked] == [(damaged, 1)]
    assert damaged in stack.cli("status").stdout
    verified = stack.cli("verify", "--json")
    assert verified.returncode == 1
    assert [damage["id"] for damage in json.loads(verified.stdout)["damaged"]] == [damaged]

    # Without --accept-loss nothing is given up. The waiting event is now in the catalog alone.
    assert "still parked" in stack.cli("repair", damaged).stderr
    stack.kill_worker()
    first_shard(stack, lambda shard: shard.parked, "the next worker to park the cell")
    for path, data in sound.items():
        path.write_bytes(data)
    assert stack.cli("repair", damaged).returncode == 0
    assert payloads(http, damaged) == ["first", "second"]
    assert stack.cli("verify").returncode == 0


def test_accepting_the_loss_of_a_replica_frees_its_cell(stack, http):
    (damaged,) = cells_on(0, 2, 1, "cell")
    garble_and_park(stack, http, damaged)
    repaired = stack.cli("repair", damaged, "--accept-loss")
    assert repaired.returncode == 0, repaired.stderr
    assert payloads(http, damaged) == ["second"]
    http.post(f"/{damaged}/backup").raise_for_status()
    assert stack.cli("verify").returncode == 0


@pytest.mark.soak
def test_a_shard_without_its_catalog_stops_until_the_loss_is_accepted(stack, http):
    (lost,), (elsewhere,) = cells_on(0, 2, 1, "cell"), cells_on(1, 2, 1, "cell")
    for cell in (lost, elsewhere):
        append(http, cell, "first").raise_for_status()
        http.post(f"/{cell}/backup").raise_for_status()
    for catalog in paths_in(stack.data, "bucket/shards/0/[0-9]*"):
        shutil.rmtree(catalog)
    stack.kill_worker()

    assert first_shard(stack, lambda shard: shard.state == "stopped", "the shard to stop").problems
    assert payloads(http, elsewhere) == ["first"]
    verified = stack.cli("verify", "--json")
    assert [(damage["shard"], damage["id"]) for damage in json.loads(verified.stdout)["damaged"]] == [
        (0, None)
    ]
    assert "no shard 2" in stack.cli("repair", "--shard", 2).stderr
    stack.cli("repair", "--shard", 0)
    first_shard(stack, lambda shard: shard.state == "stopped", "the shard to stop again")

    repaired = stack.cli("repair", "--shard", 0, "--accept-loss")
    assert repaired.returncode == 0, repaired.stderr
    stack.wait_ready()
    # The cell's own replica was sound, so the new catalog finds it.
    assert payloads(http, lost) == ["first"]


@pytest.mark.soak
def test_a_damaged_replica_under_answered_appends_parks_its_cell_at_a_read_and_loses_nothing(stack, http):
    (damaged,) = cells_on(0, 2, 1, "cell")
    append(http, damaged, "first").raise_for_status()
    http.post(f"/{damaged}/evict").raise_for_status()
    # A round may carry this one while the cell is still being restored, and so has no outline to store.
    append(http, damaged, "second").raise_for_status()
    append(http, damaged, "third").raise_for_status()
    assert wait_for_a_round(stack).carried_cells == 1
    sound = garble(replica_files(stack, damaged))
    stack.kill_worker()
    stack.wait_ready()

    assert append(http, damaged, "fourth").raise_for_status().json()["event"]["sequence"] == 4
    assert http.get(f"/{damaged}/events").status_code == 503
    shard = first_shard(stack, lambda shard: shard.parked, "the cell to be parked")
    assert [(cell.id, cell.commands) for cell in shard.parked] == [(damaged, 0)]
    for path, data in sound.items():
        path.write_bytes(data)
    assert stack.cli("repair", damaged).returncode == 0
    assert payloads(http, damaged) == ["first", "second", "third", "fourth"]
    assert not wait_for_a_round(stack).possible_loss


async def store_catalog_without(stack, payload, folder):
    """Give shard 0 a later epoch, whose catalog is sound but lacks the command with this payload."""
    binary, bucket = litestream.find_binary(None), open_bucket((stack.data / "bucket").as_uri())
    (await Restorer(binary, bucket).catalog(0, path := folder / "catalog" / "db")).close()
    daemon = litestream.Daemon(binary, bucket, folder)
    with closing(apsw.Connection(str(path))) as db:
        db.execute("DELETE FROM commands WHERE instr(message, ?)", (payload.encode(),))
        assert db.changes() == 1
        try:
            await daemon.sync(await daemon.register(path, layout.catalog(0, 99)), 0)
        finally:
            daemon.stop()


def test_verify_counts_and_checks_cells_that_are_only_carried(stack, http, tmp_path):
    cells = cells_on(0, 2, 3, "cell")
    for cell in cells:
        for part in ("first", "second", "third"):
            append(http, cell, f"{part} of {cell}.").raise_for_status()
    http.delete(f"/{cells.pop()}").raise_for_status()
    wait_for_a_round(stack)
    stack.kill()
    assert not any(replica_files(stack, cell) for cell in cells)
    verified = stack.cli("verify", "--json")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert json.loads(verified.stdout)["cells"] == 2

    asyncio.run(store_catalog_without(stack, f"second of {cells[0]}.", tmp_path))
    verified = stack.cli("verify", "--json")
    assert verified.returncode == 1
    assert [damage["id"] for damage in json.loads(verified.stdout)["damaged"]] == cells[:1]


def test_accepting_the_loss_of_a_catalogs_newest_file_keeps_what_it_carried_before(stack, http):
    def catalog_files():
        return set(paths_in(stack.data, "bucket/shards/0/[0-9]*/**/*.ltx"))

    carried, replicated = cells = cells_on(0, 2, 2, "cell")
    append(http, replicated, "replicated").raise_for_status()
    http.post(f"/{replicated}/backup").raise_for_status()
    for cell in cells:
        append(http, cell, "kept").raise_for_status()
    assert wait_for_a_round(stack).carried_cells == 2
    earlier = catalog_files()
    append(http, carried, "lost").raise_for_status()
    wait_for_a_round(stack)
    assert not replica_files(stack, carried)
    garble(catalog_files() - earlier)
    stack.kill_worker()

    assert "damaged" in str(first_shard(stack, lambda shard: shard.state == "stopped", "a stop").problems)
    repaired = stack.cli("repair", "--shard", 0, "--accept-loss")
    assert repaired.returncode == 0, repaired.stderr
    stack.wait_ready()
    assert payloads(http, carried) == ["kept"]
    assert payloads(http, replicated) == ["replicated", "kept"]
    assert {cell["id"] for cell in http.get(f"{stack.url}/api/v1/cells").json()["cells"]} == set(cells)
    assert append(http, carried, "next").json()["event"]["sequence"] == 2
    wait_for_a_round(stack)
    assert stack.cli("verify").returncode == 0
