"""`cellq export --all`, read with DuckDB, and `cellq changes`."""

import json
import shutil
import sqlite3
from contextlib import closing
from uuid import uuid4

import duckdb
import pytest
from msgspec import Raw

from cellq import Client, CursorExpired, InvalidRequest, Unavailable
from cellq_ops.tables import refresh as refreshing
from cellq_ops.tables.folder import Folder, open_folder
from tests.support import spellings

FORMATS = pytest.mark.parametrize("form", ["parquet", "jsonl"])


@pytest.fixture
def workspace():
    return uuid4().hex


@pytest.fixture
def own(stack, workspace):
    with Client(stack.redis_url, workspace=workspace) as client:
        yield client


@pytest.fixture
def run(stack, workspace):
    return lambda *args, **options: stack.cli(
        *args, "--url", stack.redis_url, "--workspace", workspace, **options
    )


def refresh(client, folder, form="jsonl"):
    return refreshing.refresh(client, folder, form, lambda *_: None)


def select(columns, folder, table, rest=""):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        suffix = next((folder / table).iterdir()).suffix
        return db.sql(f"SELECT {columns} FROM '{folder}/{table}/*{suffix}' {rest}").fetchall()


def assert_true(client, folder):
    cells = sorted(client.list_cells(kind="*"), key=lambda info: info.id)
    assert select("cell_id, outcome", folder, "cells", "ORDER BY 1") == [(c.id, c.outcome) for c in cells]
    events = [event for info in cells for event in client.cell(info.id).events(branch="all", raw=True)]
    expected = [
        (event.cell_id, event.sequence, bytes(event.payload).decode().replace("\\udc88", "\\ufffd"))
        for event in events
    ]
    assert select("cell_id, sequence, payload", folder, "events", "ORDER BY 1, 2") == expected


@FORMATS
def test_tables_hold_every_event_and_follow_erasures(own, run, tmp_path, form):
    cell = own.create("a/b", metadata={"n": 2**70})
    cell.append("user_message", Raw(b'{"content":\n"half \\udc88", "n": 1.0}'))
    uses = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in ("price", "stock")]
    cell.append("agent_message", {"content": uses})
    results = [
        {"type": "tool_result", "tool_use_id": n, "content": n, "is_error": n == "stock"}
        for n in ("price", "stock")
    ]
    cell.append("user_message", {"content": results})
    cell.append("agent_message", {"content": "the secret"}, parent_sequence=1)
    own.create("gone", metadata="the secret").append("note", "the secret")
    own.cell("same").append("note", 1)

    def export():
        return json.loads(run("export", "--all", tmp_path, "--format", form, "--json").stdout)

    assert export() == {"cells": 3, "read": 3, "gone": 0, "failures": []}
    assert_true(own, tmp_path)
    assert select(
        "active, role, text, tool, ok, len(tools)", tmp_path, "events", "WHERE cell_id = 'a/b'"
    ) == [
        (True, "user", "half ?", None, None, 0),
        (False, "assistant", "", "price", None, 2),
        (False, "tool", "price\nstock", "stock", False, 2),
        (True, "assistant", "the secret", None, None, 0),
    ]
    cell.redact([4])
    own.cell("gone").delete()
    assert export() == {"cells": 2, "read": 1, "gone": 1, "failures": []}
    assert_true(own, tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert len(files) - len(list(tmp_path.glob(".cellq/record*"))) == 2
    assert not any(b"secret" in data for data in files.values())
    assert refresh(own, tmp_path, form).read == 0
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == files.keys()


# JSON that not every parser takes, and the text that a query gives for it.
ODD = {
    r'"a\ud800b\uDC00"': "a\ufffdb\ufffd",
    r'"\ud83d\ud83d\ude00\ude00"': "\ufffd😀\ufffd",
    r'"\\ud800 \\\ud800"': "\\ud800 \\\ufffd",
    r'{"\udfff":1}': '{"\ufffd":1}',
    r'"a\u0000b"': "a\0b",
    "1e999": "1e999",
    "9" * 5000: "9" * 5000,
    "[" * 190 + "]" * 190: "[" * 190 + "]" * 190,
    '{"a":1,"a":2}': '{"a":1,"a":2}',
}


@FORMATS
def test_no_payload_or_metadata_keeps_a_query_from_reading_the_table(own, tmp_path, form):
    for number, odd in enumerate(ODD):
        value = Raw(b'{"content":%b}' % odd.encode())
        own.create(f"c{number}", metadata=value).append("user_message", value)
    refresh(own, tmp_path, form)
    for table, column in ("events", "payload"), ("cells", "metadata"):
        found = select(f"{column}->>'content'", tmp_path, table, "ORDER BY cell_id")
        assert found == [(text,) for text in ODD.values()]


def test_tables_that_0_2_0_wrote_are_written_again_once(own, tmp_path):
    own.cell("a").append("note", 1)
    refresh(own, tmp_path)
    with closing(sqlite3.connect(tmp_path / ".cellq" / "record")) as record:
        record.execute("PRAGMA user_version = 0")
    assert [refresh(own, tmp_path).read for _ in range(2)] == [1, 0]
    assert_true(own, tmp_path)


def test_every_frameworks_results_are_named_after_their_tools(own, run, tmp_path):
    names = "CHAT", "ANTHROPIC", "GEMINI", "LANGCHAIN", "SHAREGPT"
    files = [{"id": name, "messages": getattr(spellings, name)} for name in names]
    files.append({"id": "RESPONSES", "input": spellings.RESPONSES})
    assert run("import", "-", input="\n".join(map(json.dumps, files))).returncode == 0
    refresh(own, tmp_path, "parquet")
    found = select("cell_id, unnest(tools)", tmp_path, "events")
    for name in (*names, "RESPONSES"):
        uses = sorted((use["tool"], use["ok"] is None) for cell_id, use in found if cell_id == name)
        assert uses == [("price", False), ("price", True), ("stock", False), ("stock", True)], name


@FORMATS
@pytest.mark.parametrize("step", ["add_part", "remove", "publish"])
def test_a_run_that_is_cut_short_is_completed_by_the_next(own, tmp_path, monkeypatch, form, step):
    monkeypatch.setattr(refreshing, "PART_BYTES", 4000)
    for number in range(12):
        own.cell(f"c{number}").append("note", "x" * 500)
    refresh(own, tmp_path, form)
    for number in range(0, 12, 3):
        own.cell(f"c{number}").append("note", "y" * 500)
    own.cell("c1").delete()

    def cut(*given):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Folder, step, cut)
        with pytest.raises(KeyboardInterrupt):
            refresh(own, tmp_path, form)
    assert len(select("cell_id", tmp_path, "events")) == 12
    refresh(own, tmp_path, form)
    assert_true(own, tmp_path)


def test_tables_recover_from_an_expired_cursor_a_removed_table_and_a_cell_that_fails(
    own, tmp_path, monkeypatch
):
    refresh(own, tmp_path, "parquet")
    assert_true(own, tmp_path)
    for name in "abc":
        own.cell(name).append("note", name)
    refresh(own, tmp_path, "parquet")
    own.cell("a").delete()
    changes, read, expiries = Client.changes, refreshing._read_cell, [CursorExpired("Too old.")]

    def expiring(client, cursor, **options):
        if cursor != "now" and expiries:
            raise expiries.pop()
        return changes(client, cursor, **options)

    def failing(client, work, cell_id):
        if cell_id == "b":
            raise Unavailable("The cell is parked.")
        return read(client, work, cell_id)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "changes", expiring)
        patch.setattr(refreshing, "_read_cell", failing)
        assert refresh(own, tmp_path, "parquet").failures == ["'b' could not be read: The cell is parked."]
    assert_true(own, tmp_path)
    assert refresh(own, tmp_path, "parquet").read == 1
    shutil.rmtree(tmp_path / "events")
    assert refresh(own, tmp_path, "parquet").read == 2
    assert_true(own, tmp_path)


def test_a_folder_that_is_anothers_is_left_alone(own, stack, tmp_path):
    own.cell("a").append("note", 1)
    refresh(own, tmp_path)
    with pytest.raises(InvalidRequest, match="are jsonl"):
        refresh(own, tmp_path, "parquet")
    with Client(stack.url) as other, pytest.raises(InvalidRequest, match="written for another workspace"):
        refresh(other, tmp_path)
    with open_folder(tmp_path, "jsonl"), pytest.raises(InvalidRequest, match="another export"):
        refresh(own, tmp_path)
    shutil.rmtree(tmp_path / ".cellq")
    with pytest.raises(InvalidRequest, match="did not write"):
        refresh(own, tmp_path)
    assert_true(own, tmp_path)


def test_changes_are_printed_with_a_cursor_and_a_cell_as_its_file(own, run, tmp_path):
    own.cell("a").append("note", 1)
    own.cell("b").append("note", 1)
    lines = [json.loads(line) for line in run("changes", "--json").stdout.splitlines()]
    assert sorted((line["cell_id"], line["cell"]["event_sequence"]) for line in lines) == [("a", 1), ("b", 1)]
    own.cell("b").delete()
    assert run("changes", "--cursor", lines[-1]["cursor"]).stdout == "b  deleted\n"
    run("export", "a", "--format", "sqlite", "-o", tmp_path / "a.db")
    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        assert db.execute("SELECT event_type FROM events").fetchall() == [("note",)]
