from collections import Counter
from hashlib import blake2b
from uuid import RFC_4122, UUID

import pytest

from cellq_core import identity
from cellq_core.errors import InvalidRequest


@pytest.mark.parametrize("cell_id", ["a:b", "a/b", "../x", "a[b]", "A", "会话 1", "...", "é" * 256])
def test_any_text_is_an_id(cell_id):
    assert identity.check_id(cell_id) == cell_id


@pytest.mark.parametrize(
    ("cell_id", "cause"),
    [
        ("", "empty"),
        (".", "cannot be"),
        ("..", "cannot be"),
        ("a\nb", "control"),
        ("a\x85", "control"),
        (identity.INTERNAL_PREFIX + "memories", "control"),
        ("\udc88", "surrogate"),
        ("é" * 257, "514 bytes"),
    ],
)
def test_a_bad_id_is_refused_with_its_cause(cell_id, cause):
    with pytest.raises(InvalidRequest, match=cause):
        identity.check_id(cell_id)


def test_the_hash_that_names_a_cell_is_a_stored_format():
    assert identity.cell_name("default", "a") == blake2b(b"default\0a", digest_size=16).hexdigest()
    assert identity.shard_of("00000013" + "f" * 24, 16) == 3


def test_names_keep_workspaces_and_letter_case_apart():
    pairs = [("ab", "c"), ("a", "bc"), ("a", "bC"), ("b", "bc")]
    assert len({identity.cell_name(*pair) for pair in pairs}) == len(pairs)


def test_cells_spread_evenly_over_shards():
    counts = Counter(identity.shard_of(identity.cell_name("w", f"cell-{n}"), 16) for n in range(16_000))
    assert len(counts) == 16
    assert all(850 < count < 1150 for count in counts.values())


@pytest.mark.parametrize("entropy", [bytes(10), b"\xff" * 10])
def test_a_uuid7_carries_its_time(entropy):
    made = UUID(identity.uuid7(1_700_000_000_123, entropy))
    assert (made.version, made.variant, made.int >> 80) == (7, RFC_4122, 1_700_000_000_123)


def test_a_default_id_repeats_only_with_its_idempotency_key():
    assert identity.default_cell_id("k") == identity.default_cell_id("k") != identity.default_cell_id("l")
    assert identity.default_cell_id(None) != identity.default_cell_id(None)
    assert UUID(identity.default_cell_id(None)).version == 7
