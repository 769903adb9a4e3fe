"""cellq's side: a `cellq up`, used through the public client."""

import asyncio
import json
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

from cellq import AsyncClient, NewEvent
from cellq_core.api.shard import ShardStatus
from cellq_core.cluster import check_ready, read_status
from cellq_core.identity import DEFAULT_WORKSPACE, cell_name, shard_of
from cellq_core.redis import names
from cellq_core.redis.sender import Sender
from cellq_ops.bench import machine
from cellq_ops.bench.load import for_each
from cellq_ops.bench.plan import BenchError
from cellq_ops.bench.programs import HOST, Program, running
from cellq_ops.bench.side import Side
from cellq_ops.bench.workload import Cells, Corpus, Sample
from cellq_ops.data_dir import DataDir

_GREETING = re.compile(r"cellq is ready at http://[\d.]+:(\d+)")
_CELLQ = (sys.executable, "-P", "-m", "cellq_ops")
_CALL_SECONDS = 180
_DRAIN_SECONDS = 120
_REPLICA_SECONDS = 400
# Reading the status makes the workers bring their listings up to date.
_STATUS_SECONDS = 1


class Stack(Side):
    name = "cellq"

    def __init__(self, corpus: Corpus, launcher: Program, directory: DataDir, env: Mapping[str, str]) -> None:
        super().__init__(corpus)
        self.port = int(_GREETING.findall(launcher.output())[0])
        self.url = f"http://{HOST}:{self.port}"
        self.redis_url, self.folder = directory.redis_url, directory.path
        self.client = AsyncClient(self.redis_url, timeout_seconds=_CALL_SECONDS)
        self.cell = cache(self.client.cell)
        self.sender = Sender(self.redis_url)
        self._launcher, self._directory, self._env = launcher, directory, env
        self._pids = self.read_pids()
        self._settled_at = datetime.now(UTC)

    def read_pids(self) -> dict[str, int]:
        return dict(json.loads(self._directory.processes.read_text()))

    def _check_pids(self) -> None:
        if self.read_pids() != self._pids:
            raise self._launcher.failure("restarted a process")

    def worker_pids(self) -> list[int]:
        return [pid for name, pid in self._pids.items() if name.startswith("worker")]

    def another_worker(self) -> AbstractAsyncContextManager[Program]:
        """A worker that is not the launcher's, so that nothing starts it again when it dies."""
        directory = self._directory
        env = {"CELLQ_REDIS_URL": self.redis_url, "CELLQ_BUCKET_URL": directory.bucket.as_uri(), **self._env}
        command = [*_CELLQ, "worker", "--data", directory.worker(len(self.worker_pids()))]
        return running(command, self._launcher.log.with_name("worker.log"), env)

    async def restart_worker(self) -> float:
        """Stop the only worker in good order, and time it from its next start until every shard serves."""
        self._check_pids()
        (pid,) = self.worker_pids()
        os.kill(pid, signal.SIGTERM)
        await self._launcher.wait_until(lambda: self.read_pids() != self._pids)
        began, self._pids = perf_counter(), self.read_pids()
        await check_ready(self.sender, _CALL_SECONDS)
        return perf_counter() - began

    async def shard_of(self, cell: str) -> int:
        return shard_of(cell_name(DEFAULT_WORKSPACE, cell), await self.sender.shards())

    async def id_on(self, shard: int, prefix: str) -> str:
        numbers = count()
        while await self.shard_of(cell := f"{prefix}-{next(numbers)}") != shard:
            pass
        return cell

    async def new_cells_on(self, shards: Sequence[int], count: int) -> Cells:
        """Cells spread evenly over these shards."""
        cells = self.new_cells(count)
        cells.ids = [await self.id_on(shards[n % len(shards)], cell) for n, cell in enumerate(cells.ids)]
        return cells

    def append(self, cell: str, sample: Sample) -> Awaitable[object]:
        return self.cell(cell).append(sample.event_type, sample.payload)

    def append_batch(self, cell: str, samples: list[Sample]) -> Awaitable[object]:
        return self.cell(cell).append_batch([NewEvent(s.event_type, s.payload) for s in samples])

    def read_last(self, cell: str, count: int) -> Awaitable[Sequence[object]]:
        return self.cell(cell).events(order="desc", limit=count)

    async def read_all(self, cell: str) -> list[tuple[int, str, Any]]:
        return [(event.sequence, event.event_type, event.payload) for event in await self.cell(cell).events()]

    async def count_events(self) -> dict[str, int]:
        return {cell.id: cell.event_sequence for cell in await self.client.list_cells()}

    @contextmanager
    def saver(self) -> Iterator[Any]:
        from cellq.adapters.langgraph import CellqSaver

        with CellqSaver(self.redis_url) as saver:
            yield saver

    @asynccontextmanager
    async def async_saver(self) -> AsyncIterator[Any]:
        from cellq.adapters.langgraph import CellqSaver

        async with CellqSaver(self.redis_url) as saver:
            yield saver

    def cpu_seconds(self) -> dict[str, float]:
        self._check_pids()
        workers = sum(map(machine.own_cpu_seconds, self.worker_pids()))
        return {
            "gateway": machine.family_cpu_seconds(self._pids["gateway"]),
            "redis": machine.family_cpu_seconds(self._pids["redis"]),
            "worker": workers,
            "litestream": sum(map(machine.family_cpu_seconds, self.worker_pids())) - workers,
            "jobs": machine.family_cpu_seconds(self._pids["jobs"]),
            "launcher": machine.own_cpu_seconds(self._launcher.process.pid),
        }

    async def backlog_bytes(self) -> int:
        connection, shards = await self.sender.connection(), await self.sender.shards()
        sizes = await asyncio.gather(
            *(connection.call("HGET", names.state(n), "bytes") for n in range(shards))
        )
        return sum(int(size or 0) for size in sizes)

    async def carried_bytes(self) -> int:
        return sum(shard.carried_bytes or 0 for shard in await self.status())

    async def status(self) -> list[ShardStatus]:
        """A shard that is too slow to answer reads as empty, so this asks until all have answered."""
        return await self._wait_for_status(lambda _: True, _DRAIN_SECONDS, "Not every shard was served")

    async def _wait_for_status(
        self, is_wanted: Callable[[list[ShardStatus]], bool], seconds: float, failure: str
    ) -> list[ShardStatus]:
        deadline = perf_counter() + seconds
        while perf_counter() < deadline:
            shards = await read_status(self.sender)
            if all(shard.state == "serving" for shard in shards) and is_wanted(shards):
                return shards
            await asyncio.sleep(_STATUS_SECONDS)
        raise BenchError(f"{failure} within {seconds} s.")

    async def wait_for_shares(self, workers: int) -> list[ShardStatus]:
        """The first worker to start serves every shard, and only then hands some to the others."""

        def is_even(shards: list[ShardStatus]) -> bool:
            shares = Counter(shard.owner for shard in shards).values()
            return len(shares) == workers and max(shares) - min(shares) <= 1

        return await self._wait_for_status(
            is_even, _DRAIN_SECONDS, f"{workers} workers did not share the shards"
        )

    async def wait_for_replicas(self) -> None:
        """Wait, without asking for it, until nothing is carried."""
        await self._wait_for_status(
            lambda shards: all(shard.carried_cells == shard.backlog_bytes == 0 for shard in shards),
            _REPLICA_SECONDS,
            "Not every cell got its replica",
        )

    async def redis_mb(self) -> float:
        info = await (await self.sender.connection()).call("INFO", "memory")
        return int(re.findall(rb"used_memory:(\d+)", info)[0]) / 1e6

    async def back_up(self, cells: Sequence[str], evict: bool = False) -> None:
        """This starts confirm rounds at once. Many calls wait together, so that they share the rounds."""
        await for_each(map(self.cell, cells), lambda cell: cell.evict() if evict else cell.backup(), 512)

    async def _new_cell_ids(self) -> list[str]:
        return [cell.id for cell in await self.client.list_cells(kind="*", since=self._settled_at)]

    async def replicate(self) -> None:
        await self.back_up(await self._new_cell_ids())

    async def settle(self) -> None:
        # Litestream would go on watching the busy cells for several periods.
        await self.back_up(await self._new_cell_ids(), evict=True)
        self._settled_at = datetime.now(UTC)
        await self.wait_for_empty_log()

    async def rest(self) -> None:
        await self.wait_for_empty_log()

    async def wait_for_empty_log(self) -> None:
        deadline = perf_counter() + _DRAIN_SECONDS
        while size_bytes := await self.backlog_bytes():
            if perf_counter() > deadline:
                raise BenchError(f"{size_bytes} bytes were not replicated {_DRAIN_SECONDS} s after the load.")
            await asyncio.sleep(0.05)


@asynccontextmanager
async def start_stack(
    corpus: Corpus, folder: Path, workers: int, env: Mapping[str, str]
) -> AsyncIterator[Stack]:
    directory = DataDir(folder / "cellq")
    options = ["--port", 0, "--data", directory.path, "--workers", workers]
    command = [*_CELLQ, "up", *options]
    async with running(command, folder / "cellq.log", env) as launcher:
        await launcher.wait_until(
            lambda: _GREETING.search(launcher.output()) and "jobs" in directory.processes.read_text()
        )
        stack = Stack(corpus, launcher, directory, env)
        async with stack.client, stack.sender:
            yield stack
