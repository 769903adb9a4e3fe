"""What takes a stack of its own: keys, models that fail or change, summaries, erasure and lost disks."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import msgspec
import pytest
from langgraph.store.base import PutOp

from cellq import Client, Conflict, InvalidRequest, TransactionNotFound
from cellq.adapters.langgraph import CellqEmbeddings, CellqStore
from cellq_core import cluster
from cellq_core.api.keys import describe_key, new_secret
from cellq_core.api.memory.commands import NewMemory, ReadBacklog, Remember
from cellq_core.api.memory.names import TRUNK
from cellq_core.api.summaries import ReadTranscript
from cellq_core.redis.sender import Sender
from cellq_ops.data_dir import DataDir
from tests.integration.gateway.helpers import CELLS, ok
from tests.integration.memory.helpers import Agent, failed
from tests.support.models import ModelServer, Reply, completion, in_turn, on_word
from tests.support.programs import wait_until
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ModelServer() as models:
        settings = {
            "CELLQ_SHARDS": "2",
            "CELLQ_LEASE_SECONDS": "1.5",
            "CELLQ_ERASE_SECONDS": "10",
            "CELLQ_TRANSACTION_SECONDS": "2",
            "CELLQ_EMBEDDING_URL": models.url,
            "CELLQ_EMBEDDING_MODEL": "toy",
            "CELLQ_EMBEDDING_QUERY_PREFIX": "query: ",
            "CELLQ_SUMMARY_URL": models.url,
            "CELLQ_SUMMARY_MODEL": "writer",
            "CELLQ_SUMMARY_API_KEY": "hush",
        }
        with Stack(tmp_path_factory.mktemp("memory") / "data", **settings) as stack:
            yield SimpleNamespace(stack=stack, models=models, url=stack.url)


@pytest.fixture
def models(site):
    yield site.models
    site.models.rule = in_turn()


def through_redis(stack, work):
    async def run():
        async with Sender(stack.redis_url) as sender:
            return await work(sender)

    return asyncio.run(run())


def new_key(site, workspace=None, role="write"):
    secret = new_secret()
    key = describe_key(secret, workspace or uuid4().hex, role)
    through_redis(site.stack, lambda sender: cluster.add_key(sender, key))
    return secret


def waiting(site, workspace, space):
    """Asked through Redis, since a search would embed a small backlog itself."""
    backlog = through_redis(site.stack, lambda sender: sender.send(workspace, TRUNK, ReadBacklog(space)))
    return len(msgspec.json.decode(backlog)["memories"])


def files_holding(site, *texts):
    """Files come and go meanwhile, so it looks twice: one that was being replaced could be missed once."""
    found = set()
    for folder, _, names in chain(os.walk(site.stack.data), os.walk(site.stack.data)):
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):
                data = path.read_bytes() if path.is_file() else b""
                found |= {path for text in texts if text.encode() in data}
    return found


def test_no_workspace_reaches_another_and_no_session_outdoes_its_key(site):
    red_key, blue_key, reader_key = new_key(site, "red"), new_key(site), new_key(site, "red", "read")
    with (
        Agent(site.url, red_key) as red,
        Agent(site.url, blue_key) as blue,
        Agent(site.url, reader_key) as reader,
    ):
        memory, branch = red.remember("red tea"), ok(red.post("/branches", name="idea"))["id"]
        transaction = ok(red.post("/tx"))["tx_id"]
        assert blue.contents() == blue.search("tea") == []
        assert [each["name"] for each in ok(blue.get("/branches"))] == ["trunk"]
        for answer in (
            blue.get(f"/memories/{memory}"),
            blue.call("DELETE", f"/memories/{memory}"),
            blue.get("/memories", branch=branch),
            blue.get("/branches/trunk/diff", target=branch),
            blue.post(f"/branches/{branch}/merge"),
            blue.post("/branches", name="copy", **{"from": "idea"}),
            blue.call("DELETE", f"/branches/{branch}"),
            blue.post(f"/tx/{transaction}/rollback"),
        ):
            ok(answer, 404)
        for other in (blue, reader):
            borrowed = other.call("GET", "/memories", headers={"x-claw-session": red.session["token"]})
            assert "another API key" in failed(borrowed, 401, "unauthorized")
        assert (reader.session["scopes"], reader.search("brew")) == (
            ["memory:read", "branch:read"],
            ["red tea"],
        )
        failed(reader.post("/memories", content="x"), 403, "forbidden")
        assert ok(red.http.get(CELLS, params={"kind": "*"}))["cells"] == []
        ok(red.http.get(f"{CELLS}/%1Fmemory-directory"), 400)


def test_without_the_model_writes_succeed_and_a_job_embeds_them_later(site):
    with Agent(site.url, new_key(site, "outage")) as agent:
        site.models.status = 500
        try:
            assert ok(agent.post("/memories", content="a fast car"))["indexed"] is False
            assert agent.search("car", semantic=False) == ["a fast car"]
            answer = agent.get("/memories/search", q="automobile", semantic=True)
            assert "answered 500" in failed(answer, 503, "unavailable")
            assert ok(agent.get("/health"))["components"] == {"storage": True, "embedding": False}
            assert waiting(site, "outage", "toy/16") == 1
        finally:
            site.models.status = 200
        wait_until(lambda: not waiting(site, "outage", "toy/16"), "the job to embed the memory")
        assert agent.search("automobile") == ["a fast car"]
        assert ok(agent.post("/memories", content="a dog"))["indexed"] is True


@pytest.mark.parametrize(("status", "state"), [(400, "refused"), (500, "waiting")])
def test_a_memory_that_the_model_rejects_fails_alone(site, models, status, state):
    models.rule = on_word("poison", Reply(status))
    with Agent(site.url, new_key(site)) as agent:
        # Writes skip the model for a while after an earlier test's outage, unless a search gets through.
        agent.search("tea")
        stored = [ok(agent.post("/memories", content=text)) for text in ("rat poison", "a fast car")]
        assert agent.search("automobile") == ["a fast car"]
        assert [each["indexed"] for each in stored] == [False, True]
        assert "rat poison" in agent.search("rat")
        assert ok(agent.get(f"/memories/{stored[0]['id']}"))["index_state"] == state
        assert ok(agent.get("/health"))["components"]["embedding"] is True


def test_the_job_gets_past_whole_batches_that_the_model_breaks_on(site, models):
    breaks, refuses = on_word("breaks", Reply(500)), on_word("poison", Reply(400))
    models.rule = lambda asked: breaks(asked) or refuses(asked)
    texts = [f"breaks {'x' * 20_000}", f"breaks {'y' * 20_000}", "poison", "a dog"]

    async def store(sender):
        for text in texts:
            await sender.send("backlog", TRUNK, Remember(NewMemory(str(uuid4()), text)))

    through_redis(site.stack, store)
    with Client(site.url, api_key=new_key(site, "backlog")) as client:

        def states():
            return [each.index_state for each in reversed(client.memory().memories())]

        wait_until(lambda: states() == ["waiting", "waiting", "refused", "indexed"], states)
        models.rule = refuses
        wait_until(lambda: states() == ["indexed", "indexed", "refused", "indexed"], states)


def test_a_query_that_the_model_refuses_is_the_callers_error(site, models):
    models.rule = on_word("poison", Reply(400))
    with Agent(site.url, new_key(site)) as agent:
        answer = agent.get("/memories/search", q="poison", semantic=True)
        assert "refuses this query" in failed(answer, 400, "text_refused")
        assert ["query: poison"] in [asked.texts for asked in models.requests]
        answer = agent.http.post("/api/v1/embeddings", json={"texts": ["tea", "poison"]})
        assert "refuses texts[1]" in ok(answer, 400)["error"]


def test_a_langgraph_item_that_the_model_refuses_is_stored_with_the_rest(site, models, caplog):
    models.rule = on_word("poison", Reply(400))
    with Client(site.url, api_key=new_key(site), timeout_seconds=10) as client:
        store = CellqStore(client, index={"embed": CellqEmbeddings(client), "dims": 16, "fields": ["text"]})
        store.batch([PutOp(("n",), text, {"text": text}) for text in ("poison", "tea")])
        store.put(("n",), "alone", {"text": "more poison"})
        found = {item.key: round(item.score, 2) for item in store.search((), query="brew")}
        assert found == {"tea": 1, "poison": 0, "alone": 0}
        assert "refused 1 of the texts" in caplog.text
        assert ["query: brew"] in [asked.texts for asked in models.requests]
        with pytest.raises(InvalidRequest, match="refuses"):
            store.search((), query="poison")
        with pytest.raises(Conflict, match="cannot be compared with those of earlier/16"):
            CellqEmbeddings(client, model="earlier/16").embed_query("tea")


def test_a_summary_given_or_generated_becomes_a_memory(site):
    site.models.summary = " They had tea. "
    with Client(site.url, api_key=new_key(site)) as client:
        memory, given, generated = client.memory(), client.cell("given"), client.cell("generated")
        for cell in (given, generated):
            cell.append("user_message", {"content": f"Hello from {cell.id}"})
        given.close("success", summary="Walked the dog.")
        assert generated.close("failure").summary is None

        def summaries():
            return {each.session_id: each.content for each in memory.memories(type="job_summary")}

        expected = {"given": "Walked the dog.", "generated": "They had tea."}
        wait_until(lambda: summaries() == expected, summaries)
        assert generated.info().summary == memory.search("brew")[0].content == "They had tea."
    asked = [request for request in site.models.requests if request.path == "/v1/chat/completions"]
    assert {(request.key, request.body["model"]) for request in asked} == {("Bearer hush", "writer")}
    assert all("Hello from generated" in request.body["messages"][1]["content"] for request in asked)


@pytest.mark.parametrize("reply", [Reply(400), completion("They be", "length")], ids=["refused", "cut"])
def test_a_cell_whose_transcript_gets_no_whole_summary_stops_asking(site, models, reply):
    models.rule, models.summary, workspace = on_word("poison", reply), "Fine.", uuid4().hex
    with Client(site.url, api_key=new_key(site, workspace)) as client:
        cell = client.cell("refused")
        cell.append("user_message", {"content": "poison"})
        cell.close("failure")

        def wanted():
            read = through_redis(site.stack, lambda sender: sender.send(workspace, cell.id, ReadTranscript()))
            return msgspec.json.decode(read)["wanted"]

        wait_until(lambda: not wanted(), "the job to settle the summary")
        assert cell.info().summary is None


def test_a_direct_clients_transaction_lasts_for_its_own_setting_or_else_the_workers(site, monkeypatch):
    def staged(text):
        transaction = memory.transaction()
        transaction.begin()
        transaction.remember(text)
        return transaction

    with Client(site.stack.redis_url, workspace=uuid4().hex) as client:
        memory = client.memory()
        abandoned = staged("for the workers' 2 seconds")
        monkeypatch.setenv("CELLQ_TRANSACTION_SECONDS", "600")
        patient = staged("for its own 600")
        time.sleep(2.1)
        with pytest.raises(TransactionNotFound):
            abandoned.commit()
        patient.commit()
        assert [each.content for each in memory.memories()] == ["for its own 600"]


def test_what_is_deleted_or_abandoned_leaves_every_file(site):
    key = new_key(site)
    # The keyword index stores a word without the start that it shares with the one before.
    deleted, edited, staged, branched, summary = marks = [f"{n}{uuid4().hex}" for n in "vwxyz"]
    with Client(site.url, api_key=key) as client:
        memory, cell = client.memory(), client.create("summarized")
        memory.on(memory.create_branch(branched)).remember(branched)
        ids = [memory.remember(text) for text in (deleted, edited, "kept")]
        cell.close("success", summary=summary)
        wait_until(lambda: memory.memories(type="job_summary"), "the summary's memory")
        transaction = memory.transaction()
        transaction.begin()
        transaction.remember(staged)
        assert all(files_holding(site, mark) for mark in marks)
        memory.forget(ids[0])
        memory.update(ids[1], "changed")
        memory.delete_branch(branched)
        cell.delete()
        tails = [mark[8:] for mark in marks]
        wait_until(lambda: not files_holding(site, *tails), lambda: files_holding(site, *tails), 60, 0.5)
        assert [each.content for each in memory.memories()] == ["kept", "changed"]


def test_memories_survive_a_lost_worker_then_a_lost_redis_and_a_new_model(site):
    stack, key = site.stack, new_key(site, "lasting")
    with Agent(site.url, key) as agent, Agent(site.url, key) as revoked:
        disputed = agent.remember("a car")
        ok(agent.post("/branches", name="idea"))
        ok(agent.call("PATCH", f"/memories/{disputed}", {"content": "a dog"}, branch="idea"))
        for number in range(70):
            ok(agent.call("POST", "/memories", {"content": f"tea {number}"}, branch="idea"))
        assert ok(agent.post("/branches/idea/merge"))["applied"] == 71
        ok(revoked.call("DELETE", f"/sessions/{revoked.session['id']}"), 204)
        before = agent.contents()

        def check():
            assert agent.contents() == agent.contents(branch="idea") == before
            assert ok(agent.post("/branches/idea/merge"))["applied"] == 0
            failed(revoked.get("/memories"), 401, "unauthorized")

        stack.kill_worker()
        check()
        assert agent.search("hound")[0] == "a dog"
        assert ok(agent.post("/sync"))["pushed"] == 142
        stack.kill()
        for part in (DataDir(stack.data).redis, DataDir(stack.data).worker(0)):
            shutil.rmtree(part)
        stack.settings["CELLQ_EMBEDDING_MODEL"] = "newer"
        stack.start()
        check()
        assert waiting(site, "lasting", "newer/16")
        assert agent.search("dog")[0] == "a dog"
        wait_until(lambda: not waiting(site, "lasting", "newer/16"), "the job to embed every memory again")
        assert agent.search("hound")[0] == "a dog"
