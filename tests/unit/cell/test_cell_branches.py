"""Checkpoints, restores, sibling branches and forks."""

from unittest.mock import ANY

import pytest

from cellq_core.api.branches import (
    Fork,
    MakeCheckpoint,
    Point,
    ReadBranches,
    ReadCheckpoints,
    ReadForkSeed,
    Restore,
)
from cellq_core.api.cells import Close, Create
from cellq_core.api.events import ReadMessages
from cellq_core.api.seeds import Seed
from cellq_core.errors import CellExists, CheckpointNotFound, EntryNotFound, InvalidRequest, SequenceConflict


def branches(cell):
    return cell.read(ReadBranches())["branches"]


def checkpoint(cell, label="manual"):
    return cell.write(MakeCheckpoint(label))["checkpoint"]["id"]


def test_a_restore_rewinds_messages_and_kv_together_and_can_be_undone(cell):
    cell.say("A")
    cell.set("step", "A")
    at_a = checkpoint(cell)
    cell.say("B")
    cell.set("step", "B")
    at_b = checkpoint(cell)
    restored = cell.write(Restore(Point(checkpoint_id=at_a)))
    assert restored == {"status": "restored", "target_sequence": 1, "undo_checkpoint_id": ANY}
    cell.say("C")
    cell.reopen()
    assert [message["content"] for message in cell.read(ReadMessages())["messages"]] == ["A", "C"]
    assert cell.kv() == {"step": "A"}
    rewound = cell.events()[1]
    assert (rewound["event_type"], rewound["parent_sequence"]) == ("rewound", 1)
    assert rewound["payload"] == {"checkpoint_id": at_a, "target_sequence": 1}
    assert [(b["head_sequence"], b["active"]) for b in branches(cell)] == [(2, False), (4, True)]
    cell.write(Restore(Point(checkpoint_id=at_b)))
    assert (cell.sequences(), cell.kv()) == ([1, 2, 5], {"step": "B"})


def test_a_sequence_leaves_out_the_kv_writes_after_it(cell):
    cell.set("early", 1)
    cell.say("A")
    cell.set("late", 1)
    assert cell.fork().kv() == {"early": 1, "late": 1}
    assert cell.fork(sequence=1).kv() == {"early": 1}
    cell.write(Restore(Point(1)))
    assert cell.kv() == {"early": 1}
    cell.write(Restore(Point(0)))
    assert (cell.kv(), cell.sequences(), cell.events()[0]["parent_sequence"]) == ({}, [3], None)


def test_a_branch_keeps_its_id_through_appends_restarts_and_returns(cell):
    cell.write(Create())
    (only,) = branches(cell)
    assert (only["head_sequence"], only["active"]) == (0, True)
    cell.say("a", "b")
    cell.say("b2", parent_sequence=1)
    cell.reopen()
    sibling = branches(cell)[1]["id"]
    cell.say("c", parent_sequence=2)
    assert {b["id"]: (b["head_sequence"], b["active"]) for b in branches(cell)} == {
        only["id"]: (4, True),
        sibling: (3, False),
    }


@pytest.mark.parametrize(
    ("point", "error"),
    [
        ({"sequence": 2}, EntryNotFound),
        ({"event_id": "x"}, EntryNotFound),
        ({"checkpoint_id": "x"}, CheckpointNotFound),
    ],
)
def test_an_unknown_point_is_not_found(cell, point, error):
    cell.say("a")
    with pytest.raises(error):
        cell.write(Restore(Point(**point)))
    with pytest.raises(error):
        cell.fork(**point)


def test_a_restore_can_expect_a_sequence(cell):
    cell.say("a", "b")
    with pytest.raises(SequenceConflict):
        cell.write(Restore(Point(1), expected_sequence=1))
    assert cell.write(Restore(Point(1), expected_sequence=2))["target_sequence"] == 1


def test_a_fork_keeps_ids_order_and_times_and_leaves_its_parent_alone(world, cell):
    cell.write(Create("parent", b'{"a":1}', "job", "ann", ttl_seconds=1000))
    for text in "abc":
        world.wait(1)
        cell.append(payload={"content": text}, key=text)
    cell.write(Close("success", "done"))
    before = cell.export()
    world.wait(1)
    child = cell.fork(name="child", event_id=before["events"][1]["id"])
    assert child.events() == [found | {"cell_id": child.id} for found in cell.events()[:2]]
    expected = {
        "name": "child",
        "status": "active",
        "outcome": "open",
        "summary": None,
        "expires_at": None,
        "event_sequence": 2,
        "metadata": {"a": 1},
        "kind": "job",
        "caller_id": "ann",
        "created_at": "2027-01-15T08:00:04.000Z",
        "forked_from": {"cell_id": "agent", "sequence": 2},
    }
    assert {name: child.meta()[name] for name in expected} == expected
    assert branches(child)[0]["id"] != branches(cell)[0]["id"]
    assert [child.append(key=key)["sequence"] for key in "ac"] == [1, 3]
    assert cell.export() == before


def test_a_fork_has_only_the_boundary_and_checkpoints_on_its_path(cell):
    cell.say("a")
    checkpoint(cell, "on")
    cell.set("k", 1)
    checkpoint(cell, "after a write")
    cell.append("compaction", {"summary": "s"})
    cell.say("sibling", parent_sequence=1)

    def inherited(**point):
        child = cell.fork(**point)
        labels = [found["label"] for found in child.read(ReadCheckpoints())["checkpoints"]]
        return child.meta()["compaction_boundary"], labels

    assert inherited(sequence=2) == (2, ["on", "after a write"])
    assert inherited(sequence=1) == inherited() == (None, ["on"])
    assert inherited(sequence=0) == (None, [])


def test_a_seed_is_small_holds_nothing_off_its_path_and_leaves_no_file(world, cell):
    cell.say("shared")
    cell.set("k", "MARKER")
    checkpoint(cell, "MARKER")
    cell.append("note", "MARKER", key="MARKER", turn_id="MARKER")
    cell.say(*["x" * 600] * 100, parent_sequence=1)
    files = set(world.directory.iterdir())
    seed = cell.raw(ReadForkSeed(Point(), target="child"))
    assert (b"shared" in seed, b"MARKER" in seed) == (True, False)
    assert len(seed) < 128 * 1024
    assert set(world.directory.iterdir()) == files


def test_a_fork_onto_a_cell_that_exists_changes_nothing(world, cell):
    cell.say("a")
    taken = world.cell()
    taken.say("mine")
    before = taken.export()
    for _ in range(2):
        with pytest.raises(CellExists):
            cell.fork(taken)
    assert taken.export() == before


def test_a_seed_is_needed_only_by_a_command_that_will_apply(world, cell):
    cell.say("a")
    child, seed = world.cell(), cell.raw(ReadForkSeed(Point(), target="child"))
    op = Fork(cell.id, Point(), seed=Seed(expires_ms=world.now_ms + 1000))
    first = child.write(op, "key", seed)
    child.reopen(commit=False)
    assert not child.file.needs_seed(world.position, "other", op)
    assert not child.file.needs_seed(world.position + 1, "key", op)
    assert child.write(op, "key") == first
    world.wait(2)
    with pytest.raises(InvalidRequest, match="too long"):
        world.cell().write(op)
