"""Real agents are killed and frozen; and wake-ups outlive everything but the bucket."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from cellq import Client
from cellq_ops.data_dir import DataDir
from tests.faults.agents import check_holders
from tests.support.programs import paths_in, wait_until

AGENT = """
import os, sys, time
from cellq import Client, LockLost

for job in Client(sys.argv[1]).work("q", ttl_seconds=2, holder=str(os.getpid()), wait_seconds=60):
    try:
        with job as cell:
            # This handle knows nothing of the renewals, so it is the server that has to refuse.
            blind = cell.fenced(cell.lock_token)
            for _ in range(3 if job.attempt == 3 else 1000):
                blind.append("answer", {"token": cell.lock_token, "attempt": job.attempt})
                time.sleep(0.05)
    except LockLost as error:
        print(error, flush=True)
        break
"""


def test_a_session_goes_from_a_killed_agent_to_a_frozen_one_and_on_and_the_stale_one_writes_nothing(stack):
    with Client(stack.redis_url) as client, ExitStack() as running:
        cell, agents = client.cell("passed-on"), {}
        for url in (stack.url, stack.redis_url, stack.url):
            agent = running.enter_context(
                subprocess.Popen([sys.executable, "-c", AGENT, url], stdout=subprocess.PIPE)
            )
            running.callback(agent.kill)
            agents[str(agent.pid)] = agent
        cell.wake("q")

        def holder_of(attempt):
            wait_until(lambda: attempt in [event.payload["attempt"] for event in cell.events()], "a write")
            return agents[cell.holder().holder]

        holder_of(1).kill()
        (frozen := holder_of(2)).send_signal(signal.SIGSTOP)
        wait_until(lambda: not cell.wakes(), "the third attempt to be done")
        done = cell.export()["export"]["events"]
        frozen.send_signal(signal.SIGCONT)
        assert b"not held" in frozen.stdout.readline()
        assert (cell.export()["export"]["events"], done[-1]["payload"]["attempt"]) == (done, 3)
        check_holders(done)


@pytest.mark.soak
def test_timers_and_locks_on_cold_cells_are_there_in_a_cluster_that_has_only_the_bucket(new_stack):
    stack = new_stack(CELLQ_SHARDS="1")
    with Client(stack.url) as client:
        later, held, due = map(client.cell, ("later", "held", "due"))
        later.wake("q", delay_seconds=3600)
        held.wake("q")
        job = client.take("q", ttl_seconds=3600)
        assert stack.cli("wake", "due", "q").returncode == 0
        for cell in (later, held, due):
            assert cell.evict()
        stack.stop()
        shutil.rmtree(stack.data / "redis")
        shutil.rmtree(DataDir(stack.data).worker(0))
        stack.start()
        (counts,) = json.loads(stack.cli("queues", "--json").stdout)["queues"]
        assert [counts[state] for state in ("due", "scheduled", "running")] == [1, 1, 1]
        assert paths_in(stack.data, "workers/**/*.*/db") == paths_in(stack.data, "workers/**/catalog.*/db")
        with job as cell:
            cell.append("note", "still held")
        assert [job.cell_id for job in client.work("q", wait_seconds=0)] == ["due"]
