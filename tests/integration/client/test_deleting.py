"""The trash, deleting a user, and retention, through the client and the command line."""

import json
import shutil
import time

import pytest

from cellq import CellExists, CellNotFound, Client, Defaults, InvalidRequest
from cellq_ops.data_dir import DataDir
from tests.support.programs import wait_until


def test_a_deleted_cell_is_listed_in_the_trash_and_comes_back_everywhere(client, cell, name):
    cell.append("note", f"find {name}", defaults=Defaults(f"{name}/owner"))
    cell.update(metadata={"big": 2**70})
    before, cursor = cell.info(), client.changes("now").cursor
    cell.delete()
    [trashed] = client.trash(caller_id=f"{name}/owner")
    assert (trashed.id, trashed.metadata, trashed.event_sequence) == (name, {"big": 2**70}, 1)
    assert (trashed.undelete_until - trashed.deleted_at).total_seconds() == 1800
    assert (client.search(name), client.list_cells(id_prefix=name)) == ([], [])
    assert [change.deleted for change in client.changes(cursor, id_prefix=name)] == [True]

    assert cell.undelete() == before
    assert [hit.cell_id for hit in client.search(name)] == [name]
    assert [change.cell for change in client.changes(cursor, id_prefix=name)] == [before]
    with pytest.raises(CellExists):
        cell.undelete()
    cell.delete(now=True)
    assert client.trash(id_prefix=name) == []
    with pytest.raises(CellNotFound):
        cell.undelete()


def test_the_trash_is_paged_and_a_users_cells_go_there_unless_it_is_now(client, name):
    ids, caller = [f"{name}-{number}" for number in range(5)], f"{name}/../ü"
    for cell_id in ids:
        client.create(cell_id, kind=cell_id, caller_id=caller)
    client.create(name, caller_id=f"{caller}2")
    report = client.delete_caller(caller, idempotency_key=name)
    assert (sorted(report.cells), report.store_items, report.memories) == (ids, 0, 0)
    first = client.trash(id_prefix=name, limit=3)
    assert sorted(each.id for each in first + client.trash(id_prefix=name, cursor=first.next_cursor)) == ids
    client.cell(ids[0]).undelete()
    assert client.delete_caller(caller, idempotency_key=name) == report
    assert client.cell(ids[0]).exists()
    assert sorted(client.delete_caller(caller, now=True).cells) == ids
    assert (client.trash(id_prefix=name), [c.id for c in client.list_cells(id_prefix=name)]) == ([], [name])


def test_bad_values_are_named(client, cell):
    calls = {
        "caller_id": [lambda: client.delete_caller(""), lambda: cell.update(caller_id="")],
        "idle_seconds": [lambda: client.set_retention(0), lambda: client.create(idle_seconds=-1)],
        "cursor": [lambda: client.trash(cursor=f"1.{'0' * 32}")],
    }
    for what, call in ((what, call) for what, some in calls.items() for call in some):
        with pytest.raises(InvalidRequest, match=what):
            call()


def test_a_search_is_not_misled_by_the_cell_that_had_the_id_between(stack, name):
    with Client(stack.url) as client:
        cell = client.cell(name)
        cell.append("note", f"first{name}")
        cell.delete()
        cell.append("note", f"second{name}")
        cell.delete(now=True)
        cell.undelete()
        assert [len(client.search(f"{word}{name}")) for word in ("first", "second")] == [1, 0]


def test_a_default_says_what_it_would_expire_and_spares_cells_in_use_and_other_workspaces(stack, name):
    def cellq(*args, status=0):
        done = stack.cli(*args, "--url", stack.redis_url, "--workspace", name, input="")
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    with (
        Client(stack.redis_url, workspace=name) as client,
        Client(stack.redis_url, workspace=f"{name}2") as other,
    ):
        for cell_id in "idle", "cold", "busy":
            client.cell(cell_id).append("note", 1)
        client.create("own", idle_seconds=3600)
        client.create("short", idle_seconds=1)
        other.create("idle")
        client.cell("cold").evict()
        time.sleep(2)
        client.cell("busy").lock(ttl_seconds=600).__enter__()
        assert [each.id for each in client.trash()] == ["short"]
        assert "would expire 2 cells" in cellq("retention", "2s", status=1)
        assert client.retention().idle_seconds is None
        cellq("retention", "2s", "--yes")
        wait_until(lambda: {c.id for c in client.list_cells()} == {"busy", "own"}, "the idle cells to expire")
        client.create("later")
        wait_until(lambda: not client.cell("later").exists(), "a later cell to expire")
        assert json.loads(cellq("retention", "off", "--json")) == {"idle_seconds": None, "expiring_cells": 0}
        assert "later" in cellq("trash")
        client.create("later")
        assert "'later' is in use" in cellq("undelete", "--all", status=1)
        assert (len(client.cell("cold").events()), other.cell("idle").exists()) == (1, True)


def test_undelete_works_after_losing_every_worker_and_after_losing_redis(new_stack):
    stack = new_stack(workers=2, CELLQ_SHARDS="2", CELLQ_LEASE_SECONDS="1")
    with Client(stack.url) as client:
        cells = [client.cell(cell_id) for cell_id in ("carried", "replicated", "replicated after")]
        for cell in cells:
            cell.append("note", cell.id)
        exports = [cell.export() for cell in cells]

        def delete_all():
            cells[1].evict()
            for cell in cells:
                cell.delete()

        def undelete_all():
            assert {each.id for each in client.trash()} == {cell.id for cell in cells}
            for cell in cells:
                cell.undelete()
            assert [cell.export() for cell in cells] == exports

        delete_all()
        stack.kill()
        shutil.rmtree(stack.data / "workers")
        stack.start()
        undelete_all()
        delete_all()
        stack.stop()
        for folder in (DataDir(stack.data).redis, stack.data / "workers"):
            shutil.rmtree(folder)
        stack.start()
        undelete_all()
