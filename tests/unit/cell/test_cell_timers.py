"""Where wake-ups and locks meet the idle time, the attempts, and the end of the calendar."""

import pytest

from cellq_core import limits
from cellq_core.api import locks, queues
from cellq_core.api.cells import Create, Expire, Patch
from cellq_core.api.events import AppendEvent
from cellq_core.api.locks import Terms
from cellq_core.api.queues import NotDue, ReadWakes, Take, Wake, WakeCell
from cellq_core.errors import CellNotFound, InvalidRequest
from tests.unit.cell.test_cell_duty import lock, states
from tests.unit.cell.test_cell_trash import exists

WAKES = {
    "wake": WakeCell("q").command(),
    "append": AppendEvent("note", b"1", wake="q").command(),
}


def take(cell):
    try:
        return cell.write(Take("q", Terms(30), str(cell.world.position), counts_each=True))
    except NotDue:
        return None


def release(cell, token, done=True):
    cell.write(locks.ReleaseLock(token, done).command())


def fail(cell):
    """The attempt that failed, or None."""
    cell.world.wait(8)
    if job := take(cell):
        release(cell, job["lock"]["token"], done=False)
    return job and job["attempt"]


@pytest.fixture(params=["own", "default"])
def is_kept_after(request, cell, world):
    """The cell may be idle for ten seconds."""
    cell.write(Create(idle_seconds=10 if request.param == "own" else None))

    def wait(seconds):
        world.wait(seconds)
        cell.write(Expire(10))
        return exists(cell)

    return wait


def test_the_idle_time_starts_when_a_wake_up_is_cancelled(cell, is_kept_after):
    wake = cell.write(WakeCell("q", delay_seconds=100).command())["wake"]
    assert is_kept_after(50)
    cell.write(queues.CancelCellWake(wake["id"]).command())
    assert (is_kept_after(9.999), is_kept_after(0.001)) == (True, False)


@pytest.mark.parametrize("wake", WAKES.values(), ids=WAKES)
def test_a_cell_stays_while_it_is_due_and_its_idle_time_starts_when_the_job_ends(cell, is_kept_after, wake):
    cell.write(wake)
    assert (is_kept_after(1000), cell.meta()["expires_at"]) == (True, None)
    token = take(cell)["lock"]["token"]
    assert is_kept_after(20)
    release(cell, token)
    assert (is_kept_after(9.999), is_kept_after(0.001)) == (True, False)


def test_the_idle_time_starts_when_a_lock_is_released(cell, is_kept_after):
    token = lock(cell)
    assert is_kept_after(20)
    release(cell, token)
    assert (is_kept_after(9.999), is_kept_after(0.001)) == (True, False)


def test_a_wake_up_that_has_failed_keeps_no_cell(cell, is_kept_after):
    cell.write(WAKES["wake"])
    for _ in range(5):
        assert is_kept_after(38)
        take(cell)
    assert (is_kept_after(39.999), states(cell), is_kept_after(0.001)) == (True, ["failed"], False)


def test_a_wake_up_does_not_put_off_a_ttl(cell, world):
    cell.write(Create(ttl_seconds=10, idle_seconds=5))
    cell.write(WAKES["wake"])
    world.wait(10)
    assert not exists(cell)


def test_commands_without_the_new_fields_replay_as_they_did_and_their_repeats_are_known(cell, world):
    cell.write(Create(idle_seconds=10))
    first = cell.write(Wake("q"), "wake")
    assert cell.write(WAKES["wake"], "wake") == first
    token = lock(cell)
    world.wait(20)
    cell.write(locks.Release(token), "release")
    assert not exists(cell)
    assert cell.write(locks.ReleaseLock(token).command(), "release") == {"status": "ok"}


@pytest.mark.parametrize("wake", WAKES.values(), ids=WAKES)
def test_a_wake_up_that_comes_before_the_last_attempt_gets_five_of_its_own(cell, wake):
    cell.write(wake)
    assert [fail(cell) for _ in range(4)] == [1, 2, 3, 4]
    cell.write(wake)
    assert [fail(cell) for _ in range(4)] == [5, 6, 7, 8]
    assert "failed" not in states(cell)
    assert (fail(cell), fail(cell), set(states(cell))) == (9, None, {"failed"})
    cell.write(wake)
    assert [fail(cell) for _ in range(6)] == [1, 2, 3, 4, 5, None]


def test_a_wake_up_can_be_told_to_create_no_cell(cell):
    again = WakeCell("q", create=False).command()
    with pytest.raises(CellNotFound):
        cell.write(again)
    assert not exists(cell)
    cell.append()
    cell.write(again)
    assert states(cell) == ["due"]


def test_a_wake_up_leaves_room_for_the_longest_idle_time():
    for at in "9999-12-31T23:59:59Z", "9900-01-01T00:00:00Z", "9899-12-31T23:00:00-05:00":
        with pytest.raises(InvalidRequest, match="9899"):
            WakeCell("q", at).check()
    WakeCell("q", "9899-12-31T23:59:59Z").check()


def test_a_cell_that_has_a_wake_up_at_the_end_of_the_calendar_works(cell, world):
    cell.write(Create(idle_seconds=10))
    cell.write(Wake("q", at_ms=253_402_300_799_000))
    assert b"9999-12-31T23:59:59" in cell.file.outline().shown()
    assert cell.write(Patch(name="n"))["cell"]["expires_at"].startswith("9999-12-31T23:59:59")
    assert world.cell().load(cell.export()).meta()["name"] == "n"
    assert len(cell.read(ReadWakes())["wakes"]) == 1


@pytest.mark.parametrize("field", ["created_at", "updated_at", "expires_at"])
@pytest.mark.parametrize(
    "time",
    [
        "9999-12-31T23:59:59.999999Z",
        "9999-12-31T23:59:59.9999999Z",
        "9999-12-31T23:59:59-23:00",
        "0001-01-01T00:00:00Z",
        "0001-01-01T00:00:00+23:00",
    ],
)
def test_an_import_with_an_extreme_time_is_refused_or_works(cell, world, field, time):
    cell.write(Create(idle_seconds=limits.TTL_SECONDS))
    document = cell.export()
    document["meta"][field] = time
    copy = world.cell()
    try:
        copy.load(document)
    except InvalidRequest:
        assert not exists(copy)
    else:
        assert copy.file.outline().header.updated_ms >= 0
        assert copy.meta()["expires_at"] == cell.meta()["expires_at"]
        assert world.cell().load(copy.export()).meta()[field] == copy.meta()[field]
