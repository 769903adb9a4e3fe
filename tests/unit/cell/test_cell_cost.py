"""Everyday work costs no more in a long history than in a short one, counted in SQLite's own steps."""

import tracemalloc
from contextlib import closing
from functools import partial

import pytest

from cellq_core.api.branches import Point, ReadForkSeed, Restore
from cellq_core.api.events import ReadContext, ReadEvents, ReadMessages
from cellq_core.api.kv import GetKv, ReadKv
from cellq_core.api.transfer import Export, Import
from tests.unit.cell.harness import FOREVER, World, event

MESSAGE = event("user_message", {"content": "hello"})


def straight(cell, count):
    for n in range(count // 100):
        cell.batch([MESSAGE] * 100)
        cell.set("k", n)


def regenerated(cell, count):
    """Every few events the last is taken back, so the active branch is in thousands of pieces."""
    for n in range(count // 20):
        last = cell.batch([MESSAGE] * 18)[-1]["sequence"]
        cell.set("k", n)
        cell.write(Restore(Point(last - 1)))
        cell.append("system_message", parent_sequence=last - 2)
        cell.append(parent_sequence=last - 3)


def abandoned(cell, count):
    """Nearly everything, KV writes and compactions included, lies between the head and its ancestors."""
    base = cell.batch([MESSAGE] * 100)[-1]["sequence"]
    for n in range(count // 50):
        marks = [event("system_message", {"content": "s"}), event("compaction", {"summary": "s"})]
        cell.batch([MESSAGE] * 48 + marks, parent_sequence=base if n % 2 else None)
        cell.set("k", n)
    cell.write(Restore(Point(base)))


def steps(cell, work):
    counted = []
    cell.file._db.set_progress_handler(lambda: counted.append(1) or False, 1)
    work()
    cell.file._db.set_progress_handler(None)
    return len(counted)


def costs(world, build, count):
    cell = world.cell()
    cell.set("k", "first")
    cell.append("system_message")
    build(cell, count)
    cell.append("compaction", {"summary": "so far"})
    last = cell.batch([MESSAGE] * 10)[-1]["sequence"]
    assert last > count
    cell.reopen()
    work = {
        "last 50": lambda: cell.read(ReadEvents(limit=50, descending=True)),
        "since": lambda: cell.read(ReadEvents(since=last - 10)),
        "KV key": lambda: cell.read(GetKv("k")),
        "all KV": lambda: cell.read(ReadKv()),
        "context": cell.context,
        "append": cell.append,
        "keyed append": lambda: cell.append(key="k"),
        "KV write": lambda: cell.set("other", 1, expected_version=0),
        "sibling": lambda: cell.append(parent_sequence=last - 1),
        "restore": lambda: cell.write(Restore(Point(last))),
        "commit": cell.file.commit,
    }
    return {name: steps(cell, action) for name, action in work.items()}


@pytest.mark.parametrize("build", [straight, regenerated, abandoned])
def test_100_000_events_cost_at_most_twice_what_1_000_do(world, build):
    short, long = costs(world, build, 1000), costs(world, build, 100_000)
    # A commit sweeps a fixed number of receipts, which is more than the short cell has.
    assert long.pop("commit") < 2000
    assert {name: (short[name], cost) for name, cost in long.items() if not 0 < cost <= 2 * short[name]} == {}


@pytest.mark.parametrize("branches", [2, 5])
def test_writing_to_branches_in_turn_has_a_flat_cost(cell, branches):
    tips = [cell.say("a")[0]["sequence"]] * branches
    cell.set("shared", 1)

    def write(turn):
        at = turn % branches
        cell.append(
            "system_message" if turn % 3 else "compaction", {"summary": "s"}, parent_sequence=tips[at]
        )
        cell.set(f"k{turn % 7}", turn)
        tips[at] = cell.append()["sequence"]
        assert cell.sequences(limit=5, descending=True)[0] == tips[at]
        assert cell.read(GetKv(f"k{turn % 7}"))["value"] == turn
        assert turn in cell.kv().values()

    costs = [steps(cell, partial(write, turn)) for turn in range(400)]
    assert max(costs[-30:]) <= 1.1 * max(costs[120:150]) < 5000
    assert len(cell.sequences()) == 1 + 2 * 400 // branches


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with closing(World(tmp_path_factory.mktemp("large"))) as world:
        cell = world.cell()
        cell.say(*["x" * 10_000] * 1500)
        for n in range(1000):
            cell.set(f"k{n}", "x" * 10_000)
        cell.file.commit()
        yield cell


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "op",
    [
        ReadEvents(limit=-1),
        ReadMessages(),
        ReadContext(),
        ReadKv(),
        Export(),
        ReadForkSeed(Point(), target="x"),
    ],
    ids=lambda op: type(op).__name__,
)
def test_a_large_result_is_never_in_memory_whole(large, op):
    sizes = []
    assert peak_bytes(lambda: sizes.extend(map(len, large.snapshot(op)))) < 3_000_000
    assert sum(sizes) > 10_000_000


def test_a_large_import_is_never_in_memory_whole(world, cell, large):
    seed = world.new_path()
    seed.write_bytes(large.raw(Export()))
    op = Import(b"", seed=FOREVER)
    assert peak_bytes(lambda: cell.file.apply(world.position, "key", b"", op, seed)) < 3_000_000
    assert cell.meta()["size_bytes"] == large.meta()["size_bytes"]


def test_a_fork_copies_in_a_fixed_number_of_statements(world, large):
    child, statements = world.cell(), []
    child.file._db.exec_trace = lambda cursor, sql, values: statements.append(sql) or True
    large.fork(child)
    assert len(statements) < 60
    assert child.meta()["size_bytes"] == large.meta()["size_bytes"]
