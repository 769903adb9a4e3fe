"""What a run was asked for, the durations and sizes that follow from it, and the shape of a measure."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellq_core.errors import CellqError
from cellq_worker.settings import WorkerSettings

PERIOD_SECONDS: float = WorkerSettings.model_fields["confirm_seconds"].default
LEASE_SECONDS: float = WorkerSettings.model_fields["lease_seconds"].default
_SHORTEST_ROUND_SECONDS = 0.05
_TRIAL_SHARDS = 4

Figures = dict[str, Any]


class BenchError(CellqError):
    """A measure could not be taken."""


@dataclass(frozen=True)
class Plan:
    peers: bool
    seconds: float
    rounds: int
    transcripts: Path | None = None
    data: Path | None = None

    @property
    def trial(self) -> bool:
        """A run shorter than a confirm period shrinks everything. It shows only that the benchmark works."""
        return self.seconds < PERIOD_SECONDS

    @property
    def short_seconds(self) -> float:
        return min(self.seconds, 2)

    @property
    def period_seconds(self) -> float:
        return min(self.seconds, PERIOD_SECONDS)

    def interval_seconds(self, part: float = 1) -> float:
        """This part of the long interval, in whole periods, so that each shard has as many rounds in it."""
        return max(round(self.seconds * part / self.period_seconds), 1) * self.period_seconds

    def size(self, full: int) -> int:
        return math.ceil(full * self.period_seconds / PERIOD_SECONDS)

    def round_seconds(self, speed: float = 1) -> float:
        return max(self.period_seconds / speed, _SHORTEST_ROUND_SECONDS)

    def timers(self, speed: float = 1) -> dict[str, str]:
        """Settings under which rounds, and all that is counted in rounds, come `speed` times as fast.

        At 1 they are the defaults, but for a trial, which could not wait for those.
        """
        shards = {"CELLQ_SHARDS": str(_TRIAL_SHARDS)} if self.trial else {}
        return {"CELLQ_CONFIRM_SECONDS": str(self.round_seconds(speed)), **shards}


@dataclass(frozen=True)
class Target:
    bound: float
    at_most: bool = False

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound

    def __str__(self) -> str:
        return f"at {'most' if self.at_most else 'least'} {self.bound:g}"


def at_most(bound: float) -> Target:
    return Target(bound, at_most=True)
