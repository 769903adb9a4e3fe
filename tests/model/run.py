"""A run: seeded steps against the cluster and the model, in shuffled rounds that each have every step.

A step's choices depend on the seed and the model, and never on the time that anything took.
"""

import pkgutil
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from random import Random

from tests.model import checks, steps
from tests.model.cluster import TRANSPORTS, WORKSPACES
from tests.model.model import THREAD_IDS, Workspace
from tests.model.step import STEPS, NothingToDo, Step, WasRefused
from tests.model.values import SESSION_IDS, Values

_STEPS_A_SECOND = 80

for module in pkgutil.iter_modules(steps.__path__):
    import_module(f"{steps.__name__}.{module.name}")


@dataclass
class Kept:
    """What a workspace's programs hold on to. None of it outlives the cluster."""

    # By token, the open blocks of locks.
    locks: dict = field(default_factory=dict)
    # A feed's cursor, and the cells as that feed has told them.
    cursor: str | None = None
    mirror: dict = field(default_factory=dict)
    # The words that the workspace had at the last search for erased ones.
    words: set = field(default_factory=set)
    # Writes that can be sent again, and cell tokens.
    repeats: deque = field(default_factory=lambda: deque(maxlen=20))
    tokens: deque = field(default_factory=lambda: deque(maxlen=5))


class Run:
    def __init__(self, cluster, traffic, seed):
        self.cluster, self.traffic, self.seed = cluster, traffic, seed
        self.random = Random(seed)
        self.values = Values(self.random)
        self.spaces = {name: Workspace(name) for name in WORKSPACES}
        self.kept = {name: Kept() for name in WORKSPACES}
        self.taken, self.busy = Counter(), ()
        self._quick, self._slow = self._rounds(slow=False), self._rounds(slow=True)

    @property
    def count(self):
        return self.taken.total()

    def _rounds(self, slow):
        declared = [each for each in STEPS if each.slow == slow]
        moves = [(each.take, on) for each in declared for on in each.transports for _ in range(each.weight)]
        while True:
            if not slow:
                self.busy = self.random.choice(SESSION_IDS), self.random.choice(THREAD_IDS)
            yield from self.random.sample(moves, len(moves))

    def take(self, take, transport, workspace=None):
        workspace = workspace or self.random.choice(WORKSPACES)
        transport = transport or self.random.choice(TRANSPORTS)
        self.traffic.recent.append(f"{self.count + 1}. {take.__name__} in {workspace}, {transport}")
        with suppress(NothingToDo):
            with suppress(WasRefused):
                take(Step(self, workspace, transport))
            self.taken[take.__name__] += 1

    def take_steps(self, quick):
        """So many quick steps, and a slow one."""
        for _ in range(quick):
            self.take(*next(self._quick))
        self.take(*next(self._slow))
        self.cluster.forget_model_requests()

    def untaken(self):
        return [each.take.__name__ for each in STEPS if not self.taken[each.take.__name__]]

    def take_steps_beside(self, workspace):
        (other,) = set(WORKSPACES) - {workspace}
        for _ in range(_STEPS_A_SECOND):
            self.take(*next(self._quick), other)
        self.traffic.recent.append(f"Back in {workspace}")

    def check_everything(self):
        for workspace, transport in zip(WORKSPACES, self.random.sample(TRANSPORTS, 2), strict=True):
            self.take(checks.check_workspace, transport, workspace)
        self.take(checks.check_shards, "http")

    def describe(self):
        return f"Seed {self.seed}, after {self.count} steps. The last were:\n{self.traffic.describe()}"
