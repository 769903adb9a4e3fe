"""The `cellq` command itself: its errors, its output, and what it needs installed."""

import json
import subprocess
import sys

import pytest

from cellq_ops.printing import print_json, print_table
from tests.support.programs import clean_env, run_cellq

HOSTILE = "[red]a[/]\x1b[2J\nb\x9b\x7f\u202e"

# Python takes a module that is None for one that is not installed.
BASE_INSTALL = """
import sys
from cellq_ops import cli
for name in cli._SERVER_PACKAGES:
    assert name not in sys.modules, name
    sys.modules[name] = None
cli.main()
"""


def run_base_install(*args, **options):
    return subprocess.run(
        [sys.executable, "-c", BASE_INSTALL, *args], capture_output=True, text=True, **options
    )


def test_client_commands_need_no_server_package(stack):
    assert run_base_install("status", env=stack.env).returncode == 0


@pytest.mark.parametrize("command", ["up", "gateway", "worker", "jobs"])
def test_a_server_command_asks_for_the_server_extra(command, tmp_path):
    result = run_base_install(command, cwd=tmp_path, timeout=30)
    assert result.returncode == 1
    (sentence,) = result.stderr.splitlines()
    assert "`server` extra" in sentence


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["worker"], "Set CELLQ_BUCKET_URL"),
        (["status"], "No `cellq up` is running"),
        (["verify"], "There is no bucket"),
        (["repair"], "Name either a cell or a --shard"),
    ],
)
def test_a_command_that_cannot_run_says_why_in_one_sentence(args, advice, tmp_path):
    result = run_cellq(*args, env=clean_env(), cwd=tmp_path)
    assert result.returncode == 1
    (sentence,) = result.stderr.splitlines()
    assert advice in sentence


def test_status_shows_every_shard(stack):
    report = json.loads(stack.cli("status", "--json").stdout)
    assert [(shard["shard"], shard["state"]) for shard in report["shards"]] == [
        (n, "serving") for n in range(4)
    ]
    header, first, *_ = stack.cli("status", "--data", stack.data).stdout.splitlines()
    assert first[header.index("OWNER") :].startswith(report["shards"][0]["owner"])


def test_a_table_shows_text_and_cannot_steer_the_terminal(capsys):
    print_table(["ID", "N"], [[HOSTILE, 1], ["会话", None]])
    assert capsys.readouterr().out.splitlines() == [
        "ID                                       N",
        r"[red]a[/]\u001b[2J\nb\u009b\u007f\u202e  1",
        "会话                                     -",
    ]


def test_json_output_is_printable_and_reads_back_equal(capsys):
    value = {"text": HOSTILE + "\udc88", "large": 2**70}
    print_json(value)
    print_json(json.dumps(value, indent=1).encode())
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line) for line in lines] == [value, value]
    assert all(line.isprintable() for line in lines)
