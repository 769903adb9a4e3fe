"""`client.memory`, blocking and async. Its requests are watched, and can be spoiled, on their way out."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import uuid4

import httpx
import pytest

import cellq
from cellq import AsyncClient, Client
from cellq.memory import agent_id
from tests.integration.gateway.helpers import http


@pytest.fixture
def wire(monkeypatch):
    """`sent` lists the requests. `spoil(request)` may change one, or return a response in its place."""
    seen = SimpleNamespace(sent=[], spoil=lambda request: None)
    seen.count = lambda method, path: sum((r.method, r.url.path) == (method, path) for r in seen.sent)
    send = httpx.AsyncHTTPTransport.handle_async_request

    async def watched(transport, request):
        seen.sent.append(request)
        return seen.spoil(request) or await send(transport, request)

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", watched)
    return seen


@pytest.fixture
def memory(stack, agent, wire):
    with Client(stack.url) as client:
        yield client.memory("my-agent").on(agent.branch)


def test_agent_names_give_the_ids_that_axonios_clients_make():
    assert agent_id("default-agent") == Client().memory().agent_id == "d6655ec8-2748-5e44-af9b-0a58d87726b3"
    assert agent_id("my-agent") == "178890c4-e2da-5e09-bf88-145042177f7f"
    version_4, version_7 = str(uuid4()), "01890a5d-ac96-774b-bcce-b302099a8057"
    assert (agent_id(version_4) == version_4, agent_id(version_7) == version_7) == (True, False)


def test_one_session_serves_many_calls_from_many_threads(memory, wire):
    assert wire.sent == []
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: memory.on("trunk").branches(), range(16)))
    assert (wire.count("POST", "/v1/sessions"), len(wire.sent)) == (1, 17)
    assert wire.sent[-1].headers["x-agent-id"] == agent_id("my-agent")


def test_a_rejected_token_is_replaced_once_and_then_raises(memory, wire):
    memory.branches()
    first = wire.sent[-1].headers["x-claw-session"]

    def spoil_tokens(request, every=False):
        if every or request.headers.get("x-claw-session") == first:
            request.headers["x-claw-session"] = "spoiled"

    wire.spoil = spoil_tokens
    memory.remember("once")
    assert [each.content for each in memory.memories()] == ["once"]
    assert wire.count("POST", "/v1/sessions") == 2
    wire.spoil = lambda request: spoil_tokens(request, every=True)
    with pytest.raises(cellq.Unauthorized):
        memory.remember("never")
    assert (wire.count("POST", "/v1/sessions"), wire.count("POST", "/v1/memories")) == (3, 4)


def test_bad_arguments_fail_before_any_request(memory, wire):
    for call, cause in (
        (lambda: memory.remember(" \n"), "blank"),
        (lambda: memory.remember(None), "type"),
        (lambda: memory.remember("x", tags="one"), "tags"),
        (lambda: memory.remember("x", metadata=float("nan")), "JSON"),
        (lambda: memory.update(str(uuid4()), ""), "blank"),
        (lambda: memory.search("x", top_k=101), "top_k"),
        (lambda: memory.recall("../sessions/me"), "UUID"),
        (lambda: memory.forget("nonsense"), "UUID"),
        (lambda: memory.create_branch(""), "empty"),
        (lambda: memory.merge("x", "mine"), "strategy"),
        (lambda: memory.transaction().remember("x"), "not begun"),
    ):
        with pytest.raises(cellq.InvalidRequest, match=cause):
            call()
    assert wire.sent == []


def test_a_503_is_retried_with_the_same_key_and_a_500_gives_that_key(memory, wire):
    memory.branches()
    answers = [
        httpx.Response(503, json={"error": "unavailable", "detail": "Not now.", "code": "unavailable"})
    ] * 2
    wire.spoil = lambda request: answers.pop() if answers else None
    assert memory.recall(memory.remember("once")).content == "once"
    keys = [request.headers["idempotency-key"] for request in wire.sent if request.url.path == "/v1/memories"]
    assert keys == keys[:1] * 3
    answers.append(httpx.Response(500, json={"error": "x", "detail": "Lost.", "code": "outcome_unknown"}))
    with pytest.raises(cellq.OutcomeUnknown) as raised:
        memory.remember("perhaps")
    assert raised.value.idempotency_key == wire.sent[-1].headers["idempotency-key"]


@pytest.mark.parametrize("closed", ["memory", "client"])
def test_closing_revokes_the_session(stack, wire, closed):
    with Client(stack.url) as client, http(stack.url) as plain:
        memory = client.memory("my-agent")
        memory.branches()
        token = {"x-claw-session": wire.sent[-1].headers["x-claw-session"]}
        assert plain.get("/v1/sessions/me", headers=token).status_code == 200
        (memory if closed == "memory" else client).close()
        assert plain.get("/v1/sessions/me", headers=token).status_code == 401
        with pytest.raises(cellq.Unavailable, match="closed"):
            memory.branches()
    assert sum(request.method == "DELETE" for request in wire.sent) == 1


def test_a_with_block_commits_or_on_an_error_rolls_back(memory):
    with memory.transaction() as kept:
        memory_id = kept.remember("kept", tags=["t"], metadata={"n": 2**70})
        assert memory.memories() == []
    with pytest.raises(ZeroDivisionError), memory.transaction() as dropped:
        dropped.remember("dropped") and 1 / 0
    [hit] = memory.search("kept dropped")
    assert (hit.id, hit.tags, hit.metadata) == (memory_id, ["t"], {"n": 2**70})
    with pytest.raises(cellq.TransactionNotFound):
        memory.transaction(dropped.id).commit()


@pytest.mark.anyio
async def test_the_async_client_does_the_same(stack, agent, wire):
    async with AsyncClient(stack.url) as client, client.memory("my-agent").on(agent.branch) as memory:
        first, second = await asyncio.gather(memory.remember("first"), memory.remember("second"))
        branch = await memory.create_branch(f"../{uuid4().hex}")
        assert await memory.get_branch(branch.name) == branch
        async with memory.on(branch).transaction() as transaction:
            await transaction.remember("third")
        await memory.on(branch).update(first, "edited")
        await memory.on(branch.name).forget(second)
        assert (await memory.diff(branch)).divergence_score == 1
        assert (await memory.merge(branch.name)).applied == 3
        assert [each.content for each in await memory.memories()] == ["third", "edited"]
        await memory.delete_branch(branch)
        with pytest.raises(cellq.MemoryNotFound):
            await memory.recall(second)
        with pytest.raises(cellq.BranchNotFound):
            await memory.on(branch).memories()
    assert wire.count("POST", "/v1/sessions") == 1
