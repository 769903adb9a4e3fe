"""A real `cellq up`, for tests."""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import httpx

from cellq_ops.data_dir import DataDir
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


def is_ready(url):
    try:
        return httpx.get(f"{url}/ready", trust_env=False, verify=False, timeout=10).status_code == 200
    except httpx.TransportError:
        return False


class Stack:
    """Runs inside a `with` block, or from `start()` to `stop()`.

    `settings` are environment variables of the servers; a change to them counts from the next start.
    """

    def __init__(self, data, workers=1, **settings):
        self.data = Path(data)
        self.workers = workers
        self.settings = {"CELLQ_SHARDS": "4", "CELLQ_LOG_LEVEL": "info", **settings}
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.redis_url = DataDir(self.data).redis_url
        self.env = clean_env(
            **{"CELLQ_BUCKET_URL": DataDir(self.data).bucket.as_uri()} | self.settings,
            CELLQ_URL=self.url,
            CELLQ_REDIS_URL=self.redis_url,
        )
        self.log = self.data.with_name(f"{self.data.name}.log")
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        greetings = self.output().count("cellq is ready")
        command = [CELLQ, "up", "--port", self.port, "--data", self.data, "--workers", self.workers]
        self.process = spawn(command, self.log, clean_env(**self.settings))
        try:
            self._wait(lambda: self.output().count("cellq is ready") > greetings)
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise
        return self

    def wait_ready(self):
        self._wait(lambda: is_ready(self.url))

    def _wait(self, condition):
        def check():
            assert self.process.poll() is None, f"`cellq up` has ended:\n{self.output()[-4000:]}"
            return condition()

        wait_until(check, lambda: f"`cellq up` to be ready:\n{self.output()[-4000:]}", 90)

    def stop(self):
        """Stop cleanly, as SIGTERM does."""
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                assert self.process.wait(90) == 0, self.output()[-4000:]
            finally:
                self.process.kill()
                self.process.wait()

    def kill(self):
        """kill -9 every process at once, as a power cut would."""
        self.process.send_signal(signal.SIGSTOP)
        pids = [self.process.pid, *descendants(self.process.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in reversed(pids):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        self.process.wait()
        wait_until(lambda: not any(map(is_running, pids)), "the killed processes to end")

    def pids(self):
        """The launcher's children by name: `redis`, `gateway`, `jobs`, `worker-0` and so on."""
        return json.loads(DataDir(self.data).processes.read_text())

    def kill_worker(self, number=0):
        """kill -9 a worker and delete its directory. The launcher starts another."""
        pid = self.pids()[f"worker-{number}"]
        family = [pid, *descendants(pid)]
        # The launcher is held meanwhile, so that it is the old worker's directory that goes.
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not any(map(is_running, family)), "the worker and its Litestream to end")
            shutil.rmtree(DataDir(self.data).worker(number))
        finally:
            self.process.send_signal(signal.SIGCONT)
        wait_until(lambda: self.pids().get(f"worker-{number}", pid) != pid, "a new worker")

    def cli(self, *args, env=None, **options):
        """Run `cellq` against this stack. `env` adds variables; `options` go to `subprocess.run`."""
        return run_cellq(*args, env=self.env | (env or {}), **options)

    def output(self):
        """All that the servers have printed."""
        return self.log.read_text(errors="replace") if self.log.exists() else ""
