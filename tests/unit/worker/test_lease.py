from collections import Counter

import pytest

from cellq_worker.protocol.lease import Lease, Watch, assign, next_epoch


@pytest.mark.parametrize("workers", [1, 2, 3, 5, 16, 20])
def test_shards_are_shared_evenly(workers):
    owners = assign([f"worker-{number}" for number in range(workers)], 16)
    load = Counter(owners)
    assert "" not in load
    assert max(load.values()) == -(-16 // workers)
    assert len(load) == min(workers, 16)


def test_a_new_worker_moves_few_shards():
    workers = [f"worker-{number}" for number in range(5)]
    moved = [a != b for a, b in zip(assign(workers[:4], 256), assign(workers, 256), strict=True)]
    assert sum(moved) < 256 / 3


def watched(looks):
    watch = Watch(lease_seconds=3)
    for now, lease in looks:
        watch.look(0, lease, now)
    return watch.stood_still(0, lease, now)


def test_a_lease_stands_still_after_a_full_lease_time_with_no_beat():
    assert watched((step / 2, Lease("a", 1, 7)) for step in range(7))
    assert not watched((step / 2, Lease("a", 1, 7)) for step in range(6))
    assert not watched((step / 2, Lease("a", 1, step // 5)) for step in range(9))


def test_a_gap_between_looks_counts_for_little_and_for_a_missing_lease_starts_the_watch_again():
    assert not watched([(0, Lease("a", 1)), (60, Lease("a", 1))])
    assert not watched((now, Lease()) for now in (0, 1, 2, 2.5, 60, 61))


def test_a_vacant_lease_is_taken_at_once_unless_the_bucket_has_a_later_claim():
    assert next_epoch(Lease(), highest_claim=0, stood_still=False) == 1
    assert next_epoch(Lease("a", 4, released=True), highest_claim=4, stood_still=False) == 5
    assert next_epoch(Lease("a", 4, released=True), highest_claim=5, stood_still=False) is None
    assert next_epoch(Lease(), highest_claim=5, stood_still=False) is None
    assert next_epoch(Lease(), highest_claim=5, stood_still=True) == 6
