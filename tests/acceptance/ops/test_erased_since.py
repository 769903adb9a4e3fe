"""No restore and no replay brings back what has been redacted, or deleted with its caller, since."""

import json
import os
import shutil
import signal

import pytest

from cellq import Client, LockLost, ops
from cellq.adapters.langgraph import CellqStore
from cellq_worker.cell.shown import REDACTED
from tests.acceptance.ops.test_snapshots import answer, held_in, refusal, snapshot
from tests.faults.test_one_bucket import SETTINGS
from tests.support.programs import clean_env, run_cellq
from tests.support.stack import Stack

BLANK = json.loads(REDACTED)
SECRETS = b"adas-words", b"adas-item", b"adas-memory", b"adas-early", b"a-password", b"a-pin", b"in-the-trash"


def said(client, cell_id):
    return [event.payload for event in client.cell(cell_id).events()]


def secrets_in(stack, folder):
    """Those in any byte of any cell, as a snapshot of the running cluster has it."""
    snapshot(stack, "create", folder)
    held = held_in(folder)
    return [secret for secret in SECRETS if secret in held]


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A running cluster, and a snapshot from before its erasures."""
    folder = tmp_path_factory.mktemp("erased")
    with Stack(folder / "data", CELLQ_SHARDS="2") as stack, Client(stack.url) as client:
        for caller_id in "ada", "bob":
            client.create(caller_id, caller_id=caller_id)
            client.cell(caller_id).append("note", f"{caller_id}s-words")
            client.memory(caller_id=caller_id).remember(f"{caller_id}s-memory")
            CellqStore(client, caller_id=caller_id).put(("notes",), caller_id, {"text": f"{caller_id}s-item"})
        for cell_id, text in (
            *(("early", "adas-early"), ("chat", "kept"), ("chat", "a-password")),
            *(("trashed", "in-the-trash"), ("reused", "the first"), ("mistake", "wanted")),
        ):
            client.cell(cell_id).append("note", text)
        client.cell("chat").set("pin", "a-pin")
        taken = snapshot(stack, "create", folder / "place")["time"]

        client.cell("early").update(caller_id="ada")
        client.cell("ada").delete(now=True)
        client.delete_caller("ada")
        client.cell("chat").append("note", "not in the snapshot")
        client.cell("chat").redact([2, 3])
        client.cell("chat").commit([ops.redact(keys=["pin"])])
        client.cell("trashed").delete()
        client.cell("trashed").redact([1])
        for cell_id in "reused", "mistake":
            client.cell(cell_id).delete(now=True)
        client.cell("reused").append("note", "the second")
        client.cell("reused").redact([1])
        yield stack, client, folder / "place", taken


def test_a_restored_cluster_lacks_them_and_has_all_else(story, tmp_path):
    stack, _, place, taken = story
    told = snapshot(stack, "restore", place, "--at", taken, "--to", tmp_path / "new/bucket")
    with Stack(tmp_path / "new") as new, Client(new.url) as client:
        assert secrets_in(new, tmp_path / "again") == []
        assert {cell.id: said(client, cell.id) for cell in client.list_cells()} == {
            "bob": ["bobs-words"],
            "chat": ["kept", BLANK],
            "trashed": [BLANK],
            "reused": ["the first"],
            "mistake": ["wanted"],
        }
        assert [each.content for each in client.memory(caller_id="bob").memories()] == ["bobs-memory"]
        assert b"bobs-item" in held_in(tmp_path / "again")
    assert (told["erased_again_cells"], told["erasures_known_until"]) == (6, None)


def test_one_cell_comes_back_without_them_unless_they_are_asked_for(story):
    stack, client, place, taken = story
    restore = "restore", place, "--at", taken, "--cell"
    snapshot(stack, *restore, "chat", "--id", "copy")
    assert (said(client, "copy"), client.cell("copy").get("pin")) == (["kept", BLANK], BLANK)
    assert "--with-erased" in refusal(stack.cli("snapshot", *restore, "ada"))
    snapshot(stack, *restore, "ada", "--id", "asked for", "--with-erased")
    assert said(client, "asked for") == ["adas-words"]


@pytest.mark.parametrize("left", ["the bucket", "a later snapshot"])
def test_they_are_known_without_the_cluster(story, tmp_path, left):
    stack, _, place, taken = story
    place = shutil.copytree(place, tmp_path / "place")
    later = snapshot(stack, "create", tmp_path / "other" if left == "the bucket" else place)["time"]
    env = clean_env(**{"CELLQ_BUCKET_URL": stack.env["CELLQ_BUCKET_URL"]} if left == "the bucket" else {})
    arguments = place, "--at", taken, "--to", tmp_path / "bucket", "--json"
    told = answer(run_cellq("snapshot", "restore", *arguments, env=env, cwd=tmp_path))
    assert told["erased_again_cells"] == 6
    assert told["erasures_known_until"] == (None if left == "the bucket" else later)


@pytest.mark.soak
def test_a_snapshot_from_after_them_is_restored_as_it_is(story, tmp_path):
    stack, client, _, _ = story
    client.create("ada is back", caller_id="ada")
    snapshot(stack, "create", tmp_path / "place")
    assert snapshot(stack, "restore", tmp_path / "place", "--to", tmp_path / "new")["erased_again_cells"] == 0


def test_the_record_of_erasures_is_in_no_listing_and_no_search(story):
    _, client, _, _ = story
    assert not [cell.id for cell in client.list_cells(kind="*") if "erasures" in cell.id]
    assert not [change for change in client.changes() if "erasures" in change.cell_id]
    assert list(client.search("redaction")) == []


@pytest.mark.soak
def test_a_replay_undoes_no_later_deletion_and_erases_no_later_write(new_stack):
    first = new_stack(**SETTINGS)
    with Client(first.url) as client:
        for cell_id in "deleted", "written", "untouched":
            client.cell(cell_id).append("note", "in the bucket")
        for cell_id in "deleted", "written", "untouched":
            client.cell(cell_id).backup()
        client.cell("deleted").append("note", "lost")
        client.cell("written").delete(now=True)
        client.cell("untouched").append("note", "lost")
        client.cell("untouched").redact([2])
        with client.cell("locked").lock() as locked:
            locked.append("note", "in time")
        with pytest.raises(LockLost):
            locked.append("note", "too late")
        client.create("adas", caller_id="ada")
        client.cell("adas").append("note", "adas-words")
    os.kill(worker := first.pids()["worker-0"], signal.SIGSTOP)
    try:
        second = new_stack(CELLQ_BUCKET_URL=(first.data / "bucket").as_uri(), **SETTINGS)
    finally:
        os.kill(worker, signal.SIGCONT)
    assert first.process.wait(60) == 1
    with Client(second.url) as client:
        client.cell("deleted").delete(now=True)
        client.cell("written").append("note", "later")
        client.delete_caller("ada")
        report = json.loads(second.cli("replay", first.data, "--json").stdout)
        assert {cell.id: said(client, cell.id) for cell in client.list_cells()} == {
            "written": ["in the bucket", "later"],
            "untouched": ["in the bucket", BLANK],
            "locked": ["in time"],
        }
    assert sorted(each["id"] for each in report["refused"]) == [
        "adas",
        "adas",
        "deleted",
        "locked",
        "written",
    ]
