"""When a cell asks for a summary, and what late or repeated jobs can do to it."""

import pytest

from cellq_core.api.cells import Close, Delete, Patch, Redact, Reopen
from cellq_core.api.summaries import (
    ReadSummaryChange,
    ReadTranscript,
    Summarized,
    SummaryFiled,
)
from tests.unit.memory.branch import filing


@pytest.fixture
def cell(world):
    made = world.cell("job")
    made.say("hello")
    return made


def chores(cell):
    return set(cell.file.outline().chores)


def answer(cell, text):
    """What a job would send, having read the cell now."""
    transcript = cell.read(ReadTranscript())
    return Summarized(transcript["wanted"], transcript["erased_position"], text)


def test_each_close_asks_for_a_summary_until_one_is_given(cell):
    for text in ("first", "second"):
        cell.write(Close("success"))
        assert "summarize" in chores(cell)
        cell.write(answer(cell, text))
        cell.write(Close("success"))
        assert (cell.meta()["summary"], chores(cell)) == (text, {"file_summary"})
        cell.write(Reopen())
    cell.write(Patch(summary="given"))
    cell.write(Close("success"))
    assert chores(cell) == {"file_summary"}


@pytest.mark.parametrize(
    ("meanwhile", "summary", "asks_again"),
    [
        (Patch(summary="given"), "given", False),
        (Patch(summary=None), None, False),
        (Reopen(), None, False),
        (Redact([1]), None, True),
    ],
)
def test_a_summary_that_comes_too_late_is_dropped(cell, meanwhile, summary, asks_again):
    cell.write(Close("success"))
    late = answer(cell, "generated")
    cell.write(meanwhile)
    cell.write(late)
    assert (cell.meta()["summary"], "summarize" in chores(cell)) == (summary, asks_again)


def test_a_redaction_erases_a_written_summary_and_asks_for_another_but_keeps_a_given_one(cell):
    cell.say("again")
    cell.write(Close("success"))
    cell.write(answer(cell, "they said hello"))
    cell.write(SummaryFiled(cell.read(ReadSummaryChange())["position"]))
    assert cell.write(Patch(name="n"), key="patch")["cell"]["summary"] == "they said hello"
    cell.write(Redact([1]))
    assert (cell.meta()["summary"], chores(cell)) == (None, {"summarize", "file_summary"})
    assert cell.write(Patch(name="n"), key="patch")["cell"]["summary"] is None
    cell.write(Patch(summary="given"))
    cell.write(Redact([2]))
    assert cell.meta()["summary"] == "given"


def test_a_long_session_is_told_by_its_start_and_its_end(cell):
    cell.say(*(f"turn {n} " + "é" * 3000 for n in range(100)))
    cell.write(Close("failure"))
    text = cell.read(ReadTranscript())["text"]
    places = [text.index(part) for part in ("hello", "[events left out]", "turn 98", "turn 99", "failure")]
    assert (places, "turn 50" in text, len(text) < 25_000) == (sorted(places), False, True)


def test_the_memory_follows_the_summary_and_goes_with_the_cell(cell, trunk):
    cell.write(Close("success", "first"))
    first = filing(cell)
    cell.write(Patch(summary="second"))
    second = filing(cell)
    for late in (first, second, first):
        trunk.cell.write(late)
    assert [(each["content"], each["session_id"]) for each in trunk.all(type="job_summary")] == [
        ("second", "job")
    ]
    cell.write(SummaryFiled(first.state.position))
    assert chores(cell) == {"file_summary"}
    cell.write(SummaryFiled(second.state.position))
    assert chores(cell) == set()
    cell.write(Delete())
    assert chores(cell) == {"file_summary", "purge"}
    for late in (filing(cell), second):
        trunk.cell.write(late)
    assert trunk.all() == []
    assert b"second" not in trunk.cell.vacuumed().read_bytes()
