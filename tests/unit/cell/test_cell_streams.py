"""What a follower concludes from a cell's page. A loss is a second world that stopped short of the first."""

import shutil

import msgspec
import pytest

from cellq_core.api.cells import Create, Delete, Redact
from cellq_core.api.streams import Bookmark, ReadStream, StreamPage
from cellq_core.errors import CellqError
from cellq_core.redis import follow
from cellq_gateway.routes.sse import check_bare_id
from tests.unit.cell.harness import Driver


@pytest.fixture(autouse=True)
def _the_logs_clock(cell, monkeypatch):
    monkeypatch.setattr(follow, "now_ms", lambda: cell.world.now_ms)


def page_at(cell, since, lost_ms=0):
    return msgspec.json.decode(cell.raw(ReadStream(since, lost_ms)), type=StreamPage)


def end_of(cell):
    return Bookmark().after(page_at(cell, None))


def fate(cell, place):
    try:
        return "goes on" if follow.continues(place, page_at(cell, place.sequence)) else "deleted"
    except CellqError as error:
        return error.code


def fate_of_bare_id(cell, sequence, lost_ms, incarnation=0):
    try:
        check_bare_id(Bookmark(sequence, None, incarnation), page_at(cell, sequence, lost_ms))
    except CellqError as error:
        return error.code
    return "goes on"


def go_back_to(cell, path=None):
    """Returns the time of the loss. With no path, the cell has no file."""
    cell.file.close()
    vars(cell).update(vars(Driver(cell.world, cell.id)))
    if path:
        cell.file.close()
        cell.path = shutil.copy(path, cell.world.new_path())
        cell.reopen(commit=False)
    cell.world.wait(10)
    return cell.world.now_ms


@pytest.mark.parametrize("new_events", [0, 1, 2, 3])
def test_only_a_place_among_the_lost_events_is_refused(cell, new_events):
    cell.say("kept", "kept")
    kept, bucket = end_of(cell), cell.vacuumed()
    cell.say("lost", "lost")
    lost = end_of(cell)
    go_back_to(cell, bucket)
    for _ in range(new_events):
        cell.say("lost")
    assert [fate(cell, kept), fate(cell, lost)] == ["goes on", "events_lost"]


@pytest.mark.parametrize("then", ["nothing", "made again", "made again and redacted"])
@pytest.mark.parametrize("cause", ["deleted", "expired", "forgotten", "lost"])
def test_a_cell_that_is_gone_was_deleted_or_lost(cell, cause, then):
    cell.write(Create(ttl_seconds=60))
    cell.say("one")
    place = end_of(cell)
    if cause == "deleted":
        cell.write(Delete())
    else:
        cell.world.wait({"expired": 60, "forgotten": 25 * 3600, "lost": 0}[cause])
    if cause in ("forgotten", "lost"):
        go_back_to(cell)
    if then != "nothing":
        cell.say("new", "new")
    if then.endswith("redacted"):
        cell.write(Redact([1]))
    assert fate(cell, place) == ("events_lost" if cause == "lost" else "deleted")


def test_a_cell_that_is_back_from_a_lost_deletion_ends_the_streams_of_its_successor(cell):
    cell.say("old")
    bucket = cell.vacuumed()
    cell.write(Delete())
    cell.say("new")
    place = end_of(cell)
    go_back_to(cell, bucket)
    cell.world.wait(25 * 3600)
    assert fate(cell, place) == "events_lost"


def test_redaction_and_a_forks_gaps_leave_a_place_good(cell):
    cell.say("one", "two")
    cell.say("three", parent_sequence=1)
    place, child = end_of(cell), cell.fork()
    cell.write(Redact([3]))
    in_the_gap = Bookmark(2).settled(page_at(child, 2))
    assert in_the_gap.event_id == page_at(cell, 0).events[0].id
    assert [fate(cell, place), fate(child, in_the_gap)] == ["goes on", "goes on"]


def test_after_a_loss_ids_are_full_and_a_bare_one_counts_only_for_an_event_from_before(cell):
    cell.say("kept", "kept")
    assert not page_at(cell, 0).may_reuse(1)
    lost_ms = go_back_to(cell, cell.vacuumed())
    cell.say("new")
    assert page_at(cell, 0, lost_ms).may_reuse(3)
    incarnation = end_of(cell).incarnation
    fates = [fate_of_bare_id(cell, sequence, lost_ms, incarnation) for sequence in range(4)]
    assert fates == ["goes on", "goes on", "goes on", "events_lost"]
    # Its events are from before the loss, but another cell with its id may have been lost.
    assert fate_of_bare_id(cell.fork(), 1, lost_ms) == "events_lost"


def test_an_expired_cells_sequences_count_as_used(cell):
    cell.write(Create(ttl_seconds=1))
    cell.say("one", "two")
    cell.world.wait(1)
    assert page_at(cell, 0).earlier_sequence == 2
    cell.say("new", "new", "new")
    assert [fate_of_bare_id(cell, n, 0) for n in (2, 3)] == ["sequence_conflict", "goes on"]
