"""How soon a fleet is served again, after a worker's death and after an orderly stop."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from cellq_core.cluster import check_ready
from cellq_ops.bench import queues, searching
from cellq_ops.bench.carrying import level_fleet
from cellq_ops.bench.lab import Lab, Measure, say
from cellq_ops.bench.load import for_each, open_loop, timed
from cellq_ops.bench.plan import BenchError, Figures, at_most
from cellq_ops.bench.programs import Program
from cellq_ops.bench.scale_cells import idle_percent
from cellq_ops.bench.stack import Stack
from cellq_ops.bench.workload import Cells

_LIVE_CELLS = 1000
_LIVE_CELL_EVENTS = 20
_S3_DELAY_SECONDS = 0.05
_OTHER_WRITERS = 8
_OTHER_WRITES_A_SECOND = 40
_WAVES = 100
_WAVE_CELLS = 1000
_WAVES_A_LINE = 5
_STORING_SECONDS = 3600
_PAGE = 50


@dataclass(frozen=True)
class _Victim:
    stack: Stack
    program: Program
    shards: list[int]
    # One on each shard of the worker that survives.
    others: Cells

    async def kill(self, cells: Cells, chosen: Iterable[int]) -> Figures:
        """Kill the worker, write to these cells at once, and time them until all have acknowledged."""
        stack, waiting = self.stack, list(chosen)

        async def write(cell: int) -> None:
            sample = cells.take(cell)
            event = await stack.cell(cells.ids[cell]).append(sample.event_type, sample.payload)
            cells.acknowledged[cell] += 1
            if event.sequence != cells.sent[cell]:
                raise BenchError(
                    f"{cells.ids[cell]} gave event {cells.sent[cell]} the sequence {event.sequence}."
                )

        async with open_loop(stack.appending(self.others), _OTHER_WRITERS, _OTHER_WRITES_A_SECOND) as load:
            first, began = len(await load.watch(0)), perf_counter()
            self.program.process.kill()
            await for_each(waiting, write, len(waiting))
            await check_ready(stack.sender, stack.sender.request_seconds)
            seconds = perf_counter() - began
        return {"seconds": seconds, "slowest_other_write_seconds": max(load.latencies[first:])}


@asynccontextmanager
async def _second_worker(stack: Stack) -> AsyncIterator[_Victim]:
    async with stack.another_worker() as program:
        shards = await stack.wait_for_shares(2)
        # A worker's name is its host, its process id and a random part.
        own = [s.shard for s in shards if str(s.owner).split("-")[-2] == str(program.process.pid)]
        rest = [s.shard for s in shards if s.shard not in own]
        others = await stack.new_cells_on(rest, len(rest))
        await stack.fill(others, 1)
        yield _Victim(stack, program, own, others)


def _named(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}_{name}": value for name, value in figures.items()}


async def _take_over(lab: Lab, stack: Stack, replicated: bool) -> Figures:
    async with _second_worker(stack) as victim:
        cells = await stack.new_cells_on(victim.shards, lab.plan.size(_LIVE_CELLS))
        await stack.fill(cells, _LIVE_CELL_EVENTS)
        if replicated:
            await stack.back_up(cells.ids)
        await stack.rest()
        await lab.wait_for_quiet()
        with lab.proxy.delaying(_S3_DELAY_SECONDS):
            if not replicated:
                # The catalog holds the earlier events, and the log this one.
                await stack.fill(cells, 1)
            carried = sum(s.carried_cells or 0 for s in await stack.status() if s.shard in victim.shards)
            return {"cells_ahead_of_replica": carried, **await victim.kill(cells, range(len(cells.ids)))}


async def _takeover(lab: Lab) -> Figures:
    stack = await lab.stack("takeovers on S3", on_s3=True, env=lab.plan.timers())
    say("  cells that are only carried")
    carried = await _take_over(lab, stack, replicated=False)
    await lab.settle(stack)
    say("  cells that all have replicas")
    replicated = await _take_over(lab, stack, replicated=True)
    return {
        "cells": lab.plan.size(_LIVE_CELLS),
        "delay_ms": 1000 * _S3_DELAY_SECONDS,
        **_named("carried", carried),
        **_named("replicated", replicated),
    }


async def _loaded_takeover(lab: Lab) -> Figures:
    """A fleet at the level of what is carried, all of which a new owner has to download and upload again."""
    stack = await lab.stack("a loaded takeover", env=lab.plan.timers())
    cells = await level_fleet(lab, stack)
    carried_bytes, start_seconds = await stack.carried_bytes(), await stack.restart_worker()
    async with _second_worker(stack) as victim:
        await lab.wait_for_quiet()
        takeover = await victim.kill(cells, await _one_on_each(stack, cells, victim.shards))
    return {
        "carried_mib": carried_bytes / 2**20,
        "start_seconds": start_seconds,
        **_named("takeover", takeover),
    }


async def _one_on_each(stack: Stack, cells: Cells, shards: list[int]) -> list[int]:
    by_shard = {await stack.shard_of(name): cell for cell, name in enumerate(cells.ids)}
    return [by_shard[shard] for shard in shards]


async def _add_sessions(lab: Lab, stack: Stack, wave: int, size: int) -> None:
    """Store whole sessions, each with a timer for a day later, and take them off the worker."""
    cells = stack.new_cells(size)
    await stack.append(cells.ids[0], cells.plant(0, searching.rare_event(wave)))
    cells.acknowledged[0] += 1
    await for_each(range(size), lambda cell: stack.add(cells, cell, lab.corpus.session_events(cell)))
    await for_each(cells.ids, lambda cell: stack.client.cell(cell).wake(queues.QUEUE, delay_seconds=86_400))
    await stack.back_up(cells.ids, evict=True)


async def _many_cells(lab: Lab) -> Figures:
    stack = await lab.stack("many cells", env=lab.plan.timers())
    idle_before = await idle_percent(lab, stack)
    waves, size, began = lab.plan.size(_WAVES), max(lab.plan.size(_WAVE_CELLS), _PAGE), perf_counter()
    for wave in range(1, waves + 1):
        await _add_sessions(lab, stack, wave - 1, size)
        if wave % _WAVES_A_LINE == 0:
            say(f"  {wave * size:,} of {waves * size:,} cells stored, in {perf_counter() - began:,.0f} s")
    await stack.wait_for_replicas()
    await lab.wait_for_quiet()
    start_seconds = await stack.restart_worker()
    pages = [await timed(stack.client.list_cells(limit=_PAGE)) for _ in range(_PAGE)]
    searches = await searching.search_stored(lab, stack, waves)
    await stack.back_up(stack.ledger[-1].ids, evict=True)
    idle, timers = await idle_percent(lab, stack), await queues.time_timers(lab, stack)
    async with _second_worker(stack) as victim:
        await lab.wait_for_quiet()
        stored = stack.ledger[0]
        takeover = await victim.kill(stored, await _one_on_each(stack, stored, victim.shards))
    return {
        "cells": waves * size,
        "start_seconds": start_seconds,
        "listing_p50_ms": 1000 * median(pages),
        "first_listing_ms": 1000 * pages[0],
        **searches,
        "idle_percent_empty": sum(idle_before.values()),
        "idle_percent": sum(idle.values()),
        **timers,
        **_named("takeover", takeover),
    }


_RECOVERY = {
    "start_seconds": at_most(15),
    "takeover_seconds": at_most(20),
    "takeover_slowest_other_write_seconds": at_most(1),
}
MEASURES = [
    Measure(
        "takeover",
        _takeover,
        {
            "carried_seconds": at_most(15),
            "carried_slowest_other_write_seconds": at_most(1),
            "replicated_seconds": at_most(30),
            "replicated_slowest_other_write_seconds": at_most(1),
        },
    ),
    Measure("loaded_takeover", _loaded_takeover, _RECOVERY),
    Measure(
        "many_cells",
        _many_cells,
        {"listing_p50_ms": at_most(50), **searching.TARGETS, "latest_timer_seconds": at_most(1), **_RECOVERY},
        extra_seconds=lambda plan: plan.size(_STORING_SECONDS),
    ),
]
