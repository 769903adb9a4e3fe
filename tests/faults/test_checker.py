"""The checker must pass a sound history, and catch each way of breaking it."""

from dataclasses import replace

import pytest

from tests.faults.history import Event, History, Read, Write, check


def event(sequence, key, part=0):
    return Event(sequence, f"id-{key}-{part}", "2030-01-01T00:00:00Z", key, part)


class Run:
    """A sound run on one cell, with a write of every outcome."""

    def __init__(self):
        self.final = [event(1, "one"), event(2, "batch"), event(3, "batch", 1), event(4, "queued")]
        self.one = Write("c", "one", 1, 0, 1, None, "acknowledged", self.final[:1])
        self.batch = Write("c", "batch", 2, 2, 3, 1, "acknowledged", self.final[1:3])
        self.conflict = Write("c", "conflict", 1, 4, 5, 1, "conflict")
        self.queued = Write("c", "queued", 1, 6, 7, None, "queued")
        self.read = Read("c", 8, 9, self.final[2:])
        turned_away = Write("c", "turned_away", 1, 10, 11, None, "turned_away")
        unknown = Write("c", "unknown", 2, 10, 11)
        writes = [self.one, self.batch, self.conflict, self.queued, turned_away, unknown]
        self.history = History(writes, [replace(self.one)], [self.read], {"c": list(self.final)})

    def append(self, key, part=0):
        for events in (self.final, self.history.streams["c"]):
            events.append(event(len(events) + 1, key, part))

    def add_write(self, outcome):
        self.history.writes.append(Write("c", "more", 1, 12, 13, None, outcome, [event(5, "more")]))

    def kinds(self):
        return {violation.kind for violation in check(self.history, {"c": self.final})}


def test_a_sound_history_passes():
    assert Run().kinds() == set()


def test_a_write_of_unknown_outcome_may_apply():
    run = Run()
    run.append("unknown", 0)
    run.append("unknown", 1)
    assert run.kinds() == set()


@pytest.mark.parametrize(
    ("outcome", "loss", "kinds"),
    [("queued", (11, 12.5), set()), ("queued", (0, 11), {"lost"}), ("acknowledged", (0, 99), {"lost"})],
)
def test_losing_redis_excuses_only_writes_that_were_queued_at_the_time(outcome, loss, kinds):
    run = Run()
    run.add_write(outcome)
    run.history.redis_losses.append(loss)
    assert run.kinds() == kinds


def test_a_read_may_miss_a_write_that_is_still_under_way():
    run = Run()
    run.history.reads.append(Read("c", 2.5, 4, run.final[:1]))
    assert run.kinds() == set()


def renumber_last(run):
    for events in (run.final, run.history.streams["c"]):
        events[-1] = events[-1]._replace(sequence=9)
    run.history.reads.clear()


BREAKS = [
    ("lost", lambda run: run.add_write("acknowledged")),
    ("lost", lambda run: run.add_write("queued")),
    ("doubled", lambda run: run.append("queued")),
    ("moved", lambda run: setattr(run.batch, "events", [event(3, "batch"), event(4, "batch", 1)])),
    ("torn", lambda run: run.append("unknown")),
    ("invented", lambda run: run.append("nobody")),
    ("gap", renumber_last),
    ("refused but applied", lambda run: run.append("conflict")),
    ("refused but applied", lambda run: run.append("turned_away")),
    ("condition ignored", lambda run: setattr(run.batch, "expected_sequence", 0)),
    ("groundless conflict", lambda run: setattr(run.conflict, "expected_sequence", 4)),
    ("groundless conflict", lambda run: setattr(run.conflict, "expected_sequence", 3)),
    ("repeat differs", lambda run: setattr(run.history.repeats[0], "events", [event(5, "one")])),
    ("out of order", lambda run: vars(run.one).update(started=3.5, ended=3.6)),
    ("read went backwards", lambda run: run.read.events.pop()),
    ("read went backwards", lambda run: run.history.reads.append(Read("c", 1.5, 1.6, []))),
    ("read undone", lambda run: run.read.events.append(event(5, "unknown"))),
    ("stream differs", lambda run: run.history.streams["c"].pop(1)),
    ("stream differs", lambda run: run.history.streams["c"].pop()),
    ("stream differs", lambda run: run.history.streams["c"].insert(0, run.final[0])),
    ("surprise", lambda run: run.history.surprises.append("500")),
]


@pytest.mark.parametrize(("kind", "spoil"), BREAKS, ids=[kind for kind, _ in BREAKS])
def test_each_violation_is_caught_and_named(kind, spoil):
    run = Run()
    spoil(run)
    assert run.kinds() == {kind}
