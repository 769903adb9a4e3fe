"""Writes that take history back, on a cell that somebody else has locked."""

import pytest

from cellq_core.api.branches import Point, Restore, RestoreCell
from cellq_core.api.cells import Clear, ClearCell
from cellq_core.api.events import Append, AppendEvent
from cellq_core.api.queues import Wake
from cellq_core.api.records import Commit
from cellq_core.errors import CellLocked, EntryNotFound
from tests.unit.cell.harness import event
from tests.unit.cell.test_cell_duty import holds, lock, states, take


def note(**options):
    return AppendEvent("note", b"1", **options).command()


@pytest.mark.parametrize(
    ("logged", "asked"),
    [
        (Restore(Point(1), adopt=True), RestoreCell(sequence=1)),
        (Clear(), ClearCell()),
        (Append([event("note", 1)], parent_sequence=1), AppendEvent("note", b"1", parent_sequence=1)),
    ],
)
def test_a_command_that_says_nothing_of_the_lock_applies_and_its_repeat_is_known(cell, logged, asked):
    cell.say("a", "b")
    token = lock(cell)
    assert cell.apply(asked.command()).code == "cell_locked"
    assert cell.write(logged, "key") == cell.write(asked.command(), "key")
    assert holds(cell, token)


def test_a_plain_append_says_nothing_of_the_lock():
    assert note() == Append([event("note", 1)])


def test_an_append_is_refused_only_if_it_would_take_events_or_values_off_the_branch(cell):
    cell.append(key="first")
    token = lock(cell)
    assert cell.write(note(parent_sequence=1))["event"]["sequence"] == 2
    assert cell.write(note(parent_sequence=0, key="first", preempt=True))["event"]["sequence"] == 1
    assert holds(cell, token)
    with pytest.raises(CellLocked):
        cell.write(note(parent_sequence=2))
    assert cell.kv() == {"k": 1}


def test_only_a_write_that_applies_ends_the_lock_and_never_the_writers_own(cell):
    cell.say("a")
    token = lock(cell)
    with pytest.raises(EntryNotFound):
        cell.write(RestoreCell(sequence=9, preempt=True).command())
    cell.write(RestoreCell(sequence=0, preempt=True).command().under(token))
    cell.write(Commit([note(parent_sequence=1)]).under(token))
    assert holds(cell, token)
    cell.write(note(preempt=True))
    assert not holds(cell, token)


def test_a_job_that_is_preempted_is_delivered_again(world, cell):
    cell.write(Wake("q"))
    take(cell)
    cell.write(ClearCell(preempt=True).command())
    assert states(cell) == ["scheduled"]
    world.wait(1)
    assert take(cell)[1] == 2


def test_no_number_of_preemptions_fails_a_job(world, cell):
    cell.write(Wake("q"))
    for attempt in range(1, 9):
        assert take(cell)[1] == attempt
        cell.write(note(preempt=True))
        assert states(cell) == ["scheduled"]
        world.wait(1)
