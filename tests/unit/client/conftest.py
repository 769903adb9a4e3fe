from contextlib import closing
from functools import partial

import pytest

from tests.support.imported import into_a_cell
from tests.unit.cell.harness import World


@pytest.fixture
def load(tmp_path):
    """Reads a file of one conversation, and gives that with a cell that holds it."""
    with closing(World(tmp_path)) as world:
        yield partial(into_a_cell, world)
