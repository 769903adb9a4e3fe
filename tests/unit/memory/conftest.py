from contextlib import closing

import pytest

from cellq_core.api.memory.names import TRUNK
from tests.unit.cell.harness import World
from tests.unit.memory.branch import Branch


@pytest.fixture
def world(tmp_path):
    with closing(World(tmp_path)) as opened:
        yield opened


@pytest.fixture
def trunk(world):
    return Branch(world, TRUNK)
