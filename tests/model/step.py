"""How a step is declared, and what it has to work with."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from tests.model.cluster import TRANSPORTS
from tests.model.values import CALLERS

STEPS = []
HTTP = ("http",)
# One transport, drawn each time.
EITHER = (None,)


class Declared(NamedTuple):
    take: Callable
    weight: int
    transports: tuple
    slow: bool


def step(weight, transports=TRANSPORTS, slow=False):
    """Each round takes the step `weight` times on each transport. `slow` ones have rounds of their own."""

    def declare(take):
        STEPS.append(Declared(take, weight, transports, slow))
        return take

    return declare


class NothingToDo(Exception):
    """The workspace has nothing for this step to work on. It does not count."""


class WasRefused(Exception):
    """The step has got the refusal that the model foresaw, and is over."""


@contextmanager
def refused_if(causes):
    """`causes` says of each error whether it is due. If any is, the block must raise one of those."""
    due = tuple(error for error, holds in causes.items() if holds)
    try:
        yield
    except due:
        raise WasRefused from None
    assert not due, f"It was not refused with {' or '.join(error.__name__ for error in due)}."


class Step:
    """One step in one workspace: `space` is its model, and `client` reaches it on this step's transport."""

    def __init__(self, run, workspace, transport):
        self.run, self.cluster, self.random, self.values = run, run.cluster, run.random, run.values
        self.space, self.kept = run.spaces[workspace], run.kept[workspace]
        self.access = run.cluster.accesses[workspace, transport]
        self.client = self.access.client

    def chance(self, share):
        return self.random.random() < share

    def pick(self, choices):
        if not (choices := list(choices)):
            raise NothingToDo
        return self.random.choice(choices)

    def maybe(self, choices, share=0.5):
        return self.pick(choices) if choices and self.chance(share) else None

    def caller(self):
        return self.maybe(CALLERS, 0.7)

    def _pick_id(self, ids, evenly):
        """Most steps go to the few cells that are busy, so that histories grow deep before they end."""
        return self.maybe([id for id in ids if id in self.run.busy and not evenly], 0.6) or self.pick(ids)

    def live(self, *contents, fits=lambda cell: True, evenly=False):
        """A cell that exists, with one of these kinds of content, and its handle."""
        cells = [cell for cell in self.space.cells.values() if isinstance(cell.content, contents or object)]
        return self.any_of([cell.id for cell in cells if fits(cell)], evenly)

    def any_of(self, ids, evenly=False):
        """The cell with one of these ids, or None if it is missing, and its handle."""
        cell_id = self._pick_id(ids, evenly)
        return self.space.cells.get(cell_id), self.client.cell(cell_id)

    def wait_for(self, condition, what):
        """For a slow step: let about a second pass, in steps of the other workspace, and then wait."""
        self.run.take_steps_beside(self.space.name)
        return self.cluster.fleet.wait_for(condition, what)
