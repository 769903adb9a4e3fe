"""Each adapter's lock lets one run at a time at a session, and fences what that writes."""

import asyncio
import contextvars
import subprocess
import sys
from contextlib import nullcontext

import httpx
import pytest
from langchain_core.messages import HumanMessage

from cellq import Client, LockLost
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver
from cellq.adapters.openai_agents import CellqSession
from cellq.transports.call import segment
from tests.integration.adapters.graphs import chat, on
from tests.support.programs import ROOT

RUNS = """
import asyncio, sys
from concurrent.futures import ThreadPoolExecutor
from cellq.adapters.langgraph import CellqSaver
from tests.integration.adapters.graphs import chat, on

url, prefix, number = sys.argv[1:]
saver = CellqSaver(url, prefix=prefix)
graph = chat(saver)

def run(n):
    with saver.lock("t"):
        graph.invoke({"messages": [("user", f"{number}.{n}")]}, on("t"))

async def arun(n):
    async with saver.lock("t"):
        await graph.ainvoke({"messages": [("user", f"{number}.{n}")]}, on("t"))

async def all_async():
    await asyncio.gather(*map(arun, range(5)))

print(flush=True)
input()
list(ThreadPoolExecutor(5).map(run, range(5))) if number < "2" else asyncio.run(all_async())
"""


def steal(stack, locked):
    path = f"{stack.url}/api/v1/cells/{segment(locked.id)}/lock/release"
    httpx.post(path, json={"token": locked.lock_token}, trust_env=False).raise_for_status()


def test_twenty_runs_at_once_from_four_processes_leave_forty_messages(stack, name):
    urls = [stack.url, stack.redis_url] * 2
    options = {"cwd": ROOT, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    runs = [
        subprocess.Popen([sys.executable, "-c", RUNS, u, name, str(n)], **options) for n, u in enumerate(urls)
    ]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.write(b"\n")
    assert [(run.communicate(timeout=120), run.returncode)[1] for run in runs] == [0] * 4
    messages = chat(CellqSaver(stack.url, prefix=name)).get_state(on("t")).values["messages"]
    assert [message.type for message in messages] == ["human", "ai"] * 20
    assert len({message.content for message in messages[::2]}) == 20


@pytest.mark.parametrize("way", ["lock", "job", "both"])
def test_a_run_that_has_lost_its_lock_stores_no_more(stack, name, way):
    with Client(stack.url) as client:
        saver = CellqSaver(client, prefix=name)
        client.cell(saver.cell_id("t")).wake(name)

        def run():
            with saver.lock("t") if way == "lock" else client.take(name) as locked:
                graph = chat(saver, lambda state: steal(stack, locked) or [("ai", "stale")])
                with saver.lock("t") if way == "both" else nullcontext():
                    graph.invoke({"messages": [HumanMessage("asked")]}, on("t"), durability="sync")

        with pytest.raises(LockLost):
            run()
        assert [message.content for message in chat(saver).get_state(on("t")).values["messages"]] == ["asked"]


@pytest.mark.anyio
async def test_an_openai_session_keeps_its_lock_through_a_clearing_and_is_fenced(stack, name):
    session, item = CellqSession(name, stack.redis_url), {"role": "user", "content": "hi"}

    async def run():
        async with session.lock() as locked:
            await session.clear_session()
            await session.add_items([item])
            steal(stack, locked)
            for write in (session.add_items([item]), session.pop_item(), session.clear_session()):
                with pytest.raises(LockLost):
                    await write

    with pytest.raises(LockLost):
        await run()
    assert await session.get_items() == [item]


@pytest.mark.anyio
async def test_claudes_appends_are_fenced_also_from_a_task_that_is_older_than_the_lock(stack, name):
    store, key = CellqSessionStore(stack.url, prefix=name), {"project_key": "p", "session_id": "s"}

    def append(uuid):
        return asyncio.create_task(
            store.append(key, [{"type": "user", "uuid": uuid}]), context=contextvars.Context()
        )

    async def run():
        async with store.lock(key) as locked:
            assert (await store.load(key), await store.list_sessions("p")) == (None, [])
            await append("held")
            steal(stack, locked)
            with pytest.raises(LockLost):
                await append("stale")

    with pytest.raises(LockLost):
        await run()
    await append("after")
    assert [entry["uuid"] for entry in await store.load(key)] == ["held", "after"]
