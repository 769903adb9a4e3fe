"""What appends to one large cell cost in bucket traffic."""

import asyncio

from cellq_ops.bench.lab import Lab, Measure, say
from cellq_ops.bench.load import open_loop
from cellq_ops.bench.plan import Figures, at_most
from cellq_ops.bench.stack import Stack
from cellq_ops.bench.traffic import count_traffic, per_thousand, wait_for_silence
from cellq_ops.bench.workload import Cells

_APPENDS_A_SECOND = 100
_LARGE_CELL_BYTES = 100_000_000
_TRICKLE_CELL_BYTES = 50 * 2**20
_TRICKLE_MINUTES = 60
_TRICKLE_SPEED = 40
_ROUNDS_A_MINUTE = 6
_PAYING_PART = 50


async def _large_cell(stack: Stack, least_bytes: int) -> tuple[Cells, int]:
    """The cell, and its size."""
    cells, size_bytes = stack.new_cells(1), 0
    while size_bytes < least_bytes:
        await stack.fill(cells, 1000)
        size_bytes = (await stack.cell(cells.ids[0]).info()).size_bytes
    await stack.replicate()
    return cells, size_bytes


async def _bucket_large_cell(lab: Lab) -> Figures:
    stack = await lab.stack("a large cell on S3", on_s3=True)
    cells, size_bytes = await _large_cell(stack, lab.plan.size(_LARGE_CELL_BYTES))
    await wait_for_silence(lab)
    since_rest = count_traffic(lab)
    async with open_loop(stack.appending(cells), 16, _APPENDS_A_SECOND) as load:
        await asyncio.sleep(2 * lab.plan.period_seconds)
        since_warm, first = count_traffic(lab), len(load.latencies)
        await asyncio.sleep(lab.plan.interval_seconds(2 / 3))
        steady = per_thousand(since_warm(), len(load.latencies) - first)
    await stack.settle()
    await wait_for_silence(lab)
    return {
        "cell_mb": size_bytes / 1e6,
        "appends": len(load.latencies),
        "appends_per_second": _APPENDS_A_SECOND,
        "steady_per_1000": steady,
        "rest_to_rest_per_1000": per_thousand(since_rest(), len(load.latencies)),
        "carried_end_bytes": await stack.carried_bytes(),
    }


async def _large_cell_trickle(lab: Lab) -> Figures:
    """An hour of one append a minute, with timers and minutes 40 times as short.

    The cell would carry those appends for a day. To pay for them here, it is then given so much more that a
    backup uploads it, and that is counted too.
    """
    plan = lab.plan
    stack = await lab.stack("a trickle on S3", on_s3=True, env=plan.timers(_TRICKLE_SPEED))
    cells, size_bytes = await _large_cell(stack, plan.size(_TRICKLE_CELL_BYTES))
    await stack.wait_for_replicas()
    await wait_for_silence(lab, _TRICKLE_SPEED)
    minutes, minute_seconds = (
        plan.size(_TRICKLE_MINUTES),
        _ROUNDS_A_MINUTE * plan.round_seconds(_TRICKLE_SPEED),
    )
    say(f"  appending for {minutes * minute_seconds:.0f} s")
    counts, append = count_traffic(lab, _TRICKLE_SPEED), stack.appending(cells)
    for _ in range(minutes):
        await asyncio.gather(append(0), asyncio.sleep(minute_seconds))
    in_the_hour = counts()
    await stack.fill(cells, cells.acknowledged[0] // _PAYING_PART + 1)
    await stack.replicate()
    await stack.wait_for_replicas()
    await wait_for_silence(lab, _TRICKLE_SPEED)
    in_all = counts()
    return {
        "cell_mib": size_bytes / 2**20,
        "appends": minutes,
        "timers_shortened_times": _TRICKLE_SPEED,
        "sent_mib": in_all["sent_bytes"] / 2**20,
        "sent_mib_in_the_hour": in_the_hour["sent_bytes"] / 2**20,
        "counts": in_all,
    }


LARGE_CELL = Measure("bucket_large_cell", _bucket_large_cell)
TRICKLE = Measure("large_cell_trickle", _large_cell_trickle, {"sent_mib": at_most(60)})
