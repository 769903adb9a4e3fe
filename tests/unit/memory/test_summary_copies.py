"""A summary's memory beside corrections, the trash, branches and merges, and as earlier releases left it."""

import re
from contextlib import closing

import apsw
import msgspec
import pytest
from msgspec.structs import replace

from cellq_core.api.adoption import Adopt, NotAdopted
from cellq_core.api.callers import ForgetCaller
from cellq_core.api.cells import Create, Delete, Patch
from cellq_core.api.memory import commands
from cellq_core.api.memory.names import summary_id
from cellq_core.api.summaries import FileSummary, HasSummary, ReadUnchecked, SummaryChange, SummaryFiled
from cellq_core.api.trash import Undelete
from cellq_worker.cell.handlers.memory import layout, store
from tests.unit.cell.harness import FOREVER
from tests.unit.memory.branch import TRASH_MS, filing, pointing

KEY = summary_id("job")
UNDELETE = Undelete(TRASH_MS)


class Job:
    """The cell `job`, whose changes reach the branches as the jobs would bring them."""

    def __init__(self, world, trunk):
        self.world, self.cell, self.trunk, self.branches = world, world.cell("job"), trunk, []

    def change(self, *ops):
        for op in ops:
            self.world.wait(1)
            self.cell.write(op)
        follow = filing(self.cell)
        if self.trunk.cell.write(follow):
            for branch in self.branches:
                if branch.cell.read(HasSummary("job")):
                    branch.cell.write(follow)
        self.cell.write(SummaryFiled(follow.state.position))
        self.world.wait(1)

    def check(self, branch):
        assert "check_summaries" in branch.chores()
        for source in branch.cell.read(ReadUnchecked()):
            branch.cell.write(filing(self.world.cell(source)))
        assert "check_summaries" not in branch.chores()

    def fork(self, parent=None):
        self.branches.append((parent or self.trunk).fork())
        return self.branches[-1]


@pytest.fixture
def job(world, trunk):
    return Job(world, trunk)


def seen(branch):
    return sorted((each["content"], each["caller_id"]) for each in branch.all(caller_id="*"))


def holds(branch, text):
    return text.encode() in branch.cell.vacuumed().read_bytes()


def test_a_copy_that_a_program_stores_is_shared_and_one_that_a_merge_adds_is_not(job, trunk):
    job.change(Create(), Patch(summary="card old"))
    trunk.add("card kept", pointing([1, 0]), type="job_summary", session_id="job", agent_id="a")
    branch = job.fork()
    trunk.edit(KEY, "card ours", pointing([1, 0]))
    branch.edit(KEY, "card theirs", pointing([1, 0]))
    trunk.merge(branch, "union")
    assert len(trunk.search("card")) == 3
    for embedding in None, pointing([1, 0]):
        assert trunk.search("card", embedding, caller_id="bob") == ["card kept"]
    job.change(Patch(caller_id="ada"))
    assert seen(trunk) == [("card kept", None), ("card ours", "ada"), ("card theirs", "ada")]
    job.change(Delete(now=True))
    assert seen(trunk) == seen(branch) == [("card kept", None)]


def test_each_branch_keeps_its_own_correction_and_a_merge_carries_only_that(job, trunk):
    job.change(Create(), Patch(summary="old"))
    plain, edited, deleted = job.fork(), job.fork(), job.fork()
    trunk.edit(KEY, "of the trunk")
    edited.edit(KEY, "of the branch")
    deleted.delete(KEY)
    job.change(Patch(caller_id="ada"))
    job.change(Delete())
    assert [seen(each) for each in (trunk, *job.branches)] == [[]] * 4
    job.change(UNDELETE)
    expected = [[("of the trunk", "ada")], [("old", "ada")], [("of the branch", "ada")], []]
    assert [seen(each) for each in (trunk, *job.branches)] == expected
    merged = trunk.merge(plain, "theirs")
    assert (merged["applied"], merged["resolved"], seen(trunk)) == (0, [], expected[0])
    assert (plain.merge(trunk)["conflicts"], seen(plain)) == ([], expected[0])


def test_a_branch_follows_a_new_summary_and_then_merges_an_edit_without_a_conflict(job, trunk):
    job.change(Create(), Patch(summary="zqfirst"))
    branch = job.fork()
    job.change(Patch(summary=None))
    assert (seen(branch), holds(branch, "zqfirst")) == ([], False)
    job.change(Patch(summary="second"))
    assert branch.cell.read(commands.ReadFingerprints()) == trunk.cell.read(commands.ReadFingerprints())
    branch.edit(KEY, "better")
    assert (trunk.merge(branch)["conflicts"], seen(trunk)) == ([], [("better", None)])
    job.check(trunk)
    job.change(Patch(caller_id="ada"))
    assert seen(trunk) == seen(branch) == [("better", "ada")]


def test_a_correction_stays_with_its_cell_when_another_takes_the_id(job, trunk):
    job.change(Create(caller_id="ada"), Patch(summary="same"))
    trunk.edit(KEY, "hers")
    job.change(Delete(), Create(caller_id="bob"), Patch(summary="same"))
    assert seen(trunk) == [("same", "bob")]
    trunk.edit(KEY, "his")
    job.change(Delete(now=True), UNDELETE)
    assert seen(trunk) == [("hers", "ada")]


@pytest.mark.parametrize("ending", ["time", "caller"])
def test_the_edited_text_of_a_trashed_cell_is_erased_and_the_old_one_does_not_return(
    job, trunk, world, ending
):
    job.change(Create(caller_id="zqada"), Patch(summary="old"))
    trunk.edit(KEY, "zqedited")
    job.change(Delete())
    if ending == "time":
        world.wait((trunk.chores()["expire_memories"] - world.now_ms) / 1000)
    trunk.cell.write(commands.ExpireMemories() if ending == "time" else ForgetCaller("zqada"))
    assert (holds(trunk, "zq"), trunk.chores()) == (False, {})
    job.change(Undelete(2 * TRASH_MS))
    assert seen(trunk) == []


@pytest.mark.parametrize(
    ("change", "expected"), [(Patch(caller_id="ada"), [("old", "ada")]), (Delete(now=True), [])]
)
def test_a_merge_that_was_under_way_does_not_keep_what_the_cell_has_changed(job, trunk, change, expected):
    branch = job.fork()
    job.change(Create(), Patch(summary="old"))
    seed = trunk.seed_for(branch)
    job.change(change)
    branch.cell.write(commands.MergeBranch(trunk.cell.id, seed=FOREVER), seed=seed)
    job.check(branch)
    assert seen(branch) == expected


def test_only_a_later_change_is_taken_to_the_branches_however_often_a_job_runs(job, trunk):
    job.cell.write(Create())
    for text, is_taken in ("first", False), ("second", True):
        job.cell.write(Patch(summary=text))
        follow = filing(job.cell)
        assert [trunk.cell.write(follow) for _ in range(2)] == [is_taken] * 2


def file_as_0_2_0(trunk, cell):
    state = filing(cell).state
    trunk.cell.write(FileSummary(cell.id, SummaryChange(state.position, state.summary, state.caller_id)))
    cell.write(SummaryFiled(state.position))
    cell.file.amend(lambda state: setattr(state.header, "summary_written", 0), cell.world.now_ms)
    cell.world.wait(1)


def leave_in_layout_1(branch):
    def undo(cell):
        made = re.findall(r"CREATE (TABLE|INDEX) (\w+)", layout.FOLLOWED)
        cell.run("".join(f"DROP {kind} IF EXISTS {name};" for kind, name in made))
        cell.run("PRAGMA user_version = 2")
        state = replace(store.state_of(cell), layout=1)
        cell.description = replace(cell.description, metadata=msgspec.json.encode(state))

    branch.cell.file.amend(undo, branch.world.now_ms)
    with pytest.raises(NotAdopted):
        branch.all()
    branch.cell.write(Adopt())
    with closing(apsw.Connection(str(branch.cell.vacuumed()))) as db:
        assert db.pragma("user_version") == 3


@pytest.mark.parametrize("text", ["corrected", None])
@pytest.mark.parametrize("changes", [[], [Delete(), UNDELETE]], ids=["caller", "trash"])
def test_a_correction_that_was_made_in_0_2_0_holds(job, trunk, text, changes):
    job.cell.write(Create())
    job.cell.write(Patch(summary="old"))
    file_as_0_2_0(trunk, job.cell)
    trunk.cell.write(commands.EditMemory(KEY, text) if text else commands.DeleteMemory(KEY))
    leave_in_layout_1(trunk)
    assert trunk.all(caller_id="bob") == []
    for change in *changes, Patch(caller_id="ada"):
        job.change(change)
    assert seen(trunk) == ([(text, "ada")] if text else [])
    job.change(Patch(summary="new"))
    assert seen(trunk) == [("new", "ada")]


def test_a_branch_of_0_2_0_catches_up_with_its_cells_and_keeps_the_summaries_of_those_that_are_gone(
    job, trunk, world
):
    changes = {
        "owned": Patch(caller_id="ada"),
        "cleared": Patch(summary=None),
        "trashed": Delete(),
        "gone": Delete(now=True),
    }
    for name in changes:
        world.cell(name).write(Create())
        world.cell(name).write(Patch(summary=name))
        file_as_0_2_0(trunk, world.cell(name))
    branch = job.fork()
    for name, change in changes.items():
        world.cell(name).write(change)
        file_as_0_2_0(trunk, world.cell(name))
    leave_in_layout_1(branch)
    assert (len(branch.all()), branch.all(caller_id="bob")) == (4, [])
    for each in branch, job.fork(branch):
        job.check(each)
        assert seen(each) == [("gone", None), ("owned", "ada")]


def test_a_logged_change_of_a_shared_memory_by_a_caller_replays_as_it_did(job, trunk):
    job.change(Create(), Patch(summary="old"))
    for key in KEY, trunk.add("shared"):
        for logged in commands.EditMemory(key, "his", caller_id="bob"), commands.DeleteMemory(key, "bob"):
            assert replace(logged, own_only=True).fingerprint() == logged.fingerprint()
            trunk.cell.write(logged)
    assert seen(trunk) == []
