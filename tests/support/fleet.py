"""A fleet of real processes: workers, gateways and jobs, on a Redis and a bucket that the test provides."""

import asyncio
import os
import re
import shutil
import signal
from contextlib import suppress
from itertools import count

from cellq_core import cluster
from cellq_core.errors import Unavailable
from cellq_core.redis.sender import Sender
from tests.support.programs import (
    CELLQ,
    clean_env,
    descendants,
    free_port,
    is_running,
    run_cellq,
    spawn,
    wait_until,
)
from tests.support.stack import is_ready


def read_status(redis_url):
    """Each shard's status, or nothing while the cluster cannot be reached."""

    async def read():
        async with Sender(redis_url) as sender:
            return await cluster.read_status(sender)

    with suppress(Unavailable):
        return asyncio.run(read())
    return []


class Role:
    """One `cellq` process, which can be started again."""

    def __init__(self, folder, name, args, env):
        self.name = name
        self.log = folder / f"{name}.log"
        self.process = None
        self._args, self._env = args, env

    def start(self):
        self.process = spawn([CELLQ, *self._args], self.log, self._env)
        return self

    def kill(self):
        family = descendants(self.process.pid) if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        wait_until(lambda: not any(map(is_running, family)), f"the children of {self.name} to die with it")

    def stop(self):
        self.process.terminate()
        self.wait_stopped()

    def wait_stopped(self):
        try:
            assert self.process.wait(90) == 0, self.describe()
        finally:
            self.kill()

    def describe(self):
        return f"--- {self.log}\n{self.log.read_text(errors='replace')[-1500:]}"


class Gateway(Role):
    def __init__(self, folder, name, env):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(folder, name, ["gateway", "--port", self.port], env)


class Worker(Role):
    def __init__(self, folder, name, env):
        # The disk is the folder above the worker's own, so that it can hold files that the worker does not.
        self.disk = folder / name
        self.disk.mkdir(exist_ok=True)
        self.data = self.disk / "data"
        super().__init__(folder, name, ["worker", "--data", self.data], env)

    def kill_with_disk(self):
        self.kill()
        shutil.rmtree(self.data, ignore_errors=True)

    def owns(self, shard):
        return str(self.process.pid) in re.split(r"\W", shard.owner or "")

    def litestream(self):
        """The id of the worker's Litestream daemon, or None between two."""
        for pid in descendants(self.process.pid):
            with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as arguments:
                if b"replicate" in arguments.read().split(b"\0"):
                    return pid
        return None

    def kill_litestream(self):
        pid = wait_until(self.litestream, "a Litestream daemon")
        os.kill(pid, signal.SIGKILL)
        return pid


class Fleet:
    def __init__(self, folder, redis, bucket, workers=1, gateways=1, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.redis, self.bucket = folder, redis, bucket
        self.env = clean_env(
            **{"CELLQ_SHARDS": "4", "CELLQ_REDIS_URL": redis.url} | bucket.settings | settings
        )
        self._numbers = count()
        self.workers = [self.new_worker() for _ in range(workers)]
        self.gateways = [Gateway(folder, f"gateway-{number}", self.env) for number in range(gateways)]
        self.jobs = Role(folder, "jobs", ["jobs"], self.env)
        self.url = self.gateways[0].url

    @property
    def roles(self):
        return [*self.gateways, *self.workers, self.jobs]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for role in self.roles:
            if role.process:
                role.kill()

    def start(self):
        for role in self.roles:
            role.start()
        self.wait_ready()

    def stop(self):
        for role in self.roles:
            role.stop()

    def new_worker(self):
        return Worker(self.folder, f"worker-{next(self._numbers)}", self.env)

    def scale_to(self, workers):
        """Start those of `workers` that are not running, and cleanly stop all others, at once."""
        leaving = [worker for worker in self.workers if worker not in workers]
        for worker in workers:
            if worker not in self.workers:
                worker.start()
        self.workers = list(workers)
        for worker in leaving:
            worker.process.terminate()
        for worker in leaving:
            worker.wait_stopped()

    @property
    def ports(self):
        return [gateway.port for gateway in self.gateways]

    def status(self):
        return read_status(self.redis.url)

    def cli(self, *args):
        return run_cellq(*args, env=self.env | {"CELLQ_URL": self.url})

    def wait_for(self, condition, what, seconds=90):
        """Like `wait_until`, but no process may end meanwhile, and a failure shows the logs."""

        def check():
            for role in self.roles:
                assert role.process.poll() is None, f"{role.name} has ended:\n{role.describe()}"
            return condition()

        def describe():
            return "\n".join([what, *map(str, self.status()), *(role.describe() for role in self.roles)])

        return wait_until(check, describe, seconds, pause_seconds=0.1)

    def wait_ready(self):
        self.wait_for(lambda: all(is_ready(gateway.url) for gateway in self.gateways), "readiness")

    def wait_for_status(self, holds, what):
        """Return the shards' status, once `holds` is true of each."""
        return self.wait_for(lambda: all(map(holds, shards := self.status())) and shards, what)

    def wait_balanced(self):
        """Return the shards' status, once the workers serve them all, in fair shares."""

        def balanced():
            shards = self.status()
            served = [shard for shard in shards if shard.state == "serving"]
            shares = [sum(map(worker.owns, served)) for worker in self.workers]
            return sum(shares) == len(shards) and max(shares) - min(shares) <= 1 and shards

        return self.wait_for(balanced, "the workers to share the shards")
