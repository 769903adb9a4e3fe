"""A slot's two machines, and the steps that its positions allow."""

import pytest

from cellq_worker.protocol.slot import File, SlotState, Step, Work

EVENTS = {
    "fetched": lambda state: state.fetched(10),
    "opened": lambda state: state.opened(10, shared=False),
    "shared": lambda state: state.opened(10, shared=True),
}


def after(events, answered=10, has_outline=True):
    state = SlotState(10, answered, has_outline)
    for event in events.split():
        EVENTS.get(event, getattr(SlotState, event, None))(state)
    return state


@pytest.mark.parametrize(
    ("events", "file", "illegal"),
    [
        ("discarded", File.AWAY, "opened shared closed"),
        ("fetched", File.CLOSED, "fetched closed"),
        ("fetched opened", File.PRIVATE, "fetched opened shared discarded"),
        ("fetched shared", File.SHARED, "fetched opened shared discarded"),
        ("fetched opened closed", File.CLOSED, "fetched closed"),
        ("fetched shared closed discarded", File.AWAY, "opened shared closed caught_up"),
    ],
)
def test_an_illegal_event_raises(events, file, illegal):
    state = after(events)
    assert (state.file, state.is_open) == (file, file in (File.PRIVATE, File.SHARED))
    for event in illegal.split():
        with pytest.raises(KeyError):
            after(f"{events} {event}")


@pytest.mark.parametrize(
    ("events", "work", "failures"),
    [
        ("woken woken", Work.BEHIND, 0),
        ("woken retried", Work.BEHIND, 0),
        ("failed woken retried", Work.RETRYING, 1),
        ("woken failed failed", Work.PARKED, 2),
        ("failed failed failed woken", Work.PARKED, 3),
        ("failed failed retried", Work.RETRYING, 0),
        ("failed failed retried failed", Work.PARKED, 1),
        ("failed failed caught_up", Work.LEVEL, 0),
        ("failed caught_up failed", Work.RETRYING, 1),
    ],
)
def test_two_failures_in_a_row_park_a_cell_until_it_is_retried_or_catches_up(events, work, failures):
    state = after(events)
    assert (state.work, state.failures) == (work, failures)
    assert state.on_command(11) is (Step.USE_OUTLINE if work is Work.LEVEL else Step.WAIT)


def test_a_command_goes_to_a_level_file_or_else_to_a_current_outline():
    assert after("").on_command(10) is Step.NOTHING
    assert after("", has_outline=False).on_command(11) is Step.WAIT
    assert after("fetched opened").on_command(11) is Step.USE_FILE
    assert after("fetched opened", answered=12).on_command(13) is Step.USE_OUTLINE
    state = after("fetched opened")
    state.file_took(11)
    state.commit()
    state.closed()
    assert state.on_command(12) is Step.WAIT


def test_the_file_is_opened_for_a_read_a_refused_command_or_a_failure():
    state = after("woken")
    assert (state.next_step(10, False), state.next_step(11, False)) == (Step.NOTHING, Step.USE_OUTLINE)
    assert state.next_step(10, True) is Step.OPEN
    state.outline_refused(11)
    assert state.next_step(11, False) is Step.OPEN
    assert after("failed").next_step(10, False) is Step.OPEN


def test_what_a_closed_file_did_not_commit_is_applied_again_and_answered_once():
    state = after("fetched opened")
    assert state.file_took(11)
    state.closed()
    state.failed()
    state.opened(10, shared=False)
    assert state.next_step(11, False) is Step.USE_FILE
    assert not state.file_took(11)
    assert state.next_step(11, False) is Step.NOTHING


def test_no_outline_is_stored_that_a_replica_may_have_passed():
    state = after("")
    state.outline_took(12)
    assert state.may_store_outline
    assert state.replicated(11, last=13) == 13
    assert not state.may_store_outline
    state.outline_took(13)
    assert state.may_store_outline
    assert (state.note(13), state.note(12)) == (True, False)
