"""A fleet at a fixed rate: its latency, memory and replication lag, and what it asks of the bucket."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import count, islice
from statistics import mean
from time import perf_counter
from typing import NamedTuple

from cellq_ops.bench import machine
from cellq_ops.bench.carrying import level_fleet, watching_carried
from cellq_ops.bench.connection import connections
from cellq_ops.bench.lab import CALLERS, Lab, Measure, say
from cellq_ops.bench.load import Load, for_each, open_loop, percentiles
from cellq_ops.bench.plan import Figures, at_most
from cellq_ops.bench.side import posting
from cellq_ops.bench.stack import Stack
from cellq_ops.bench.traffic import bill, count_traffic, wait_for_silence
from cellq_ops.bench.workload import Cells

_STEADY_APPENDS_A_SECOND = 1000
_STEADY_INTERVALS = 40
_S3_CELLS = 2000
_S3_APPENDS_A_SECOND = 200
_S3_INTERVALS = 4
_S3_DELAY_SECONDS = 0.03
_SESSIONS = 4000
_SESSIONS_SPEED = 5
# An open loop has enough connections to keep its rate while answers take this long.
_SLOW_ANSWER_SECONDS = 0.25
_READING_SECONDS = 1
_READINGS_A_LINE = 60


class _Reading(NamedTuple):
    lag_seconds: float
    worker_mb: float
    litestream_mb: float


@asynccontextmanager
async def _warm_load(lab: Lab, stack: Stack, cells: Cells, rate: int) -> AsyncIterator[Load]:
    async with (
        connections(stack.port, math.ceil(rate * _SLOW_ANSWER_SECONDS)) as opened,
        open_loop(posting(cells, opened), len(opened), rate) as load,
    ):
        await asyncio.sleep(lab.plan.period_seconds)
        yield load


async def _take_readings(stack: Stack, seconds: float) -> list[_Reading]:
    """About one a second, for so long."""
    readings: list[_Reading] = []
    ends = perf_counter() + seconds
    while (left_seconds := ends - perf_counter()) > 0:
        await asyncio.sleep(min(_READING_SECONDS, left_seconds))
        lag_seconds = max(shard.replication_lag_seconds for shard in await stack.status())
        # Finding a process's children takes long enough to delay the load.
        memory = await asyncio.to_thread(machine.resident_mb_with_children, stack.worker_pids()[0])
        readings.append(_Reading(lag_seconds, *memory))
        if len(readings) % _READINGS_A_LINE == 0:
            say(f"  {left_seconds:,.0f} s to go: lag {lag_seconds:.1f} s, {sum(memory):,.0f} MB")
    return readings


async def _steady(lab: Lab) -> Figures:
    stack = await lab.stack("a steady fleet", env=lab.plan.timers())
    cells, rate = await level_fleet(lab, stack), lab.plan.size(_STEADY_APPENDS_A_SECOND)
    seconds = lab.plan.interval_seconds(_STEADY_INTERVALS)
    async with _warm_load(lab, stack, cells, rate) as load, watching_carried(lab, stack, cells) as carried:
        meter, first = lab.meter(stack), len(load.latencies)
        quarters = [await _take_readings(stack, seconds / 4) for _ in range(4)]
        cpu = meter(len(load.latencies) - first)
    readings = [reading for quarter in quarters for reading in quarter]
    peak = max(readings, key=lambda one: one.worker_mb + one.litestream_mb)
    means = [mean(one.worker_mb + one.litestream_mb for one in quarter) for quarter in quarters]
    return {
        "cells": len(cells.ids),
        "appends_per_second": rate,
        "seconds": seconds,
        **percentiles(load.latencies[first:]),
        "peak_mb": peak.worker_mb + peak.litestream_mb,
        "worker_mb": peak.worker_mb,
        "litestream_mb": peak.litestream_mb,
        "mean_mb_by_quarter": means,
        "last_over_second_quarter": means[3] / means[1],
        "highest_lag_seconds": max(reading.lag_seconds for reading in readings),
        **carried,
        **cpu,
    }


async def _on_s3(lab: Lab) -> Figures:
    stack = await lab.stack("a fleet on S3", on_s3=True, env=lab.plan.timers())
    cells, rate = await level_fleet(lab, stack, _S3_CELLS), lab.plan.size(_S3_APPENDS_A_SECOND)
    await wait_for_silence(lab)
    seconds = lab.plan.interval_seconds(_S3_INTERVALS)
    with lab.proxy.delaying(_S3_DELAY_SECONDS):
        async with (
            _warm_load(lab, stack, cells, rate) as load,
            watching_carried(lab, stack, cells) as carried,
        ):
            counts, first = count_traffic(lab), len(load.latencies)
            readings = await _take_readings(stack, seconds)
            traffic = bill(counts(), len(load.latencies) - first)
    return {
        "cells": len(cells.ids),
        "appends_per_second": rate,
        "seconds": seconds,
        "delay_ms": 1000 * _S3_DELAY_SECONDS,
        "highest_lag_seconds": max(reading.lag_seconds for reading in readings),
        **traffic,
        **percentiles(load.latencies[first:]),
        **carried,
    }


def _interleave(lengths: list[int], at_once: int) -> Iterator[int]:
    """Each event's session. The live ones take turns, and one that ends makes way for the next."""
    left, waiting = list(lengths), (session for session, events in enumerate(lengths) if events)
    live = list(islice(waiting, at_once))
    while live:
        for session in live:
            left[session] -= 1
            yield session
        live = [session for session in live if left[session]]
        live += islice(waiting, at_once - len(live))


async def _sessions(lab: Lab) -> Figures:
    """Whole sessions, with timers five times as short and appends five times as fast.

    The count runs from rest until every cell has gone quiet and got its replica, and the garbage is gone.
    """
    plan = lab.plan
    stack = await lab.stack("sessions on S3", on_s3=True, env=plan.timers(_SESSIONS_SPEED))
    cells, rate = stack.new_cells(plan.size(_SESSIONS)), _S3_APPENDS_A_SECOND * _SESSIONS_SPEED
    lengths = [lab.corpus.session_events(cell) for cell in range(len(cells.ids))]
    speaking = [asyncio.Lock() for _ in lengths]
    await wait_for_silence(lab, _SESSIONS_SPEED)
    say(f"  {sum(lengths):,} appends, for {sum(lengths) / rate:,.0f} s")
    counts, began, numbers = count_traffic(lab, _SESSIONS_SPEED), perf_counter(), count()

    async def append(cell: int) -> None:
        async with speaking[cell]:
            await asyncio.sleep(max(began + next(numbers) / rate - perf_counter(), 0))
            await stack.append(cells.ids[cell], cells.take(cell))
            cells.acknowledged[cell] += 1
            if cells.acknowledged[cell] == lengths[cell]:
                await stack.cell(cells.ids[cell]).close("success")

    await for_each(_interleave(lengths, plan.size(_S3_CELLS)), append, CALLERS)
    load_seconds = perf_counter() - began
    say("  waiting for every cell to get its replica")
    await stack.wait_for_replicas()
    await wait_for_silence(lab, _SESSIONS_SPEED)
    return {
        "sessions": len(lengths),
        "live_sessions": plan.size(_S3_CELLS),
        "timers_shortened_times": _SESSIONS_SPEED,
        "unshortened_appends_per_second": sum(lengths) / load_seconds / _SESSIONS_SPEED,
        "load_seconds": load_seconds,
        "tail_seconds": perf_counter() - began - load_seconds,
        **bill(counts(), sum(lengths)),
    }


_LAG = {"highest_lag_seconds": at_most(15)}
MEASURES = [
    Measure(
        "fleet_steady",
        _steady,
        {"p99_ms": at_most(50), "peak_mb": at_most(700), "last_over_second_quarter": at_most(1.1), **_LAG},
        extra_seconds=lambda plan: plan.interval_seconds(_STEADY_INTERVALS),
    ),
    Measure("fleet_on_s3", _on_s3, {**_LAG, "puts_and_lists_per_1000": at_most(60)}),
    Measure("fleet_sessions", _sessions, {"puts_and_lists_per_1000": at_most(150)}),
]
