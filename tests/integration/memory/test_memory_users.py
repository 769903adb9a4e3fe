"""Memories of end users, through the client over both transports, plain HTTP and the command line."""

import json
from datetime import UTC, datetime, timedelta, timezone
from uuid import uuid4

import pytest

from cellq import Client, InvalidRequest, MemoryNotFound
from tests.integration.gateway.helpers import ok
from tests.integration.memory.helpers import failed
from tests.support.programs import wait_until

MAY = datetime(2023, 5, 8, 14, tzinfo=timezone(timedelta(hours=2)))


@pytest.fixture(params=["http", "redis"])
def client(request, stack):
    with Client(stack.url if request.param == "http" else stack.redis_url) as client:
        yield client


@pytest.fixture
def user():
    return f"user/{uuid4().hex}"


def contents(found):
    return [memory.content for memory in found]


def test_a_user_has_their_own_memories_and_the_shared_ones(client, agent, user):
    shared, ada, bob = (client.memory("a", caller_id=c).on(agent.branch) for c in (None, user, "bob"))
    shared.remember("the office is closed on Sundays")
    theme = ada.remember("prefers dark mode", metadata={"n": 1, "on": True}, occurred_at=MAY, ttl_seconds=600)
    ada.remember("likes aisle seats")
    bob.remember("prefers a light theme")
    question = "what theme does the user like"
    assert contents(ada.search(question))[0] == "prefers dark mode"
    assert [len(each.search(question)) for each in (shared, ada, bob)] == [1, 3, 2]
    assert len(shared.memories(caller_id="*")) == 4
    found = ada.recall(theme)
    assert (found.caller_id, found.occurred_at, found.index_state) == (user, MAY, "indexed")
    assert found.expires_at - found.created_at == timedelta(seconds=600)
    for wanted in {"metadata": {"n": 1, "on": True}}, {"until": MAY, "agent_id": "a"}:
        assert (
            contents(ada.memories(**wanted))
            == contents(ada.search("mode", **wanted))
            == ["prefers dark mode"]
        )
    for call in bob.recall, bob.forget, lambda key: bob.update(key, "x"):
        with pytest.raises(MemoryNotFound):
            call(theme)
    with pytest.raises(InvalidRequest, match="needs a filter"):
        shared.forget_all()
    assert (ada.forget_all(since=datetime.now(UTC) - timedelta(hours=1)), ada.forget_all()) == (1, 1)
    assert len(shared.memories(caller_id="*")) == 2


def test_a_comparison_says_what_the_merge_then_does(client, agent, user):
    memory = client.memory(caller_id=user).on(agent.branch)
    keys = {fate: memory.remember(fate) for fate in ("update", "delete", "keep", "conflict")}
    trial = memory.on(memory.create_branch(user))
    with trial.transaction() as transaction:
        keys["add"] = transaction.remember("add")
    trial.remember("another's", caller_id="bob")
    trial.forget(keys["delete"])
    for side, fate in (trial, "update"), (memory, "keep"), (trial, "conflict"), (memory, "conflict"):
        side.update(keys[fate], f"changed on {side.branch}")
    assert {each.merge: each.id for each in memory.diff(user).entity_diffs} == keys
    assert memory.diff(user, caller_id="*").stats.added == 2
    merged = memory.merge(memory.get_branch(user))
    assert (merged.applied, [conflict.id for conflict in merged.conflicts]) == (4, [keys["conflict"]])
    memory.delete_branch(user)
    assert user not in [branch.name for branch in memory.branches()]


def test_a_summary_is_its_cells_callers_and_a_memory_expires_by_itself(stack, user):
    with Client(stack.url) as client:
        memory, cell = client.memory(), client.create(caller_id=user)
        cell.close("success", f"a summary for {user}")
        wait_until(lambda: memory.memories(caller_id=user, session_id=cell.id), "the summary's memory")
        for other in None, "bob":
            assert memory.search("a summary", caller_id=other, session_id=cell.id) == []
        cell.update(caller_id=f"{user}2")
        wait_until(lambda: not memory.memories(caller_id=user, session_id=cell.id), "the memory to follow")
        cell.delete()
        wait_until(lambda: not memory.memories(caller_id="*", session_id=cell.id), "the memory to go")
        cell.undelete()
        wait_until(
            lambda: memory.memories(caller_id=f"{user}2", session_id=cell.id), "the memory to come back"
        )
        client.delete_caller(f"{user}2")


def test_what_would_match_more_than_was_meant_is_refused(agent):
    for query in (
        "metadata=x",
        "metadata.=x",
        "metadata.k=",
        "metadata.k=1&metadata.k=2",
        "since=May",
        "caller_id=",
    ):
        for method in "GET", "DELETE":
            assert query[:5] in failed(
                agent.http.request(method, f"/v1/memories?{query}"), 400, "invalid_request"
            )
    for field in {"caller_id": "*"}, {"caller_id": ""}, {"occurred_at": "0001-01-01"}, {"ttl_seconds": 0}:
        assert next(iter(field)) in failed(
            agent.post("/memories", content="x", **field), 400, "invalid_request"
        )
    assert ok(agent.get("/memories", caller_id="*")) == []


def test_the_command_line_lists_pages_edits_and_deletes(stack, agent, user):
    def cellq(*args, status=0):
        done = stack.cli("memory", *args, "--url", stack.redis_url)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    on = "--branch", agent.branch
    keys = [agent.remember(f"number {n}", caller_id=user, metadata={"n": n}) for n in range(3)]
    cellq("add", "old", "--caller-id", user, "--occurred-at", "2020-01-01", *on)
    page = cellq("ls", "--caller-id", "*", "--limit", "2", "--offset", "1", *on)
    assert (page.count(user), "number 2" in page, "--offset 3" in page) == (2, True, True)
    cellq("edit", keys[0], "corrected", *on)
    [found] = json.loads(cellq("ls", "--caller-id", user, "--metadata", "n=0", "--json", *on))
    assert (found["id"], found["content"]) == (keys[0], "corrected")
    assert cellq("diff", agent.branch, "--caller-id", user).count(" add ") == 4
    assert "either ids or a filter" in cellq("rm", *on, status=1)
    assert cellq("rm", "--caller-id", user, "--until", "2021-01-01", *on) == "Deleted 1 memory.\n"
    cellq("rm", *keys[1:], *on)
    assert agent.contents(caller_id=user) == ["corrected"]
