"""What a query finds, and that the index never hides it."""

import json
import random
import tracemalloc

import pytest

from cellq_core.json import jsontext
from cellq_worker.search import segments
from cellq_worker.search.query import Query
from cellq_worker.search.reach import Reach
from cellq_worker.search.snippets import snippet
from cellq_worker.search.words import fold, readings, text_of

REACH = Reach(1, 1, 1)


def text_in(payload):
    return text_of("note", payload if type(payload) is bytes else jsontext.dumps(payload))


def candidates(tmp_path, texts, query):
    cells = {f"{n:032}": (REACH, map(fold, readings(text))) for n, text in enumerate(texts)}
    segments.build(tmp_path / "s", cells)
    return {int(name) for name in segments.matching([tmp_path / "s"], Query(query))}


FOUND = [
    ("obut9v", "Reservation OBUT9V."),
    ("user_42", {"content": "hi", "by": "(user_42)"}),
    ("a.b@c.io", "Write to <A.B@c.io>!"),
    ("3868", "mia_li_3868"),
    ("https://x.io/a?b=1", "see https://x.io/a?b=1."),
    ("paris lookup", {"tool": "lookup", "args": {"city": "Paris"}}),
    ("refund? -now (please)*", "Please refund me now"),
    ('"was denied" claim', "The claim was\n   **denied**"),
    ('claim "denied was', "The claim was denied"),
    ("“was denied”", "it was denied"),
    ("a OR b", "b or a"),
    ("12.50 1e3", b"[12.50, 1e3]"),
    ("42 " + "9" * 30, [42, int("9" * 30)]),
    ("refund", {"type": "refund"}),
    ("cafe", "CAFE\u0301"),
    ("CAFÉ", "ｃａｆé"),
    ("strasse", "Straße"),
    ("istanbul", "İSTANBUL"),
    ("don't acme", "Don\u2019t, Acme™"),
    ("ПРИВЕТ", "ну, привет"),
    ("ΟΔΟΣ", "οδός"),
    ("北京", "我想去北京旅行"),
    ("OBUT9V", "订单OBUT9V已取消"),
    ("コーヒー", "ｺｰﾋｰを飲む"),
    ("서울", "서울에서 만나요"),
    ("กาแฟ", "ฉันชอบกาแฟร้อน"),
    ("किताब", "यह किताब है"),
    ("كتب", "كَتَبَ الولد"),
    ("שלום", "שָׁלוֹם"),
    ("🎉", "done🎉"),
    ("北京 line", {"arguments": json.dumps({"city": "北京", "note": "one\nline"})}),
    ("C:\\new", "in C:\\new folder"),
    ("half", b'"\\ud800 half"'),
    ('"needle thread"', "x " * 32765 + "needle thread " + "y " * 99999),
]
NOT_FOUND = [
    ("OBUT9", "OBUT9V"),
    ("but9v", "OBUT9V"),
    ("user_42", "user_421 user 42 user-42"),
    ('"denied was"', "was denied"),
    ('"was denied"', "was not denied"),
    ('"was denied"', "wasdenied"),
    ('"was denied"', ["it was", "denied"]),
    ("a OR b", "a b"),
    ("ref*", "refund"),
    (".*", "anything"),
    ("京北", "北京"),
    ("कित", "किताब"),
    ("content", {"content": "hi"}),
    ("assistant", {"role": "assistant", "content": "hi"}),
    ("abc", {"url": "data:image/png;base64,abc/def"}),
    ("abc", {"data": "abc/" * 300}),
]


@pytest.mark.parametrize(("query", "payload"), FOUND, ids=range(len(FOUND)))
def test_what_is_found(tmp_path, query, payload):
    assert Query(query).find(text := text_in(payload)) is not None
    assert candidates(tmp_path, ["", text, "nothing of the kind"], query) == {1}


@pytest.mark.parametrize(("query", "payload"), NOT_FOUND, ids=range(len(NOT_FOUND)))
def test_what_is_not(query, payload):
    assert Query(query).find(text_in(payload)) is None


@pytest.mark.parametrize("query", ["user_42", '"user paid"', "京北"])
def test_words_that_stand_apart_make_no_candidate(tmp_path, query):
    assert candidates(tmp_path, ["42 paid, said the user in 北京", query], query) == {1}


@pytest.mark.parametrize("filler", ["word ", "ﬁ ", "e\u0301\u0301 ", "北京"])
def test_a_snippet_is_one_short_line_around_the_match(filler):
    text = f"{filler * 3000} the\nNeedle is here {filler * 3000}"
    line = snippet(text, Query("needle").find(text))
    assert ("the Needle is here" in line, line[0], line[-1], len(line) <= 202) == (True, "…", "…", True)


@pytest.mark.parametrize("seed", range(3))
def test_the_index_has_every_match_through_any_merges(tmp_path, seed):
    chance, paths, texts = random.Random(seed), [], {}
    signs = [
        "a",
        "b",
        "ab",
        "7",
        "É",
        "\u0301",
        "北",
        "ก",
        "ि",
        "ｶ",
        "ﾞ",
        "🎉",
        "ß",
        " ",
        " ",
        "_",
        ". ",
        "\n",
        "\0",
    ]

    def make(count):
        return "".join(chance.choices(signs, k=count))

    for number in range(12):
        cells = {f"{chance.randrange(40):032}": [make(chance.randrange(30))] for _ in range(10)}
        paths.append(tmp_path / str(number))
        segments.build(paths[-1], {name: (REACH, map(fold, some)) for name, some in cells.items()})
        for name, some in cells.items():
            texts.setdefault(name, []).extend(some)
        if number % 5 == 4:
            segments.merge(tmp_path / f"m{number}", paths[-3:], {})
            paths[-3:] = [tmp_path / f"m{number}"]
    hits = 0
    for _ in range(150):
        query = Query(chance.choice(["{}", '"{}"']).format(make(chance.randint(1, 4))))
        wanted = {name for name, some in texts.items() if any(query.find(t) is not None for t in some)}
        assert wanted <= segments.matching(paths, query), query.terms
        hits += len(wanted)
    assert hits > 300


def test_a_payload_of_very_many_values_has_the_same_text_and_is_never_parsed_whole():
    some = rb"""{"role" : "user", "type": "odd", "a\":": ["b\\", "c\":", "user", -1.5e3, 20, true, null, ""],
        "d": {"e": "{\"f\": \"caf\\u00e9\"}", "g": "\ud800 lone"}}"""
    padding = b",".join([b"[" * 100 + b"]" * 100] * 10_000)
    payload = b"[%b,%b,%b]" % (some, padding, b",".join([b"7"] * 20_000))
    tracemalloc.start()
    try:
        text, peak_bytes = text_in(payload), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert text == text_in(b"[%b,%b]" % (some, b",".join([b"7"] * 20_000)))
    assert peak_bytes < 2 * len(payload)


def test_a_merge_leaves_out_what_is_void(tmp_path):
    first, second, both = (tmp_path / name for name in "abc")
    segments.build(first, {name * 32: (Reach(1, 5, 9), [f"old {name}"]) for name in "abc"})
    segments.build(second, {"a" * 32: (Reach(10, 2, 10), ["new"])})
    assert segments.survey([first, second])[1] == {"a" * 32: 10}
    segments.merge(both, [first, second], {"b" * 32: 2})
    assert segments.matching([both], Query("old")) == {"c" * 32}
    assert segments.reaches_in([both]) == {"a" * 32: (10, 2, 10), "c" * 32: (1, 5, 9)}
