"""What `cellq status` learns of background work that fails."""

from types import SimpleNamespace

import pytest

from cellq_core import failures
from cellq_core.errors import Unavailable
from cellq_core.positions import now_ms, rfc3339
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_worker.jobs import chores, context, snapshots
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


def test_a_failed_removal_of_old_snapshots_is_told_and_tried_until_it_succeeds(run, monkeypatch):
    taken, outcomes, told = [], [OSError("denied"), OSError("denied"), None], []
    archive = SimpleNamespace(snapshots=taken.copy, cluster_id=lambda: "ours", bucket=None)

    async def take(*_):
        taken.append(SimpleNamespace(time=rfc3339(now_ms()), cells=0, copied_cells=0, stale=[]))
        return taken[-1]

    async def prune(*_):
        if error := outcomes.pop(0):
            raise error

    def sleep(_):
        told.append(context.connection().hget(names.PROBLEMS, names.SNAPSHOT))
        if len(told) == 4:
            raise SystemExit

    context.connection().delete(names.CLUSTER)
    monkeypatch.setattr(snapshots, "taking", SimpleNamespace(take=take, prune=prune))
    monkeypatch.setattr(snapshots.marks, "is_running", lambda *_: False)
    monkeypatch.setattr(snapshots, "time", SimpleNamespace(time=lambda: now_ms() / 1000, sleep=sleep))
    with pytest.raises(SystemExit):
        snapshots.keep_taking(archive)
    assert (told, len(taken), outcomes) == ([*[b"A snapshot failed: denied."] * 2, None, None], 1, [])
