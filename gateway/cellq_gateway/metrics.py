"""Prometheus metrics. A request only bumps plain counters; they become metrics when they are scraped.

Labels are route patterns, statuses, shard numbers, and the names of workspaces and queues.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cellq_core.api.queues import summed
from cellq_core.api.shard import ShardStatus
from cellq_gateway.capacity import Capacity
from cellq_gateway.routing import Route

_BOUNDS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class _Tally:
    __slots__ = ("buckets", "seconds", "statuses")

    def __init__(self) -> None:
        self.statuses: defaultdict[int, int] = defaultdict(int)
        self.buckets = [0] * (len(_BOUNDS_SECONDS) + 1)
        self.seconds = 0.0


class Metrics:
    def __init__(self) -> None:
        self._tallies: defaultdict[Route | None, _Tally] = defaultdict(_Tally)

    def count(self, route: Route | None, status: int, seconds: float) -> None:
        tally = self._tallies[route]
        tally.statuses[status] += 1
        tally.buckets[bisect_left(_BOUNDS_SECONDS, seconds)] += 1
        tally.seconds += seconds

    def render(self, capacity: Capacity, shards: list[ShardStatus]) -> bytes:
        families = [
            *self._requests(),
            *_load(capacity),
            *_shards(shards),
            *_queues(shards),
            *PROCESS_COLLECTOR.collect(),
        ]
        return generate_latest(_Scrape(families))

    def _requests(self) -> Iterator[Metric]:
        labels = ["method", "route"]
        requests = CounterMetricFamily("cellq_requests", "Requests answered.", labels=[*labels, "status"])
        latency = HistogramMetricFamily(
            "cellq_request_seconds", "Time until a response begins.", labels=labels
        )
        bounds = [*map(str, _BOUNDS_SECONDS), "+Inf"]
        for route, tally in self._tallies.items():
            names = [route.method, route.path] if route else ["", "unmatched"]
            for status, count in tally.statuses.items():
                requests.add_metric([*names, str(status)], count)
            latency.add_metric(
                names, list(zip(bounds, accumulate(tally.buckets), strict=True)), tally.seconds
            )
        yield from (requests, latency)


@dataclass
class _Scrape(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _load(capacity: Capacity) -> Iterator[Metric]:
    yield GaugeMetricFamily("cellq_requests_in_flight", "Requests being served.", capacity.requests)
    yield GaugeMetricFamily("cellq_body_bytes_in_flight", "Bytes of requests held.", capacity.body_bytes)
    yield GaugeMetricFamily("cellq_open_streams", "Open SSE and WebSocket streams.", capacity.streams)


def _unix_seconds(time: str | None) -> float:
    return datetime.fromisoformat(time).timestamp() if time else 0


def _shards(shards: list[ShardStatus]) -> Iterator[Metric]:
    """What is unknown has no sample."""
    gauges: dict[tuple[str, str], list[float | None]] = {
        ("serving", "1 if a worker serves the shard."): [s.state == "serving" for s in shards],
        ("backlog_bytes", "Bytes in the log that are not yet trimmed."): [s.backlog_bytes for s in shards],
        ("carried_bytes", "Bytes of commands that no replica holds yet."): [s.carried_bytes for s in shards],
        ("replication_lag_seconds", "Age of the oldest command that the bucket lacks."): [
            s.replication_lag_seconds for s in shards
        ],
        ("cells", "Cells in the shard."): [s.cells for s in shards],
        ("parked_cells", "Cells whose commands wait for a repair."): [
            None if s.cells is None else len(s.parked) for s in shards
        ],
        ("pending_erasures", "Erasures that are not yet complete."): [s.pending_erasures for s in shards],
        ("unindexed_cells", "Cells that every search has to open."): [s.unindexed_cells for s in shards],
        ("problems", "Problems that `cellq status` reports."): [
            len(s.problems) + bool(s.possible_loss) for s in shards
        ],
        (
            "possible_loss_since_seconds",
            "The Unix time from which acknowledged writes may be missing, or 0.",
        ): [
            _unix_seconds(s.possible_loss.since if s.possible_loss else None)
            if s.possible_loss or s.cells is not None
            else None
            for s in shards
        ],
    }
    if shards:
        taken_at = max(s.last_snapshot_at or "" for s in shards)
        yield GaugeMetricFamily(
            "cellq_last_snapshot_seconds",
            "The Unix time of the last snapshot, or 0.",
            _unix_seconds(taken_at),
        )
    for (name, meaning), values in gauges.items():
        family = GaugeMetricFamily(f"cellq_shard_{name}", meaning, labels=["shard"])
        for status, value in zip(shards, values, strict=True):
            if value is not None:
                family.add_metric([str(status.shard)], value)
        yield family


def _queues(shards: list[ShardStatus]) -> Iterator[Metric]:
    """A queue spans every shard, so its figures are unknown while one shard's are."""
    if any(shard.cells is None for shard in shards):
        return
    labels = ["workspace", "queue"]
    depth = GaugeMetricFamily("cellq_queue_cells", "Cells with a wake-up.", labels=[*labels, "state"])
    wait = GaugeMetricFamily(
        "cellq_queue_oldest_wait_seconds", "How long the first cell has been due.", labels=labels
    )
    for queue in summed(part for shard in shards for part in shard.queues):
        wait.add_metric([queue.workspace, queue.queue], queue.oldest_wait_seconds)
        for state in ("due", "scheduled", "running", "failed"):
            depth.add_metric([queue.workspace, queue.queue, state], getattr(queue, state))
    yield from (depth, wait)
