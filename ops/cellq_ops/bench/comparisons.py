"""The measures that cellq and PostgreSQL both take, in alternating turns, each turn on cells of its own."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import median

from cellq_ops.bench.connection import connections
from cellq_ops.bench.lab import CALLERS, CELLS, Lab, say
from cellq_ops.bench.load import Step, percentiles, timed
from cellq_ops.bench.plan import BenchError, Figures, Target, at_most
from cellq_ops.bench.side import Side, posting
from cellq_ops.bench.workload import Cells

_BATCH_EVENTS = 100
_BATCH_CALLERS = 16
_READ_EVENTS = 50
_TURNS = 200


@dataclass(frozen=True)
class Comparison:
    name: str
    take_turn: Callable[[Lab, Side], Awaitable[Figures]]
    unit: str
    # For cellq's figure over PostgreSQL's.
    target: Target
    figure: str = "per_second"
    sides: Callable[[Lab], Awaitable[list[Side]]] = Lab.sides

    @property
    def ratio_name(self) -> str:
        return f"{self.name}_over_peer" if self.target.at_most else self.name

    async def take(self, lab: Lab) -> Figures:
        rounds: dict[str, list[Figures]] = {side.name: [] for side in await self.sides(lab)}
        for number in range(1, lab.plan.rounds + 1):
            for side in await self.sides(lab):
                turn = await self.take_turn(lab, side)
                rounds[side.name].append(turn)
                say(f"  round {number}, {side.name}: {turn[self.figure]:,.2f} {self.unit}")
        medians = {name: median(turn[self.figure] for turn in turns) for name, turns in rounds.items()}
        return {"unit": self.unit, **medians, "rounds": rounds}


async def http_append(lab: Lab, side: Side, part: float = 1) -> Figures:
    cells = side.new_cells(lab.plan.size(CELLS))
    async with connections(side.port, CALLERS) as opened:
        return await lab.drive_steadily(side, posting(cells, opened), CALLERS, part)


async def _direct_append(lab: Lab, side: Side) -> Figures:
    return await lab.drive_steadily(side, side.appending(side.new_cells(lab.plan.size(CELLS))), CALLERS, 1)


async def _batch_append(lab: Lab, side: Side) -> Figures:
    cells = side.new_cells(lab.plan.size(CELLS))
    return await lab.drive_steadily(
        side,
        lambda _: side.add(cells, cells.next_cell(), _BATCH_EVENTS),
        _BATCH_CALLERS,
        2 / 3,
        _BATCH_EVENTS,
    )


async def until_replicated(
    lab: Lab, side: Side, meter: Callable[[int], Figures], latencies: Sequence[float], seconds: float
) -> Figures:
    """LangGraph turns reach no steady state, so their clock runs until they are replicated."""
    drain_seconds = await timed(side.replicate())
    cpu, seconds = meter(len(latencies)), seconds + drain_seconds
    await lab.settle(side)
    return {
        "per_second": len(latencies) / seconds,
        "turns": len(latencies),
        "seconds": seconds,
        "drain_seconds": drain_seconds,
        **percentiles(latencies),
        **cpu,
    }


async def _langgraph_turn(lab: Lab, side: Side) -> Figures:
    from cellq_ops.bench.threads import converse

    meter = lab.meter(side)
    latencies = await converse(side, lab.plan.size(_TURNS))
    return await until_replicated(lab, side, meter, latencies, sum(latencies))


async def _filled_cells(lab: Lab, side: Side, events: int) -> Cells:
    cells = side.new_cells(lab.plan.size(CELLS))
    await side.fill(cells, events)
    return cells


async def _drive_briefly(lab: Lab, side: Side, step: Step, callers: int) -> Figures:
    return await lab.drive(side, step, callers, lab.plan.short_seconds / 8, lab.plan.short_seconds)


async def _http_latency(lab: Lab, side: Side) -> Figures:
    cells = await _filled_cells(lab, side, 1)
    async with connections(side.port, 1) as opened:
        return await _drive_briefly(lab, side, posting(cells, opened), 1)


async def _direct_latency(lab: Lab, side: Side) -> Figures:
    return await _drive_briefly(lab, side, side.appending(await _filled_cells(lab, side, 1)), 1)


async def _read_last_50(lab: Lab, side: Side) -> Figures:
    cells = await _filled_cells(lab, side, 2 * _READ_EVENTS)
    await side.replicate()

    async def step(caller: int) -> None:
        if len(await side.read_last(cells.ids[cells.next_cell()], _READ_EVENTS)) != _READ_EVENTS:
            raise BenchError(f"A read of {side.name} did not give {_READ_EVENTS} events.")

    return await _drive_briefly(lab, side, step, CALLERS)


COMPARISONS = [
    Comparison("http_append", http_append, "appends/s", Target(2)),
    Comparison("direct_append", _direct_append, "appends/s", Target(1.5)),
    Comparison("langgraph_turn", _langgraph_turn, "turns/s", Target(1.3)),
    Comparison("http_latency", _http_latency, "ms", at_most(1.5), "p50_ms"),
    Comparison("direct_latency", _direct_latency, "ms", at_most(2), "p50_ms"),
    Comparison("read_last_50", _read_last_50, "reads/s", Target(1)),
    Comparison("batch_append", _batch_append, "events/s", Target(1.5)),
]
