"""Which writes need no file. The harness checks that the outline answers each of them as the file does."""

import random

import msgspec
import pytest

from cellq_core.api.cells import Close, Create, Patch
from cellq_core.api.events import Append
from cellq_core.api.kv import SetKv
from cellq_core.identity import new_key
from cellq_worker.cell import Outline
from cellq_worker.cell.keys import UsedKeys
from cellq_worker.cell.outline import LastAppend
from tests.unit.cell.harness import event

HELLO = event("user_message", {"content": "hi"})
PLAIN = Append([HELLO])


def is_outlined(cell, op, key=None):
    before = cell.outlined
    cell.write(op, key)
    return cell.outlined > before


def mixed_keys(seed, count):
    draw = random.Random(seed)
    return [draw.randbytes(20).hex()[: draw.choice((12, 29, 36))] for _ in range(count)]


def test_a_cell_is_created_without_its_file(cell):
    assert is_outlined(cell, Create("name"))


@pytest.mark.parametrize(
    "op",
    [
        PLAIN,
        Append([HELLO], expected_sequence=1),
        Append([event("system_message", {"content": "be brief"})]),
        Append([HELLO, event("assistant_message", {"content": "yes"})], batch=True),
        Patch("renamed", b'{"a":1}', "summary", 60),
        Close("success"),
    ],
    ids=["plain", "expected", "system", "batch", "patch", "close"],
)
def test_a_plain_write_goes_without_the_file(cell, op):
    cell.append()
    assert is_outlined(cell, op)


@pytest.mark.parametrize(
    "op",
    [Append([event("user_message", {}, key="once")]), Append([HELLO], parent_sequence=1), SetKv("k", b"1")],
    ids=["event key", "parent", "kv"],
)
def test_a_write_that_reads_rows_needs_the_file(cell, op):
    cell.say("one", "two")
    assert not is_outlined(cell, op)


@pytest.mark.parametrize("key", ["a" * 29, "the caller's own"])
def test_a_repeated_key_needs_the_file(cell, key):
    assert is_outlined(cell, PLAIN, key)
    assert not is_outlined(cell, PLAIN, key)
    cell.reopen()
    assert not is_outlined(cell, PLAIN, key)
    assert cell.sequences() == [1]


def test_an_expired_cell_needs_the_file(world, cell):
    cell.write(Create(ttl_seconds=60))
    assert is_outlined(cell, PLAIN)
    world.wait(61)
    assert not is_outlined(cell, Create())


@pytest.mark.parametrize("seed", range(3))
def test_used_keys_miss_no_key_and_know_most_new_ones(seed):
    used, keys = UsedKeys(), mixed_keys(seed, 200)
    for key in keys:
        used = used.add(key)
    used = msgspec.msgpack.decode(msgspec.msgpack.encode(used), type=UsedKeys)
    assert all(map(used.may_hold, keys))
    assert not used.may_hold("g" * 29)
    assert sum(used.may_hold(f"new-{number}") for number in range(200)) < 10


@pytest.mark.parametrize("count", [60, 1100])
def test_keys_read_from_a_file_and_packed_miss_no_key(cell, count):
    keys = mixed_keys(count, count)
    for key in keys[:-10]:
        cell.write(PLAIN, key)
    cell.reopen()
    for key in keys[-10:]:
        cell.write(PLAIN, key)
    outline = cell.file.outline()
    unpacked = Outline.unpack(outline.pack())
    assert unpacked == outline
    assert all(map(unpacked.keys.may_hold, keys))
    assert not unpacked.keys.may_hold("g" * 29)
    # A long cell has no filter.
    assert unpacked.keys.may_hold("new") == (count > 1024)


def test_a_new_key_has_the_rising_length():
    key = new_key()
    assert UsedKeys().add(key) == UsedKeys(highest=key)


def test_an_outline_with_a_long_description_is_not_stored(cell):
    cell.write(Create(metadata=b'{"a":"%s"}' % (b"x" * 4000)))
    assert cell.file.outline().pack()
    cell.write(Patch(summary="x" * 200))
    assert cell.file.outline().pack() is None


def test_the_newest_events_are_read_from_plain_appends_in_every_way_that_the_file_reads_them(world):
    cell = world.cell()
    cell.say("a", "b", "c")
    cell.append("system_message", turn_id="t")
    cell.say("d", "e")
    pages = [
        {"since": since, "limit": limit, "descending": descending, "all_branches": all_branches}
        for since in range(8)
        for limit in (-1, *range(1, 8))
        for descending in (False, True)
        for all_branches in (False, True)
    ]
    for page in pages:
        cell.events(**page)
    assert cell.recent == len(pages)
    cell.append(parent_sequence=2)
    cell.say("f", "g")
    assert cell.sequences(descending=True, limit=2) == [9, 8]
    assert cell.sequences(descending=True, limit=4) == [9, 8, 7, 2]
    assert cell.recent == len(pages) + 1
    for page in pages:
        cell.events(**page)


def test_a_repeat_of_the_last_append_is_answered_as_its_receipt_would(world):
    cell, op = world.cell(), Append([event("note", 1), event("note", 2)], batch=True)
    cell.write(Create(ttl_seconds=3 * 86_400))
    applied = cell.apply(op, "key")
    last, outline = LastAppend(world.position, "key", op.fingerprint(), applied), cell.file.outline()

    def repeat(key="key", digest=last.digest):
        return last.repeat(outline, world.position + 1, key, digest)

    assert (repeat(key="other"), repeat(digest=b"other")) == (None, None)
    foreseen, repeated = repeat(), cell.apply(op, "key")
    assert foreseen == (cell.file.outline(), repeated)
    world.wait(86_401)
    assert repeat() is None
    last = LastAppend(world.position + 1, "key", last.digest, applied)
    world.wait(86_399)
    assert repeat()
    world.wait(86_400)
    last = LastAppend(world.position, "key", last.digest, applied)
    assert repeat() is None
