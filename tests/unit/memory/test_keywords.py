"""Which keywords find a memory, and when one may outweigh the meaning."""

import pytest

from cellq_core.api.memory import commands
from cellq_core.api.memory.names import TRUNK, branch_cell
from cellq_worker.cell.handlers.memory import words
from tests.unit.cell.harness import FOREVER
from tests.unit.memory.branch import Branch, pointing
from tests.unit.memory.test_summary_copies import leave_in_layout_1

QUESTION, NEARER, FARTHER = pointing([1, 0]), pointing([0.47, 0.88]), pointing([0.45, 0.89])
RANKS = {"theme": 4323, "user": 5310, "like": 2066, "editor": 3559, "window": 3332}


def first(branch, query, ranks):
    search = commands.SearchMemories(query, 1, commands.Filter(), QUESTION, ranks=ranks)
    return branch.cell.read(search)[0]["content"]


@pytest.mark.parametrize("ranks", [RANKS, {}], ids=["the default model", "a model with no ranks"])
@pytest.mark.parametrize(
    "other",
    [
        "the user likes window seats",
        "on every flight that lasts for more than three hours, the user would like to have a window seat",
    ],
)
def test_a_word_of_liking_does_not_outweigh_the_meaning(trunk, ranks, other):
    trunk.add("the user prefers dark mode", NEARER)
    trunk.add(other, FARTHER)
    assert first(trunk, "what theme does the user like", ranks) == "the user prefers dark mode"
    assert first(trunk, "what does the user like", ranks) == other
    assert trunk.search("like") == [other]


def test_nor_does_a_stray_plain_word_of_a_short_memory_unless_it_is_a_name(trunk):
    trunk.add("prefers dark mode", NEARER)
    trunk.add("the conference theme is open data", FARTHER)
    assert first(trunk, "editor theme", RANKS) == "prefers dark mode"
    assert first(trunk, "editor Theme", {"editor": 3559}) == "the conference theme is open data"


def test_a_name_with_a_sign_finds_only_itself(trunk):
    texts = "takes vitamin C", "writes C++ at work", "learns C# on .NET", "mends a net"
    for text in texts:
        trunk.add(text)
    assert trunk.search("C++") == [texts[1]]
    assert trunk.search("c#?") == trunk.search(".NET") == [texts[2]]
    assert set(trunk.search("C++/C#")) == set(texts[1:3])
    assert set(trunk.search("C")) == set(texts[:3])


LOGS = "the build \x1b[31mFAILED\x1b[0m", r"it printed 'one\nfailed'"


def test_coloured_and_escaped_words_are_found_and_erased(trunk):
    ids = [trunk.add(text) for text in LOGS]
    assert set(trunk.search("failed")) == set(LOGS)
    for memory_id in ids:
        trunk.delete(memory_id)
    assert b"fail" not in trunk.cell.vacuumed().read_bytes()


def test_a_branch_of_0_2_0_gains_those_words_and_so_does_a_fork_that_it_had_begun(trunk, world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(words, "hidden_in", lambda content: [])
        for text in LOGS:
            trunk.add(text)
    assert trunk.search("failed") == []
    child = Branch(world, branch_cell("child"))
    seed = trunk.seed_for(child, for_fork=True)
    assert seed.count(b'"layout":2') == 1
    leave_in_layout_1(trunk)
    child.cell.write(
        commands.ForkBranch(TRUNK, seed=FOREVER), seed=seed.replace(b'"layout":2', b'"layout":1')
    )
    for branch in trunk, child:
        assert set(branch.search("failed")) == set(LOGS)
        assert branch.search("build") == [LOGS[0]]
