"""Who should own each shard, and when a lease may be taken.

A lease never expires. A contender takes one that was released, or that it has watched stand still for a
full lease time. So after a Redis outage the incumbent, which holds the newest state, gets there first.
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
        self._seen: dict[int, tuple[Lease, float, float]] = {}

    def is_free(self, shard: int, lease: Lease, now: float) -> bool:
        """Note what the lease looks like now, and say whether it may be taken."""
        before, then, still_seconds = self._seen.get(shard, (None, now, 0.0))
        # A long gap between looks proves little: Redis may have been the one that stood still.
        step_seconds = min(now - then, 2 * self._lease_seconds / BEATS_PER_LEASE)
        still_seconds = still_seconds + step_seconds if lease == before else 0.0
        self._seen[shard] = lease, now, still_seconds
        return lease.released or still_seconds >= self._lease_seconds


def next_epoch(lease: Lease, highest_claim: int, watched_out: bool) -> int | None:
    """The epoch to take a lease with, or None to keep watching. A shard never claimed has no incumbent."""
    if watched_out or (not lease.holder and not highest_claim):
        return max(lease.epoch, highest_claim) + 1
    return None
