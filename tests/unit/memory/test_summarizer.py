"""What a chat model can answer that is no summary, and whose fault that is."""

from contextlib import closing

import pytest

from cellq_core.embedding.failures import Rejected
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import Unavailable
from cellq_worker.jobs.summarizer import Summarizer
from tests.support.models import ModelServer, Reply, completion, in_turn, on_word

pytestmark = pytest.mark.anyio

UNUSABLE = {
    "cut off": completion("They be", "length"),
    "filtered": completion("They be", "content_filter"),
    "filtered away": Reply(200, {"choices": [{"finish_reason": "content_filter"}]}),
    "declined": completion("Sorry.", refusal="I cannot help with that."),
    "empty": completion(" "),
    "null": completion(None),
    "too long": completion("word " * 20_000),
    "refused": Reply(400),
}


@pytest.fixture
def server():
    with ModelServer() as started:
        started.summary = "Whole."
        yield started


@pytest.fixture
def summarizer(server):
    settings = ModelSettings(summary_model="writer", summary_url=f"{server.url}?api-version=1")
    with closing(Summarizer(settings)) as made:
        yield made


@pytest.mark.parametrize("kind", UNUSABLE)
async def test_a_transcript_is_blamed_only_if_others_get_their_summaries(server, summarizer, kind):
    server.rule = on_word("poison", UNUSABLE[kind])
    assert isinstance(await summarizer.summarize("poison"), Rejected)
    assert await summarizer.summarize("tea") == "Whole."
    server.rule = lambda asked: UNUSABLE[kind]
    with pytest.raises(Unavailable, match=r"^The summary endpoint"):
        await summarizer.summarize("tea")


@pytest.mark.parametrize("reply", [Reply(500), completion("They be", "error")])
async def test_a_transcript_that_the_model_breaks_on_is_left_for_later(server, summarizer, reply):
    server.rule = on_word("poison", reply)
    with pytest.raises(Unavailable):
        await summarizer.summarize("poison")


@pytest.mark.parametrize("kind", ["cut off", "refused"])
async def test_a_model_with_a_small_context_gets_less_of_the_transcript(server, summarizer, kind):
    server.rule = lambda asked: UNUSABLE[kind] if len(asked.texts[0]) > 5000 else None
    assert await summarizer.summarize(f"goal {'x' * 24_000} outcome") == "Whole."
    [sent] = server.requests[-1].texts
    assert (sent[:4], "[events left out]" in sent, sent[-7:]) == ("goal", True, "outcome")


@pytest.mark.parametrize("ending", [None, "eos"])
async def test_a_servers_own_word_for_the_end_is_taken(server, summarizer, ending):
    server.rule = in_turn(completion("Its own.", ending))
    assert await summarizer.summarize("tea") == "Its own."


async def test_a_pause_is_waited_out(server, summarizer):
    server.rule = in_turn(Reply(429, headers={"retry-after": "1"}))
    assert await summarizer.summarize("tea") == "Whole."
    first, second = server.requests
    assert (second.at - first.at >= 1, second.path) == (True, "/v1/chat/completions?api-version=1")
