"""Measures of cellq under steady load over HTTP."""

import asyncio
import re
from collections import Counter
from itertools import pairwise
from statistics import mean
from time import perf_counter

from cellq_core.json import jsontext
from cellq_ops.bench.comparisons import http_append
from cellq_ops.bench.connection import connections
from cellq_ops.bench.lab import CALLERS, CELLS, Lab, Measure, say
from cellq_ops.bench.load import open_loop, percentiles
from cellq_ops.bench.plan import BenchError, Figures, at_most
from cellq_ops.bench.side import posting

_OPEN_LOOP_CONNECTIONS = 256
_STEADY_APPENDS_A_SECOND = 1000
_READINGS_A_PERIOD = 10
_STREAMS_A_CELL = 5
_STREAM_PATIENCE_SECONDS = 30
_EVENT_ID = re.compile(rb"id: (\d+)\n")


async def _half_load(lab: Lab) -> Figures:
    stack = await lab.stack("load")
    peak = (await http_append(lab, stack, 1 / 3))["per_second"]
    cells = stack.new_cells(lab.plan.size(CELLS))
    async with (
        connections(stack.port, _OPEN_LOOP_CONNECTIONS) as opened,
        open_loop(posting(cells, opened), len(opened), peak / 2) as load,
    ):
        await asyncio.sleep(lab.plan.period_seconds / 2)
        meter, first = lab.meter(stack), len(load.latencies)
        cpu = meter(len(await load.watch(lab.plan.interval_seconds(2 / 3))))
    await lab.settle(stack)
    return {"peak_per_second": peak, "per_second": peak / 2, **percentiles(load.latencies[first:]), **cpu}


async def _redis_memory(lab: Lab) -> Figures:
    stack = await lab.stack("load")
    cells, rate = stack.new_cells(lab.plan.size(CELLS)), lab.plan.size(_STEADY_APPENDS_A_SECOND)
    periods = max(round(lab.plan.interval_seconds() / lab.plan.period_seconds), 2)
    before_mb, readings = await stack.redis_mb(), []
    async with connections(stack.port, CALLERS) as opened, open_loop(posting(cells, opened), CALLERS, rate):
        # The log fills during the first period.
        await asyncio.sleep(lab.plan.period_seconds)
        for _ in range(periods * _READINGS_A_PERIOD):
            await asyncio.sleep(lab.plan.period_seconds / _READINGS_A_PERIOD)
            readings.append(await stack.redis_mb())
    await lab.settle(stack)
    means = [mean(readings[a:b]) for a, b in pairwise(range(0, len(readings) + 1, _READINGS_A_PERIOD))]
    return {
        "appends_per_second": rate,
        "before_mb": before_mb,
        "mean_mb_by_period": means,
        "peak_mb": max(readings),
        "after_mb": await stack.redis_mb(),
        "last_over_first_period": means[-1] / means[0],
    }


class _Listener:
    """Notes when each event of a stream arrives."""

    def __init__(self, cell: int) -> None:
        self.cell = cell
        self.started = False
        self.arrivals: dict[int, float] = {}
        self._rest = b""

    def take(self, piece: bytes) -> None:
        *frames, self._rest = (self._rest + piece).split(b"\n\n")
        for frame in frames:
            self.started |= frame.startswith(b": start")
            if found := _EVENT_ID.match(frame):
                self.arrivals[int(found[1])] = perf_counter()


async def _streams(lab: Lab) -> Figures:
    stack = await lab.stack("load")
    cells = stack.new_cells(lab.plan.size(CELLS))
    await stack.fill(cells, 1)
    listeners = [_Listener(cell) for cell in range(len(cells.ids)) for _ in range(_STREAMS_A_CELL)]
    # When each append fell due, by cell and sequence.
    due: list[dict[int, float]] = [{} for _ in cells.ids]

    async def wait_for_listeners() -> None:
        deadline = perf_counter() + _STREAM_PATIENCE_SECONDS
        while late := sum(
            not one.started or one.arrivals.keys() != due[one.cell].keys() for one in listeners
        ):
            if perf_counter() > deadline:
                raise BenchError(f"{late} streams did not start, or did not get every event.")
            await asyncio.sleep(0.05)

    async def step(caller: int) -> None:
        cell = cells.next_cell()
        answer = await writers[caller].append(cells.ids[cell], cells.take(cell).body)
        cells.acknowledged[cell] += 1
        due[cell][jsontext.loads(answer)["event"]["sequence"]] = load.due[caller]

    async with connections(stack.port, len(listeners)) as readers:
        for reader, listener in zip(readers, listeners, strict=True):
            reader.follow(cells.ids[listener.cell], listener.take)
        await wait_for_listeners()
        meter = lab.meter(stack)
        async with (
            connections(stack.port, min(CALLERS, len(cells.ids))) as writers,
            open_loop(step, len(writers), rate=len(cells.ids)) as load,
        ):
            await asyncio.sleep(lab.plan.interval_seconds(2 / 3))
        await wait_for_listeners()
        delays = [at - due[one.cell][sequence] for one in listeners for sequence, at in one.arrivals.items()]
        cpu = meter(len(delays))
    await lab.settle(stack)
    return {"streams": len(listeners), "deliveries": len(delays), **percentiles(delays), **cpu}


async def _workers(lab: Lab) -> Figures:
    figures: Figures = {}
    for workers in (1, 2, 4):
        say(f"  with {workers}")
        stack = await lab.stack(f"workers-{workers}", workers)
        shares = sorted(Counter(shard.owner for shard in await stack.wait_for_shares(workers)).values())
        await lab.wait_for_quiet()
        turn = await http_append(lab, stack, 1 / 3)
        cpu = turn["cpu_us_each"]
        # Redis has one thread, and so has a worker, of which there can be one for each shard.
        cores = {"redis": 1, "worker": await stack.sender.shards()}
        figures[f"with_{workers}"] = {
            "shards_by_worker": shares,
            **{name: turn[name] for name in ("per_second", "backlog_grew", "cpu_us_each", "cores")},
            "limit_on_paper_per_second": {
                role: n * 1e6 / cpu[role] for role, n in cores.items() if cpu[role]
            },
        }
    return figures


MEASURES = [
    Measure("half_load", _half_load, {"p99_ms": at_most(50)}),
    Measure("redis_memory", _redis_memory, {"last_over_first_period": at_most(1.25)}),
    Measure("streams", _streams, {"p99_ms": at_most(100)}),
    Measure("workers", _workers),
]
