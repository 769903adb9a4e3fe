"""A cluster that names a refusal takes no writes, and says why. A failed `enqueue` leaves no hole."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager

import pytest
import redis

from cellq import AsyncClient, CellClosed, Client, Unavailable
from cellq_core.redis import names
from tests.support.programs import wait_until
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("refusal") / "data", CELLQ_LEASE_SECONDS="1") as running:
        yield running


@contextmanager
def refusing(stack):
    with redis.Redis.from_url(stack.redis_url) as server:
        server.config_set("appendfsync", "everysec")
        try:
            yield wait_until(lambda: server.hget(names.CLUSTER, "refusal"), "the refusal").decode()
        finally:
            server.config_set("appendfsync", "always")
            wait_until(lambda: not server.hexists(names.CLUSTER, "refusal"), "the refusal to end")


def test_a_write_fails_at_once_with_the_clusters_sentence_and_reads_go_on(stack, url, name):
    # A client that tried again until this deadline would outlast the test's own.
    with Client(url, timeout_seconds=3600) as client:
        cell = client.cell(name)
        cell.append("note", "before")
        with refusing(stack) as sentence:
            with pytest.raises(Unavailable) as refused:
                cell.append("note", "refused")
            assert str(refused.value) == sentence
            assert [event.payload for event in cell.events()] == ["before"]
        cell.append("note", "after")
        assert [event.payload for event in cell.events()] == ["before", "after"]


def test_no_write_builds_on_a_failed_enqueue_until_a_flush_has_reported_it(stack, client, cell):
    cell.append("note", "first")
    with refusing(stack):
        cell.enqueue("note", "A")
        assert len(cell.events()) == 1
    for write in (lambda: cell.append("note", "B"), lambda: cell.set("k", 1), cell.checkpoint, cell.fork):
        with pytest.raises(Unavailable, match="flush"):
            write()
    assert cell.redact([1]) == []
    with pytest.raises(Unavailable, match="appendfsync always"):
        cell.flush()
    assert cell.append("note", "A").sequence == 2


def test_a_cell_that_refused_an_enqueue_can_be_reopened_and_deleted(cell):
    cell.append("note", "first")
    cell.close("success")
    cell.enqueue("note", "A")
    cell.reopen()
    with pytest.raises(CellClosed, match="flush"):
        cell.append("note", "B")
    cell.delete()
    with pytest.raises(CellClosed):
        cell.flush()


def test_an_enqueue_that_failed_as_its_loop_ended_leaves_no_hole_on_the_next(stack, url, name, caplog):
    cell = AsyncClient(url).cell(name)
    with refusing(stack):
        asyncio.run(cell.enqueue("note", "A"))
    assert "Enqueued events failed" in caplog.text
    with pytest.raises(Unavailable, match="flush"):
        asyncio.run(cell.append("note", "B"))
    with pytest.raises(Unavailable, match="appendfsync always"):
        asyncio.run(cell.flush())
    assert asyncio.run(cell.append("note", "A")).sequence == 1


def test_close_raises_what_stopped_an_enqueue_and_a_programs_end_prints_it(stack, url, name):
    code = "import sys, cellq\ncell = cellq.Client(sys.argv[1]).cell(sys.argv[2])\ncell.enqueue('note', 'A')"
    with refusing(stack):
        with pytest.raises(Unavailable, match="appendfsync always"), Client(url) as client:
            client.cell(name).enqueue("note", "A")
        ended = subprocess.run([sys.executable, "-c", code, url, name], capture_output=True, text=True)
    assert f"The last 1 events enqueued on {name!r} are not acknowledged" in ended.stderr
