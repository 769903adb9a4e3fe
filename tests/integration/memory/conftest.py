from uuid import uuid4

import pytest

from tests.integration.gateway.helpers import ok
from tests.integration.memory.helpers import Agent


@pytest.fixture
def agent(stack):
    """A session on the shared stack, whose calls go to an empty branch of its own."""
    with Agent(stack.url) as opened:
        opened.branch = ok(opened.post("/branches", name=f"test {uuid4().hex}"))["id"]
        for memory in ok(opened.get("/memories", caller_id="*")):
            ok(opened.call("DELETE", f"/memories/{memory['id']}"), 204)
        yield opened
