"""Load loops. Each runs for as long as a `with` block, and the block decides what to look at and when.

In a closed loop each caller waits for its answer, which finds the peak rate. In an open loop calls fall due
at a fixed rate and are timed from then, so a stall counts against every call that it delays.
"""

import asyncio
import math
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from time import perf_counter
from typing import TypeVar

from cellq_ops.bench.plan import BenchError, Figures

T = TypeVar("T")

# Takes the number of its caller.
Step = Callable[[int], Awaitable[object]]

_LAST_ANSWER_SECONDS = 60


class Load:
    def __init__(self) -> None:
        self.began = perf_counter()
        self.stopping = False
        # The seconds that each call took, in the order of their answers. The collector would walk a list.
        self.latencies = array("d")
        # When each caller's present call fell due, in an open loop.
        self.due: dict[int, float] = {}

    async def watch(self, seconds: float) -> Sequence[float]:
        """The latencies of the calls answered in this time, or until the first answer if there was none."""
        first = len(self.latencies)
        await asyncio.sleep(seconds)
        while len(self.latencies) == first:
            await asyncio.sleep(0.01)
        return self.latencies[first:]


@asynccontextmanager
async def _calling(
    load: Load, call: Callable[[int], Coroutine[None, None, None]], callers: int
) -> AsyncIterator[Load]:
    try:
        async with asyncio.timeout(None) as patience, asyncio.TaskGroup() as group:
            for caller in range(callers):
                group.create_task(call(caller))
            yield load
            load.stopping = True
            patience.reschedule(asyncio.get_running_loop().time() + _LAST_ANSWER_SECONDS)
    except TimeoutError:
        raise BenchError(f"Calls were unanswered {_LAST_ANSWER_SECONDS} s after the load ended.") from None


@asynccontextmanager
async def closed_loop(step: Step, callers: int) -> AsyncIterator[Load]:
    load = Load()

    async def call(caller: int) -> None:
        while not load.stopping:
            began = perf_counter()
            await step(caller)
            load.latencies.append(perf_counter() - began)

    async with _calling(load, call, callers):
        yield load


@asynccontextmanager
async def open_loop(step: Step, callers: int, rate: float) -> AsyncIterator[Load]:
    """Calls that fell due inside the block are all made, however late."""
    load, numbers, ended = Load(), count(), math.inf

    async def call(caller: int) -> None:
        while (due := load.began + next(numbers) / rate) < ended:
            # Timers round to a millisecond, and a call sent early would look faster than it was.
            while (early := due - perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))
            load.due[caller] = due
            await step(caller)
            load.latencies.append(perf_counter() - due)

    async with _calling(load, call, callers):
        yield load
        ended = perf_counter()


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], callers: int = 64) -> None:
    waiting = iter(items)

    async def call() -> None:
        for item in waiting:
            await work(item)

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(call())


async def timed(work: Awaitable[object]) -> float:
    began = perf_counter()
    await work
    return perf_counter() - began


def percentiles(seconds: Sequence[float]) -> Figures:
    if not seconds:
        raise BenchError("No call was answered in the interval: pass more --seconds.")
    ranked = sorted(seconds)
    parts = {"p50_ms": 0.5, "p99_ms": 0.99, "max_ms": 1}
    return {name: 1000 * ranked[math.ceil(part * len(ranked)) - 1] for name, part in parts.items()}
