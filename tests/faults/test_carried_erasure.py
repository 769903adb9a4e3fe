"""Erasure reaches commands that only a catalog carries, and keeps its deadline under a fleet's load."""

import secrets
import shutil
import time
from contextlib import closing

import pytest

from cellq_core.identity import DEFAULT_WORKSPACE, cell_name
from cellq_ops.data_dir import DataDir
from tests.faults.load import Caller, Crowd
from tests.integration.worker.test_erasure import in_any_restore, on_disk
from tests.support.fleet import read_status
from tests.support.programs import paths_in, wait_until

ERASE_SECONDS = 60


def plant(caller, *cells):
    """Each cell gets a marker of its own, and then an event that is to stay."""
    markers = {cell: secrets.token_hex(12) for cell in cells}
    for cell, marker in markers.items():
        for payload in (marker, "stays"):
            caller.insist("POST", f"/{cell}/events", {"event_type": "t", "payload": payload})
    return markers


def has_replica(stack, cell):
    return any(paths_in(stack.data, f"bucket/cells/*/{cell_name(DEFAULT_WORKSPACE, cell)}.*/**/*.ltx"))


def wait_for_a_round(stack):
    """Until each shard's catalog holds all that was written before."""
    since = time.monotonic()

    def confirmed():
        waited_seconds, shards = time.monotonic() - since, read_status(stack.redis_url)
        return shards and all(shard.replication_lag_seconds <= waited_seconds for shard in shards)

    wait_until(confirmed, "a round", pause_seconds=0.2)


def assert_redacted(caller, cell):
    events = caller.insist("GET", f"/{cell}/events")["events"]
    assert [event["payload"] for event in events] == [{"redacted": True}, "stays"]


@pytest.mark.soak
def test_carried_markers_are_erased_though_the_worker_is_killed_before_the_scrub(new_stack, tmp_path):
    stack = new_stack(CELLQ_ERASE_SECONDS="20", CELLQ_SHARDS="1", CELLQ_LEASE_SECONDS="1")

    def restorable():
        return in_any_restore(stack, markers, tmp_path / "scratch")

    # A file in place of the folder fails every replica, so no scrub can come before the kill.
    (obstacle := stack.data / "bucket" / "cells").touch(exist_ok=False)
    with closing(Caller([stack.port], 0)) as caller:
        markers = plant(caller, "redacted", "deleted", "kept")
        caller.insist("POST", "/redacted/redact", {"sequences": [1]})
        caller.insist("DELETE", "/deleted")
        wait_until(lambda: not read_status(stack.redis_url)[0].backlog_bytes, "the log to be trimmed")
        stack.kill()
        obstacle.unlink()
        assert restorable() == markers.keys()
        shutil.rmtree(DataDir(stack.data).worker(0))
        stack.start()

        def left():
            return on_disk(stack.data, markers) | restorable()

        # The wait ends before the cells count as quiet, which would scrub them too.
        wait_until(lambda: left() == {"kept"}, lambda: f"{left()} to be erased", pause_seconds=1)
        assert not has_replica(stack, "kept")
        assert_redacted(caller, "redacted")
        assert caller.request("GET", "/deleted")[0] == 404


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_erasure_keeps_its_deadline_beside_thousands_of_carried_cells(new_stack, tmp_path):
    stack = new_stack(CELLQ_ERASE_SECONDS=str(ERASE_SECONDS))
    cells = [f"crowd-{number}" for number in range(3000)]
    carried, replicated = ([f"{kind}-{number}" for number in range(16)] for kind in ("carried", "replicated"))
    redacted, deleted = carried[::2] + replicated[::2], carried[1::2] + replicated[1::2]
    with Crowd([stack.port], cells, lap_seconds=10) as crowd, closing(Caller([stack.port], 0)) as caller:
        markers = plant(caller, *carried, *replicated, "kept")
        for cell in replicated:
            caller.insist("POST", f"/{cell}/backup")
        wait_for_a_round(stack)
        assert [cell for cell in markers if has_replica(stack, cell)] == replicated
        assert in_any_restore(stack, markers, tmp_path / "scratch") == markers.keys()

        deadline, writes = time.monotonic() + ERASE_SECONDS, crowd.totals()["acknowledged"]
        for cell in redacted:
            caller.insist("POST", f"/{cell}/redact", {"sequences": [1]})
        for cell in deleted:
            caller.insist("DELETE", f"/{cell}")
        # The first erasure's deadline is held against all of them.
        time.sleep(deadline - 1 - time.monotonic())
        shards = read_status(stack.redis_url)
        # With every process dead, the search may take as long as it likes.
        stack.kill()
        writes = crowd.totals()["acknowledged"] - writes
        left = on_disk(stack.data, markers) | in_any_restore(stack, markers, tmp_path / "scratch")
        stack.start()
        print(f"\n{writes} appends came between the erasures and their deadline.")
        assert left == {"kept"}
        assert writes > len(cells)
        assert sum(shard.carried_cells for shard in shards) >= len(cells)
        assert not any(shard.pending_erasures for shard in shards)
        for cell in redacted:
            assert_redacted(caller, cell)
