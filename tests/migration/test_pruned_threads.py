"""Threads that 0.2.0 pruned, or whose records it moved, import and restore. `freeze_pruned.py` made them."""

import json
import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from cellq import Client, RecordQuery
from cellq.adapters.langgraph import CellqSaver
from cellq_core import limits
from cellq_worker import stored
from cellq_worker.settings import WorkerSettings
from cellq_worker.snapshots import restoring
from cellq_worker.snapshots.archive import Archive
from cellq_worker.verify import verify
from tests.integration.adapters.graphs import chat, on

FROZEN = Path(__file__).parent / "pruned-0.2.0"
SAID = {
    "checkpointed": ["<one>", "reply 1", "<two>", "reply 3", "<three>", "reply 5"],
    "restored": ["<one>", "reply 1", "<three>", "reply 3"],
    "delta": ["<one>", "reply 1", "<two>", "reply 3", "reply 5"],
    "records": ["<one>", "reply 1", "<three>", "reply 3"],
}


@pytest.fixture
def client(stack):
    with Client(stack.url) as opened:
        yield opened


@pytest.fixture
def saver(client):
    return CellqSaver(client, prefix=uuid4().hex)


@pytest.fixture
def archive(tmp_path):
    return Archive(shutil.copytree(FROZEN / "snapshot", tmp_path / "snapshot").as_uri())


def from_snapshot(archive, thread):
    async def read():
        cell_id = f"langgraph/{thread}"
        async with restoring.exported(archive, archive.at(None), "default", cell_id, None) as path:
            return json.loads(path.read_bytes())

    return stored.run(read())


@pytest.mark.parametrize("thread", SAID)
def test_an_export_and_a_snapshot_give_the_thread_back(client, saver, archive, thread):
    graph = chat(saver, state="delta" if thread == "delta" else "list")
    documents = {"export": FROZEN / f"{thread}.json", "snapshot": from_snapshot(archive, thread)}
    for name, document in documents.items():
        cell = client.import_cell(document, saver.cell_id(name))
        assert [message["content"] for message in cell.context()] == SAID[thread]
        said = graph.invoke({"messages": ["more"]}, on(name))["messages"]
        assert [message.content for message in said[:-1]] == [*SAID[thread], "more"]


def test_the_command_line_calls_the_snapshot_sound_and_restores_from_it(stack, client, archive, tmp_path):
    place, copy = str(tmp_path / "snapshot"), uuid4().hex
    assert stored.run(restoring.check(archive, archive.at(None), lambda *_: None)) == []
    done = stack.cli("snapshot", "restore", place, "--cell", "langgraph/restored", "--id", copy)
    assert done.returncode == 0, done.stderr
    assert [message["content"] for message in client.cell(copy).context()] == SAID["restored"]


def test_a_snapshot_or_a_bucket_whose_cells_would_not_import_is_not_called_sound(
    archive, tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "CELL_BYTES", 100)
    problems = stored.run(restoring.check(archive, archive.at(None), lambda *_: None))
    assert ["cannot be restored. The export cannot be imported" in each for each in problems] == [True] * 4
    bucket = shutil.copytree(FROZEN.parent / "format-2" / "bucket", tmp_path / "bucket")
    report = stored.run(verify(WorkerSettings(bucket_url=bucket.as_uri()), lambda *_: None))
    assert "langgraph/replicated" in [
        each.id for each in report.damaged if "cannot be imported" in each.reason
    ]


def test_a_record_that_a_restore_took_away_is_back(client, saver):
    cell = client.import_cell(FROZEN / "records.json", saver.cell_id("t"))
    saver.prune(["t"])
    (page,) = cell.read([RecordQuery(prefix=b"contract")]).results
    assert [(record.key, record.value) for record in page.records] == [(b"contract.pdf", b"signed")]


def test_pruning_again_erases_what_was_removed_from_a_delta_channel(client, saver):
    cell = client.import_cell(FROZEN / "delta.json", saver.cell_id("t"))
    saver.prune(["t"])
    (page,) = cell.read([RecordQuery(prefix=b"")]).results
    assert "<three>" not in str((page.records, cell.events(branch="all")))
    state = chat(saver, state="delta").get_state(on("t")).values
    assert [message.content for message in state["messages"]] == SAID["delta"]
