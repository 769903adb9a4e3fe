"""`cellq snapshot`, as an operator uses it."""

import gzip
import json
import os
import pty
import re
import secrets
import shutil
import subprocess
from contextlib import suppress

import pytest

from cellq import CellNotFound, Client, Unauthorized
from tests.migration.contents import carry, fill, observe
from tests.support.fleet import read_status
from tests.support.programs import CELLQ, ROOT, clean_env, free_port, run_cellq, spawn, wait_until
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("snapshots") / "data", CELLQ_SHARDS="2") as running:
        yield running


@pytest.fixture
def client(stack):
    with Client(stack.redis_url) as client:
        yield client


def answer(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def snapshot(stack, *args):
    return answer(stack.cli("snapshot", *args, "--json"))


def refusal(done):
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stdout + done.stderr
    return done.stderr


def held_in(place):
    return b"".join(gzip.decompress(path.read_bytes()) for path in place.glob("files/*"))


def test_a_restored_cluster_has_one_of_everything_and_is_its_own(stack, client, tmp_path):
    for part in "replicated", "queued":
        fill(client, part)
        for cell in client.list_cells(kind="*") if part == "replicated" else ():
            client.cell(cell.id).backup()
    carry(client)
    client.cell("carried/plain").lock(ttl_seconds=600).__enter__()
    client.set_retention(10**8)
    seen, place = observe(client), tmp_path / "a place"
    taken = snapshot(stack, "create", place)
    client.cell("too late").append("note", 1)
    assert (taken["whole"], taken["copied_cells"]) == (True, taken["cells"])

    snapshot(stack, "restore", place, "--to", tmp_path / "new" / "bucket", "--shards", "3")
    assert (
        answer(run_cellq("verify", "--json", "--data", tmp_path / "new", env={}))["cells"] == taken["cells"]
    )
    with Stack(tmp_path / "new") as new, Client(new.url) as copy:
        assert observe(copy) == seen
        assert [(s.state, s.problems, s.possible_loss) for s in read_status(new.redis_url)] == [
            ("serving", [], None)
        ] * 3
        assert (copy.queue("frozen").due, copy.retention().idle_seconds) == (2, 10**8)
        assert (copy.cell("carried/plain").holder(), copy.trash()) == (None, [])
        assert ("langgraph/queued", 2) in [(hit.cell_id, hit.sequence) for hit in copy.search("hello")]
        assert copy.cell("carried/plain").append("note", "in the copy").sequence == 4
        assert client.cell("carried/plain").info().event_sequence == 3
        assert "another cluster's" in refusal(new.cli("snapshot", "create", place))


def test_only_changes_are_copied_and_erased_data_goes_with_the_last_snapshot_that_had_it(
    stack, client, tmp_path
):
    marks = {name: secrets.token_hex(12) for name in ("same", "changed", "redacted", "deleted", "reused")}
    for name, mark in marks.items():
        client.cell(name).append("note", mark)
    first = snapshot(stack, "create", tmp_path)
    client.cell("same").evict()
    client.cell("changed").append("note", "more")
    client.cell("redacted").redact([1])
    for name in "deleted", "reused":
        client.cell(name).delete()
    client.cell("reused").append("note", "anew")
    second = snapshot(stack, "create", tmp_path)
    # The fourth is the workspace's record of erasures.
    assert (second["copied_cells"], second["cells"]) == (4, first["cells"] - 1)
    assert [each["time"] for each in snapshot(stack, "list", tmp_path)["snapshots"]] == [
        first["time"],
        second["time"],
    ]

    restore = "snapshot", "restore", tmp_path, "--cell"
    assert f"--at {first['time']}" in refusal(stack.cli(*restore, "deleted"))
    assert "--id" in refusal(stack.cli(*restore, "changed"))
    assert "No snapshot is that old" in refusal(stack.cli(*restore, "changed", "--at", "2001-01-01"))
    snapshot(stack, *restore[1:], "changed", "--at", first["time"], "--id", "as it was")
    assert [event.payload for event in client.cell("as it was").events()] == [marks["changed"]]

    assert snapshot(stack, "create", tmp_path, "--keep", "2")["removed_snapshots"] == 1
    assert {name for name, mark in marks.items() if mark.encode() in held_in(tmp_path)} == {"same", "changed"}


def test_one_that_is_cut_short_is_not_listed_and_the_next_goes_on_and_so_does_a_restore(
    stack, client, tmp_path
):
    for number in range(150):
        client.cell(f"many-{number}").append("note", number)

    def kill_once(condition, *args):
        process = spawn([CELLQ, "snapshot", *args], tmp_path / "log", stack.env)
        wait_until(condition, "the command to be under way", pause_seconds=0.002)
        process.kill()
        assert process.wait() < 0

    place, bucket = tmp_path / "place", tmp_path / "new" / "bucket"
    kill_once(lambda: len([*place.glob("files/*.gz")]) > 5, "create", place)
    assert snapshot(stack, "list", place) == {"snapshots": []}
    assert "has been finished" in refusal(stack.cli("snapshot", "restore", place, "--to", bucket))
    torn, *sound = place.glob("files/*.gz")
    torn.write_bytes(torn.read_bytes()[:-9])
    taken = snapshot(stack, "create", place)
    assert taken["copied_cells"] == taken["cells"] - len(sound)

    kill_once(lambda: any(bucket.glob("cells/1/*")), "restore", place, "--to", bucket)
    env = stack.env | {"CELLQ_BUCKET_URL": bucket.as_uri(), "CELLQ_REDIS_URL": f"{stack.redis_url}?db=1"}
    assert "being restored" in refusal(run_cellq("worker", "--data", tmp_path / "worker", env=env))
    snapshot(stack, "restore", place, "--to", bucket)
    assert answer(run_cellq("verify", "--json", "--data", bucket.parent, env={})) == {
        "cells": taken["cells"],
        "damaged": [],
    }
    for info in client.list_cells(id_prefix="many-"):
        client.cell(info.id).delete(now=True)


def test_damage_on_either_side_is_named_and_spoils_no_other_cell(stack, client, tmp_path):
    cell = client.cell("harmed")
    cell.append("note", 1)
    snapshot(stack, "create", tmp_path)
    victim = next(tmp_path.glob("files/*"))
    victim.write_bytes(b"rot")
    checked = stack.cli("snapshot", "verify", tmp_path)
    assert (checked.returncode, victim.name in checked.stdout) == (1, True)
    assert "is missing" in refusal(stack.cli("snapshot", "restore", tmp_path, "--to", tmp_path / "new"))
    whole = snapshot(stack, "create", tmp_path)
    assert (whole["copied_cells"], snapshot(stack, "verify", tmp_path)["damaged"]) == (1, [])

    cell.append("note", 2)
    before = set(stack.data.glob("bucket/cells/*/*"))
    cell.evict()
    [replica] = set(stack.data.glob("bucket/cells/*/*")) - before
    hidden = shutil.move(replica, tmp_path / "hidden")
    done = stack.cli("snapshot", "create", tmp_path, "--keep", "1")
    shutil.move(hidden, replica)
    assert (done.returncode, "harmed" in done.stdout) == (1, True)
    listed = snapshot(stack, "list", tmp_path)["snapshots"]
    assert [(each["whole"], each["cells"]) for each in listed] == [
        (True, whole["cells"]),
        (False, whole["cells"]),
    ]
    snapshot(stack, "restore", tmp_path, "--cell", "harmed", "--id", "earlier")
    assert len(client.cell("earlier").events()) == 1


def test_mistaken_places_are_refused_and_left_as_they_were(stack, tmp_path):
    bucket, place = stack.data / "bucket", tmp_path / "place"
    snapshot(stack, "create", place)
    old_copy = shutil.copytree(bucket, tmp_path / "copy", ignore=shutil.ignore_patterns("pulses", "cells"))
    stack.cli("import", "-", input='{"messages": [{"role": "user", "content": "since the copy"}]}')
    for args, env, sentence in (
        (("create", bucket), {}, "a cluster's bucket"),
        (("create", "ftp://host/path"), {}, "snapshots' URL"),
        (("create", place), {"CELLQ_BUCKET_URL": old_copy.as_uri()}, "not the one"),
        (("list", tmp_path / "typo"), {}, "no snapshots"),
        (("restore", place, "--to", bucket), {}, "in use"),
        (("restore", place, "--to", place), {}, "in use"),
        (("restore", place), {}, "either --to"),
    ):
        assert sentence in refusal(stack.cli("snapshot", *args, env=env))
    assert not (tmp_path / "typo").exists()
    assert len(snapshot(stack, "list", place)["snapshots"]) == 1


@pytest.mark.parametrize("command", [["verify"], ["snapshot", "create", "place"]], ids=lambda words: words[0])
def test_a_terminal_shows_a_progress_bar(stack, client, tmp_path, command):
    client.cell("shown").append("note", 1)
    client.cell("shown").backup()
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [CELLQ, *command], env=stack.env | {"TERM": "xterm"}, stderr=theirs, cwd=tmp_path
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert (process.returncode, bool(re.search(rb"(Verifying|Copying).*\d+/\d+", shown))) == (0, True)


def test_the_recovery_drill_runs_as_it_is_written(stack, client, tmp_path):
    script = re.search(r"```sh drill\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)[1]
    env = stack.env | {"BACKUPS": str(tmp_path / "backups"), "no_proxy": "*"}
    env["PATH"] = f"{os.path.dirname(CELLQ)}:{env['PATH']}"
    script = "trap 'jobs -p | xargs -r kill' EXIT\n" + script.replace("8081", str(free_port()))
    done = subprocess.run(
        ["bash", "-eu", "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("Still there?")) == (0, 2), done.stdout + done.stderr
    with pytest.raises(CellNotFound):
        client.cell("drill").info()


@pytest.mark.soak
def test_the_jobs_keep_a_few_and_no_restore_brings_back_a_revoked_key(new_stack, tmp_path):
    place = tmp_path / "place"
    settings = {
        "CELLQ_SNAPSHOT_URL": place.as_uri(),
        "CELLQ_SNAPSHOT_SECONDS": "1",
        "CELLQ_SNAPSHOT_KEEP": "2",
    }
    stack = new_stack(CELLQ_SHARDS="1", CELLQ_LEASE_SECONDS="1", **settings)
    kept, revoked = (stack.cli("keys", "create").stdout.strip() for _ in range(2))
    with Client(stack.url, api_key=kept) as client:
        client.cell("c").append("note", 1)
    times = set()

    def has_taken_four():
        times.update(path.name for path in place.glob("taken/*.json") if any(place.glob("files/*")))
        return len(times) >= 4 and len([*place.glob("taken/*")]) == 4

    wait_until(has_taken_four, "the jobs to take snapshots, and to keep two")
    assert read_status(stack.redis_url)[0].last_snapshot_at
    snapshot(stack, "create", old := tmp_path / "old")
    stack.cli("keys", "revoke", revoked)
    (place / "snapshots.json").write_text("rot")
    wait_until(
        lambda: "snapshots.json is damaged" in str(read_status(stack.redis_url)[0].problems), "the problem"
    )

    def restore(name, *flags, env=None):
        done = run_cellq(
            "snapshot", "restore", old, "--to", tmp_path / name / "bucket", *flags, env=env, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        return done.stdout, len([*(tmp_path / name).glob("bucket/revoked/*")])

    told, count = restore("alone", env=clean_env())
    assert ("are revoked in it" in told, "work in it" in told, count) == (True, False, 2)
    told, count = restore("at a risk", "--keep-keys", env=clean_env())
    assert ("work in it" in told, count) == (True, 0)
    restore("beside", "--data", stack.data, env=clean_env())
    with Stack(tmp_path / "beside") as new:
        with Client(new.url, api_key=kept) as client:
            assert len(client.cell("c").events()) == 1
        with Client(new.url, api_key=revoked) as client, pytest.raises(Unauthorized):
            client.list_cells()
