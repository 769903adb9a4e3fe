"""A user is deleted while a fork or a merge, whose seed has their memories, is on its way."""

import pytest

from cellq_core.api.callers import ForgetCaller
from cellq_core.api.cells import Delete
from cellq_core.api.memory.commands import ForkBranch, MergeBranch
from cellq_core.api.memory.errors import BranchNotFound
from cellq_core.api.memory.names import branch_cell
from tests.unit.cell.harness import FOREVER
from tests.unit.memory.branch import Branch


@pytest.mark.parametrize("is_fork", [True, False], ids=["fork", "merge"])
def test_the_copy_arrives_without_them(trunk, world, is_fork):
    branch = Branch(world, branch_cell(trunk.new_id())) if is_fork else trunk.fork()
    trunk.add("zqhers", caller_id="zqada")
    trunk.add("his", caller_id="bob")
    seed = trunk.seed_for(branch, for_fork=is_fork)
    for each in trunk, branch:
        each.cell.write(ForgetCaller("zqada"))
    branch.cell.write((ForkBranch if is_fork else MergeBranch)(trunk.cell.id, seed=FOREVER), seed=seed)
    assert [each["content"] for each in branch.all(caller_id="*")] == ["his"]
    assert b"zq" not in branch.cell.vacuumed().read_bytes()
    assert branch.cell.meta()["forked_from"]["cell_id"] == trunk.cell.id

    world.wait(1)
    branch.add("she has come back", caller_id="zqada")
    assert trunk.merge(branch)["conflicts"] == []
    assert [each["content"] for each in trunk.all(caller_id="zqada")] == ["she has come back"]


def test_deleting_a_user_does_not_make_a_deleted_branch_again(trunk):
    branch = trunk.fork()
    branch.cell.write(Delete())
    with pytest.raises(BranchNotFound):
        branch.cell.write(ForgetCaller("ada"))
