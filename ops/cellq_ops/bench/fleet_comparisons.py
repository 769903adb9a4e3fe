"""The comparisons over a fleet: many cells, each of which is written to only now and then."""

import asyncio
import os
import random
import re
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count, cycle
from time import perf_counter

from cellq_ops.bench.carrying import level_fleet, watching_carried
from cellq_ops.bench.comparisons import Comparison, until_replicated
from cellq_ops.bench.connection import Connection, connections
from cellq_ops.bench.lab import CALLERS, Lab
from cellq_ops.bench.load import Step, closed_loop, for_each
from cellq_ops.bench.plan import BenchError, Figures, Target
from cellq_ops.bench.side import Side, posting
from cellq_ops.bench.workload import Cells

_READ_EVERY = 4
_READ_EVENTS = 20
_SEQUENCE = re.compile(rb'"sequence":(\d+)')
_THREADS = 1000
_THREADS_AT_ONCE = 32
# As many as an airline session has.
_TURNS = 13


def _mixing(cells: Cells, opened: list[Connection]) -> Step:
    """Appends, with a read for every fourth request. Reads go round all cells in an order of their own."""
    append, requests = posting(cells, opened), count(1)
    readings = cycle(random.Random(sum(cells.sent)).sample(range(len(cells.ids)), len(cells.ids)))

    async def read(caller: int) -> None:
        cell = next(readings)
        known = cells.acknowledged[cell]
        sequences = _SEQUENCE.findall(await opened[caller].read_last(cells.ids[cell], _READ_EVENTS))
        if len(sequences) < min(known, _READ_EVENTS) or max(map(int, sequences)) < known:
            raise BenchError(f"A read of {cells.ids[cell]} did not give its last {_READ_EVENTS} events.")

    return lambda caller: append(caller) if next(requests) % _READ_EVERY else read(caller)


async def _fleet(lab: Lab, side: Side) -> Cells:
    """All turns share one fleet, and none backs it up or evicts it, so what is carried stays level."""
    return side.ledger[0] if side.ledger else await level_fleet(lab, side)


async def _drive(make_step: Callable[[Cells, list[Connection]], Step], lab: Lab, side: Side) -> Figures:
    cells = await _fleet(lab, side)
    async with (
        connections(side.port, CALLERS) as opened,
        closed_loop(make_step(cells, opened), CALLERS) as load,
    ):
        await asyncio.sleep(lab.warm_seconds(side))
        async with watching_carried(lab, side, cells) as carried:
            figures = await lab.watch(side, load, lab.plan.interval_seconds())
    await side.rest()
    await lab.wait_for_quiet()
    return {"cells": len(cells.ids), **lab.judge_backlog(figures), **carried}


async def _mixed(lab: Lab, side: Side) -> Figures:
    """In a fleet that is read all the time, no cell is read for the first time. So each is read before."""
    cells = await _fleet(lab, side)
    await for_each(cells.ids, lambda cell: side.read_last(cell, _READ_EVENTS))
    await side.rest()
    await asyncio.to_thread(os.sync)
    await lab.wait_for_quiet()
    return await _drive(_mixing, lab, side)


async def _langgraph(lab: Lab, side: Side) -> Figures:
    from cellq_ops.bench.threads import Crowd

    async with side.async_saver() as saver:
        crowd = Crowd(side, saver, lab.plan.size(_THREADS), _TURNS)
        await crowd.connect()
        meter, began = lab.meter(side), perf_counter()
        latencies = await crowd.converse(_THREADS_AT_ONCE)
        return await until_replicated(lab, side, meter, latencies, perf_counter() - began)


def _on(stack: str) -> Callable[[Lab], Awaitable[list[Side]]]:
    return lambda lab: lab.sides(stack, lab.plan.timers())


COMPARISONS = [
    Comparison("fleet_append", partial(_drive, posting), "appends/s", Target(1.5), sides=_on("fleet")),
    Comparison("fleet_mixed", _mixed, "requests/s", Target(1), sides=_on("fleet")),
    # Beside the fleet's cells, it would pay for their replicas once they had gone quiet.
    Comparison("fleet_langgraph", _langgraph, "turns/s", Target(1.5), sides=_on("threads")),
]
