"""A memory branch, driven through its cell's commands."""

import msgspec
import numpy as np

from cellq_core.api.memory import commands
from cellq_core.api.memory.commands import Filter, NewMemory
from cellq_core.api.memory.names import branch_cell, derived_id
from cellq_core.api.summaries import FollowSummary, ReadSummaryChange, SummaryState
from cellq_core.embedding import vectors
from tests.unit.cell.harness import FOREVER

TRASH_MS = 1_800_000


def pointing(*rows, model="toy"):
    """An embedding with one passage for each row."""
    return vectors.pack(model, np.array(rows, np.float32))


def filing(cell):
    """What a job would send to a branch, having read the cell now."""
    return FollowSummary(cell.id, msgspec.convert(cell.read(ReadSummaryChange()), SummaryState), TRASH_MS)


class Branch:
    def __init__(self, world, cell_id):
        self.world, self.cell = world, world.cell(cell_id)

    def new_id(self):
        return derived_id(str(self.world.position))

    def add(self, content, embedding=None, **about):
        memory = NewMemory(self.new_id(), content, embedding=embedding, **about)
        return self.cell.write(commands.Remember(memory))["memory_id"]

    def edit(self, memory_id, content, embedding=None):
        self.cell.write(commands.EditMemory(memory_id, content, embedding))

    def delete(self, memory_id):
        self.cell.write(commands.DeleteMemory(memory_id))

    def all(self, **wanted):
        return self.cell.read(commands.ListMemories(Filter(**wanted)))

    def contents(self):
        return {memory["id"]: memory["content"] for memory in self.all()}

    def hits(self, text="", embedding=None, top_k=10, **wanted):
        return self.cell.read(commands.SearchMemories(text, top_k, Filter(**wanted), embedding))

    def search(self, *query, **options):
        return [hit["content"] for hit in self.hits(*query, **options)]

    def seed_for(self, target, for_fork=False):
        self.cell.write(commands.PlantTrunk())
        return self.cell.raw(commands.ReadBranchSeed(target=target.cell.id, for_fork=for_fork))

    def fork(self):
        child = Branch(self.world, branch_cell(self.new_id()))
        child.cell.write(
            commands.ForkBranch(self.cell.id, seed=FOREVER), seed=self.seed_for(child, for_fork=True)
        )
        return child

    def merge(self, source, strategy=None):
        merge = commands.MergeBranch(source.cell.id, strategy, seed=FOREVER)
        return self.cell.write(merge, seed=source.seed_for(self))

    def chores(self):
        return self.cell.file.outline().chores

    def begin(self, idle_ms=1000, agent_id="a"):
        begin = commands.Begin(idle_ms, transaction=self.new_id(), agent_id=agent_id)
        return self.cell.write(begin)["tx_id"]

    def stage(self, transaction, content, embedding=None, agent_id="a", **about):
        memory = NewMemory(self.new_id(), content, embedding=embedding, **about)
        return self.cell.write(commands.Stage(memory, transaction=transaction, agent_id=agent_id))[
            "memory_id"
        ]

    def commit(self, transaction, agent_id="a"):
        return self.cell.write(commands.CommitStaged.of(transaction, agent_id), seed=b"")
