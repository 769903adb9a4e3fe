"""A worker's runners. One is started when none is free, and ends when it has been idle for a minute."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from multiprocessing import Pipe
from typing import IO, Any, TypeVar

import apsw

from cellq_core.errors import Refused
from cellq_worker.cell import Costly
from cellq_worker.runners.work import returning

T = TypeVar("T")
# Collects what a call yields, in a thread.
Fill = Callable[[Iterable[bytes]], IO[bytes]]

_IDLE_SECONDS = 60
# More than all the lanes together, so that no call waits for a thread.
_THREADS = 16
# After any other failure the runner is replaced, in case it was the runner's own.
_HARMLESS = Refused, Costly, apsw.BusyError


class Deadly(Exception):
    """The work killed its runner. The text reaches users."""


class OutOfMemory(Deadly):
    """The work went past its runner's limit."""


class _Runner:
    def __init__(self, memory_bytes: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            module, descriptor = "cellq_worker.runners.child", theirs.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(descriptor), str(memory_bytes)],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                # A terminal's Ctrl-C is for the worker, which needs its runners while it hands over.
                start_new_session=True,
                # numpy would set memory aside for a thread on every core.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def call(self, work: object, arguments: tuple[object, ...], fill: Fill) -> tuple[IO[bytes], Any]:
        try:
            self._connection.send((work, arguments))
            return fill(iter(self._connection.recv_bytes, b"")), self._connection.recv()
        except (EOFError, ConnectionError):
            code = self.process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Deadly(f"a command killed the process that ran it: {cause}") from None

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()


class Runners:
    def __init__(self, memory_bytes: int) -> None:
        # Writes take turns in lanes of their own, so that a takeover's many short ones wait for no long one.
        self.quick_lanes = asyncio.Semaphore(2)
        self.costly_lanes = asyncio.Semaphore(3)
        # Costly commands that are doubted go one at a time: together they may have taken a machine down.
        self.doubted_lane = asyncio.Semaphore(1)
        self.index_lane = asyncio.Semaphore(1)
        self._memory_bytes = memory_bytes
        self._idle: dict[_Runner, asyncio.TimerHandle] = {}
        self._threads = ThreadPoolExecutor(_THREADS)

    async def run(
        self, fill: Fill, work: Callable[..., Generator[bytes, None, T]], *arguments: object
    ) -> tuple[IO[bytes], T]:
        """What `work` yields and returns. Raises what it does, or `Deadly`. Cancelling kills it."""
        loop, runner = asyncio.get_running_loop(), self._take()
        call = loop.run_in_executor(self._threads, runner.call, work, arguments, fill)
        try:
            file, outcome = await asyncio.shield(call)
        except BaseException:
            runner.process.kill()
            await asyncio.gather(call, return_exceptions=True)
            self._threads.submit(runner.end)
            raise
        if isinstance(outcome, Exception) and not isinstance(outcome, _HARMLESS):
            self._threads.submit(runner.end)
        else:
            self._keep(runner)
        if not isinstance(outcome, Exception):
            return file, outcome
        file.close()
        if isinstance(outcome, MemoryError | apsw.NoMemError):
            limit = f"{self._memory_bytes // 2**20} MiB of CELLQ_COMMAND_MEMORY_BYTES"
            raise OutOfMemory(f"a command needs more memory than the {limit}")
        raise outcome

    async def call(self, work: Callable[..., T], *arguments: object) -> T:
        """`run`, for a plain function."""
        return (await self.run(lambda pieces: BytesIO(b"".join(pieces)), returning, work, *arguments))[1]  # type: ignore[no-any-return]

    def start_one(self) -> None:
        """Have a runner ready, since one takes a second to start."""
        self._keep(self._take())

    def _keep(self, runner: _Runner) -> None:
        self._idle[runner] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, runner)

    def _take(self) -> _Runner:
        while self._idle:
            runner, timer = self._idle.popitem()
            timer.cancel()
            if runner.process.poll() is None:
                return runner
            runner.end()
        return _Runner(self._memory_bytes)

    def _retire(self, runner: _Runner) -> None:
        del self._idle[runner]
        self._threads.submit(runner.end)
