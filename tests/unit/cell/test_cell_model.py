"""Cells against a plain model, in which every place in the history carries a full copy of its state."""

import random
import shutil
import tempfile
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cellq_core.api.branches import MakeCheckpoint, Point, ReadBranches, ReadCheckpoints, Restore
from cellq_core.api.cells import Create
from cellq_core.api.kv import DeleteKv, GetKv
from cellq_core.api.transfer import Export
from cellq_worker.cell import tree
from tests.unit.cell.harness import World, anonymous, event


@dataclass(frozen=True)
class State:
    # Every entry on the way here, as ("event", sequence) or ("kv", version).
    trail: tuple = ()
    kv: dict = field(default_factory=dict)

    @property
    def sequences(self):
        return [number for kind, number in self.trail if kind == "event"]

    def leads_to(self, other):
        return other.trail[: len(self.trail)] == self.trail


@dataclass
class Model:
    head: State = field(default_factory=State)
    after: dict = field(default_factory=lambda: {0: State()})
    events: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)
    checkpoints: dict = field(default_factory=dict)
    versions: set = field(default_factory=set)
    # By sequence, the state when the next event came; and by undo id, the state that a restore left.
    before_next: dict = field(default_factory=dict)
    left: dict = field(default_factory=dict)

    def ends(self):
        return self.before_next | {max(self.after): self.head}

    def add(self, event_type, payload, start):
        self.before_next = self.ends()
        sequence = max(self.after) + 1
        parent = start.sequences[-1] if start.sequences else None
        self.events[sequence] = (sequence, parent, event_type, payload)
        self.head = self.after[sequence] = replace(start, trail=(*start.trail, ("event", sequence)))
        return sequence

    def fork(self, at):
        return Model(
            at,
            {n: state for n, state in self.after.items() if state.leads_to(at)},
            {n: self.events[n] for n in at.sequences},
            {key: n for key, n in self.keys.items() if n in at.sequences},
            {id: state for id, state in self.checkpoints.items() if state.leads_to(at)},
            {number for kind, number in at.trail if kind == "kv"},
        )

    def boundary(self):
        return max((n for n in self.head.sequences if self.events[n][2] == "compaction"), default=None)

    def context(self):
        cut, messages = self.boundary() or 0, []
        for sequence, _, event_type, payload in (self.events[n] for n in self.head.sequences):
            if event_type == "system_message" or sequence == cut:
                messages.append({"role": "system", "content": payload["content"]})
            elif event_type == "user_message" and sequence > cut:
                messages.append({"role": "user", "content": payload["content"]})
        return messages


def brief(events):
    return [(e["sequence"], e["parent_sequence"], e["event_type"], e["payload"]) for e in events]


def pick(choices, number):
    return list(choices)[number % len(choices)]


numbers = st.integers(0, 1000)
kv_keys = st.sampled_from("xyz")
new_events = st.lists(
    st.tuples(
        st.sampled_from(["user_message", "user_message", "system_message", "compaction", "note"]),
        st.sampled_from([None, None, None, "k1", "k2"]),
    ),
    max_size=3,
)


class Cells(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(Path(tempfile.mkdtemp()))
        self.cell, self.model = self.world.cell(), Model()
        self.left_behind = []

    def teardown(self):
        try:
            for self.cell, self.model in self.left_behind:  # noqa: B020
                self.agrees()
        finally:
            self.world.close()
            shutil.rmtree(self.world.directory)

    def point(self, kind, number):
        if kind == "checkpoint_id" and self.model.checkpoints:
            id = pick(self.model.checkpoints, number)
            return {kind: id}, self.model.checkpoints[id]
        if kind == "undo" and self.model.left:
            id = pick(self.model.left, number)
            return {"checkpoint_id": id}, self.model.left[id]
        if kind == "branch_id":
            branch = pick(self.cell.read(ReadBranches())["branches"], number)
            return {kind: branch["id"]}, self.model.ends()[branch["head_sequence"]]
        sequence = pick(self.model.after, number)
        if kind == "event_id" and sequence:
            (found,) = self.cell.events(since=sequence - 1, limit=1, all_branches=True)
            return {kind: found["id"]}, self.model.after[sequence]
        return {"sequence": sequence}, self.model.after[sequence]

    @initialize()
    def create(self):
        self.cell.write(Create())

    @rule(kinds=new_events)
    def append(self, kinds):
        self.add(kinds, None)

    @rule(kinds=new_events, number=numbers)
    def append_sibling(self, kinds, number):
        self.add(kinds, pick(self.model.after, number))

    def add(self, kinds, parent):
        model, text = self.model, str(self.world.position)
        payload = {"content": text, "summary": text}
        events = [event(kind, payload, key=key) for kind, key in kinds]
        found = self.cell.batch(events, parent_sequence=parent, expected_sequence=max(model.after))
        start = model.head if parent is None else model.after[parent]
        for (kind, key), answer in zip(kinds, brief(found), strict=True):
            if not (sequence := model.keys.get(key)):
                sequence, start = model.add(kind, payload, start), model.head
            if key:
                model.keys[key] = sequence
            assert answer == model.events[sequence]

    @rule(key=kv_keys, value=numbers)
    def set_kv(self, key, value):
        head = self.model.head
        version = self.cell.set(key, value, expected_version=head.kv.get(key, (0, 0))[1])
        assert version not in self.model.versions
        self.model.versions.add(version)
        self.model.head = State((*head.trail, ("kv", version)), head.kv | {key: (value, version)})

    @precondition(lambda self: self.model.head.kv)
    @rule(number=numbers)
    def delete_kv(self, number):
        head = self.model.head
        key = pick(head.kv, number)
        self.cell.write(DeleteKv(key))
        rest = {name: entry for name, entry in head.kv.items() if name != key}
        self.model.head = State((*head.trail, ("removal", self.world.position)), rest)

    @rule()
    def checkpoint(self):
        self.model.checkpoints[self.cell.write(MakeCheckpoint())["checkpoint"]["id"]] = self.model.head

    @rule(kind=st.sampled_from(["sequence", "checkpoint_id", "branch_id", "undo"]), number=numbers)
    def restore(self, kind, number):
        point, state = self.point(kind, number)
        self.model.left[self.cell.write(Restore(Point(**point)))["undo_checkpoint_id"]] = self.model.head
        target = max(state.sequences, default=0)
        self.model.add(
            "rewound", {"checkpoint_id": point.get("checkpoint_id"), "target_sequence": target}, state
        )

    @rule(
        kind=st.sampled_from(["sequence", "checkpoint_id"]),
        number=numbers,
        keys=st.lists(kv_keys, max_size=2),
    )
    def restore_and_undo(self, kind, number, keys):
        before = self.cell.kv(), self.cell.context()
        self.restore(kind, number)
        for key in keys:
            self.set_kv(key, number)
        self.restore("undo", -1)
        assert (self.cell.kv(), self.cell.context()) == before

    @precondition(lambda self: len(self.model.events) > 5)
    @rule(
        kind=st.sampled_from(["head", "sequence", "event_id", "checkpoint_id", "branch_id", "undo"]),
        number=numbers,
    )
    def fork(self, kind, number):
        point, state = ({}, self.model.head) if kind == "head" else self.point(kind, number)
        self.left_behind.append((self.cell, self.model))
        undo_ids = list(self.model.left)
        self.cell, self.model = self.cell.fork(**point), self.model.fork(state)
        for id in undo_ids:
            assert self.cell.apply(Restore(Point(checkpoint_id=id))).code == "checkpoint_not_found"

    @rule()
    def evict(self):
        before = self.cell.export()
        self.cell.reopen()
        assert self.cell.export() == before

    @rule()
    def export_and_import(self):
        copy = self.world.cell().load(self.cell.raw(Export()))
        assert anonymous(copy.export()) == anonymous(self.cell.export())
        self.cell, self.model = copy, deepcopy(self.model)

    @invariant()
    def agrees(self):
        cell, model = self.cell, self.model
        active = model.head.sequences
        assert brief(cell.events()) == [model.events[n] for n in active]
        assert brief(cell.events(all_branches=True)) == list(model.events.values())
        middle = max(model.after) // 2
        assert cell.sequences(since=middle, limit=3) == [n for n in active if n > middle][:3]
        assert cell.sequences(before=middle, descending=True) == [n for n in active if n < middle][::-1]
        assert cell.kv() == {key: value for key, (value, _) in model.head.kv.items()}
        for key, (value, version) in model.head.kv.items():
            assert cell.read(GetKv(key)) == {"key": key, "value": value, "version": version}
        assert cell.context() == model.context()
        meta = cell.meta()
        assert (meta["event_sequence"], meta["compaction_boundary"]) == (max(model.after), model.boundary())
        assert {c["id"]: c["sequence"] for c in cell.read(ReadCheckpoints())["checkpoints"]} == {
            id: max(state.sequences, default=0) for id, state in model.checkpoints.items()
        }
        leaves = set(model.after) - {parent or 0 for _, parent, _, _ in model.events.values()}
        branches = cell.read(ReadBranches())["branches"]
        assert [(b["head_sequence"], b["active"]) for b in branches] == [
            (n, n == max(leaves)) for n in sorted(leaves)
        ]
        assert len({branch["id"] for branch in branches}) == len(branches)


TestCellsAgreeWithAPlainModel = Cells.TestCase
TestCellsAgreeWithAPlainModel.settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, stateful_step_count=50
)


@pytest.mark.parametrize("seed", range(4))
def test_branches_that_are_written_in_turn_agree_with_the_model(seed, monkeypatch):
    monkeypatch.setattr(tree, "_LONG_ROUTE", 1 + seed % 2)
    chance, cells, on_tails = random.Random(seed), Cells(), 0
    cells.create()
    for _ in range(120):
        model, number = cells.model, chance.randrange(1000)
        kinds = [(chance.choice(["user_message", "system_message", "compaction"]), None)] * chance.randint(
            1, 2
        )
        leaves = set(model.after) - {parent or 0 for _, parent, _, _ in model.events.values()}
        steps = {
            partial(cells.add, kinds, pick(sorted(leaves), number)): 20,
            partial(cells.add, kinds, pick(sorted(model.after)[-6:], number)): 2,
            partial(cells.append_sibling, kinds, number): 1,
            partial(cells.set_kv, chance.choice("xyz"), number): 10,
            partial(cells.delete_kv, number): 2 * bool(model.head.kv),
            partial(cells.restore, "checkpoint_id", number): 2,
            partial(cells.restore, chance.choice(["undo", "branch_id"]), number): 2,
            cells.checkpoint: 3,
            cells.evict: 1,
            cells.export_and_import: 0.3,
            partial(cells.fork, "head", number): 0.2,
        }
        chance.choices(list(steps), steps.values())[0]()
        cells.agrees()
        on_tails += cells.cell.file._cell.header.tail is not None
    cells.export_and_import()
    cells.agrees()
    cells.teardown()
    assert on_tails > 10
