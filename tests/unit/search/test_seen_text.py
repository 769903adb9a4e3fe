"""A search finds what a person sees, however it was escaped, nested or coloured."""

import random

import pytest

from cellq_core.json import jsontext
from cellq_worker.runners import indexing
from cellq_worker.search import segments
from cellq_worker.search.query import Query
from cellq_worker.search.reach import Reach
from cellq_worker.search.words import text_of
from tests.support.seen_texts import FOUND, NOT_FOUND, random_case


def is_read(query, text):
    return Query(query).find(text_of("note", jsontext.dumps({"content": text}))) is not None


def index_of(tmp_path, texts):
    """Gives the numbers of the texts that are candidates for a query."""
    events = (b'{"id":"e","payload":%b,"created_at":"2027"}' % jsontext.dumps(text) for text in texts)
    cells = {f"{n:032}": (Reach(1, 1, 1), [(1, "note", event)]) for n, event in enumerate(events)}
    indexing.from_events(tmp_path / "s", cells)
    return lambda query: {int(name) for name in segments.matching([tmp_path / "s"], Query(query))}


@pytest.mark.parametrize(("query", "text", "_"), FOUND, ids=range(len(FOUND)))
def test_what_is_found(tmp_path, query, text, _):
    assert is_read(query, text)
    assert index_of(tmp_path, ["nothing", text])(query) == {1}


@pytest.mark.parametrize(("query", "text"), NOT_FOUND, ids=range(len(NOT_FOUND)))
def test_what_is_not(query, text):
    assert not is_read(query, text)


@pytest.mark.parametrize("seed", range(3))
def test_every_word_that_is_seen_is_found(tmp_path, seed):
    chance = random.Random(seed)
    cases = [random_case(chance) for _ in range(150)]
    candidates = index_of(tmp_path, [text for _, text in cases])
    for number, (words, text) in enumerate(cases):
        for query in (*words, " ".join(words), '"{}"'.format(" ".join(words))):
            assert is_read(query, text), (query, text)
            assert number in candidates(query), (query, text)


@pytest.mark.parametrize("seed", range(3))
def test_the_index_has_whatever_a_read_finds(tmp_path, seed):
    chance = random.Random(seed)
    signs = [*"\\\\\\nntc+#.%&;[m' \x1b\b北", "u00e9", "x1b", "41", "amp", "31m", "ud83c", "udf89", "C:", "]"]

    def make(most):
        return "".join(chance.choices(signs, k=chance.randint(1, most)))

    texts = [make(40) for _ in range(60)]
    candidates, hits = index_of(tmp_path, texts), 0
    for query in (chance.choice(["{}", '"{}"']).format(make(4)) for _ in range(200)):
        found = {number for number, text in enumerate(texts) if is_read(query, text)}
        assert found <= candidates(query), query
        hits += len(found)
    assert hits > 300
