"""`CellqStore` against `InMemoryStore`, and where it goes beyond it."""

import time
from datetime import UTC, datetime
from hashlib import blake2b
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.store.base import GetOp, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from cellq import InvalidRequest
from cellq.adapters.langgraph import CellqEmbeddings, CellqStore


def embed(texts):
    return [[byte - 127.5 for byte in blake2b(text.encode(), digest_size=8).digest()] for text in texts]


INDEX = {"embed": embed, "dims": 8, "fields": ["text", "tags[*]"]}
LABELS = st.sampled_from(["foo", "foobar", "john_doe", "john-doe", "%", "é"])
NAMESPACES = st.lists(LABELS, min_size=1, max_size=3).map(tuple)
PATTERNS = st.none() | st.lists(LABELS | st.just("*"), min_size=1, max_size=2).map(tuple)
NUMBERS = st.sampled_from([0, 1, 1.0, 2.5, "2"])
PARTS = st.sampled_from([None, False, 1, "a", [1, {"b": 2}], {"b": 2}, {"b": 2, "c": [3]}])
VALUES = st.fixed_dictionaries({"n": NUMBERS}, optional={"a": PARTS})
ORDERINGS = st.dictionaries(
    st.sampled_from(["$gt", "$gte", "$lt", "$lte", "$eq", "$ne"]), NUMBERS, max_size=2
)
FILTERS = st.fixed_dictionaries({}, optional={"n": NUMBERS | ORDERINGS, "a": PARTS})
PAGES = st.fixed_dictionaries({"limit": st.sampled_from([10, 2, 0]), "offset": st.sampled_from([0, 0, 1])})
SEARCHES = st.tuples(st.lists(LABELS, max_size=1).map(tuple), st.none() | FILTERS, st.none() | LABELS, PAGES)
LISTINGS = st.fixed_dictionaries(
    {"prefix": PATTERNS, "suffix": PATTERNS, "max_depth": st.none() | st.integers(1, 2)}
)


def plain(items):
    return [(item.namespace, item.key, item.value) for item in items]


@settings(derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck))
@given(
    st.lists(NAMESPACES, min_size=1, max_size=4),
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from("ab\0"), VALUES | st.none()), min_size=5, max_size=15
    ),
    st.lists(SEARCHES, min_size=3, max_size=5),
    st.lists(st.tuples(LISTINGS, PAGES), min_size=2, max_size=3),
)
def test_the_store_agrees_with_langgraphs_own(url, namespaces, writes, searches, listings):
    ours, theirs = stores = CellqStore(url, name=uuid4().hex, index=INDEX), InMemoryStore(index=INDEX)
    for store in stores:
        # `InMemoryStore` goes on listing a namespace that was emptied, or only looked at, so none is empty.
        store.batch([PutOp(namespace, "first", {"n": 0, "text": str(namespace)}) for namespace in namespaces])
    for number, (index, key, value) in enumerate(writes):
        namespace = namespaces[index % len(namespaces)]
        value = value and value | {"text": f"text {number}", "tags": [f"x{number}", f"y{number}"]}
        seen = [store.batch([PutOp(namespace, key, value), GetOp(namespace, key)])[1] for store in stores]
        assert plain(filter(None, seen[:1])) == plain(filter(None, seen[1:]))
    for prefix, wanted, query, page in searches:
        # Without a query the order is PostgreSQL's, and is compared with that.
        page = page if query else {"limit": 99}
        found, expected = (store.search(prefix, filter=wanted, query=query, **page) for store in stores)
        if not query:
            found, expected = (sorted(each, key=lambda i: (i.namespace, i.key)) for each in (found, expected))
        assert plain(found) == plain(expected)
        assert [item.score for item in found] == pytest.approx([item.score for item in expected])
    for listing, page in listings:
        assert ours.list_namespaces(**listing, **page) == theirs.list_namespaces(**listing, **page)


def test_a_search_of_one_namespace_never_returns_anothers_items(url, name):
    store, labels = CellqStore(url, name=name), ["john_doe", "john-doe", "foo", "foobar", "f%", "f*", "Foo"]
    store.batch([PutOp(("users", label), "key", {"of": label}) for label in labels])
    for label in labels:
        assert [item.value for item in store.search(("users", label))] == [{"of": label}]
        assert store.list_namespaces(prefix=("users", label)) == [("users", label)]
    store.delete(("users", "foo"), "key")
    assert ("users", "foo") not in store.list_namespaces()


@pytest.mark.anyio
async def test_a_value_comes_back_as_itself_or_is_refused(url, name):
    store, odd = CellqStore(url, name=name), {"text": "a\0\udc88", "big": 2**64, "float": 1.0}
    assert (await store.aget(("n",), "k"), await store.asearch(()), await store.alist_namespaces()) == (
        None,
        [],
        [],
    )
    await store.aput(("\udc88",), "\udc88", {"at": [True, None]})
    first = await store.aget(("\udc88",), "\udc88")
    await store.aput(("\udc88",), "\udc88", odd)
    (second,) = await store.asearch((), filter=odd)
    assert (first.value, second.value, second.key) == ({"at": [True, None]}, odd, "\udc88")
    assert first.created_at == second.created_at <= second.updated_at
    for bad in (float("nan"), object(), b"hi", datetime(2030, 1, 1, tzinfo=UTC), uuid4(), (1,), {1}, {1: 2}):
        with pytest.raises(InvalidRequest, match="JSON"):
            await store.aput(("n",), "k", {"a": bad})
        with pytest.raises(InvalidRequest, match="JSON"):
            await store.asearch(("n",), filter={"a": bad})
    for wanted, count in ((2**64 - 1, 1), (2**64, 0), (True, 0)):
        assert len(await store.asearch((), filter={"big": {"$gt": wanted}})) == count
    assert await store.asearch((), filter={"float": True}) == []


def test_what_is_indexed_follows_each_put(url, name):
    store = CellqStore(url, name=name, index=INDEX)
    store.put(("n",), "unindexed", {"text": "tea"})
    store.put(("n",), "unindexed", {"text": "tea"}, index=False)
    store.put(("n",), "by title", {"title": "tea", "text": "coffee"}, index=["title"])
    found = [(item.key, item.score) for item in store.search((), query="tea")]
    assert found == [("by title", pytest.approx(1)), ("unindexed", None)]
    with pytest.raises(ValueError, match="dims is 3"):
        CellqStore(url, name=name, index=INDEX | {"dims": 3}).put(("n",), "k", {"text": "tea"})


def test_the_gateways_model_finds_by_meaning(stack, name):
    embeddings = CellqEmbeddings(stack.url)
    store = CellqStore(
        stack.redis_url, name=name, index={"embed": embeddings, "dims": 384, "fields": ["text"]}
    )
    for key, text in (("money", "Revenue grew last quarter"), ("pet", "My cat sleeps all day")):
        store.put(("n",), key, {"text": text})
    assert [store.search((), query=query)[0].key for query in ("kitten", "sales")] == ["pet", "money"]
    assert len(embeddings.embed_documents(["a"] * 257)) == 257


def test_a_large_store_is_searched_in_its_cell(url, name):
    store = CellqStore(url, name=name, index=INDEX)
    store.batch([PutOp(("n", str(n % 7)), str(n), {"text": f"text {n}", "odd": n % 2}) for n in range(1200)])
    (found,) = store.batch([SearchOp(("n",), {"odd": 1}, 3, 0, "text 1101")])
    assert (found[0].key, len(found)) == ("1101", 3)


def test_reading_keeps_an_item_alive_unless_told_not_to(stack, name):
    store = CellqStore(stack.url, name=name, ttl={"default_ttl": 2 / 60})
    store.batch([PutOp((key,), key, {}, ttl=2 / 60) for key in ("got", "searched", "peeked at")])
    store.put(("default",), "default", {})
    deadline = time.monotonic() + 10
    store.put(("lasting",), "lasting", {}, ttl=None)
    while len(store.list_namespaces()) > 3 and time.monotonic() < deadline:
        store.get(("got",), "got")
        store.search(("searched",))
        store.get(("peeked at",), "peeked at", refresh_ttl=False)
        time.sleep(0.1)
    assert [item.key for item in store.search(())] == ["lasting", "searched", "got"]


def test_a_filter_may_join_others_and_lead_into_objects(url, name):
    store = CellqStore(url, name=name)
    values = {
        "ada": {"user": {"city": "Oslo", "age": 36}, "plan": "pro"},
        "bob": {"user": {"city": "Rome", "age": 51}, "plan": "pro"},
        "eve": {"user.city": "Oslo", "user": {"city": "Lima"}, "plan": "free"},
        "max": {"user": "none"},
    }
    for key, value in values.items():
        store.put(("people",), key, value)

    def keys(wanted):
        return sorted(item.key for item in store.search(("people",), filter=wanted))

    assert keys({"user.city": "Oslo"}) == ["ada", "eve"]
    assert keys({"user.age": {"$gt": 40}}) == ["bob"]
    assert keys({"$or": [{"plan": "free"}, {"user.age": 51}]}) == ["bob", "eve"]
    assert keys({"$and": [{"plan": "pro"}, {"$or": [{"user.age": 36}, {"plan": "x"}]}]}) == ["ada"]
    for wanted in ({"$not": {"plan": "pro"}}, {"$and": []}, {"$or": [{}]}, {"$or": {"plan": "pro"}}):
        with pytest.raises(InvalidRequest, match="filter"):
            keys(wanted)
    with pytest.raises(InvalidRequest, match="operators"):
        keys({"$or": [{"plan": {"$in": ["pro"]}}]})
