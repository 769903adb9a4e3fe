import os
from uuid import uuid4

import pytest

from cellq import Client
from tests.support.stack import Stack

# Set before any framework is imported, and inherited by the processes that tests start.
os.environ |= {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(params=["http", "redis"])
def url(request, stack):
    return stack.url if request.param == "http" else stack.redis_url


@pytest.fixture(scope="session")
def own_stack(tmp_path_factory):
    """A stack that these tests may kill, and that erases quickly."""
    data = tmp_path_factory.mktemp("adapters") / "data"
    with Stack(data, CELLQ_SHARDS="1", CELLQ_ERASE_SECONDS="10") as running:
        yield running


@pytest.fixture
def client(url):
    with Client(url) as opened:
        yield opened


@pytest.fixture
def name():
    """Keeps a test's cells apart from all others on the shared stack."""
    return uuid4().hex
