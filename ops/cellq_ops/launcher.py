"""`cellq up`: a whole cluster on one machine, as children of this process.

The children are the same commands that a fleet runs. Whatever can be checked is checked before the first
one starts, so that a mistake costs one sentence. They stop in the order that lets the workers put all they
hold into the bucket: gateway and jobs, workers, Redis.
"""

import json
import os
import signal
import socket
import sys
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import redis

from cellq_core.errors import SetupError
from cellq_core.logs import configure_logging
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_ops.data_dir import DataDir
from cellq_ops.redis_server import find_redis, local_redis
from cellq_ops.supervisor import Child, stop_together
from cellq_worker.processes import SUPERSEDED_STATUS
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.opening import open_bucket

_HOST = "127.0.0.1"
_STOP_SECONDS = 60
_SLOW_START_SECONDS = 15
# With -P, a folder in the current directory cannot stand in for one of our packages.
_CELLQ = (sys.executable, "-P", "-m", "cellq_ops")


def launch(data: Path, port: int, workers: int) -> None:
    os.umask(0o077)
    directory = DataDir(data)
    bucket_url = os.environ.get("CELLQ_BUCKET_URL") or directory.bucket.as_uri()
    settings = WorkerSettings(redis_url=directory.redis_url, bucket_url=bucket_url)
    configure_logging(settings.log_level)
    redis_program = find_redis()
    find_binary(settings.litestream)
    with directory.hold() as lock:
        directory.prepare_redis()
        open_bucket(bucket_url)
        if settings.snapshot_url:
            open_bucket(settings.snapshot_url, "CELLQ_SNAPSHOT_URL")
        _Launcher(directory, settings, redis_program, lock, _check_port(port), workers).run()


def _check_port(port: int) -> int:
    try:
        with socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise SetupError(f"Cannot listen on port {port} ({reason}): pass another --port.") from None


class _Launcher:
    def __init__(
        self, directory: DataDir, settings: WorkerSettings, program: str, lock: int, port: int, workers: int
    ) -> None:
        self._directory = directory
        self._port = port
        self._signals = 0
        env = os.environ | {"CELLQ_REDIS_URL": settings.redis_url, "CELLQ_BUCKET_URL": settings.bucket_url}
        # This is somebody's terminal, where sixteen shards starting would bury the greeting.
        env["CELLQ_LOG_LEVEL"] = env.get("CELLQ_LOG_LEVEL") or "warning"
        self._redis = local_redis(program, directory, lock, env)
        self._gateway = Child("gateway", [*_CELLQ, "gateway", "--host", _HOST, "--port", str(port)], env)

        def env_of(number: int) -> dict[str, str]:
            first_port = settings.metrics_port
            return env | {"CELLQ_METRICS_PORT": str(first_port + number)} if first_port else env

        self._workers = [
            Child(f"worker-{n}", [*_CELLQ, "worker", "--data", str(directory.worker(n))], env_of(n))
            for n in range(workers)
        ]
        self._jobs = Child("jobs", [*_CELLQ, "jobs"], env_of(workers))

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._count_signal)
        try:
            self._start()
            while not self._signals:
                if any(worker.status == SUPERSEDED_STATUS for worker in self._workers):
                    raise SetupError(
                        "Another cluster has taken over the bucket: to recover the writes that only this one "
                        f"holds, keep {self._directory.path} and give it to `cellq replay` on the other."
                    )
                self._keep_running([self._redis, *self._workers, self._gateway, self._jobs])
                time.sleep(0.2)
        finally:
            in_bucket = self._stop()
        if not in_bucket:
            raise SetupError(
                f"The bucket may lack the latest writes: keep {self._directory.redis}, which holds them, and "
                "run `cellq up` on this directory again once the bucket can be reached."
            )

    def _stop(self) -> bool:
        """Returns whether the bucket holds everything. A second signal kills what is still running."""

        def stop(*children: Child) -> None:
            stop_together(children, _STOP_SECONDS, lambda: self._signals > 1)

        stop(self._gateway, self._jobs)
        stop(*self._workers)
        in_bucket = self._logs_are_empty()
        stop(self._redis)
        return in_bucket

    def _logs_are_empty(self) -> bool:
        """A log is trimmed only behind the bucket. A worker that fails may also have held what Redis lost."""
        try:
            with parse_address(self._directory.redis_url).blocking_client() as connection:
                shards: Any = connection.hget(names.CLUSTER, "shards")
                entries = any(connection.xlen(names.log(shard)) for shard in range(int(shards or 0)))
        except redis.RedisError:
            return False
        return not entries and not any(worker.status == 1 for worker in self._workers)

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _start(self) -> None:
        """Run what requests need until they are served. The jobs start after that, to leave it the CPU."""
        children = [self._redis, *self._workers, self._gateway]
        slow_at = time.monotonic() + _SLOW_START_SECONDS
        while not self._signals:
            if (self._redis.status or 0) > 0:
                raise SetupError(
                    f"Redis could not start: its reason is at the end of {self._directory.redis_log}."
                )
            if any((child.status or 0) > 0 for child in children):
                # The child has said why, on the standard error that we share.
                sys.exit(1)
            self._keep_running(children)
            if self._is_ready():
                self._greet()
                return
            if time.monotonic() > slow_at:
                print("Still starting: `cellq status` shows which shards wait, and why.", file=sys.stderr)
                slow_at = float("inf")
            time.sleep(0.05)

    def _keep_running(self, children: list[Child]) -> None:
        if [child for child in children if child.keep_running()]:
            draft = self._directory.processes.with_suffix(".new")
            try:
                draft.write_text(json.dumps({c.name: c.process.pid for c in children if c.process}))
                draft.replace(self._directory.processes)
            except OSError as error:
                # A full disk is no reason to stop serving.
                print(f"Cannot write {self._directory.processes}: {error.strerror}.", file=sys.stderr)

    def _is_ready(self) -> bool:
        try:
            with closing(HTTPConnection(_HOST, self._port, timeout=3)) as connection:
                connection.request("GET", "/ready")
                return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False

    def _greet(self) -> None:
        url = f"http://{_HOST}:{self._port}"
        event = '{"event_type": "user_message", "payload": {"content": "Hello"}}'
        print(
            f"cellq is ready at {url}, with its data in {self._directory.path}. Try:\n\n"
            f"  curl {url}/api/v1/cells/hello/events -H 'Content-Type: application/json' -d '{event}'\n",
            flush=True,
        )
