"""Values come back from their pieces as the serializer alone would give them, and share what is unchanged."""

from unittest.mock import Mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send

from cellq.adapters.base import escape, unescape
from cellq.adapters.langgraph.codec import Codec
from cellq.adapters.langgraph.pieces import Memo, Memos, unsent
from cellq_core.identity import check_id
from tests.support.serializers import SERIALIZERS

SERDE = JsonPlusSerializer()
LONG = ["long " * 60, "lång\0" * 90, "\udc88" * 300]
TEXTS = st.text(max_size=3) | st.integers(0, 2).map(LONG.__getitem__)
MAKERS = [
    HumanMessage,
    lambda text: HumanMessage(text, id="1", extra=1),
    lambda text: AIMessage(text, id="1", tool_calls=[{"name": "f", "args": {"x": (1, text)}, "id": "c"}]),
    lambda text: AIMessage([{"type": "text", "text": text}], id="1"),
    lambda text: ToolMessage(text, tool_call_id="c", artifact=[b"x", {1}, 1.0][len(text) % 3]),
    lambda text: RemoveMessage(id="1"),
]
MESSAGES = st.builds(lambda make, text: make(text), st.sampled_from(MAKERS), TEXTS)
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(0, 1), st.binary(max_size=2), TEXTS, MESSAGES),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(MESSAGES, max_size=30),
        st.tuples(inner),
        st.dictionaries(st.text("ab", max_size=2) | st.integers(0, 1), inner, max_size=3),
        inner.map(lambda state: Send("node", state)),
    ),
    max_leaves=8,
)


def chat(count):
    return [HumanMessage(f"{n} " + "word " * 100, id=str(n)) for n in range(count)]


def new_bytes(old, new):
    memo = Memo()
    codec = Codec(SERDE, memo)
    memo.note_stored(unsent([codec.encode(old)], {}))
    return sum(len(piece.value()) for piece in unsent([codec.encode(new)], memo.stored))


SHARED = ["one list, twice " * 9]


@pytest.mark.parametrize("serde", SERIALIZERS.values(), ids=SERIALIZERS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(VALUES)
@example([(1, "long " * 20), 2**70, HumanMessage("pickled along")])
@example([bytearray(b"x" * 99), LONG[0]])
@example({"\udc88": chat(2), "?": 1, "z": chat(1)})
@example({"z": chat(2), "a": 1})
@example([SHARED, SHARED])
def test_a_value_comes_back_as_from_the_serializer_alone(serde, value):
    codec = Codec(serde, Memo())
    try:
        expected = serde.loads_typed(serde.dumps_typed(value))
    except TypeError:
        with pytest.raises(TypeError):
            codec.encode(value)
        return
    for _ in range(3):
        decoded = codec.decode(codec.encode(value))
        assert (decoded, repr(decoded)) == (expected, repr(expected))
        if value == [SHARED, SHARED]:
            assert (decoded[0] is decoded[1]) == (expected[0] is expected[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "content", "other"),
        lambda m: setattr(m, "id", "other"),
        lambda m: setattr(m, "extra", 1),
        lambda m: m.additional_kwargs["deep"].append(2),
        lambda m: m.additional_kwargs.update(deep=[True]),
        lambda m: m.additional_kwargs.update(deep=[1.0]),
    ],
)
def test_a_change_in_place_is_seen_and_reaches_no_other_copy(change):
    codec = Codec(SERDE, Memo())
    before = codec.encode([AIMessage("text", additional_kwargs={"deep": [1]})])
    original = repr(codec.decode(before))
    for messages in (codec.decode(before), codec.decode(before)):
        change(messages[0])
        assert repr(codec.decode(codec.encode(messages))) == repr(messages) != original
    assert repr(codec.decode(before)) == original


def test_an_unchanged_message_is_neither_serialized_nor_parsed_again():
    codec = Codec(serde := JsonPlusSerializer(), Memo())
    codec.decode(codec.encode(chat(100)))
    serde.dumps_typed, serde.loads_typed = Mock(wraps=serde.dumps_typed), Mock(wraps=serde.loads_typed)
    assert codec.decode(codec.encode(chat(101))) == chat(101)
    assert (serde.dumps_typed.call_count, serde.loads_typed.call_count) == (1, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda old: [*old, AIMessage("new")],
        lambda old: old[1:],
        lambda old: [AIMessage("summary"), *old[1:]],
        lambda old: old[:500] + old[501:],
        lambda old: {"state": {"messages": old, "step": 1}},
    ],
)
def test_a_change_anywhere_in_a_long_list_makes_few_new_bytes(change):
    assert new_bytes(chat(1000), change(chat(1000))) < 3000


def test_a_text_is_shared_by_every_form_of_its_message():
    text = "word " * 2000
    for form in (("user", text), {"role": "user", "content": text}, HumanMessage(text)):
        assert new_bytes({"messages": [form]}, [HumanMessage(text, id="given later")]) < 400


def test_plain_numbers_stay_in_one_piece():
    assert len(unsent([Codec(SERDE, Memo()).encode([0.5] * 10_000)], {})) == 1


def test_memos_stay_within_their_bound():
    memos = Memos(100_000)
    kept = {}
    for thread in ("a", "b", "a", "c"):
        kept[thread] = memos.get(thread)
        Codec(SERDE, kept[thread]).encode(chat(40))
        memos.settle(thread)
    assert [memos.get(thread) is kept[thread] for thread in "abc"] == [True, False, True]
    Codec(SERDE, kept["c"]).encode(chat(200))
    memos.settle("c")
    assert memos.get("c") is not kept["c"]


ODD = st.lists(st.sampled_from(["%", "=", "#", "/", ".", "\0", "\udc88", "é", "2F", "x" * 300])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.sets(ODD, max_size=10))
def test_any_text_has_a_cell_id_of_its_own(texts):
    assert {unescape(check_id(escape(text)), text) for text in texts} == texts
    texts |= set(map(escape, texts))
    assert len(set(map(escape, texts))) == len(texts)
    assert escape("users/7 会话") == "users/7 会话"
