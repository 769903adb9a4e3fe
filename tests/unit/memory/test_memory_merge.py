"""Merge, held to a model that works as version control does: on whole snapshots, with their full text."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellq_core.api.memory.commands import CountMemories, MergeBranch, ReadFingerprints
from cellq_core.api.memory.names import TRUNK
from tests.unit.cell.harness import FOREVER, World
from tests.unit.memory.branch import Branch, pointing

STRATEGIES = None, "theirs", "ours", "union", "manual"


@dataclass
class Model:
    """A trunk and a branch, and for each memory what it was when the two last agreed on its past."""

    sides: list[dict]
    base: dict
    # The memories that each side has touched and the other has not merged since.
    moved: list[set] = field(default_factory=lambda: [set(), set()])

    def merge(self, into, strategy):
        """Returns the ids in conflict, how many changes apply, and the contents that `union` adds."""
        target, source, base = self.sides[into], self.sides[1 - into], self.base
        ids = source.keys() | target.keys() | base.keys()
        changed = {key for key in ids if source.get(key) not in (base.get(key), target.get(key))}
        conflicts = {key for key in changed if target.get(key) != base.get(key)}
        if conflicts and strategy == "manual":
            return conflicts, 0, []
        taken = changed if strategy == "theirs" else changed - conflicts
        added = [source[key] for key in conflicts if key in source and strategy == "union"]
        for key in ids - (set() if strategy else conflicts):
            if key in taken:
                target.pop(key, None)
                target.update({key: source[key]} if key in source else {})
            if key in self.moved[1 - into]:
                base[key] = source.get(key)
                self.moved[1 - into].discard(key)
        return conflicts, len(taken) + len(added), added


SIDE, TEXT, WHICH = st.integers(0, 1), st.sampled_from(["red", "green", "blue"]), st.integers(0, 2)
STEP = st.one_of(
    st.tuples(st.just("add"), SIDE, TEXT),
    st.tuples(st.just("edit"), SIDE, WHICH, TEXT),
    st.tuples(st.just("edit"), SIDE, st.just(0), TEXT),
    st.tuples(st.just("delete"), SIDE, WHICH),
)
ROUND = st.tuples(st.lists(STEP, max_size=6), SIDE, st.sampled_from(STRATEGIES))


def take_step(branches, model, kind, side, *rest):
    branch, held = branches[side], model.sides[side]
    if kind == "add":
        key = branch.add(*rest)
        held[key] = rest[0]
    elif not held:
        return
    elif kind == "edit":
        key = sorted(held)[rest[0] % len(held)]
        branch.edit(key, rest[1])
        if held[key] == rest[1]:
            return
        held[key] = rest[1]
    else:
        key = sorted(held)[rest[0] % len(held)]
        branch.delete(key)
        del held[key]
    model.moved[side].add(key)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(st.lists(ROUND, min_size=2, max_size=5))
def test_merges_in_either_direction_agree_with_the_model(rounds):
    with TemporaryDirectory() as directory, closing(World(Path(directory))) as world:
        trunk = Branch(world, TRUNK)
        start = {trunk.add(text): text for text in ("red", "green", "blue")}
        branches, model = [trunk, trunk.fork()], Model([dict(start), dict(start)], dict(start))
        for steps, into, strategy in rounds:
            for step in steps:
                take_step(branches, model, *step)
            target, source = branches[into], branches[1 - into]
            conflicts, applied, added = model.merge(into, strategy)
            merged = target.merge(source, strategy)
            left = conflicts if strategy in (None, "manual") else set()
            assert {each["id"] for each in merged["conflicts"]} == left
            assert {each["id"] for each in merged["resolved"]} == conflicts - left
            assert (merged["applied"], merged["success"]) == (applied, not left)
            new = {key: text for key, text in target.contents().items() if key not in model.sides[into]}
            assert sorted(new.values()) == sorted(added)
            model.sides[into] |= new
            model.moved[into] |= new.keys()
            again = target.merge(source, strategy)
            assert (again["applied"], again["conflicts"]) == (0, merged["conflicts"])
            assert [branch.contents() for branch in branches] == model.sides
            assert target.cell.read(CountMemories()) == len(model.sides[into])
            reds = {key for key, text in model.sides[into].items() if text == "red"}
            assert {hit["id"] for hit in target.hits("red", top_k=100)} == reds


@pytest.mark.parametrize(
    ("strategy", "edited_on_branch", "edited_on_trunk"),
    [
        (None, [], ["edited"]),
        ("manual", [], ["edited"]),
        ("ours", [], ["edited"]),
        ("theirs", ["edited"], []),
        ("union", ["edited"], ["edited"]),
    ],
)
def test_an_edit_against_a_deletion_is_a_conflict(world, strategy, edited_on_branch, edited_on_trunk):
    for editor, expected in (1, edited_on_branch), (0, edited_on_trunk):
        target = Branch(world, TRUNK).fork()
        memory = target.add("first")
        sides = [target, target.fork()]
        sides[editor].edit(memory, "edited")
        sides[1 - editor].delete(memory)
        merged = target.merge(sides[1], strategy)
        [conflict] = merged["conflicts"] + merged["resolved"]
        assert (conflict["id"], conflict["branch"]) == (memory, "modified" if editor else "deleted")
        assert list(target.contents().values()) == expected


def test_a_change_that_reached_the_target_by_another_way_is_not_applied_again(trunk):
    memory = trunk.add("first")
    child = trunk.fork()
    child.edit(memory, "second")
    extra = child.add("extra")
    grandchild, sibling = child.fork(), trunk.fork()
    assert trunk.merge(grandchild)["applied"] == 2
    trunk.edit(memory, "third")
    trunk.delete(extra)
    assert trunk.merge(child) == trunk.merge(sibling) | {"applied": 0, "conflicts": []}
    assert trunk.contents() == {memory: "third"}
    sibling.merge(trunk)
    sibling.merge(child)
    assert sibling.contents() == {memory: "third"}


def test_merges_that_crossed_and_disagree_leave_a_conflict(trunk):
    memory = trunk.add("first")
    branch = trunk.fork()
    trunk.edit(memory, "left")
    branch.edit(memory, "right")
    seed_of_trunk = trunk.seed_for(branch)
    trunk.merge(branch, "ours")
    branch.cell.write(MergeBranch(TRUNK, "ours", seed=FOREVER), seed=seed_of_trunk)
    assert [each["id"] for each in trunk.merge(branch)["conflicts"]] == [memory]


def test_forks_and_merges_carry_all_of_a_memory(trunk):
    about = {
        "type": "fact",
        "tags": ["a\0b", "会话"],
        "metadata": b'{"b":1,"a":"\\udc88"}',
        "session_id": "s",
    }
    trunk.add("東京タワー", pointing([1, 0]), **about)
    branch = trunk.fork()
    branch.add("second", pointing([0, 1]), **about)
    trunk.merge(branch)
    assert trunk.all() == branch.all(tag="a\0b") == trunk.all(tag="会话")
    assert trunk.cell.read(ReadFingerprints()) == branch.cell.read(ReadFingerprints())
    for side in (trunk, branch):
        assert side.search("", pointing([0.1, 1])) == ["second", "東京タワー"]
        assert side.search("東京") == ["東京タワー"]
    assert trunk.cell.meta()["size_bytes"] == branch.cell.meta()["size_bytes"]


def test_a_seed_for_the_parent_holds_only_what_the_branch_changed(trunk):
    trunk.add("inherited")
    branch, sibling = trunk.fork(), trunk.fork()
    branch.add("added")
    assert b"added" in branch.seed_for(trunk)
    assert b"inherited" not in branch.seed_for(trunk)
    assert b"inherited" in branch.seed_for(sibling)
