"""What the trash gives back, and what erasure reaches there, through the client and the command line."""

import json
import time
from uuid import uuid4

import pytest

from cellq import CellExists, CellNotFound, Client, Conflict, Defaults, InvalidRequest
from cellq.adapters.langgraph import CellqStore


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


def write(cell, text, caller_id=None):
    cell.append("note", text, defaults=Defaults(caller_id))
    return cell


def notes(cell):
    return [event.payload for event in cell.events()]


def causes(client, prefix):
    return sorted((each.id.removeprefix(prefix), each.cause) for each in client.trash(id_prefix=prefix))


def test_a_bulk_undelete_brings_back_no_erased_user_and_no_cell_whose_time_is_up(stack, name):
    def undelete(*args):
        done = stack.cli("undelete", *args)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with Client(stack.url) as client:
        ada, bob, cell = f"{name}-ada", f"{name}-bob", lambda suffix: client.cell(name + suffix)
        client.create(f"{name}ttl", ttl_seconds=1, idle_seconds=600)
        client.create(f"{name}idle", ttl_seconds=600, idle_seconds=1)
        client.create(f"{name}late", ttl_seconds=1).delete()
        client.create(f"{name}brief", ttl_seconds=1, caller_id=ada)
        write(cell("mistake"), "older").delete()
        write(cell("mistake"), "newer").delete()
        write(cell("before"), "hers", ada).delete()
        write(cell("over"), "his", bob).delete()
        write(cell("over"), "hers", ada)
        client.delete_caller(ada)
        write(cell("under"), "before it had an owner").delete()
        write(cell("under"), "hers", f"{name}-eve")
        client.delete_caller(f"{name}-eve", now=True)
        time.sleep(1.05)
        assert causes(client, name) == [
            ("before", "caller"),
            ("brief", "caller"),
            ("idle", "idle"),
            ("late", "ttl"),
            ("mistake", "deleted"),
            ("mistake", "deleted"),
            ("over", "caller"),
            ("over", "deleted"),
            ("ttl", "ttl"),
            ("under", "caller"),
        ]

        said = undelete("--prefix", name)
        assert "Undeleted 2 cells." in said
        assert "Passed over 2 cells whose TTL has run out" in said
        assert "Passed over 4 cells of deleted users" in said
        assert {each.id for each in client.list_cells(id_prefix=name)} <= {f"{name}idle", f"{name}mistake"}
        assert notes(cell("mistake")) == ["newer"]

        undelete("--caller-id", bob)
        assert notes(cell("over")) == ["his"]
        cell("over").delete(now=True)
        report = json.loads(undelete("--caller-id", ada, "--json"))
        assert sorted(report["undeleted"]) == [f"{name}before", f"{name}over"]
        assert report["passed_over"] == {"ttl": [f"{name}brief"], "caller": []}

        older = client.trash(id_prefix=f"{name}mistake")[0].deleted_at
        undelete(f"{name}mistake", "--deleted-at", older.isoformat(), "--replace")
        assert notes(cell("mistake")) == ["older"]


def test_any_copy_comes_back_and_takes_the_place_of_a_live_cell_only_if_asked(client, cell, name):
    for turn in range(4):
        write(cell, turn).delete()
    write(cell, "straggler")
    oldest = client.trash(id_prefix=name)[-1].deleted_at
    with pytest.raises(CellExists, match="replace"):
        cell.undelete(deleted_at=oldest)
    with pytest.raises(CellNotFound):
        cell.undelete(deleted_at=oldest.replace(year=2001), replace=True)
    with pytest.raises(Conflict, match="deleted"):
        cell.undelete(replace=True, unless=["deleted"])
    assert notes(cell) == ["straggler"]

    back = cell.undelete(deleted_at=oldest, replace=True, idempotency_key="back")
    assert cell.undelete(deleted_at=oldest, replace=True, idempotency_key="back") == back
    assert (notes(cell), len(client.trash(id_prefix=name))) == ([0], 4)
    cell.undelete(replace=True)
    assert (notes(cell), [hit.cell_id for hit in client.search("straggler", id_prefix=name)]) == (
        ["straggler"],
        [name],
    )


def test_one_copy_is_erased_and_the_live_cell_stays(client, cell, name):
    write(cell, "first").delete()
    write(cell, "second").delete()
    write(cell, "live")
    second, first = (each.deleted_at for each in client.trash(id_prefix=name))
    with pytest.raises(InvalidRequest, match="now"):
        cell.delete(deleted_at=second)
    cell.delete(now=True, deleted_at=second)
    with pytest.raises(CellNotFound):
        cell.delete(now=True, deleted_at=second)
    assert (notes(cell), [each.deleted_at for each in client.trash(id_prefix=name)]) == (["live"], [first])


def test_deleting_a_user_erases_their_items_from_a_store_in_the_trash(stack, name):
    with Client(stack.redis_url, workspace=name) as client:
        store = CellqStore(client, caller_id=lambda namespace: namespace[1])
        for user in "ada", "bob":
            store.put(("users", user), "likes", {"tea": user})
        [cell] = [client.cell(each.id) for each in client.list_cells(kind="*")]
        cell.delete()
        store.put(("users", "ada"), "later", {})
        assert client.delete_caller("ada").store_items == 2
        cell.undelete(replace=True)
        assert [item.value for item in store.search(("users",))] == [{"tea": "bob"}]


def test_a_redaction_names_the_forks_in_the_trash_and_reaches_them(client, cell, name):
    write(cell, "secret")
    gone, reused = cell.fork(f"{name}gone"), cell.fork(f"{name}reused")
    between = cell.fork(f"{name}between")
    far = between.fork(f"{name}far")
    between.delete(now=True)
    for fork in gone, reused, far:
        fork.delete()
    write(reused, "another's")

    forks = cell.redact([1])
    assert sorted(forks) == [far.id, gone.id]
    assert sorted(each.id for each in forks.trashed) == [far.id, gone.id, reused.id]
    for fork in forks:
        client.cell(fork).redact([1])
    [covered] = (each for each in forks.trashed if each.id == reused.id)
    reused.redact([1], deleted_at=covered.deleted_at)
    assert notes(reused) == ["another's"]
    for fork in gone, reused, far:
        fork.undelete(replace=True)
        assert notes(fork) == [{"redacted": True}]


@pytest.mark.parametrize("now", [False, True])
def test_deleting_a_user_finds_the_forks_from_before_their_cell_had_an_owner(client, cell, name, now):
    ada = uuid4().hex
    write(cell, "of an earlier cell with this id").fork(f"{name}unrelated")
    cell.delete(now=True)
    time.sleep(0.002)
    write(cell, "hers")
    trashed = cell.fork(f"{name}trashed")
    trashed.fork(f"{name}far")
    trashed.delete()
    cell.fork(f"{name}bobs").update(caller_id="bob")
    cell.fork(f"{name}near")
    cell.update(caller_id=ada)

    client.delete_caller(ada, now=now)
    assert {each.id for each in client.list_cells(id_prefix=name)} == {f"{name}unrelated", f"{name}bobs"}
    assert causes(client, name) == [(each, "caller") for each in ("", "far", "near", "trashed") if not now]


def test_a_fork_is_a_users_by_the_very_cell_that_it_descends_from(client, cell, name):
    between = write(cell, "hers").fork(f"{name}between")
    between.fork(f"{name}far")
    between.delete(now=True)
    exported = cell.fork(f"{name}imported")
    document = exported.export()
    exported.delete(now=True)
    client.import_cell(document, id=exported.id)
    time.sleep(0.002)
    cell.clear()
    cell.update(caller_id=name)
    cell.delete()
    write(cell, "another's").fork(f"{name}unrelated")
    cell.undelete(replace=True)

    assert sorted(client.delete_caller(name, now=True).cells) == [name, f"{name}far", f"{name}imported"]
    assert [each.id for each in client.list_cells(id_prefix=name)] == [f"{name}unrelated"]
