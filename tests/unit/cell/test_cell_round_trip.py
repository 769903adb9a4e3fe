"""Whatever a cell can become, it can be exported and imported, and the checks of stored cells try that."""

from contextlib import closing

import pytest

from cellq_core import limits, threads
from cellq_core.api.branches import MakeCheckpoint, Point, Restore
from cellq_core.api.cells import Close, Create, Delete, Redact
from cellq_core.api.records import Commit, PutRecord
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_worker.cell import BadCellFile, CellFile
from cellq_worker.cell.round_trip import check_round_trip
from tests.unit.cell.harness import WORKSPACE, anonymous, event
from tests.unit.records.test_thread_records import chat, checkpoint, commit, encode, prune


def assert_imports_equal(world, cell):
    document = cell.export()
    assert anonymous(world.cell().load(document).export()) == anonymous(document)


def check(cell):
    with closing(CellFile(cell.vacuumed(), WORKSPACE, cell.id, shared=False)) as copy:
        check_round_trip(copy)


def test_a_full_cell_that_redactions_have_made_larger(world, cell, monkeypatch):
    cell.batch([event("a", 1)] * 50)
    monkeypatch.setattr(limits, "CELL_BYTES", cell.meta()["size_bytes"])
    cell.write(Redact(list(range(1, 51))))
    assert cell.meta()["size_bytes"] > 1.15 * limits.CELL_BYTES
    assert_imports_equal(world, cell)


def test_the_largest_record_after_a_restore_has_shelved_it(world, cell, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_BYTES", 50_000)
    key = threads.checkpoint_key("sub", "1")
    commit(cell, checkpoint(1, encode(chat(1))))
    commit(cell, [PutRecord(key, b"x" * (limits.REQUEST_BYTES - len(key)))])
    cell.write(Restore(Point(1)))
    assert_imports_equal(world, cell)
    commit(cell, [PutRecord(b"too large", b"x" * 2 * limits.REQUEST_BYTES)])
    with pytest.raises(TooLarge):
        world.cell().load(cell.export())


def test_a_closed_cell_at_the_limits_with_many_branches(world, cell):
    text, deepest = (
        "é" * (limits.TEXT_BYTES // 2),
        b"[" * limits.NESTING_LEVELS + b"]" * limits.NESTING_LEVELS,
    )
    cell.write(Create(text, deepest, "k" * limits.ID_BYTES, "", limits.TTL_SECONDS, limits.TTL_SECONDS))
    for turn in range(60):
        cell.append("user_message", deepest, parent_sequence=max(turn - 1, 0), key=f"{turn}\n")
        cell.set("k\0", turn)
        cell.write(MakeCheckpoint(""))
    cell.write(Redact([1, 60], ["k\0"]))
    cell.write(Close("failure", text))
    assert_imports_equal(world, cell)
    assert_imports_equal(world, cell.fork(sequence=59))
    check(cell)


@pytest.fixture
def pruned(cell):
    """Its named checkpoint is at a mark that pruning has dropped."""
    for number in range(1, 5):
        commit(cell, checkpoint(number, encode(chat(number))))
        if number == 3:
            cell.write(MakeCheckpoint())
    prune(cell, 1, 2, 3)
    return cell


def test_a_place_at_a_dropped_mark_is_taken_but_not_one_on_another_branch(world, pruned):
    assert_imports_equal(world, pruned)
    document = pruned.export()
    for version in (document["record_marks"][-1]["version"], 99):
        document["checkpoints"][0] |= {"sequence": 1, "kv_version": version}
        with pytest.raises(InvalidRequest, match="not on its branch"):
            world.cell().load(document)


def test_the_check_names_what_an_import_would_refuse(cell):
    cell.say("one", "two")
    cell.file.commit()
    cell.file._db.execute("DELETE FROM events WHERE sequence = 1")
    with pytest.raises(BadCellFile, match="event 2 has the parent 1, which is missing"):
        check(cell)
    cell.write(Delete())
    check(cell)


def test_a_maintenance_commit_holds_only_records():
    with pytest.raises(InvalidRequest, match="maintenance"):
        Commit([Redact([1])], maintenance=True).check()
