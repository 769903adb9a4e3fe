from contextlib import closing

import pytest

from tests.unit.cell.harness import World


@pytest.fixture
def world(tmp_path):
    with closing(World(tmp_path)) as opened:
        yield opened


@pytest.fixture
def cell(world):
    return world.cell("agent")
