from uuid import uuid4

import pytest

from tests.integration.gateway.helpers import Cell, http


@pytest.fixture(scope="module")
def client(stack):
    with http(stack.url) as connected:
        yield connected


@pytest.fixture
def cell(client):
    """A cell that does not exist yet, with an id that needs encoding."""
    return Cell(client, f"http/{uuid4()} é")
