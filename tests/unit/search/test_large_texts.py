"""Whatever text a payload holds, searching it takes memory in proportion to its size."""

import random
import tracemalloc
import unicodedata

import pytest

from cellq_core.json import jsontext
from cellq_core.transcript import read
from cellq_worker.search.query import Query
from cellq_worker.search.snippets import snippet, snippet_of
from cellq_worker.search.words import fold, readings, text_of

PAYLOAD_BYTES = 2**19


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", "\ufdfa"),
        ("", "\ufdfb\ufdfa"),
        ("", "\u3316"),
        ("", "éab"),
        ("", "각"),
        ("", "\ud800a"),
        ("[", "\\n"),
        ("[", "北\\n"),
        ("", "ab\\t"),
        ("", "\\ufdfa"),
        ("\\" * 200 + "n", "word "),
        ("", "ab%41"),
        ("", "ab&lt;"),
        ("", "ab\x1b[m"),
        ("", "abc\b"),
    ],
)
def test_a_payload_takes_at_most_twenty_times_its_size(start, unit):
    """A runner has 32 times the largest payload."""
    payload = jsontext.dumps(start + unit * (PAYLOAD_BYTES // (len(jsontext.dumps(unit)) - 2)) + " needle 😀")
    tracemalloc.start()
    try:
        text = text_of("note", payload)
        assert Query("absent").find(text) is None
        place, peak_bytes = Query("needle").find(text), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "needle" in snippet(text, place)
    assert peak_bytes < 20 * PAYLOAD_BYTES


@pytest.mark.parametrize("query", ["needle", "id7"])
@pytest.mark.parametrize("unit", ["word ", "éab", "\ufdfa", "a long line\n"])
def test_a_hit_with_its_snippet_fits_in_a_runner(unit, query):
    output = jsontext.dumps([unit * (PAYLOAD_BYTES // len(unit.encode())) + "\nneedle 😀"]).decode()
    payload = jsontext.dumps({"call_id": "id7", "output": output})
    tracemalloc.start()
    try:
        line = snippet_of(Query(query), read("tool_result", payload), text_of("tool_result", payload))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert query in line
    assert peak_bytes < 20 * len(payload)


def test_a_long_run_of_marks_is_never_normalised_whole(monkeypatch):
    """Python sorts such a run in quadratic time."""
    lengths, normalize = [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda *given: lengths.append(len(given[1])) or normalize(*given)
    )
    assert len(fold("\u0e48\u0e38" * 5000)) == 10_000
    assert max(lengths) < 1000


@pytest.mark.parametrize("seed", range(3))
def test_a_long_text_folds_as_its_words_do(seed):
    chance = random.Random(seed)
    signs = "aÉß\u0301\u0345\u200d\u0640\ufe71\ufcf2カ\u3099ｶﾞ\u1100\u1161\u11a8"
    signs += "ㄱㅏㄳﾡￂ가\u0e48\u0e38\u0e33\u09c7\u09be"
    words = ["".join(chance.choices(signs, k=chance.randrange(1, 40))) for _ in range(3000)]
    assert fold(" ".join(words)) == " ".join(map(fold, words))


def test_escapes_are_undone_throughout_a_long_text():
    text = text_of("note", jsontext.dumps("[" + "a\\ud83d\\ude00\\\\n\\x" * 5000 + "\\"))
    assert list(readings(text))[1] == "[" + "a😀\\n\\x" * 5000 + "\\"
