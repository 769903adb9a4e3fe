"""Searches of cells that are all in the bucket, and what they do to appends."""

import asyncio
from itertools import cycle
from statistics import median
from time import perf_counter

from cellq_ops.bench.lab import Lab
from cellq_ops.bench.load import open_loop, percentiles
from cellq_ops.bench.plan import BenchError, Figures, at_most
from cellq_ops.bench.stack import Stack
from cellq_ops.bench.workload import Sample

_TRIES = 5
_PAGE = 20
_WRITERS = 16
_APPENDS_A_SECOND = 200
TARGETS = {"rare_seconds": at_most(1), "common_seconds": at_most(2), "absent_seconds": at_most(0.5)}


def _rare(number: int) -> str:
    return f"RARE{number}X"


def rare_event(wave: int) -> Sample:
    """For one cell of each wave."""
    return Sample("user_message", {"role": "user", "content": f"My reservation is {_rare(wave)}."})


async def _first_page(stack: Stack, query: str, least_hits: int) -> float:
    began = perf_counter()
    hits = await stack.client.search(query, limit=_PAGE)
    seconds = perf_counter() - began
    if len(hits) < least_hits or (hits and not least_hits):
        raise BenchError(f"A search for {query} gave {len(hits)} hits.")
    return seconds


async def search_stored(lab: Lab, stack: Stack, waves: int) -> Figures:
    """The worker has just started. Each search finds none of its cells on the worker."""
    figures: Figures = {"first_search_seconds": await _first_page(stack, "absentword", 0)}
    figures["unindexed_cells"] = sum(shard.unindexed_cells or 0 for shard in await stack.status())
    await lab.wait_for_quiet()
    latest = [info.id for info in await stack.client.list_cells(order="updated", limit=5 * _PAGE)]
    times: dict[str, list[float]] = {"rare": [], "common": [], "absent": []}
    for number in range(min(_TRIES, waves)):
        times["rare"].append(await _first_page(stack, _rare(number), 1))
        times["absent"].append(await _first_page(stack, f"absent{number}word", 0))
        times["common"].append(await _first_page(stack, "please", 1))
        await stack.back_up(latest, evict=True)
    for name, seconds in times.items():
        figures |= {f"{name}_seconds": max(seconds), f"{name}_median_seconds": median(seconds)}
    return figures | await _beside_appends(lab, stack)


async def _beside_appends(lab: Lab, stack: Stack) -> Figures:
    """One caller searches without a pause, for words that are rare or absent."""
    busy, queries = stack.new_cells(_WRITERS), cycle([(_rare(0), 1), ("absentword", 0)])
    async with open_loop(stack.appending(busy), _WRITERS, _APPENDS_A_SECOND) as load:
        await asyncio.sleep(lab.plan.short_seconds)
        alone = await load.watch(lab.plan.period_seconds)
        watching = asyncio.ensure_future(load.watch(lab.plan.period_seconds))
        while not watching.done():
            await _first_page(stack, *next(queries))
    return {"appends_alone": percentiles(alone), "appends_beside_searches": percentiles(watching.result())}
