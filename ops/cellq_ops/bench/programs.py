"""Finds the programs that a run needs, and runs them so that none outlives it."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellq_ops.bench.plan import BenchError
from cellq_worker.processes import die_with_parent

HOST = "127.0.0.1"

# Where `make` installs programs, when cellq runs from its source folder.
_TOOLS = Path(__file__).parents[3] / ".tools"
_START_SECONDS = 120
_STOP_SECONDS = 30


def isolate_environment() -> None:
    """Keep the user's cluster, bucket, database and tracing service out of the run, and its defaults in."""
    for name in list(os.environ):
        if name.startswith(
            ("CELLQ_", "AWS_", "PG", "UVICORN_", "WEB_CONCURRENCY", "LANGSMITH_", "LANGCHAIN_")
        ):
            del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), *map(str, sorted(_TOOLS.glob("*/bin")))])


def free_port(wanted: int = 0) -> int:
    """Raises `OSError` if a wanted port is taken."""
    with socket.create_server((HOST, wanted)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


@dataclass
class Program:
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, what: str) -> BenchError:
        return BenchError(f"{self.log.stem} {what}: {' '.join(self.output()[-600:].split())}")

    async def wait_until(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("did not start")
            await asyncio.sleep(0.05)

    async def wait_for_end(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return self.process.returncode


@asynccontextmanager
async def running(
    command: Sequence[object],
    log: Path,
    env: Mapping[str, str] | None = None,
    stop: signal.Signals = signal.SIGTERM,
    **options: Any,
) -> AsyncIterator[Program]:
    with log.open("wb") as output:
        # In a session of its own it does not hear the terminal's Ctrl-C, and is stopped in its turn.
        process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            cwd=log.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=die_with_parent,
            **{"stdin": subprocess.DEVNULL, **options},
        )
    program = Program(process, log)
    try:
        yield program
    finally:
        try:
            process.send_signal(stop)
            await program.wait_for_end(_STOP_SECONDS)
        finally:
            process.kill()
            process.wait()


async def run_to_end(command: Sequence[object], log: Path, **options: Any) -> None:
    async with running(command, log, **options) as program:
        if await program.wait_for_end(_START_SECONDS) != 0:
            raise program.failure("failed")
