"""Events, KV, checkpoints and branches over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.gateway.helpers import ok, refused

NOTE = {"event_type": "note", "payload": 1}


def test_events_are_filtered_before_they_are_limited(cell):
    for n in range(6):
        cell.say(n, "odd" if n % 2 else "even", turn_id=f"t{n // 3}")
    assert cell.sequences(since=2, before=5) == [3, 4]
    assert cell.sequences(order="desc", limit=2) == [6, 5]
    assert cell.sequences(event_type="odd", limit=2) == [2, 4]
    assert cell.sequences(turn_id="t1", since=-1) == [4, 5, 6]
    assert [ok(cell.get("/events", limit=limit))["has_more"] for limit in (5, 6)] == [True, False]


def test_a_page_has_500_events_unless_all_are_asked_for(cell):
    cell.fill(501)
    assert (len(cell.sequences()), len(cell.sequences(limit=-1))) == (500, 501)


@pytest.mark.parametrize("query", [{"since": "x"}, {"order": "up"}, {"branch": "x"}, {"limit": 2**70}])
def test_a_bad_query_is_400_and_names_its_parameter(cell, query):
    assert next(iter(query)) in refused(cell.get("/events", **query), 400, "invalid_request")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"event_type":"a"}', "payload"),
        (b'{"event_type":"","payload":1}', "empty"),
        (b'{"event_type":"a\\nb","payload":1}', "control"),
        (b'{"event_type":"rewound","payload":1}', "restore"),
        (b'{"event_type":"%b","payload":1}' % (b"x" * 129), "128"),
        (b'{"event_type":"a","payload":1,"expected_sequence":99999999999999999999}', "expected_sequence"),
        (b'{"event_type":"a","payload":"\xff"}', "not valid JSON"),
        (b'{"event_type":"a","payload":', "not valid JSON"),
        (b"[]", "object"),
    ],
)
def test_a_bad_append_is_400_and_stores_nothing(cell, body, cause):
    assert cause in refused(cell.post_text("/events", body), 400, "invalid_request")
    refused(cell.get(), 404, "cell_not_found")


def test_a_batch_is_all_or_nothing_and_may_be_empty(cell):
    assert ok(cell.post("/events/batch", events=[]), 201) == {"events": []}
    refused(cell.post("/events/batch", events=[NOTE, NOTE | {"event_type": ""}]), 400, "invalid_request")
    refused(cell.post("/events/batch", events=[NOTE], expected_sequence=3), 409, "sequence_conflict")
    refused(cell.post("/events/batch", events=[NOTE] * 10_001), 413, "too_large")
    cell.fill(2)
    assert cell.sequences() == [1, 2]


def test_of_writers_that_expect_the_same_sequence_one_wins(cell):
    cell.say("a")
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: cell.post("/events", expected_sequence=1, **NOTE), range(8))
        assert sorted(answer.status_code for answer in answers) == [201] + [409] * 7


def test_an_event_with_a_known_key_is_not_added_again(cell):
    assert cell.say("a", key="k") == cell.say("b", key="k")
    assert cell.contents() == ["a"]


def test_a_parent_sequence_starts_a_sibling_branch(cell):
    cell.say("a")
    cell.say("b")
    assert cell.say("c", parent_sequence=1)["parent_sequence"] == 1
    assert cell.contents() == ["a", "c"]
    branches = ok(cell.get("/branches"))["branches"]
    assert sorted((each["head_sequence"], each["active"]) for each in branches) == [(2, False), (3, True)]
    refused(cell.post("/events", parent_sequence=9, **NOTE), 404, "entry_not_found")


def test_a_restore_rewinds_messages_and_kv_and_survives_eviction(cell):
    ok(cell.post("/kv", key="k", value="at A"))
    cell.say("A")
    ok(cell.post("/kv", key="k", value="at B"))
    cell.say("B")
    ok(cell.post("/restore", sequence=1))
    cell.say("C")
    ok(cell.post("/evict"))
    assert (cell.contents(), ok(cell.get("/kv"))["kv"]) == (["A", "C"], {"k": "at A"})
    assert (cell.sequences(), cell.sequences(branch="all")) == ([1, 3, 4], [1, 2, 3, 4])


def test_a_restore_needs_one_known_point(cell):
    cell.say("a")
    checkpoint = ok(cell.post_text("/checkpoints", b""), 201)["checkpoint"]
    assert checkpoint["label"] == "manual"
    assert ok(cell.get("/checkpoints")) == {"checkpoints": [checkpoint]}
    refused(cell.post("/restore"), 400, "invalid_request")
    refused(cell.post("/restore", sequence=1, checkpoint_id=checkpoint["id"]), 400, "invalid_request")
    refused(cell.post("/restore", checkpoint_id="none"), 404, "checkpoint_not_found")
    refused(cell.post("/restore", sequence=2), 404, "entry_not_found")
    refused(cell.post("/restore", sequence=1, expected_sequence=0), 409, "sequence_conflict")


def test_kv_has_versions_and_any_text_as_a_key(cell):
    version = ok(cell.post("/kv", key="a/b 会?", value=None, expected_version=0))["version"]
    route = "/kv/a%2Fb%20%E4%BC%9A%3F"
    assert ok(cell.get(route)) == {"key": "a/b 会?", "value": None, "version": version}
    refused(cell.post("/kv", key="a/b 会?", value=1, expected_version=0), 409, "version_conflict")
    assert ok(cell.post("/kv", key="a/b 会?", value=1, expected_version=version))["version"] > version
    ok(cell.delete(route), 204)
    refused(cell.get(route), 404, "key_not_found")
    assert ok(cell.get())["cell"]["event_sequence"] == 0


def tool_exchange(cell, output):
    ok(
        cell.post("/events", event_type="tool_call", payload={"call_id": "c", "tool": output, "args": {}}),
        201,
    )
    ok(cell.post("/events", event_type="tool_result", payload={"call_id": "c", "output": output}), 201)


def test_a_short_context_has_no_result_without_its_call(cell):
    cell.say("question")
    tool_exchange(cell, "found")
    cell.say("answer", "agent_message")
    assert ok(cell.get("/context", max_messages=2))["messages"] == [
        {"role": "assistant", "content": "answer"}
    ]


def test_a_repeated_call_id_pairs_each_result_with_its_own_call(cell):
    tool_exchange(cell, "first")
    tool_exchange(cell, "second")
    messages = ok(cell.get("/context"))["messages"]
    names = [
        m["content"] if m["role"] == "tool" else m["tool_calls"][0]["function"]["name"] for m in messages
    ]
    assert names == ["first", "first", "second", "second"]


def test_a_repeat_gets_the_first_result_and_another_request_gets_422(cell):
    key = {"Idempotency-Key": "k"}
    first = ok(cell.post_text("/events", b'{"event_type":"a","payload":{"x":1,"y":2}}', key), 201)
    assert ok(cell.post_text("/events", b'{"payload": {"y":2, "x":1}, "event_type":"a"}', key), 201) == first
    refused(cell.post("/events", key, event_type="a", payload=0), 422, "idempotency_mismatch")
    refused(cell.post("/kv", key, key="a", value=0), 422, "idempotency_mismatch")
    refused(cell.post("/events", {"Idempotency-Key": "k" * 256}, **NOTE), 400, "invalid_request")
    assert cell.sequences() == [1]


def test_a_repeat_of_a_refused_write_is_refused_again(cell):
    key = {"Idempotency-Key": "k"}
    refused(cell.post("/events", key, expected_sequence=1, **NOTE), 409, "sequence_conflict")
    cell.say("a")
    refused(cell.post("/events", key, expected_sequence=1, **NOTE), 409, "sequence_conflict")


@pytest.mark.parametrize(("route", "body"), [("/events", NOTE), ("/events/batch", {"events": [NOTE]})])
def test_a_queued_append_gives_the_key_that_fetches_its_result(cell, route, body):
    answer = cell.post(route, {"Prefer": "wait=1, Respond-Async"}, **body)
    queued = ok(answer, 202)
    assert (queued["status"], answer.headers["preference-applied"]) == ("queued", "respond-async")
    assert cell.sequences() == [1]
    ok(cell.post(route, {"Idempotency-Key": queued["idempotency_key"]}, **body), 201)
    assert cell.sequences() == [1]
