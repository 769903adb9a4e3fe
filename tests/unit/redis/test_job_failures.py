"""What `cellq status` learns of a chore that fails."""

import pytest

from cellq_core import failures
from cellq_core.errors import Unavailable
from cellq_core.positions import now_ms
from cellq_core.redis.address import parse_address
from cellq_worker.jobs import chores, context
from cellq_worker.settings import WorkerSettings


@pytest.fixture
def run(url, monkeypatch):
    """`run(a=error, b=None)` runs a chore that ends so for those cells, and returns the reports."""
    redis, outcomes = parse_address(url).blocking_client(), {}

    async def work(sender, workspace, cell):
        if error := outcomes.pop(cell):
            raise error

    def run(seconds_later=0, **cells):
        outcomes.update(cells)
        chores.run("tidy", [("w", cell) for cell in cells])
        assert not outcomes, "a cell had no turn"
        return failures.standing(redis.hvals(failures.KEY), now_ms() + 1000 * seconds_later)

    monkeypatch.setattr(
        chores, "enabled_chores", lambda: {"tidy": chores.Chore(work, chores.UPKEEP, None, None)}
    )
    monkeypatch.setattr(context, "connection", lambda: redis)
    monkeypatch.setattr(
        context, "settings", lambda: WorkerSettings(redis_url=url, bucket_url="file:///unused")
    )
    return run


def test_a_second_failure_is_told_until_that_cell_succeeds(run):
    told = ["The background job `tidy` keeps failing ('a' in 'w'): The model is away."]
    error = Unavailable("The model is away.")
    assert [run(a=error), run(a=error, b=None), run(b=None), run(a=None), run(a=error)] == [
        [],
        told,
        told,
        [],
        [],
    ]


def test_a_bug_is_told_by_its_type_alone_and_keeps_no_other_cell_from_its_turn(run):
    cells = {"a": KeyError("a user's text")} | {f"c{number}": None for number in range(50)}
    run(**cells)
    assert run(**cells) == ["The background job `tidy` keeps failing ('a' in 'w'): KeyError."]


def test_a_report_ends_when_the_work_is_no_longer_asked_for(run):
    run(a=OSError("full"))
    assert (len(run(1700, a=OSError("full"))), run(1900)) == (1, [])
