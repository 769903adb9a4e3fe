import asyncio
import json
import os
import pty
import random
import shutil
import subprocess
from contextlib import suppress

from cellq import Client
from cellq.adapters.claude import CellqSessionStore
from tests.support.programs import CELLQ
from tests.support.spellings import CHATGPT, CLAUDE


def conversation(seed, turns):
    chance = random.Random(seed)
    messages = [{"role": "system", "content": "Help.\n" * 50}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Question {chance.random()} 会话\0\udc88"})
        if chance.random() < 0.5:
            call = {"id": f"c{turn % 2}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
            messages.append({"content": None, "role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": "look", "content": ""})
        messages.append({"role": "assistant", "content": f"Answer {turn}"})
    return messages


def lines(*sessions):
    return "".join(json.dumps(session) + "\n" for session in sessions)


def payloads(client, cell_id):
    return [event.payload for event in client.cell(cell_id).events()]


def test_imported_transcripts_come_back_from_the_bucket_alone(new_stack, tmp_path):
    stack, path = new_stack(), tmp_path / "sessions.jsonl"
    sessions = {f"s/{n}": conversation(n, 1 + n % 7) for n in range(24)}
    path.write_text(lines(*({"id": key, "messages": messages} for key, messages in sessions.items())))
    events = sum(map(len, sessions.values()))
    assert stack.cli("import", path).stdout == f"Imported 24 cells and {events} events.\n"
    stack.stop()
    shutil.rmtree(stack.data / "redis")
    shutil.rmtree(stack.data / "workers")
    stack.start()
    assert stack.cli("import", path).stdout == "Imported 0 cells and 0 events; 24 cells already there.\n"
    with Client(stack.url) as client:
        assert len(client.list_cells()) == 24
        for cell_id, messages in sessions.items():
            assert json.dumps(payloads(client, cell_id)) == json.dumps(messages)
            # A provider refuses a lone surrogate.
            sendable = json.loads(json.dumps(messages).replace(r"\udc88", r"\ufffd"))
            assert client.cell(cell_id).context() == sendable


def test_a_grown_transcript_continues_and_a_different_one_is_refused(stack, cellq, client, name):
    long, other = conversation(1, 6), conversation(2, 6)
    cellq("import", "-", input=lines(*({"id": name + end, "messages": long[:4]} for end in "abc")))
    client.cell(f"{name}a").redact([2])
    client.cell(f"{name}c").delete()
    again = [("a", long[:6]), ("a", long), ("b", other), ("c", long[:4])]
    done = stack.cli("import", "-", input=lines(*({"id": name + end, "messages": m} for end, m in again)))
    assert done.returncode == 1
    assert done.stderr.startswith(f"Line 3 was not imported into '{name}b'")
    assert "differs at message 2" in done.stderr
    assert payloads(client, f"{name}a") == [long[0], {"redacted": True}, *long[2:]]
    assert payloads(client, f"{name}b") == payloads(client, f"{name}c") == long[:4]


def test_a_broken_line_is_named_and_nothing_is_stored(stack, client, name):
    done = stack.cli("import", "-", input=lines({"id": name, "messages": conversation(1, 1)}) + '\n{"id": \n')
    assert (done.returncode, done.stderr[:7]) == (1, "Line 3,")
    assert not client.cell(name).exists()


def test_fields_beside_the_messages_become_metadata(cellq, client, name):
    report = json.loads(cellq("import", "-", "--json", input=lines({"messages": [], "tools": [name]})))
    assert client.cell(report["ids"][0]).info().metadata == {"tools": [name]}


def test_the_report_has_the_ids_in_the_files_order(cellq, name):
    ids = [f"{name}-{n}" for n in range(12, 0, -1)]
    # The first takes the longest.
    sessions = ({"id": each, "messages": conversation(1, 1 if n else 2000)} for n, each in enumerate(ids))
    assert json.loads(cellq("import", "-", "--json", input=lines(*sessions)))["ids"] == ids


def test_what_cannot_be_read_is_refused_unless_it_is_to_be_kept(stack, cellq, client, name):
    messages = [
        {"role": "user", "content": [{"type": "chart"}], "timestamp": "2024-03-01T10:00:00Z"},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "plot", "arguments": "{}"}}]},
    ]
    done = stack.cli("import", "-", "--id", name, input=json.dumps(messages))
    assert (done.returncode, client.cell(name).exists()) == (1, False)
    assert "Message 1 has a part of the type 'chart'" in done.stderr
    report = cellq("import", "-", "--id", name, "--keep-unread", input=json.dumps(messages))
    assert "leaves out 1 call with no result and 0 results with no call" in report
    assert payloads(client, name) == messages
    assert "[1] 2024-03-01T10:00:00Z  user" in cellq("show", name)


def test_a_transcript_is_shown_in_utf_8_whatever_the_locale(stack, client, name):
    client.cell(name).append("user_message", {"content": "Où? 👋"})
    done = stack.cli("show", name, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert (done.returncode, "Où? 👋" in done.stdout) == (0, True)


def test_a_session_larger_than_a_request_is_split_and_survives_an_export(cellq, client, name, tmp_path):
    messages = [{"role": "tool", "tool_call_id": "c", "content": f"{n}" * 3_000_000} for n in range(6)]
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    cellq("import", tmp_path / "chat.json", "--id", name)
    cellq("export", name, "-o", tmp_path / "cell.json")
    client.cell(name).delete()
    cellq("import", tmp_path / "cell.json")
    assert payloads(client, name) == messages
    client.cell(name).delete()


def test_an_export_imported_again_adds_nothing_and_never_replaces_a_cell(stack, cellq, client, name):
    cell = client.cell(name)
    cell.append("user_message", {"content": "A"})
    cell.set("k", 1)
    cell.restore(sequence=0)
    document = cellq("export", name)
    edited = "\ufeff" + json.dumps(json.loads(document), indent=2, sort_keys=True)
    assert "1 cell already there" in cellq("import", "-", input=edited)
    cell.set("k", 2)
    done = stack.cli("import", "-", input=document)
    assert (done.returncode, cell.get("k")) == (1, 2)
    assert "exists and differs" in done.stderr


def test_a_terminal_gets_a_progress_bar(stack, name, tmp_path):
    (tmp_path / "chat.jsonl").write_text(lines({"id": name, "messages": conversation(1, 1)}))
    ours, theirs = pty.openpty()
    command, shown = [CELLQ, "import", tmp_path / "chat.jsonl"], b""
    with subprocess.Popen(
        command, env=stack.env | {"TERM": "xterm"}, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 0
    assert b"1/1" in shown
    assert b"Imported 1 cell" in shown


def test_a_tree_of_messages_is_imported_as_branches_once(cellq, client, name):
    for report in ("1 cell and 6 events", "1 cell already there"):
        assert report in cellq("import", "-", "--id", name, input=json.dumps([CHATGPT]))
    cell = client.cell(name)
    assert (cell.info().name, len(cell.branches()), cell.context()[-1]["content"]) == ("Sums", 2, "Four.")


def test_an_imported_claude_code_session_is_one_of_the_store(cellq, client, name):
    store, key = CellqSessionStore(client, prefix=name), {"project_key": "p", "session_id": "s"}
    cellq("import", "-", "--id", store.cell_id(key), input=lines(*CLAUDE))
    assert asyncio.run(store.load(key)) == CLAUDE
    assert [each["session_id"] for each in asyncio.run(store.list_sessions("p"))] == ["s"]
