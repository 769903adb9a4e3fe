"""Endpoints that reject one text or all of them, ask for a pause, or are Azure's."""

from contextlib import closing

import pytest

from cellq_core.api.memory.commands import Embedding
from cellq_core.embedding import endpoint
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import Unavailable
from tests.support.models import ModelServer, Reply, in_turn, on_word

pytestmark = pytest.mark.anyio

NAN = Reply(200, {"data": [{"embedding": [float("nan")] * 16}]})


@pytest.fixture
def server():
    with ModelServer() as started:
        yield started


def embedder(url, **chosen):
    return closing(Embedder(ModelSettings(embedding_model="toy", embedding_url=url, **chosen)))


@pytest.fixture
def remote(server):
    with embedder(server.url) as made:
        yield made


def pause(value, status=429, **headers):
    return Reply(status, headers={"retry-after": value, **headers})


@pytest.mark.parametrize(
    ("reply", "for_good"),
    [*((Reply(status), True) for status in (400, 403, 413, 422)), (Reply(500), False), (NAN, False)],
)
async def test_one_bad_text_fails_alone(server, remote, reply, for_good):
    texts = [f"{'tea ' * n}car" for n in range(40)]
    expected = await remote.embed(texts, 60)
    server.rule, server.requests = on_word("poison", reply), []
    results = await remote.embed_each([*texts[:7], "A dog. " * 100 + "Some poison. " * 9000, *texts[7:]], 60)
    assert results.pop(7).for_good == for_good
    assert results == expected
    assert len(server.requests) <= 16


async def test_a_bad_text_keeps_no_other_write_from_its_vectors(server, remote):
    server.rule = on_word("poison", Reply(400))
    assert await remote.embed_if_prompt("poison") is None
    assert remote.is_healthy
    assert await remote.embed_if_prompt("tea") is not None


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422, 429, 500, 503])
async def test_an_endpoint_that_refuses_everything_has_no_text_blamed(server, remote, status):
    server.status = status
    with pytest.raises(Unavailable, match=f"^The embedding endpoint answered {status}"):
        await remote.embed_each(["tea"] * 100, 60)
    assert (remote.is_healthy, len(server.requests) <= 2) == (False, True)


async def test_no_text_is_blamed_for_an_outage_that_ends_or_begins_meanwhile(server, remote):
    server.rule = in_turn(Reply(400))
    assert isinstance((await remote.embed_each(["tea"], 60))[0], Embedding)
    server.rule = in_turn(Reply(400), None, Reply(400), Reply(400))
    with pytest.raises(Unavailable, match="answered 400"):
        await remote.embed_each(["tea"], 60)


async def test_an_endpoint_that_takes_only_small_batches_gets_them(server, remote):
    texts = [f"{'tea ' * n}car" for n in range(32)]
    expected = await remote.embed(texts, 60)
    server.rule = lambda asked: Reply(400) if len(asked.texts) > 10 else None
    assert await remote.embed(texts, 60) == expected


async def test_a_short_pause_is_waited_out(server, remote):
    server.rule = in_turn(pause("1"))
    await remote.embed(["tea"], 60)
    first, second = server.requests
    assert second.at - first.at >= 1


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (pause("600"), 600),
        (pause("599.5", 503), 600),
        (pause("Mon, 01 Jan 2001 00:10:00 GMT", date="Mon, 01 Jan 2001 00:00:00 GMT"), 600),
        (pause("Monday, 01-Jan-01 00:10:00 GMT", date="Mon Jan  1 00:00:00 2001"), 600),
        (pause("Fri, 31 Dec 9999 23:59:59 GMT"), 3600),
        (pause("9" * 400), 3600),
    ],
)
async def test_nothing_is_sent_during_a_long_pause(server, remote, reply, seconds):
    server.rule = in_turn(reply)
    with pytest.raises(Unavailable, match=f"answered {reply.status} .*no request for {seconds} s"):
        await remote.embed(["tea"], 60)
    with pytest.raises(Unavailable, match=f"answered {reply.status}"):
        await remote.embed(["car"], 60)
    assert await remote.embed_if_prompt("dog") is None
    assert len(server.requests) == 1


async def test_a_write_waits_for_no_pause(server, remote):
    server.rule = in_turn(pause("1"))
    assert await remote.embed_if_prompt("tea") is None


async def test_a_pause_that_cannot_be_read_is_a_plain_failure(server, remote):
    server.rule = in_turn(pause("soon"))
    with pytest.raises(Unavailable, match=r"answered 429 Too Many Requests\.$"):
        await remote.embed(["tea"], 60)
    await remote.embed(["tea"], 60)


async def test_pauses_without_end_are_not_waited_for(server, remote, monkeypatch):
    monkeypatch.setattr(endpoint, "_SHORTEST_PAUSE_SECONDS", 0.2)
    server.rule = lambda asked: pause("0")
    with pytest.raises(Unavailable, match="answered 429"):
        await remote.embed(["tea"], 60)
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("given", "path", "keys"),
    [
        ("/", "/v1/embeddings", ("Bearer hush", None)),
        ("/a%2Fb?team=x%26y", "/v1/a%2Fb/embeddings?team=x%26y", ("Bearer hush", None)),
        ("/toy?api-version=2024-10-21", "/v1/toy/embeddings?api-version=2024-10-21", (None, "hush")),
        ("/toy/embeddings?api-version=1", "/v1/toy/embeddings?api-version=1", (None, "hush")),
    ],
)
async def test_a_urls_query_is_kept_and_azure_gets_its_own_header(server, given, path, keys):
    with embedder(server.url + given, embedding_api_key="hush") as remote:
        await remote.embed(["tea"], 60)
    assert [(asked.path, (asked.key, asked.azure_key)) for asked in server.requests] == [(path, keys)]


async def test_prefixes_are_sent_and_only_a_passages_changes_the_space(server):
    with embedder(server.url, embedding_query_prefix="q: ") as remote:
        assert (await remote.embed(["tea"], 60, query=True))[0].space == "toy/16"
    with embedder(server.url, embedding_passage_prefix="p: ") as remote:
        [passage], [query] = await remote.embed(["car"], 60), await remote.embed(["dog"], 60, query=True)
    assert query.space == passage.space != "toy/16"
    assert [asked.body for asked in server.requests] == [
        {"model": "toy", "input": [text]} for text in ("q: tea", "p: car", "dog")
    ]
