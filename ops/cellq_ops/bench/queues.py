"""Wake-ups: how soon an agent gets one, how many pass a second, and what waiting ones cost."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from time import perf_counter
from typing import Any

from cellq import AsyncClient
from cellq_ops.bench.lab import CALLERS, Lab, Measure
from cellq_ops.bench.load import closed_loop, for_each, percentiles
from cellq_ops.bench.plan import BenchError, Figures, Target, at_most
from cellq_ops.bench.side import Side
from cellq_ops.bench.stack import Stack

QUEUE = "bench"
_CELLS = 10_000
_WAKES = 1000
_TIMERS = 20
_WAIT_SECONDS = 60
# The same three commits a cycle. A take gives a lease, so that no transaction stays open during the work.
_PEER_SCHEMA = """
CREATE TABLE wakes (id text PRIMARY KEY, due_at timestamptz NOT NULL DEFAULT now(), token uuid, attempt int);
CREATE INDEX ON wakes (due_at)"""
_PEER_WAKE = "INSERT INTO wakes (id, attempt) VALUES ($1, 0)"
_PEER_TAKE = """
UPDATE wakes SET due_at = now() + '30 s', token = gen_random_uuid(), attempt = attempt + 1
WHERE id = (SELECT id FROM wakes WHERE due_at <= now() ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING id, token"""
_PEER_RELEASE = "DELETE FROM wakes WHERE id = $1 AND token = $2"


async def _work_once(client: AsyncClient, queue: str = QUEUE) -> tuple[str, float]:
    """The cell that was taken, and when."""
    if (job := await client.take(queue, wait_seconds=_WAIT_SECONDS)) is None:
        raise BenchError("A wake-up was not delivered.")
    taken_at = perf_counter()
    async with job:
        return job.cell_id, taken_at


async def _cycles(
    lab: Lab,
    side: Side,
    ids: list[str],
    wake: Callable[[str], Awaitable[object]],
    work: Callable[[], Awaitable[str]],
) -> Figures:
    """Each agent takes a cell, releases it and wakes it again, so the queue stays full."""

    async def cycle(_: int) -> None:
        await wake(await work())

    await for_each(ids, wake)
    await side.rest()
    async with closed_loop(cycle, min(CALLERS, len(ids) // 2)) as load:
        await asyncio.sleep(lab.plan.short_seconds)
        return await lab.watch(side, load, lab.plan.interval_seconds())


async def _our_cycles(lab: Lab, stack: Stack, ids: list[str]) -> Figures:
    async def work() -> str:
        return (await _work_once(stack.client))[0]

    return await _cycles(lab, stack, ids, lambda cell: stack.cell(cell).wake(QUEUE), work)


async def _peer_cycles(lab: Lab, peer: Any, ids: list[str]) -> Figures:
    async def work() -> str:
        cell, token = await peer.pool.fetchrow(_PEER_TAKE)
        await peer.pool.execute(_PEER_RELEASE, cell, token)
        return str(cell)

    await peer.pool.execute(_PEER_SCHEMA)
    return await _cycles(lab, peer, ids, lambda cell: peer.pool.execute(_PEER_WAKE, cell), work)


async def _wake_to_take(lab: Lab, stack: Stack, ids: list[str]) -> Figures:
    """Over HTTP, from before the wake is sent. One cell at a time is woken, for an agent that waits."""
    seconds = []
    async with AsyncClient(stack.url) as client:
        for cell in ids[: lab.plan.size(_WAKES)]:
            agent = asyncio.ensure_future(_work_once(client, "soon"))
            await asyncio.sleep(0.01)
            began = perf_counter()
            await client.cell(cell).wake("soon")
            seconds.append((await agent)[1] - began)
    return {f"wake_to_take_{name}": value for name, value in percentiles(seconds).items()}


async def _queues(lab: Lab) -> Figures:
    stack, *peers = await lab.sides("queues", lab.plan.timers())
    assert isinstance(stack, Stack)
    ids = [f"queued-{number}" for number in range(lab.plan.size(_CELLS))]
    ours = await _our_cycles(lab, stack, ids)
    figures = {"cells": len(ids), "cycles_per_second": ours["per_second"], "cellq": ours}
    figures |= await _wake_to_take(lab, stack, ids)
    await stack.rest()
    for peer in peers:
        theirs = await _peer_cycles(lab, peer, ids)
        figures |= {"over_peer": ours["per_second"] / theirs["per_second"], "postgres": theirs}
    return figures


async def time_timers(lab: Lab, stack: Stack) -> Figures:
    """How late an agent gets cells that left the worker while their timers ran."""
    cells, first_seconds = stack.new_cells(lab.plan.size(_TIMERS)), lab.plan.period_seconds
    await stack.fill(cells, 1)
    due = {
        cell: (await stack.cell(cell).wake(QUEUE, delay_seconds=first_seconds * (1 + n / _TIMERS))).at
        for n, cell in enumerate(cells.ids)
    }
    await stack.back_up(cells.ids, evict=True)
    late = []
    for _ in due:
        cell, taken_at = await _work_once(stack.client)
        late.append((datetime.now(UTC) - due[cell]).total_seconds() - (perf_counter() - taken_at))
    return {"latest_timer_seconds": max(late), "earliest_timer_seconds": min(late)}


MEASURE = Measure("queues", _queues, {"wake_to_take_p99_ms": at_most(50), "cycles_per_second": Target(500)})
