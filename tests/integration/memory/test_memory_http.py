"""The /v1 routes as Axonio's clients use them, with the real model."""

import asyncio
import json
from itertools import chain, product
from random import Random
from uuid import UUID, uuid4

import pytest

from cellq import AsyncClient
from cellq_core.api.memory.names import TRUNK_ID
from cellq_gateway.routing import route_table
from cellq_worker.cell.handlers.memory import words
from tests.integration.gateway.helpers import GatewayProcess, http, ok
from tests.integration.memory.helpers import Agent, failed
from tests.support.programs import wait_until

PARAPHRASES = {
    "what theme does the user like": "the user prefers dark mode",
    "what food must be avoided": "She is severely allergic to peanuts",
    "kind of pet owned": "They have a golden retriever named Biscuit",
    "when is our flight": "The plane departs Tuesday at noon",
    "how much does he earn": "His salary is 90,000 dollars a year",
    "vehicle trouble": "My car broke down on the motorway",
}

# Each has a word of one of those queries, and is about something else.
DECOYS = (
    "The user would like a refund",
    "The user likes aisle seats",
    "The conference theme is open data",
    "Merge commits must be avoided",
    "That was a kind letter",
    "The log shows trouble with the firewall",
    "Badges are a way to earn points",
)


def other_memories():
    who = "The user", "A customer", "Our manager", "The intern", "An auditor"
    did = "archived", "renamed", "asked about", "updated", "reviewed", "printed", "shared", "ignored"
    what = """the quarterly report, a database backup, the meeting notes, an old invoice, the staging server,
        a support ticket, the release checklist, a cover letter, the access log, a spreadsheet, an API key,
        the slide deck, the office map, a legal contract, the test suite, a shipping label, the tax form,
        a training video, the wiki page, a firewall rule, the error budget, a chess puzzle, the piano score,
        a history essay, the garden plan"""
    return [" ".join(parts) for parts in product(who, did, map(str.strip, what.split(",")))]


def test_paraphrases_are_found_among_a_thousand_other_memories(stack, agent):
    texts = Random(0).sample([*other_memories(), *DECOYS, *PARAPHRASES.values()], 1013)

    async def store():
        async with AsyncClient(stack.url) as client:
            memory = client.memory("tester").on(agent.branch)
            await memory.search("so that the model is loaded")
            for at in range(0, len(texts), 8):
                await asyncio.gather(*map(memory.remember, texts[at : at + 8]))

    asyncio.run(store())
    for query, wanted in PARAPHRASES.items():
        assert words.of_query(query).keys() & words.of_query(wanted).keys() <= {"user"}
    ranks = {
        query: [*agent.search(query, top_k=100), wanted].index(wanted)
        for query, wanted in PARAPHRASES.items()
    }
    assert ranks["what theme does the user like"] == 0
    assert max(ranks.values()) < 10, ranks
    assert "My car broke down on the motorway" not in agent.search("vehicle trouble", False, top_k=100)


def test_an_exact_name_or_id_comes_before_what_only_sounds_like_it(agent):
    wanted = {
        "what happened to order 48213": ("48213 was refunded", "Something happened to order 48231"),
        "what is the phone number of Ann": ("Reach Ann on 555 0101", "The phone number of Anna has changed"),
        "status of ticket ENG-77": ("ENG-77 is closed", "The status of ticket ENG-78 is open"),
        "kettle": ("A kettle, a rug, two lamps and a desk came today", "Boils water for tea"),
    }
    for text in chain(*wanted.values()):
        agent.remember(text)
    assert [agent.search(query)[0] for query in wanted] == [right for right, _ in wanted.values()]


def test_a_long_memory_is_found_by_its_last_sentence(agent):
    filler = ". ".join(other_memories()[:400])
    long = agent.remember(f"{filler}.\nThe spare key is hidden under the blue flowerpot.")
    agent.remember(filler[:300])
    for query, semantic in ("how can I get into the locked house", True), ("flowerpot", False):
        assert ok(agent.get("/memories/search", q=query, semantic=semantic))[0]["id"] == long


def test_a_memory_from_writing_to_deletion(agent):
    metadata = b'{"b":18446744073709551616,"a":"\\udc88\\u0000"}'
    body = (
        b'{"content":"likes\\u0000 tea","type":"Fact","tags":["t"],"session_id":"s","metadata":%b}' % metadata
    )
    stored = ok(agent.http.post("/api/v1/gateway/v1/memories", content=body, params={"branch": agent.branch}))
    path, plain = (
        f"/memories/{stored['memory_id']}",
        agent.remember("plain", type=None, tags=None, metadata=None),
    )
    assert UUID(stored["memory_id"]).version == 4
    assert metadata in agent.get(path).content
    memory = ok(agent.get(path))
    assert [memory[name] for name in ("content", "memory_type", "tags")] == ["likes\0 tea", "Fact", ["t"]]
    newest, _ = ok(agent.get("/memories"))
    assert [newest[name] for name in ("id", "memory_type", "tags", "metadata")] == [plain, "context", [], {}]
    assert agent.contents(limit=1) == agent.contents(type="context") == ["plain"]
    assert agent.contents(session_id="s") == agent.contents(offset=1) == ["likes\0 tea"]
    [hit] = ok(agent.get("/memories/search", q="tea", agent_id="tester", tag="t"))
    described = {
        "memory_id": memory["id"],
        "memory_type": "Fact",
        "tags": ["t"],
        "metadata": memory["metadata"],
    }
    assert (hit["score"], hit["metadata"]) == (1, described)
    assert ok(agent.call("PATCH", path, {"content": "likes coffee"})) == {
        "updated": True,
        "memory_id": memory["id"],
    }
    assert (agent.search("tea", False), agent.search("espresso")[0]) == ([], "likes coffee")
    ok(agent.call("DELETE", path), 204)
    assert agent.search("coffee") == ["plain"]
    for method, target in product(("GET", "PATCH", "DELETE"), (path, "/memories/nonsense")):
        failed(
            agent.call(method, target, {"content": "x"} if method == "PATCH" else None),
            404,
            "memory not found",
        )


def test_bad_input_is_refused_by_name_and_stores_nothing(agent):
    for body, cause in (
        ({"content": " \n"}, "blank"),
        ({}, "content"),
        ({"content": "x", "tags": "a"}, "tags"),
        ({"content": "x", "type": "a\nb"}, "type"),
    ):
        assert cause in failed(agent.call("POST", "/memories", body), 400, "invalid_request")
    for text, cause in (b'{"content":"x","metadata":NaN}', "NaN"), (b'{"content":"\\udc88"}', "surrogate"):
        answer = agent.http.post("/v1/memories", content=text, params={"branch": agent.branch})
        assert cause in failed(answer, 400, "invalid_request")
    failed(agent.post("/memories", content="é" * 600_000), 413, "too_large")
    for top_k in (0, 101, "many"):
        assert "top_k" in failed(agent.get("/memories/search", q="x", top_k=top_k), 400, "invalid_request")
    for name in ("", " ", "a\0", str(uuid4())):
        failed(agent.post("/branches", name=name), 400, "invalid_request")
    failed(agent.post("/branches", name="trunk"), 409, "branch_exists")
    failed(agent.call("DELETE", "/branches/trunk"), 400, "invalid_request")
    failed(agent.post("/branches/trunk/merge", target="trunk"), 400, "invalid_request")
    assert "union" in failed(
        agent.post(f"/branches/{agent.branch}/merge", strategy="x"), 400, "invalid_request"
    )
    failed(agent.get("/memories", branch="no\0such"), 404, "branch not found")
    failed(agent.post("/tx/%00/commit"), 404, "transaction not found")
    assert agent.contents() == []
    for query, semantic in product(("dark-mode? & more", '"', "NEAR(", "*", ""), (True, False)):
        assert agent.search(query, semantic) == []


def test_a_write_with_a_key_applies_once(agent):
    def twice(path, body):
        key = {"Idempotency-Key": uuid4().hex}
        first, second = (ok(agent.call("POST", path, body, key)) | {"duration_ms": 0} for _ in range(2))
        assert first == second
        return first

    child = twice("/branches", {"name": uuid4().hex, "from": agent.branch})
    twice("/memories", {"content": "once"})
    transaction = twice("/tx", None)["tx_id"]
    twice(f"/tx/{transaction}/memories", {"content": "staged once"})
    twice(f"/tx/{transaction}/commit", None)
    assert twice(f"/branches/{agent.branch}/merge", {"target_id": child["id"]})["applied"] == 2
    assert agent.contents() == agent.contents(branch=child["name"]) == ["staged once", "once"]


def test_a_branch_is_written_compared_merged_and_deleted(agent):
    kept, edited, removed, disputed = map(agent.remember, ("kept", "edited", "removed", "disputed"))
    name = f"what/if {uuid4().hex}"
    branch = ok(agent.post("/branches", name=name, **{"from": agent.branch}))
    path, on = f"/branches/{branch['id']}", {"branch": name}
    by_name = ok(agent.get(f"/branches/by-name/{name.replace('/', '%2F')}"))
    assert by_name == ok(agent.get(path)) == ok(agent.get("/branches"))[-1] == branch
    assert ok(agent.get("/branches/trunk"))["id"] == ok(agent.get("/branches"))[0]["branch_id"] == TRUNK_ID
    added = ok(agent.call("POST", "/memories", {"content": "added"}, **on))["memory_id"]
    ok(agent.call("PATCH", f"/memories/{edited}", {"content": "edited there"}, **on))
    ok(agent.call("PATCH", f"/memories/{disputed}", {"content": "there"}, **on))
    ok(agent.call("PATCH", f"/memories/{disputed}", {"content": "here"}))
    ok(agent.call("DELETE", f"/memories/{removed}", **on), 204)
    diff = ok(agent.get(f"{path}/diff", target=agent.branch))
    assert diff["stats"] == {"added": 1, "removed": 1, "modified": 2, "unchanged": 1, "total_entities": 5}
    kinds = {added: "added", removed: "removed", edited: "modified", disputed: "modified"}
    assert ({each["id"]: each["kind"] for each in diff["entity_diffs"]}, diff["divergence_score"]) == (
        kinds,
        0.8,
    )

    def merge(strategy):
        merged = ok(agent.post(f"{path}/merge", target=agent.branch, strategy=strategy))
        return (
            merged["success"],
            merged["applied"],
            merged["skipped"],
            [each["id"] for each in merged["conflicts"]],
        )

    assert merge("manual") == (False, 0, 4, [disputed])
    assert merge("") == (False, 3, 1, [disputed])
    assert merge("union") == (True, 1, 0, [])
    assert merge("theirs") == (True, 0, 0, [])
    assert sorted(agent.contents()) == ["added", "edited there", "here", "kept", "there"]
    repeated = "POST", f"{path}/merge", {"target": agent.branch}, {"Idempotency-Key": "last"}
    ok(agent.call(*repeated))
    ok(agent.call("DELETE", path), 204)
    ok(agent.call(*repeated))
    failed(agent.post(f"{path}/merge", target=agent.branch), 404, "branch not found")
    failed(agent.get(f"/memories/{kept}", branch=branch["id"]), 404, "branch not found")
    assert ok(agent.post("/branches", name=name))["id"] != branch["id"]


def test_a_transaction_outlives_its_gateway_and_belongs_to_its_agent(stack, agent, tmp_path):
    transaction, dropped = (f"/tx/{ok(agent.post('/tx'))['tx_id']}" for _ in range(2))
    first = ok(agent.post(f"{transaction}/memories", content="first"))
    ok(agent.post(f"{transaction}/memories/typed", content="second", type="fact"))
    ok(agent.post(f"{dropped}/memories", content="dropped"))
    assert (first["staged"], agent.contents(), agent.search("first")) == (True, [], [])
    with Agent(stack.url, name="another", branch=agent.branch) as another:
        for step in ("memories", "commit", "rollback"):
            failed(
                another.post(f"{transaction}/{step}", **{"content": "x"} if "memories" in step else {}),
                403,
                "forbidden",
            )
    assert ok(agent.post(f"{dropped}/rollback")) == {"rolled_back": True}
    with GatewayProcess(stack.redis_url, tmp_path) as second:
        agent.http.base_url = second.url
        assert ok(agent.post(f"{transaction}/commit")) == {"committed": True}
        assert agent.contents() == ["second", "first"]
        assert ok(agent.get(f"/memories/{first['memory_id']}"))["content"] == "first"
        failed(agent.post(f"{dropped}/commit"), 404, "transaction not found")
        agent.http.base_url = stack.url
        ok(agent.call("DELETE", f"/sessions/{agent.session['id']}"), 204)
        agent.http.base_url = second.url
        assert "revoked" in failed(agent.get("/memories"), 401, "unauthorized")


MEMORY_ROUTES = [route for route in route_table() if route.path.startswith("/v1/")]


def attempt(client, route):
    return client.request(route.method, route.path.format_map(dict.fromkeys(route.params, "x")))


def test_every_route_but_two_needs_a_valid_token(stack):
    with http(stack.url) as nobody, Agent(stack.url, ttl_secs=1) as brief:
        assert ok(nobody.get("/v1/health"))["ok"] is True
        wait_until(lambda: brief.get("/sessions/me").status_code != 200, "the session to expire")
        for token in (b"", b"nonsense", b"\xff.\xfe", brief.session["token"].encode()):
            with http(stack.url) as caller:
                caller.headers = {"x-claw-session": token} if token else {}
                passed = {route.path for route in MEMORY_ROUTES if attempt(caller, route).status_code != 401}
                assert passed == {"/v1/health", "/v1/sessions"}
                failed(caller.get("/v1/memories"), 401, "unauthorized")


@pytest.mark.parametrize(
    ("scopes", "allowed"),
    [
        ([], set()),
        (["memory:read", "unknown"], {"GET memories"}),
        (["branch:write"], {"POST branches", "DELETE branches"}),
        (
            ["memory:*"],
            {"GET memories", "POST memories", "PATCH memories", "DELETE memories", "POST tx", "POST sync"},
        ),
    ],
)
def test_a_session_can_do_only_what_its_scopes_say(stack, scopes, allowed):
    with Agent(stack.url, scopes=scopes, role="reader", ttl_secs=0) as limited:
        assert ok(limited.get("/sessions/me")) == limited.session
        assert (limited.session["scopes"], limited.session["role"]) == (scopes, "reader")
        for route in MEMORY_ROUTES:
            if (topic := route.path.split("/")[2]) not in ("health", "sessions"):
                forbidden = attempt(limited.http, route).status_code == 403
                assert forbidden != (f"{route.method} {topic}" in allowed), route.path


def test_an_agent_revokes_its_own_sessions_only(stack):
    with Agent(stack.url) as first, Agent(stack.url) as second, Agent(stack.url, name="another") as another:
        failed(another.call("DELETE", f"/sessions/{first.session['id']}"), 403, "forbidden")
        ok(first.get("/sessions/me"))
        ok(second.call("DELETE", f"/sessions/{first.session['id']}"), 204)
        failed(first.get("/sessions/me"), 401, "unauthorized")
        ok(second.get("/sessions/me"))


def test_the_gateway_embeds_for_clients_without_a_model(agent):
    texts = ["a cat", "a kitten", "quarterly revenue"]
    cat, kitten, revenue = ok(agent.http.post("/api/v1/embeddings", json={"texts": texts}))["vectors"]
    same, near, far = (
        sum(a * b for a, b in zip(cat, other, strict=True)) for other in (cat, kitten, revenue)
    )
    assert pytest.approx(1, abs=1e-3) == same > near > 0.6 > far
    ok(agent.http.post("/api/v1/embeddings", json={"texts": ["x"] * 257}), 413)


def test_the_command_line_adds_and_searches(stack, agent):
    on = "--branch", agent.branch
    added = stack.cli("memory", "add", "-", "--tag", "ui", *on, input="\ufeffprefers \x1b[31mdark mode\r\n")
    table = stack.cli("memory", "search", "which theme", *on).stdout
    assert added.stdout.strip() in table
    assert "prefers \\u001b[31mdark mode\n" in table
    [hit] = json.loads(stack.cli("memory", "search", "mode", "--keywords", "--json", *on).stdout)
    assert (hit["content"], hit["tags"]) == ("prefers \x1b[31mdark mode", ["ui"])
