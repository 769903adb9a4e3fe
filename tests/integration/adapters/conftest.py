import os
import tempfile
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest
from psycopg.rows import dict_row

from cellq import Client, background
from cellq.cell.records import Records
from cellq_ops.bench.postgres import postgres_server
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


@pytest.fixture
def saver(client, name):
    # Not at the top, since LangGraph must find the environment set.
    from cellq.adapters.langgraph import CellqSaver

    return CellqSaver(client, prefix=name)


@pytest.fixture
def cell(client, saver):
    return client.cell(saver.cell_id("t"))


@pytest.fixture
def unadopted(monkeypatch):
    """Commits as a saver of 0.1.0 sends them."""
    commit = Records.commit
    monkeypatch.setattr(Records, "commit", lambda *args, thread=False, **options: commit(*args, **options))


@pytest.fixture(scope="session")
def postgres():
    """A server's address. As root it runs as `nobody`, who cannot reach pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        server = postgres_server(Path(folder))
        address, _ = background.run(server.__aenter__())
        yield address
        background.run(server.__aexit__(None, None, None))


@pytest.fixture
def database(postgres):
    """A connection to an empty schema."""
    with psycopg.connect(
        postgres, autocommit=True, prepare_threshold=None, row_factory=dict_row
    ) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        yield connection
