"""`cellq up`, as a user meets it."""

import os
import re
import shutil
import signal
import socket
import stat
import subprocess

import httpx
import pytest

from cellq_ops.data_dir import DataDir
from tests.support.programs import (
    clean_env,
    descendants,
    free_port,
    is_running,
    run_cellq,
    wait_until,
)
from tests.support.redis_servers import call
from tests.support.stack import Stack

EVENT = {"event_type": "user_message", "payload": {"content": "Hello"}}


def append(stack, cell):
    response = httpx.post(f"{stack.url}/api/v1/cells/{cell}/events", json=EVENT, timeout=30)
    return response.raise_for_status().json()["event"]["sequence"]


def sentence_of(result):
    assert (result.returncode, result.stdout) == (1, "")
    (sentence,) = result.stderr.splitlines()
    return sentence


def up(data, port=None, **settings):
    return run_cellq(
        "up", "--data", data, "--port", port or free_port(), env=clean_env(**settings), timeout=60
    )


def test_the_printed_curl_line_works(stack):
    line = re.search(r"^ +(curl .*)$", stack.output(), re.MULTILINE)[1]
    assert '"event_type":"user_message"' in subprocess.check_output(line, shell=True, text=True)


def test_redis_is_durable_and_only_its_owner_can_reach_it_or_the_data(stack):
    directory = DataDir(stack.data)
    names = ("appendonly", "appendfsync", "maxmemory-policy", "save", "port")
    config = call(0, "CONFIG GET", *names, unix_socket_path=str(directory.socket))
    assert [config[name] for name in names] == ["yes", "always", "noeviction", "", "0"]
    for path in (directory.path, directory.redis, directory.bucket, directory.worker(0), directory.socket):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_second_up_on_the_same_directory_is_refused(stack):
    assert "Another `cellq up` is running" in sentence_of(up(stack.data))
    assert append(stack, "after-a-second-up") == 1


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"port {port} .*in use.*--port", sentence_of(up(tmp_path, port)))


def test_a_file_in_place_of_the_directory_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "pass another --data" in sentence_of(up(tmp_path / "file"))


@pytest.mark.parametrize(
    ("fakes", "advice"),
    [
        ({}, "Neither redis-server nor valkey-server"),
        ({"redis-server": "Redis server v=6.2.14 bits=64"}, "version 6.2.14: install Redis 7.0"),
        ({"valkey-server": "Valkey server v=8.1.0", "litestream": "0.5.10"}, "Litestream 0.5.17 or later"),
    ],
)
def test_a_missing_or_old_program_is_named(tmp_path, fakes, advice):
    for name, version in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / name).chmod(0o700)
    assert advice in sentence_of(up(tmp_path / "data", PATH=tmp_path))
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"CELLQ_SHARDS": "many"}, "CELLQ_SHARDS is not valid"),
        ({"CELLQ_MAX_STREAMS": "0"}, "CELLQ_MAX_STREAMS is not valid"),
        ({"CELLQ_BUCKET_URL": "bucket"}, "CELLQ_BUCKET_URL"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, settings, advice):
    assert advice in sentence_of(up(tmp_path, **settings))


def test_a_clean_stop_leaves_no_process_and_everything_in_the_bucket(tmp_path):
    # Too long for a Unix socket, and with characters that mean something in a URL.
    with Stack(tmp_path / ("long " * 25) / "a&b=c 会话", workers=2) as stack:
        assert append(stack, "kept") == 1
        assert stack.cli("status", "--data", stack.data).returncode == 0
        family = descendants(stack.process.pid)
        stack.process.send_signal(signal.SIGINT)
        assert stack.process.wait(60) == 0
        assert not any(map(is_running, family))
        assert not DataDir(stack.data).socket.parent.exists()
        assert "No `cellq up` is running" in sentence_of(stack.cli("status", "--data", stack.data))
        for name in ("redis", "workers"):
            shutil.rmtree(stack.data / name)
        assert append(stack.start(), "kept") == 2


def test_dead_children_come_back_and_none_outlives_a_killed_launcher(new_stack, tmp_path):
    stack = new_stack(CELLQ_LEASE_SECONDS="1", CELLQ_BUCKET_URL=(tmp_path / "elsewhere").as_uri())
    before = wait_until(lambda: "jobs" in (pids := stack.pids()) and pids, "the jobs to start")
    assert append(stack, "kept") == 1
    for pid in before.values():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(set(stack.pids().values()) - set(before.values())) == len(before), "new children")
    stack.wait_ready()
    assert append(stack, "kept") == 2
    assert (tmp_path / "elsewhere/cluster.json").exists()
    assert not (stack.data / "bucket").exists()

    family = descendants(stack.process.pid)
    assert len(family) > len(before)
    stack.process.kill()
    stack.process.wait()
    wait_until(lambda: not any(map(is_running, family)), "every process to end", 10)
