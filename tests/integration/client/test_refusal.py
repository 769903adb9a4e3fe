"""A cluster that names a refusal takes no writes, and says why."""

import pytest
import redis

from cellq import Client, Unavailable
from cellq_core import names
from tests.support.stack import Stack

SENTENCE = "Redis no longer fsyncs every write: set `appendonly yes`, and «writes» go on."


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("refusal") / "data") as running:
        yield running


def test_a_write_fails_at_once_with_the_clusters_sentence_and_reads_go_on(stack, url, name):
    # A client that tried again until this deadline would outlast the test's own.
    with Client(url, timeout_seconds=3600) as client, redis.Redis.from_url(stack.redis_url) as server:
        cell = client.cell(name)
        cell.append("note", "before")
        server.hset(names.CLUSTER, "refusal", SENTENCE)
        try:
            with pytest.raises(Unavailable) as refused:
                cell.append("note", "refused")
            assert str(refused.value) == SENTENCE
            assert [event.payload for event in cell.events()] == ["before"]
        finally:
            server.hdel(names.CLUSTER, "refusal")
        cell.append("note", "after")
        assert [event.payload for event in cell.events()] == ["before", "after"]
