"""Locks and wake-ups, by the log's clock."""

import random

import pytest

from cellq_core import limits
from cellq_core.api.branches import Point, Restore
from cellq_core.api.cells import Clear, Close, Delete
from cellq_core.api.events import Append
from cellq_core.api.kv import SetKv
from cellq_core.api.locks import Acquire, ReadLock, Release, Renew, Terms
from cellq_core.api.queues import CancelWake, NotDue, ReadWakes, Take, Wake
from cellq_core.errors import CellClosed, CellLocked, LockLost, TooLarge, WakeNotFound
from tests.unit.cell.harness import event


def lock(cell, seconds=30, holder=None):
    return cell.write(Acquire(Terms(seconds, holder)))["lock"]["token"]


def take(cell, queue="q"):
    """The token and the attempt, or None."""
    try:
        taken = cell.write(Take(queue, Terms(30), str(cell.world.position)))
    except NotDue:
        return None
    return taken["lock"]["token"], taken["attempt"]


def states(cell):
    return [wake["state"] for wake in cell.read(ReadWakes())["wakes"]]


def holds(cell, token):
    return cell.apply(SetKv("k", b"1").under(token)).code == ""


def test_a_lock_holds_until_its_last_millisecond_and_fences_only_writes_that_name_it(world, cell):
    first = lock(cell, 2, "ada")
    world.wait(1.999)
    with pytest.raises(CellLocked):
        lock(cell)
    assert (holds(cell, first), holds(cell, "other"), cell.append()["sequence"]) == (True, False, 1)
    cell.write(Renew(first))
    world.wait(1.999)
    assert cell.read(ReadLock())["lock"]["holder"] == "ada"
    world.wait(0.001)
    assert (holds(cell, first), cell.read(ReadLock())) == (False, {"lock": None})
    assert lock(cell) > first
    for op in (Renew(first), Release(first)):
        with pytest.raises(LockLost):
            cell.write(op)


def test_a_repeat_gets_its_result_though_its_lock_has_gone(cell):
    token, append = lock(cell), Append([event("note", 1)])
    first = cell.write(append.under(token), "key")
    cell.write(Release(token))
    assert cell.write(append.under(token), "key") == cell.write(append, "key") == first


def test_nothing_brings_a_token_back_or_copies_a_wake_up(world, cell):
    cell.append()
    old = lock(cell)
    cell.write(Wake("q"))
    cell.append()
    document, child = cell.export(), cell.fork()
    cell.write(Release(old))
    new = lock(cell, holder="a secret holder")
    for op in (Restore(Point(1)), Clear()):
        cell.write(op)
        assert (holds(cell, old), holds(cell, new), states(cell)) == (False, True, ["due"])
    cell.write(Delete())
    cell.empty_trash()
    assert b"secret" not in cell.vacuumed().read_bytes()
    for copy in (child, cell.load(document)):
        assert (holds(copy, old), holds(copy, new), states(copy)) == (False, False, [])
        assert lock(copy) not in (old, new)


def test_done_clears_only_what_was_due_at_the_take(world, cell):
    cell.write(Wake("q", delay_ms=5000))
    cell.write(Wake("other"))
    assert take(cell) is None
    for _ in range(3):
        cell.append(wake="q")
    token, _ = take(cell)
    cell.append(wake="q")
    assert (take(cell), take(cell, "other"), sorted(states(cell))) == (
        None,
        None,
        ["due", "due", "running", "scheduled"],
    )
    cell.write(Release(token))
    token, attempt = take(cell)
    cell.write(Release(token))
    world.wait(4.999)
    assert (attempt, take(cell)) == (1, None)
    world.wait(0.001)
    assert take(cell)[1] == 1


@pytest.mark.parametrize("ending", ["expires", "released"])
def test_a_wake_up_is_tried_five_times_with_growing_pauses_and_then_until_woken_again(world, cell, ending):
    cell.write(Wake("q"))
    for attempt, pause in enumerate((1, 2, 4, 8, 10**6), 1):
        token, counted = take(cell)
        world.wait(30) if ending == "expires" else cell.write(Release(token, done=False))
        world.wait(pause - 0.001)
        assert (counted, take(cell)) == (attempt, None)
        world.wait(0.001)
    assert (take(cell), states(cell)) == (None, ["failed"])
    cell.append(wake="q")
    token, attempt = take(cell)
    cell.write(Release(token))
    assert (attempt, states(cell)) == (1, [])


def test_a_refused_append_wakes_nobody_and_a_cancelled_wake_up_takes_no_other_with_it(cell):
    made = cell.write(Wake("q"))["wake"]
    cell.append(wake="q")
    cell.write(CancelWake(made["id"]))
    with pytest.raises(WakeNotFound):
        cell.write(CancelWake(made["id"]))
    cell.write(Close("success"))
    cell.write(Release(take(cell)[0]))
    with pytest.raises(CellClosed):
        cell.append(wake="q")
    assert states(cell) == []


def test_a_cells_wake_ups_are_bounded_and_one_for_now_is_never_refused(cell):
    for _ in range(limits.CELL_WAKES):
        cell.write(Wake("q0", delay_ms=1000))
    with pytest.raises(TooLarge, match="at most 256"):
        cell.write(Wake("q0", delay_ms=1000))
    for number in range(2 * limits.CELL_QUEUES):
        cell.write(Wake(f"q{number // 2}"))
    with pytest.raises(TooLarge, match="16 queues"):
        cell.append(wake="another")
    assert (len(states(cell)), cell.events()) == (limits.CELL_WAKES + limits.CELL_QUEUES, [])


@pytest.mark.parametrize("seed", range(5))
def test_a_queues_row_says_exactly_when_a_take_will_succeed(world, cell, seed):
    chance, token, taken = random.Random(seed), "none", 0
    cell.append()
    for _ in range(300):
        queue = chance.choice("ab")
        duty = cell.file.outline().header.duty
        due_ms = next((row.due_ms for row in (duty.queued() if duty else ()) if row.queue == queue), None)
        world.wait(chance.choice([0.001, 0.5, 1, 7, 30]))
        found = take(cell, queue)
        assert bool(found) == (due_ms is not None and due_ms <= world.now_ms)
        token, taken = found[0] if found else token, taken + bool(found)
        moves = [
            *(Wake(queue, delay_ms=chance.choice([0, 9000])), Append([event("note", 1)], wake=queue)),
            *(
                Release(token),
                Release(token, False),
                Release(token, False),
                Renew(token, 2),
                Acquire(Terms(3)),
            ),
        ]
        cell.apply(chance.choice(moves))
    assert taken > 30
