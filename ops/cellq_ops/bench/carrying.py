"""Brings a fleet to the state in which what is carried stays level, and checks that it does.

Under an even load each cell carries more and more, gets a replica, and starts again. So at any moment the
cells carry all amounts from nothing to the most, and a fill that is staggered like that saves the wait.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cellq_ops.bench.lab import Lab, say
from cellq_ops.bench.load import for_each
from cellq_ops.bench.plan import Figures
from cellq_ops.bench.side import Side
from cellq_ops.bench.workload import Cells

_FLEET_CELLS = 10_000
# With default settings, a cell gets a replica once it carries this much,
_CELL_BYTES = 256 * 2**10
# and those that carry most get one once all together carry this much.
_LEVEL_BYTES = 512 * 2**20
# A cell that comes to half of `_CELL_BYTES` in fewer rounds counts as fast, and gets its replica early.
_SLOW_ROUNDS = 4
# In the log, an event is so much shorter than its HTTP body, and a command so much longer than its events.
_BODY_EXTRA_BYTES = 20
_COMMAND_EXTRA_BYTES = 107
_BATCH_EVENTS = 10
# Of the bytes written in an interval.
_GROWTH_PART = 0.2


def _event_bytes(cells: Cells, cell: int, number: int) -> int:
    return len(cells.sample(cell, number).body) - _BODY_EXTRA_BYTES


async def level_fleet(lab: Lab, side: Side, count: int = _FLEET_CELLS) -> Cells:
    """New cells of at least one event, staggered as so many are once what they carry is level."""
    cells = side.new_cells(lab.plan.size(count))
    most_bytes = lab.plan.size(min(_CELL_BYTES, 2 * _LEVEL_BYTES // count))
    ranks = random.Random(0).sample(range(len(cells.ids)), len(cells.ids))
    say(f"  filling {len(ranks):,} cells of {side.name} with {len(ranks) * most_bytes / 2**21:,.0f} MiB")

    async def fill(cell: int) -> None:
        left_bytes = most_bytes * (ranks[cell] + 0.5) / len(ranks)
        while left_bytes > 0:
            events = 0
            while left_bytes > 0 and events < _BATCH_EVENTS:
                left_bytes -= _event_bytes(cells, cell, cells.sent[cell] + events)
                events += 1
            left_bytes -= _COMMAND_EXTRA_BYTES
            await side.add(cells, cell, events)

    if most_bytes > _CELL_BYTES / 2:
        await for_each(range(len(ranks)), lambda cell: side.add(cells, cell, 1))
        await asyncio.sleep(_SLOW_ROUNDS * lab.plan.period_seconds)
    await for_each(range(len(ranks)), fill)
    await side.rest()
    await lab.wait_for_quiet()
    return cells


@asynccontextmanager
async def watching_carried(lab: Lab, side: Side, cells: Cells) -> AsyncIterator[Figures]:
    """Reads what is carried at both ends of a block that appends to the cells, and warns if it grew."""
    figures: Figures = {"carried_start_bytes": await side.carried_bytes()}
    before = sum(cells.acknowledged)
    yield figures
    figures["carried_end_bytes"] = await side.carried_bytes()
    appends, samples = sum(cells.acknowledged) - before, lab.corpus.samples
    body_bytes = sum(len(sample.body) for sample in samples) / len(samples)
    figures["written_bytes"] = round(appends * (body_bytes - _BODY_EXTRA_BYTES + _COMMAND_EXTRA_BYTES))
    growth_bytes = figures["carried_end_bytes"] - figures["carried_start_bytes"]
    figures["carried_grew"] = growth_bytes > _GROWTH_PART * figures["written_bytes"] and not lab.plan.trial
    if figures["carried_grew"]:
        lab.warn(
            f"what is carried grew by {growth_bytes / 2**20:.1f} MiB of the "
            f"{figures['written_bytes'] / 2**20:.1f} written, so some replication was left unpaid."
        )
