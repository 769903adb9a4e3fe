"""Who may correct a memory, and corrections that depend on what was read. On both transports."""

import json
from uuid import uuid4

import pytest

from cellq import Client, Forbidden, MemoryChanged
from tests.integration.gateway.helpers import ok
from tests.integration.memory.helpers import failed


@pytest.fixture(params=["http", "redis"])
def client(request, stack):
    with Client(stack.url if request.param == "http" else stack.redis_url) as client:
        yield client


def test_a_user_reads_a_shared_memory_and_cannot_change_it(client, agent):
    shared, bob, everybody = (client.memory(caller_id=c).on(agent.branch) for c in (None, "bob", "*"))
    key = shared.remember("the office is closed on Sundays", tags=["t"])
    trial = bob.on(bob.create_branch(uuid4().hex))
    for handle in bob, trial:
        with pytest.raises(Forbidden, match="shared"):
            handle.update(key, "bob's card is 4242")
        with pytest.raises(Forbidden, match="shared"):
            handle.forget(key)
        assert handle.forget_all(tag="t") == 0
    with trial.transaction() as transaction:
        own = transaction.remember("bob's card is 4242")
    assert bob.merge(trial.branch).applied == 1
    bob.delete_branch(trial.branch)
    assert [memory.content for memory in shared.memories()] == [bob.recall(key).content]
    bob.update(own, "bob has no card")
    everybody.update(key, "the office is open on Sundays")
    shared.forget(key)
    assert [memory.content for memory in bob.memories()] == ["bob has no card"]


def test_a_caller_in_the_query_does_not_store_a_shared_memory(agent):
    transaction = ok(agent.post("/tx"))["tx_id"]
    for path in "/memories", f"/tx/{transaction}/memories":
        refused = agent.call("POST", path, {"content": "bob's card is 4242"}, caller_id="bob")
        assert "caller_id" in failed(refused, 400, "invalid_request")


def test_a_correction_with_a_version_is_refused_once_the_memory_has_changed(client, agent):
    memory = client.memory().on(agent.branch)
    key = memory.remember("likes tea")
    [listed], [hit] = memory.memories(), memory.search("tea", semantic=False)
    assert listed.version == hit.version
    for _ in range(2):
        memory.update(key, "likes coffee", expected_version=listed.version, idempotency_key=key)
    with pytest.raises(MemoryChanged):
        memory.update(key, "likes green tea", expected_version=listed.version)
    with pytest.raises(MemoryChanged):
        memory.forget(key, expected_version=listed.version)
    now = memory.recall(key)
    assert now.content == "likes coffee"
    memory.forget(key, expected_version=now.version)
    assert memory.memories() == []


def test_a_version_over_http_and_on_the_command_line(stack, agent):
    key = agent.remember("likes tea")
    old = ok(agent.get(f"/memories/{key}"))["version"]
    on = "--branch", agent.branch, "--url", stack.url
    done = stack.cli("memory", "edit", key, "likes coffee", "--expected-version", old, "--json", *on)
    assert json.loads(done.stdout)["updated"]
    failed(agent.call("DELETE", f"/memories/{key}", expected_version=old), 409, "memory_changed")
    failed(agent.call("DELETE", f"/memories/{key}", expected_version=""), 400, "invalid_request")
    assert "has changed" in stack.cli("memory", "rm", key, "--expected-version", old, *on).stderr
    assert agent.contents() == ["likes coffee"]
