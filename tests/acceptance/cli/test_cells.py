import json
import subprocess

from cellq import NewEvent
from cellq.adapters.langgraph import CellqSaver
from tests.integration.adapters.graphs import chat, on
from tests.support import spellings
from tests.support.programs import CELLQ, free_port

HOSTILE = "[bold]x[/] \x1b[2J\x9b\u202e\udc88\n[9] forged"


def test_show_prints_a_transcript_and_the_tree_and_keeps_text_as_text(cellq, client, name):
    cell = client.create(name, name="\x1b]0;title\x07")
    call = {"id": "c", "type": "function", "function": {"name": "search", "arguments": '{"q":1}'}}
    cell.append_batch(
        [
            NewEvent("user_message", {"content": HOSTILE}),
            NewEvent("agent_message", {"content": None, "tool_calls": [call]}),
            NewEvent("tool_result", {"tool_call_id": "c", "content": "Found it"}),
            NewEvent("agent_message", {"content": "Left behind"}),
        ]
    )
    cell.append("agent_message", {"tool_calls": [7]}, parent_sequence=3)
    cell.set("k", HOSTILE)
    shown = cellq("show", name)
    for part in (
        "[bold]x[/] \\u001b[2J",
        "\n    [9] forged",
        '-> search {"q":1}',
        "Found it",
        "* 1..3",
        "(active)",
    ):
        assert part in shown
    assert "Left behind" not in shown
    as_json = cellq("show", name, "--json")
    assert json.loads(as_json)["events"][0]["payload"] == {"content": HOSTILE}
    listed = cellq("ls", "--prefix", name)
    assert listed.splitlines()[1].split()[:3] == [name, "session", "5"]
    found = cellq("search", "forged", "bold", "--prefix", name)
    assert found.splitlines()[1].split()[:3] == [name, "1", "[bold]x[/]"]
    found += (hits := cellq("search", '"found it"', "--prefix", name, "--json"))
    (hit,), cursor = json.loads(hits)["hits"], json.loads(hits)["next_cursor"]
    assert (hit["cell_id"], hit["sequence"], hit["snippet"], cursor) == (name, 3, "Found it", None)
    assert (shown + as_json + listed + found).replace("\n", "").isprintable()


def test_fork_and_restore_take_a_checkpoints_label(cellq, client, name):
    cell = client.cell(name)
    cell.append("user_message", {"content": "A"})
    cell.checkpoint("before")
    cell.append("user_message", {"content": "B"})
    child = client.cell(cellq("fork", name, "--checkpoint", "before").strip())
    assert json.loads(cellq("restore", name, "--checkpoint", "before", "--json"))["target_sequence"] == 1
    assert child.context() == cell.context() == [{"role": "user", "content": "A"}]
    assert [c["id"] for c in json.loads(cellq("ls", "--forked-from", name, "--json"))["cells"]] == [child.id]


def test_tail_prints_the_last_events_then_new_ones_until_the_cell_is_deleted(stack, client, name):
    cell = client.cell(name)
    cell.append_batch([NewEvent("note", n) for n in range(5)])
    command = [CELLQ, "tail", name, "-n", "2", "--json", "--event-type", "note"]
    with subprocess.Popen(command, env=stack.env, stdout=subprocess.PIPE, text=True) as tail:
        try:
            assert [json.loads(tail.stdout.readline())["payload"] for _ in range(2)] == [3, 4]
            cell.append_batch([NewEvent("other", None), NewEvent("note", 5)])
            assert json.loads(tail.stdout.readline())["payload"] == 5
            cell.delete()
            assert tail.wait(30) == 0
        finally:
            tail.kill()


def test_rm_deletes_a_callers_cells_of_every_kind_and_no_others(stack, cellq, client, name):
    cells = [client.create(caller_id=name, kind=kind) for kind in ("session", "thread")]
    other = client.create(caller_id=f"{name}2")
    assert cellq("rm", "--caller-id", name) == "Deleted 2 cells, 0 store items and 0 memories.\n"
    assert stack.cli("rm", "--caller-id", "").returncode == 1
    assert [cell.exists() for cell in (*cells, other)] == [False, False, True]
    done = stack.cli("rm", name, other.id, "--json", "--url", stack.redis_url)
    assert (done.returncode, json.loads(done.stdout)) == (1, {"deleted": [other.id]})
    assert name in done.stderr


def test_with_no_server_a_command_says_so_in_one_line(stack):
    done = stack.cli("ls", "--url", f"http://127.0.0.1:{free_port()}")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "is it running?" in done.stderr


def test_a_restore_is_undone_with_the_kv_that_it_left(stack, cellq, client, name):
    cell = client.cell(name)
    cell.append_batch([NewEvent("note", n) for n in range(2)])
    cell.set("k", "last")
    assert "never been restored" in stack.cli("restore", name, "--undo").stderr
    (left,) = cell.branches()
    said = cellq("restore", name, "--sequence", "1")
    for way_back in (["--undo"], said.split()[-2:]):
        assert cell.kv() == {}
        cellq("restore", name, *way_back)
        assert cell.kv() == {"k": "last"}
        cell.restore(sequence=1)
    cell.restore(branch_id=left.id)
    child = client.cell(cellq("fork", name, "--branch", left.id).strip())
    assert cell.kv() == child.kv() == {"k": "last"}
    assert "no branch" in stack.cli("restore", name, "--branch", "x").stderr


def test_show_and_tail_print_what_content_blocks_hold(cellq, client, name):
    cell = client.cell(name)
    cell.append_batch([NewEvent(f"entry.{entry['type']}", entry) for entry in spellings.CLAUDE])
    cell.append_batch(
        [NewEvent("agent_message", spellings.ANTHROPIC[1]), NewEvent("user_message", spellings.ANTHROPIC[2])]
    )
    for shown in (cellq("show", name), cellq("tail", name, "--no-follow")):
        for part in (
            spellings.AHEAD,
            '-> price {"item":"lamp"}',
            "-> stock",
            f" {spellings.PRICE}\n",
            spellings.STOCK,
        ):
            assert shown.count(part) == 2
        assert "tool_use" not in shown


def test_ls_finds_langgraph_threads_and_show_prints_them(cellq, client, name):
    chat(CellqSaver(client, prefix=name)).invoke({"messages": ["Hello there"]}, on("t"))
    client.create(f"{name}/other", kind="other")
    (row,) = cellq("ls", "--prefix", name).splitlines()[1:]
    assert row.split()[:3] == [f"{name}/t", "langgraph", "2"]
    assert "user\n    Hello there\n" in cellq("show", f"{name}/t")


def test_a_command_is_run_under_a_lock_and_for_each_due_cell(cellq, stack, client, name):
    cellq("wake", name, name)
    cellq("wake", name, name, "--delay", "3600")
    assert f"Wake-up in {name}" in cellq("show", name)
    script = 'echo "$CELL_ID $CELL_ATTEMPT"; [ "$CELL_ATTEMPT" = 2 ]'
    worked = stack.cli("work", name, "--wait", "2", "--", "sh", "-c", script)
    assert (worked.stdout.split(), "status 1" in worked.stderr) == ([name, "1", name, "2"], True)
    assert cellq("queues", name).splitlines()[1].split()[:5] == [name, "0", "1", "0", "0"]
    locked = stack.cli("lock", name, "--", "sh", "-c", f'"{CELLQ}" show "$CELL_ID"; exit 7')
    assert (locked.returncode, "Locked by" in locked.stdout, client.cell(name).holder()) == (7, True, None)
    assert cellq("wake", name, name, "--cancel") == "Cancelled: 1.\n"
