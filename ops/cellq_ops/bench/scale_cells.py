"""Measures of many cells and of long ones. All calls go through the direct client."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

from cellq_ops.bench import machine
from cellq_ops.bench.lab import CALLERS, Lab, Measure, say
from cellq_ops.bench.load import closed_loop, for_each, open_loop, percentiles, timed
from cellq_ops.bench.plan import BenchError, Figures, Target, at_most
from cellq_ops.bench.stack import Stack
from cellq_ops.bench.workload import Cells, Sample

_CROWD_CELLS = 10_000
_WAVE_CELLS = 1000
_BUSY_CELLS = 500
# Enough to make a cell one that Litestream goes on watching.
_BUSY_CELL_EVENTS = 200
_BUSY_APPENDS_A_SECOND = 1000
_CALLER_IDS = 100
_PAGE = 50
_SHORT_EVENTS = 1000
_LONG_EVENTS = 100_000
_REPEATS = 200


async def _add_wave(stack: Stack, size: int) -> None:
    """Create cells with an event each, and return once the bucket holds them."""
    cells = stack.new_cells(size)

    async def create(cell: int) -> None:
        await stack.client.create(cells.ids[cell], caller_id=f"caller-{cell % _CALLER_IDS}")
        await stack.add(cells, cell, 1)

    await for_each(range(size), create)
    await stack.back_up(cells.ids)


def _population(stack: Stack) -> int:
    return sum(len(cells.ids) for cells in stack.ledger)


async def _crowd(lab: Lab) -> Stack:
    stack = await lab.stack("crowd")
    while (missing := lab.plan.size(_CROWD_CELLS) - _population(stack)) > 0:
        say(f"  {missing:,} cells to create")
        await _add_wave(stack, min(missing, _WAVE_CELLS))
    return stack


async def _new_cells(lab: Lab) -> Figures:
    stack = await lab.stack("crowd")
    meter, began, before = lab.meter(stack), perf_counter(), _population(stack)
    while perf_counter() - began < lab.plan.interval_seconds(2 / 3):
        await _add_wave(stack, lab.plan.size(_WAVE_CELLS))
    cells = _population(stack) - before
    return {"cells": cells, "per_second": cells / (perf_counter() - began), **meter(cells)}


async def _cold_read(lab: Lab) -> Figures:
    stack = await lab.stack("crowd")
    cells = stack.new_cells(lab.plan.size(50))
    await stack.fill(cells, _BUSY_CELL_EVENTS)
    await stack.back_up(cells.ids, evict=True)
    await lab.wait_for_quiet()
    latencies = [await timed(stack.read_last(cell, _PAGE)) for cell in cells.ids]
    return {"cells": len(latencies), **percentiles(latencies)}


async def _listing(lab: Lab) -> Figures:
    stack = await _crowd(lab)
    await lab.wait_for_quiet()
    filters: dict[str, Any] = {
        "open_only": True,
        "id_prefix": "bench-0-",
        "caller_id": "caller-0",
        "outcome": "failure",
    }
    medians = {}
    for name, value in filters.items():
        page = partial(stack.client.list_cells, limit=_PAGE, **{name: value})
        medians[name] = 1000 * median([await timed(page()) for _ in range(lab.plan.size(50))])
    return {"cells": _population(stack), "slowest_p50_ms": max(medians.values()), "p50_ms": medians}


async def _worker_memory(lab: Lab) -> Figures:
    stack = await _crowd(lab)
    busy = stack.new_cells(lab.plan.size(_BUSY_CELLS))
    await stack.fill(busy, _BUSY_CELL_EVENTS)
    readings = []
    async with open_loop(stack.appending(busy), CALLERS, lab.plan.size(_BUSY_APPENDS_A_SECOND)) as load:
        while perf_counter() - load.began < lab.plan.interval_seconds():
            await asyncio.sleep(0.25)
            readings.append(machine.resident_mb_with_children(stack.worker_pids()[0]))
    await stack.back_up(busy.ids, evict=True)
    worker_mb, litestream_mb = max(readings, key=sum)
    return {
        "cells": _population(stack),
        "busy_cells": len(busy.ids),
        "peak_mb": worker_mb + litestream_mb,
        "worker_mb": worker_mb,
        "litestream_mb": litestream_mb,
    }


async def idle_percent(lab: Lab, stack: Stack) -> dict[str, float]:
    """Of a core, by role."""
    await stack.wait_for_empty_log()
    await lab.wait_for_quiet()
    meter = lab.meter(stack)
    await asyncio.sleep(lab.plan.period_seconds)
    cores = meter(0)["cores"]
    return {role: 100 * cores[role] for role in stack.cpu_seconds()}


async def _idle_cpu(lab: Lab) -> Figures:
    percent = await idle_percent(lab, stack := await lab.stack("crowd"))
    return {"cells": _population(stack), "percent_of_core": sum(percent.values()), "percent": percent}


async def _compacted_cell(stack: Stack, events: int) -> Cells:
    cells = stack.new_cells(1)
    await stack.cell(cells.ids[0]).set("plan", cells.sample(0, 0).payload)
    await stack.fill(cells, events)
    compaction = cells.plant(0, Sample("compaction", {"summary": "What came before, in a few words."}))
    await stack.append(cells.ids[0], compaction)
    cells.acknowledged[0] += 1
    await stack.fill(cells, 20)
    return cells


async def _long_cell(lab: Lab) -> Figures:
    stack = await lab.stack("long")
    sizes = {"short": lab.plan.size(_SHORT_EVENTS), "long": lab.plan.size(_LONG_EVENTS)}
    pair = {length: await _compacted_cell(stack, events) for length, events in sizes.items()}
    await stack.replicate()
    await lab.wait_for_quiet()
    # The appends come last, since they lengthen the context.
    calls: dict[str, Callable[[Cells], Awaitable[object]]] = {
        "last_50": lambda cells: stack.read_last(cells.ids[0], _PAGE),
        "kv_read": lambda cells: stack.cell(cells.ids[0]).entry("plan"),
        "context": lambda cells: stack.cell(cells.ids[0]).context(),
        "append": lambda cells: stack.appending(cells)(0),
    }
    figures: Figures = {"events": sizes}
    for name, call in calls.items():
        turns = [
            [await timed(call(cells)) for cells in pair.values()] for _ in range(lab.plan.size(_REPEATS))
        ]
        short, long = (1000 * median(seconds) for seconds in zip(*turns, strict=True))
        figures |= {f"{name}_long_over_short": long / short, f"{name}_p50_ms": {"short": short, "long": long}}
    return figures


async def _fork(lab: Lab) -> Figures:
    stack = await lab.stack("long")
    parent = stack.new_cells(1)
    # One shard both reads the parent and writes the child, which is the worst case for their neighbour.
    home = await stack.shard_of(parent.ids[0])
    neighbour, child = await stack.new_cells_on([home], 1), await stack.id_on(home, "child")
    events = lab.plan.size(_LONG_EVENTS)
    await stack.fill(parent, events)
    await stack.fill(neighbour, 1)
    await stack.replicate()
    await lab.wait_for_quiet()
    async with closed_loop(stack.appending(neighbour), 1) as load:
        first = len(await load.watch(lab.plan.short_seconds))
        seconds = await timed(stack.cell(parent.ids[0]).fork(id=child))
    if (copied := (await stack.cell(child).info()).event_sequence) != events:
        raise BenchError(f"A fork of {events} events holds {copied}.")
    return {
        "events": events,
        "seconds": seconds,
        "neighbour_before": percentiles(load.latencies[:first]),
        "neighbour_meanwhile": percentiles(load.latencies[first:]),
    }


MEASURES = [
    Measure("new_cells", _new_cells, {"per_second": Target(50)}),
    Measure("cold_read", _cold_read, {"p50_ms": at_most(150)}),
    Measure("listing", _listing, {"slowest_p50_ms": at_most(50)}),
    Measure("worker_memory", _worker_memory, {"peak_mb": at_most(500)}),
    Measure("idle_cpu", _idle_cpu, {"percent_of_core": at_most(3)}),
    Measure(
        "long_cell",
        _long_cell,
        {f"{call}_long_over_short": at_most(2) for call in ("last_50", "kv_read", "context", "append")},
    ),
    Measure("fork", _fork, {"seconds": at_most(3)}),
]
