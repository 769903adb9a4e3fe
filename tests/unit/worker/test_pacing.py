"""Which cells are chosen for a replica, and when."""

import pytest

from cellq_core.positions import position_at
from cellq_worker.protocol.ledger import DEAD_LETTERS, Ledger
from cellq_worker.protocol.pacing import Pacing
from cellq_worker.protocol.shares import Shares

KIB, MIB = 2**10, 2**20
START_MS, ROUND_MS, DAY_MS = 1_800_000_000_000, 10_000, 86_400_000
QUIET_MS = START_MS + 30 * ROUND_MS


class Shard(Pacing):
    def __init__(self, limit_bytes=64 * MIB, **file_bytes):
        self.ledger, self.position = Ledger(), 0
        super().__init__(self.ledger, limit_bytes, ROUND_MS / 1000, lambda name: file_bytes.get(name, 0))

    def write(self, name, size_bytes=1, ms=START_MS):
        self.position = max(self.position + 1, position_at(ms))
        self.ledger.hold(name, (self.position, bytes(size_bytes)))

    def round(self):
        self.ledger.carry(self.position)


def test_a_small_cell_has_grown_at_256_kib():
    shard = Shard()
    shard.write("a", 256 * KIB - 1)
    assert shard.grown(()) == []
    shard.write("a")
    assert shard.grown(()) == ["a"]
    shard.round()
    assert shard.grown(()) == []


def test_a_fast_cell_has_grown_at_half_of_that():
    shard = Shard()
    for name, ms in (("slow", 0), ("fast", 9 * ROUND_MS), ("slow", 10 * ROUND_MS), ("fast", 10 * ROUND_MS)):
        shard.write(name, 64 * KIB, START_MS + ms)
    assert shard.grown(()) == ["fast"]


def test_a_large_cell_has_grown_at_half_its_size_unless_it_is_watched():
    shard = Shard(a=4 * MIB)
    shard.write("a", 2 * MIB - 1)
    assert (shard.grown(()), shard.grown({"a"})) == ([], ["a"])
    shard.write("a")
    assert shard.grown(()) == ["a"]


def test_any_cell_has_grown_at_an_eighth_of_the_bound():
    shard = Shard(MIB, a=1024 * MIB)
    shard.write("a", 128 * KIB - 1)
    assert shard.grown(()) == []
    shard.write("a")
    assert shard.grown(()) == ["a"]


def test_a_cell_is_worth_watching_if_it_will_grow_again_in_time():
    shard = Shard(large=100 * MIB)
    for name in ("small", "large", "small", "large"):
        shard.write(name, 128 * KIB)
    shard.write("once", MIB)
    shard.write("slight")
    shard.write("slight")

    def worth(rounds):
        names = "small", "large", "once", "slight", "unknown"
        return [name for name in names if shard.is_worth_watching(name, START_MS + rounds * ROUND_MS)]

    assert (worth(2), worth(4), worth(104)) == (["small", "large"], ["large"], [])


def test_relief_brings_the_shard_down_to_half_its_bound():
    shard = Shard(8 * MIB)
    shard.write("a", MIB)
    shard.write("b", 3 * MIB)
    assert shard.relief(()) == []
    shard.write("c", 2 * MIB)
    assert shard.relief(()) == ["b"]
    assert shard.relief({"b"}) == []
    assert shard.relief({"a"}) == ["b"]


def test_a_large_cell_with_little_carried_comes_last_for_relief():
    shard = Shard(4 * MIB, large=1024 * MIB)
    shard.write("large", 3 * MIB)
    shard.write("a", MIB // 2)
    shard.write("b", MIB)
    assert shard.relief(()) == ["b", "a", "large"]


def test_too_many_cells_are_relieved_from_the_oldest():
    shard = Shard(64 * KIB)
    for name in "fedcba":
        shard.write(name)
    assert (shard.relief(()), shard.relief({"f"})) == (["f", "e"], ["e"])


def test_a_cell_is_quiet_thirty_rounds_after_its_last_write():
    shard = Shard()
    for name in "abc":
        shard.write(name)
    shard.write("a", ms=START_MS + 2 * ROUND_MS)
    assert shard.quiet(QUIET_MS - ROUND_MS, ()) == []
    assert shard.quiet(QUIET_MS, {"c"}) == ["b"]


def test_quiet_cells_come_forty_a_round_however_often_they_are_asked_for():
    shard = Shard()
    for number in range(100):
        shard.write(f"cell-{number}")
    waits_ms = 0, 0, 100, 200, 250, 250 + ROUND_MS // 2, 100 * ROUND_MS
    assert [len(shard.quiet(QUIET_MS + ms, ())) for ms in waits_ms] == [40, 0, 0, 0, 1, 20, 40]


def test_a_costly_quiet_cell_waits_a_day():
    shard = Shard(costly=64 * MIB, cheap=64 * MIB, small=MIB)
    shard.write("costly", MIB - 1)
    shard.write("cheap", MIB)
    shard.write("small")
    assert shard.quiet(START_MS + DAY_MS - ROUND_MS, ()) == ["cheap", "small"]
    assert shard.quiet(START_MS + DAY_MS, ()) == ["costly", "cheap", "small"]


def test_a_shard_is_full_when_it_carries_its_bound():
    shard = Shard(MIB)
    shard.write("a", MIB - 1)
    shard.round()
    shard.write("a")
    assert not shard.is_full
    shard.round()
    assert shard.is_full
    shard.ledger.cover("a", shard.position)
    assert not shard.is_full


def test_a_shard_is_full_with_more_than_a_cell_for_each_8_kib():
    shard = Shard(64 * KIB)
    for name in "abcdefgh":
        shard.write(name)
    assert not shard.is_full
    shard.write("i")
    assert shard.is_full


def refused(shard, share=0.5):
    """A cell's workspace is the first letter of its name."""
    return Shares(shard.ledger, shard, share, lambda name: name[0]).refused()


@pytest.mark.parametrize("size_bytes", [1, 9 * KIB], ids=["cells", "bytes"])
def test_a_full_shard_refuses_only_the_workspaces_over_their_share(size_bytes):
    shard = Shard(64 * KIB)

    def fill(workspace, cells):
        for number in range(cells):
            shard.write(f"{workspace}{number}", size_bytes)
        shard.round()
        return refused(shard)

    assert fill("a", 7) == (False, [])
    assert fill("a", 1000) == (False, ["a"])
    assert fill("b", 1) == fill("c", 1) == (False, ["a"])
    assert refused(shard, share=1) == (True, [])
    assert fill("d", 2) == (True, [])


def test_a_shard_full_of_dead_letters_refuses_all():
    shard = Shard(64 * KIB)
    shard.write(DEAD_LETTERS, MIB)
    shard.round()
    assert refused(shard)[0]


def test_dead_letters_are_never_chosen():
    shard = Shard(16 * KIB)
    shard.write(DEAD_LETTERS, MIB)
    shard.write("a", 2 * KIB)
    assert shard.grown({DEAD_LETTERS}) == ["a"]
    assert set(shard.relief(())) == {"a"}
    assert shard.quiet(START_MS + DAY_MS, ()) == ["a"]
