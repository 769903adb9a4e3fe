"""The servers of a run, and the meter that reads them.

One cellq stack runs at a time. Measures that ask for it under the same name share it, and before it makes
way for another it is checked for all that it acknowledged. Stacks on S3 that follow each other share its
server.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from cellq_ops.bench import machine
from cellq_ops.bench.load import Load, Step, closed_loop, percentiles, timed
from cellq_ops.bench.plan import Figures, Plan, Target
from cellq_ops.bench.proxy import Proxy
from cellq_ops.bench.s3 import S3, start_s3
from cellq_ops.bench.side import Side, Stored
from cellq_ops.bench.stack import Stack, start_stack
from cellq_ops.bench.workload import Corpus

CELLS = 200
CALLERS = 64

_QUIET_CORES = 0.1
# Longer than an owner takes to hand a round's garbage to the jobs.
_QUIET_SECONDS = 1.2
_QUIET_TRIES = 20
# The backlog is a sawtooth, so two readings of a level one differ somewhat.
_GROWTH_FACTOR = 1.25
_GROWTH_BYTES = 2**20


def say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


class Lab:
    def __init__(self, plan: Plan, corpus: Corpus, folder: Path) -> None:
        self.plan = plan
        self.stored: dict[str, Stored] = defaultdict(Stored)
        self.postgres_settings: dict[str, str] = {}
        self.warnings: list[str] = []
        self.corpus, self._folder = corpus, folder
        self._servers, self._s3_servers = AsyncExitStack(), AsyncExitStack()
        self._sides: list[Side] = []
        self._s3: S3 | None = None
        self._name = ""

    @property
    def proxy(self) -> Proxy:
        assert self._s3
        return self._s3.proxy

    def warn(self, sentence: str) -> None:
        """A trial is too short for its figures to deserve one."""
        if not self.plan.trial:
            self.warnings.append(sentence)

    async def stack(
        self, name: str, workers: int = 1, on_s3: bool = False, env: Mapping[str, str] | None = None
    ) -> Stack:
        if name != self._name:
            await self.finish(keep_s3=on_s3)
            if on_s3 and not self._s3:
                folder = self._new_folder(self._s3_servers)
                self._s3 = await self._s3_servers.enter_async_context(start_s3(folder))
            env = {**(env or {}), **(self._s3.new_cluster_env() if self._s3 else {})}
            starting = start_stack(self.corpus, self._new_folder(self._servers), workers, env)
            self._sides, self._name = [await self._servers.enter_async_context(starting)], name
            await self.wait_for_quiet()
        assert isinstance(self._sides[0], Stack)
        return self._sides[0]

    async def sides(self, name: str = "comparisons", env: Mapping[str, str] | None = None) -> list[Side]:
        """cellq, and PostgreSQL if the run has peers."""
        await self.stack(name, env=env)
        if self.plan.peers and len(self._sides) == 1:
            from cellq_ops.bench.postgres import start_postgres

            postgres = await self._servers.enter_async_context(
                start_postgres(self.corpus, self._new_folder(self._servers))
            )
            self.postgres_settings = await postgres.read_settings()
            self._sides.append(postgres)
            await self.settle(postgres)
        return self._sides

    def _new_folder(self, servers: AsyncExitStack) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="", dir=self._folder))
        folder.chmod(0o711)
        servers.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    async def finish(self, keep_s3: bool = False) -> None:
        """Check what the running sides hold, and stop them."""
        for side in (side for side in self._sides if side.ledger or side.threads):
            say(f"  checking that {side.name} holds all that it has acknowledged so far")
            try:
                await side.check(self.stored[side.name])
            except Exception as error:
                self.stored[side.name].problems.append(f"It could not be read: {describe_error(error)}")
        await (self._stop_sides() if keep_s3 else self.aclose())

    async def _stop_sides(self) -> None:
        self._sides, self._name = [], ""
        await self._servers.aclose()

    async def aclose(self) -> None:
        async with self._s3_servers:
            self._s3 = None
            await self._stop_sides()

    async def settle(self, side: Side) -> None:
        await side.settle()
        await self.wait_for_quiet()

    async def wait_for_quiet(self) -> None:
        """Wait a while for the servers to go idle. If they do not, the next turn's figures show it."""
        for _ in range(0 if self.plan.trial else _QUIET_TRIES):
            before = self._servers_cpu_seconds()
            await asyncio.sleep(_QUIET_SECONDS)
            if self._servers_cpu_seconds() - before < _QUIET_CORES * _QUIET_SECONDS:
                return

    def _servers_cpu_seconds(self) -> float:
        return sum(sum(side.cpu_seconds().values()) for side in self._sides)

    def meter(self, side: Side) -> Callable[[int], Figures]:
        """Start counting CPU time. The result takes the number of operations done since."""

        def read() -> tuple[float, dict[str, float], float, float]:
            roles = side.cpu_seconds() | {"load_generator": machine.own_cpu_seconds(os.getpid())}
            other = sum(sum(s.cpu_seconds().values()) for s in self._sides if s is not side)
            return perf_counter(), roles, other, machine.busy_seconds()

        began, roles_before, other_before, busy_before = read()

        def figures(operations: int) -> Figures:
            ended, roles, other, busy = read()
            used = {role: max(roles[role] - roles_before[role], 0) for role in roles}
            other -= other_before
            rest = {"other_side": other, "rest_of_machine": busy - busy_before - other - sum(used.values())}
            return {
                "cpu_us_each": {role: 1e6 * seconds / max(operations, 1) for role, seconds in used.items()},
                "cores": {role: max(seconds, 0) / (ended - began) for role, seconds in (used | rest).items()},
            }

        return figures

    async def watch(self, side: Side, load: Load, seconds: float, events: int = 1) -> Figures:
        """Measure an interval of a load that is running."""
        backlog_before = await side.backlog_bytes()
        meter = self.meter(side)
        began = perf_counter()
        latencies = await load.watch(seconds)
        seconds = perf_counter() - began
        cpu = meter(events * len(latencies))
        backlog_after = await side.backlog_bytes()
        return {
            "per_second": events * len(latencies) / seconds,
            "seconds": seconds,
            **percentiles(latencies),
            **cpu,
            "backlog_start_bytes": backlog_before,
            "backlog_end_bytes": backlog_after,
        }

    async def drive(
        self, side: Side, step: Step, callers: int, warm_seconds: float, seconds: float, events: int = 1
    ) -> Figures:
        """Measure an interval of a closed loop that runs from before it until after it, and then settle."""
        async with closed_loop(step, callers) as load:
            await asyncio.sleep(warm_seconds)
            figures = await self.watch(side, load, seconds, events)
        drain_seconds = await timed(side.replicate())
        whole_seconds = perf_counter() - load.began
        await self.settle(side)
        return figures | {
            "drain_seconds": drain_seconds,
            "per_second_until_replicated": events * len(load.latencies) / whole_seconds,
        }

    def warm_seconds(self, side: Side) -> float:
        return self.plan.period_seconds * (1 if isinstance(side, Stack) else 0.1)

    def judge_backlog(self, figures: Figures) -> Figures:
        level_bytes = figures["backlog_start_bytes"] * _GROWTH_FACTOR + _GROWTH_BYTES
        return figures | {"backlog_grew": figures["backlog_end_bytes"] > level_bytes and not self.plan.trial}

    async def drive_steadily(
        self, side: Side, step: Step, callers: int, part: float, events: int = 1
    ) -> Figures:
        """Measure whole confirm periods, after one more: as much replication falls in as is put off."""
        seconds = self.plan.interval_seconds(part)
        return self.judge_backlog(
            await self.drive(side, step, callers, self.warm_seconds(side), seconds, events)
        )


@dataclass(frozen=True)
class Measure:
    """Something measured of cellq alone."""

    name: str
    take: Callable[[Lab], Awaitable[Figures]]
    # By figure.
    targets: dict[str, Target] = field(default_factory=dict)
    # What it needs beyond the time that any measure gets.
    extra_seconds: Callable[[Plan], float] = lambda plan: 0


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
