"""The directory: a branch is named only once it is whole, and what is left half done is cleared away."""

import pytest

from cellq_core.api.memory.directory import (
    Admit,
    CollectBranches,
    FindBranch,
    ListBranches,
    PublishBranch,
    ReserveBranch,
    RetireBranch,
    RevokeSession,
)
from cellq_core.api.memory.errors import BranchExists, BranchNotFound
from cellq_core.api.memory.names import DIRECTORY
from cellq_core.errors import InvalidRequest, Unauthorized


@pytest.fixture
def directory(world):
    return world.cell(DIRECTORY)


def names(directory):
    return [branch["name"] for branch in directory.read(ListBranches())]


def test_of_two_reservations_of_a_name_the_first_to_be_published_gets_it(directory, world):
    for branch_id in ("a", "b"):
        directory.write(ReserveBranch(branch_id, "idea", "trunk"))
    assert names(directory) == ["trunk"]
    directory.write(PublishBranch("b"))
    with pytest.raises(BranchExists):
        directory.write(PublishBranch("a"))
    assert directory.write(CollectBranches()) == []
    world.wait((directory.file.outline().chores["collect"] - world.now_ms) / 1000)
    assert directory.write(CollectBranches()) == ["a"]
    with pytest.raises(InvalidRequest, match="too long"):
        directory.write(PublishBranch("a"))
    assert directory.write(CollectBranches(["a", "b"])) == []
    assert (directory.read(FindBranch("idea"))["id"], directory.file.outline().chores) == ("b", {})


def test_a_retired_branch_loses_its_name_at_once_and_asks_for_its_cell_to_be_deleted(directory, world):
    first = directory.write(ReserveBranch("a", "secret", "trunk"), "key")
    assert directory.write(ReserveBranch("another id", "secret", "trunk"), "key") == first
    directory.write(PublishBranch("a"))
    assert directory.write(RetireBranch("secret")) == "a"
    with pytest.raises(BranchNotFound):
        directory.read(FindBranch("a"))
    assert directory.file.outline().chores == {"collect": world.now_ms}
    assert b"secret" not in directory.vacuumed().read_bytes()


def test_a_revocation_is_kept_until_well_after_its_token_expired(directory, world):
    directory.write(RevokeSession("early", world.now_ms + 1000))
    directory.write(RevokeSession("late", world.now_ms + 86_400_000))
    world.wait(7200)
    directory.write(RevokeSession("another", world.now_ms))
    assert directory.read(Admit("early")) == {"status": "ok"}
    with pytest.raises(Unauthorized):
        directory.read(Admit("late"))
