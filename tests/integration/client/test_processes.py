"""A client among threads, processes and event loops."""

import asyncio
import gc
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellq import AsyncClient, Client, InvalidRequest


def run_python(code, *args):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def payloads(url, name):
    with Client(url) as client:
        return [event.payload for event in client.cell(name).events()]


def test_threads_share_a_client(url, name):
    with Client(url) as client, ThreadPoolExecutor(8) as threads:
        events = list(threads.map(lambda n: client.cell(name).append("note", n), range(100)))
    assert [event.payload for event in events] == list(range(100))
    assert sorted(event.sequence for event in events) == list(range(1, 101))


def test_closing_the_client_ends_a_stream_in_another_thread(url, name):
    with ThreadPoolExecutor(1) as threads:
        with Client(url) as client:
            reading = threads.submit(list, client.cell(name).stream())
        assert reading.result(30) == []


FORKING = """
import gc, os, sys, warnings
from cellq import Client

warnings.simplefilter("ignore", DeprecationWarning)
client = Client(sys.argv[1])
cell = client.cell(sys.argv[2])
cell.append("note", "first")
stream = cell.stream()
cell.enqueue("note", "enqueued")
if (child := os.fork()) == 0:
    warnings.simplefilter("ignore")
    stream.close()
    del stream
    gc.collect()
    for _ in range(10):
        assert cell.append("note", "child").payload == "child"
    client.close()
    sys.exit()
for _ in range(10):
    assert cell.append("note", "parent").payload == "parent"
assert os.waitpid(child, 0)[1] == 0
cell.append("note", "last")
assert [next(stream).sequence for _ in range(22)] == list(range(2, 24))
"""


def test_parent_and_child_both_go_on_after_a_fork(url, name):
    run_python(FORKING, url, name)
    assert sorted(payloads(url, name)) == ["child"] * 10 + ["enqueued", "first", "last"] + ["parent"] * 10


def test_a_program_that_never_closes_its_client_stores_what_it_enqueued(url, name):
    by_name = url.replace("127.0.0.1", "localhost")
    code = "import sys, cellq\nc = cellq.Client(sys.argv[1]).cell(sys.argv[2])\n"
    run_python(code + "for n in range(50): c.enqueue('delta', n)", by_name, name)
    assert payloads(url, name) == list(range(50))


LAST_WORDS = """
import atexit, sys

atexit.register(lambda: cell.enqueue("note", "last"))
import cellq

cell = cellq.Client(sys.argv[1]).cell(sys.argv[2])
cell.enqueue("note", "first")
"""


def test_what_an_exit_handler_enqueues_after_the_client_has_wound_up_is_stored(url, name):
    subprocess.run([sys.executable, "-c", LAST_WORDS, url, name], check=True, capture_output=True, timeout=60)
    assert payloads(url, name) == ["first", "last"]


def test_an_async_client_outlives_its_loops_and_loses_nothing_enqueued(url, name):
    cell = AsyncClient(url).cell(name)

    async def write(start):
        await cell.append("note", start)
        await cell.enqueue("note", start + 1)
        await asyncio.sleep(0)
        await cell.enqueue("note", start + 2)

    asyncio.run(write(0))
    asyncio.run(write(3))
    assert payloads(url, name) == list(range(6))


@pytest.mark.anyio
async def test_a_reader_that_times_out_misses_nothing(url, name):
    async with AsyncClient(url) as client, client.cell(name).stream() as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.05)
        await client.cell(name).append("note", 1)
        assert (await anext(stream)).sequence == 1


def test_a_direct_client_keeps_to_its_workspace(stack, name):
    with Client(stack.redis_url, workspace=name) as inside, Client(stack.redis_url) as outside:
        inside.cell(name).append("note", 1)
        assert [cell.id for cell in inside.list_cells()] == [name]
        assert not outside.cell(name).exists()
        with pytest.raises(InvalidRequest, match="only over HTTP"):
            inside.cell(name).token()


BASE_INSTALL = """
import sys

for package in "apsw huggingface_hub numpy obstore onnxruntime prometheus_client rq starlette tokenizers \
uvicorn uvloop websockets httptools langgraph agents claude_agent_sdk fastapi asyncpg psycopg".split():
    sys.modules[package] = None

import cellq
from cellq_ops.cli import main

for url in sys.argv[2:]:
    with cellq.Client(url) as client:
        client.cell(sys.argv[1]).append("note", 1)
sys.argv = ["cellq", "show", sys.argv[1], "--url", sys.argv[2]]
main()
"""


def test_the_client_and_its_commands_need_none_of_the_servers_packages(stack, name):
    run_python(BASE_INSTALL, name, stack.url, stack.redis_url)
    assert payloads(stack.url, name) == [1, 1]


@pytest.mark.parametrize("turns", range(4))
def test_a_client_that_is_dropped_just_before_its_loop_ends_leaves_no_socket(stack, name, turns):
    async def main():
        client = AsyncClient(stack.url)
        await asyncio.gather(*(client.cell(name).append("note", 1) for _ in range(4)))
        del client
        for _ in range(turns):
            await asyncio.sleep(0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        asyncio.run(main())
        gc.collect()
    assert [str(each.message) for each in caught] == []
