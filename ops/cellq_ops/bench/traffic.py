"""Counts of bucket traffic: when they are complete, and what they come to."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from time import perf_counter

from cellq_ops.bench.lab import Lab
from cellq_ops.bench.plan import LEASE_SECONDS, Figures

# Garbage goes to the jobs after the next round, and they take a moment over it.
_SILENT_ROUNDS = 1.5
_JOB_SECONDS = 2
_PATIENCE_SECONDS = 180


async def wait_for_silence(lab: Lab, speed: float = 1) -> None:
    """Wait until the jobs have deleted what the last rounds left, and only the pulse goes on."""
    seen, deadline = None, perf_counter() + _PATIENCE_SECONDS
    while seen != lab.proxy.work:
        if perf_counter() > deadline:
            lab.warn(f"the bucket was still busy {_PATIENCE_SECONDS} s after a load.")
            return
        seen = lab.proxy.work.copy()
        await asyncio.sleep(
            _SILENT_ROUNDS * lab.plan.round_seconds(speed) + min(lab.plan.seconds, _JOB_SECONDS)
        )


def count_traffic(lab: Lab, speed: float = 1) -> Callable[[], dict[str, float]]:
    """Start counting, on a stack whose timers run `speed` times as fast. The result gives the counts since.

    The idle pulse keeps to the lease, which is not shortened. So one pulse is added for each lease of the
    time that was saved: the most there could be, since a round's pulse stands in for an idle one.
    """
    proxy = lab.proxy
    began, before, pulse_before = perf_counter(), proxy.traffic(), proxy.pulse.copy()

    def counts() -> dict[str, float]:
        pulse: Counter[str] = proxy.pulse - pulse_before
        added = (perf_counter() - began) * (speed - 1) / LEASE_SECONDS
        seen = proxy.traffic() - before
        names = dict.fromkeys(["requests", "put", "list", "get", "delete", *seen, "sent_bytes"])
        return {name: seen[name] + added * pulse[name] / max(pulse["put"], 1) for name in names}

    return counts


def per_thousand(counts: Mapping[str, float], appends: int) -> Figures:
    return {name: 1000 * count / max(appends, 1) for name, count in counts.items()}


def bill(counts: Mapping[str, float], appends: int) -> Figures:
    """PUTs and LISTs cost over ten times as much as other requests."""
    rates = per_thousand(counts, appends)
    return {
        "appends": appends,
        "puts_and_lists_per_1000": rates["put"] + rates["list"],
        "per_1000": rates,
        "sent_mib": counts["sent_bytes"] / 2**20,
    }
