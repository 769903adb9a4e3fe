"""cellq's side: a `cellq up` with default settings, used through the public client."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

from cellq import AsyncClient, NewEvent
from cellq_core import names
from cellq_core.sender import Sender
from cellq_ops.bench import machine
from cellq_ops.bench.load import for_each
from cellq_ops.bench.plan import BenchError
from cellq_ops.bench.programs import HOST, Program, running
from cellq_ops.bench.side import Side
from cellq_ops.bench.workload import Corpus, Sample
from cellq_ops.data_dir import DataDir

_GREETING = re.compile(r"cellq is ready at http://[\d.]+:(\d+)")
_CALL_SECONDS = 60
_DRAIN_SECONDS = 120


class Stack(Side):
    name = "cellq"

    def __init__(self, corpus: Corpus, launcher: Program, directory: DataDir) -> None:
        super().__init__(corpus)
        self.port = int(_GREETING.findall(launcher.output())[0])
        self.url = f"http://{HOST}:{self.port}"
        self.redis_url = directory.redis_url
        self.client = AsyncClient(self.redis_url, timeout_seconds=_CALL_SECONDS)
        self.cell = cache(self.client.cell)
        self.sender = Sender(self.redis_url)
        self._launcher, self._directory = launcher, directory
        self._pids = self.read_pids()
        self._settled_at = datetime.now(UTC)

    def read_pids(self) -> dict[str, int]:
        return dict(json.loads(self._directory.processes.read_text()))

    def worker_pids(self) -> list[int]:
        return [pid for name, pid in self._pids.items() if name.startswith("worker")]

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

    def cpu_seconds(self) -> dict[str, float]:
        if self.read_pids() != self._pids:
            raise self._launcher.failure("restarted a process")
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
        link, shards = await self.sender.link(), await self.sender.shards()
        sizes = await asyncio.gather(*(link.call("HGET", names.state(n), "bytes") for n in range(shards)))
        return sum(int(size or 0) for size in sizes)

    async def redis_mb(self) -> float:
        info = await (await self.sender.link()).call("INFO", "memory")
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
    command = [sys.executable, "-P", "-m", "cellq_ops", "up", *options]
    async with running(command, folder / "cellq.log", env) as launcher:
        await launcher.wait_until(
            lambda: _GREETING.search(launcher.output()) and "jobs" in directory.processes.read_text()
        )
        stack = Stack(corpus, launcher, directory)
        async with stack.client, stack.sender:
            yield stack
