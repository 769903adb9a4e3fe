"""Who should own each shard, and when a lease may be taken.

A lease never expires. A contender takes one that it has watched stand still for a full lease time. So after
a Redis outage the incumbent, which holds the newest state, gets there first.

A vacant lease (released, or missing) is taken at once, but only if the bucket holds no later claim. A Redis
that has lost its tail can show a release from before the incumbent's time.
"""

from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

# A worker renews its leases, and looks at the others, this many times in a lease time.
BEATS_PER_LEASE = 6


class Lease(NamedTuple):
    """A lease as Redis shows it. A missing one has no holder."""

    holder: str = ""
    epoch: int = 0
    beat: int = 0
    released: bool = False

    @property
    def vacant(self) -> bool:
        return self.released or not self.holder


def assign(workers: Iterable[str], shards: int) -> tuple[str, ...]:
    """The worker that should own each shard: rendezvous hashing, with no worker over its fair share."""
    return _assign(frozenset(workers), shards)


@lru_cache(maxsize=16)
def _assign(workers: frozenset[str], shards: int) -> tuple[str, ...]:
    owners = [""] * shards
    load = dict.fromkeys(workers, 0)
    bids = sorted(
        (blake2b(f"{shard}:{worker}".encode(), digest_size=8).digest(), shard, worker)
        for shard in range(shards)
        for worker in workers
    )
    fair = shards // max(len(workers), 1)
    for most in (fair, fair + 1):
        for _, shard, worker in bids:
            if not owners[shard] and load[worker] < most:
                owners[shard] = worker
                load[worker] += 1
    return tuple(owners)


class Watch:
    """One connection's view of the leases. A new connection needs a new watch."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._gap_seconds = 2 * lease_seconds / BEATS_PER_LEASE
        self._seen: dict[int, tuple[Lease, float, float]] = {}
        self._claims: dict[int, int] = {}

    def _still_seconds(self, shard: int, lease: Lease, now: float) -> float:
        before, then, seconds = self._seen.get(shard, (None, now, 0.0))
        # A missing lease has no beat to compare: between two looks far apart, its owner may have come back
        # and been wiped again. And a long gap proves little of any lease, since Redis may have stood still.
        if lease != before or (not lease.holder and now - then > self._gap_seconds):
            return 0.0
        return seconds + min(now - then, self._gap_seconds)

    def look(self, shard: int, lease: Lease, now: float) -> None:
        self._seen[shard] = lease, now, self._still_seconds(shard, lease, now)

    def note_claim(self, shard: int, lease: Lease, highest_claim: int) -> None:
        """A new claim behind a missing lease means that an owner has come since the last look."""
        if not lease.holder and self._claims.get(shard) != highest_claim:
            self._seen.pop(shard, None)
        self._claims[shard] = highest_claim

    def stood_still(self, shard: int, lease: Lease, now: float) -> bool:
        """Whether the looks so far, the last of them recent, have shown this lease for a full lease time."""
        return self._still_seconds(shard, lease, now) > 0 and self._seen[shard][2] >= self._lease_seconds


def next_epoch(lease: Lease, highest_claim: int, stood_still: bool) -> int | None:
    """The epoch to take a lease with, or None to keep watching."""
    if stood_still or (lease.vacant and lease.epoch >= highest_claim):
        return max(lease.epoch, highest_claim) + 1
    return None
