"""A cell's life over HTTP."""

import json
from datetime import datetime, timedelta
from uuid import UUID

import pytest

from cellq_core import __version__
from tests.integration.gateway.helpers import CELLS, Cell, ok, refused


def test_a_cellz_clients_whole_life(client, cell):
    health = {"status": "ok", "service": "cellz", "server": "cellq", "version": __version__}
    assert ok(client.get("/health")) == health
    created = cell.create(name="Agent", metadata={"model": "m"})
    assert (created["name"], created["status"], created["event_sequence"]) == ("Agent", "active", 0)

    first = cell.say("Refactor this", turn_id="t1")
    assert (first["sequence"], first["cell_id"], first["turn_id"]) == (1, cell.id, "t1")
    ok(cell.post("/events", event_type="tool_call", payload={"tool": "read_file"}, turn_id=None), 201)
    cell.say("Done", "agent_message")
    messages = ok(cell.get("/messages"))["messages"]
    assert [(m["role"], m["content"]) for m in messages] == [("user", "Refactor this"), ("assistant", "Done")]
    assert messages[0] == {
        "id": first["id"],
        "role": "user",
        "content": "Refactor this",
        "created_at": first["created_at"],
        "sequence": 1,
    }

    assert ok(cell.post("/kv", key="plan", value=["a", "b"]))["status"] == "ok"
    assert ok(cell.get("/kv")) == {"kv": {"plan": ["a", "b"]}}
    checkpoint = ok(cell.post("/checkpoints", label="before"), 201)["checkpoint"]
    assert (checkpoint["sequence"], checkpoint["label"]) == (3, "before")
    assert ok(cell.post_text("/backup", b"")) == {"status": "backed_up"}
    restored = ok(cell.post("/restore", checkpoint_id=checkpoint["id"]))
    assert restored.pop("undo_checkpoint_id")
    assert restored == {"status": "restored", "target_sequence": 3}
    assert ok(cell.post_text("/evict", b"")) == {"status": "evicted"}
    assert ok(cell.get())["cell"]["event_sequence"] == 4

    batch = [{"event_type": "user_message", "payload": {"content": n}, "turn_id": None} for n in "abc"]
    assert [e["sequence"] for e in ok(cell.post("/events/batch", events=batch), 201)["events"]] == [5, 6, 7]
    export = ok(cell.get("/export"))["export"]
    assert (export["meta"]["id"], export["kv"]) == (cell.id, {"plan": ["a", "b"]})
    assert [len(export[part]) for part in ("events", "messages", "checkpoints")] == [7, 5, 1]


@pytest.mark.parametrize("body", [b"", b"{}", b'\xef\xbb\xbf{"id":null,"name":null,"metadata":null}'])
def test_a_cell_needs_no_fields(client, body):
    cell = ok(client.post(CELLS, content=body), 201)["cell"]
    assert UUID(cell["id"]).version == 7
    assert (cell["name"], cell["metadata"], cell["kind"]) == (cell["id"], {}, "session")


def test_a_cell_is_created_once_and_can_be_made_anew_after_its_deletion(client, cell):
    cell.create()
    refused(client.post(CELLS, json={"id": cell.id}), 409, "cell_exists")
    cell.say("old")
    assert ok(cell.delete(), 204) is None
    refused(cell.delete(), 404, "cell_not_found")
    assert cell.create()["event_sequence"] == 0


@pytest.mark.parametrize(
    "route", ["", "/events", "/messages", "/context", "/kv", "/kv/k", "/checkpoints", "/branches", "/export"]
)
def test_reading_a_missing_cell_is_404(cell, route):
    refused(cell.get(route), 404, "cell_not_found")


@pytest.mark.parametrize(
    "route", ["/fork", "/checkpoints", "/reopen", "/backup", "/evict", "/tokens", "/redact"]
)
def test_only_appends_and_kv_writes_create_a_cell(cell, route):
    refused(cell.post(route, **{"sequences": [1]} if route == "/redact" else {}), 404, "cell_not_found")
    refused(cell.get(), 404, "cell_not_found")


@pytest.mark.parametrize(
    "segment", ["%2E", "%2E%2E", "a%0Ab", "%1Fmemories", "%FF", "%ED%B2%88", "x" * 513, ""]
)
def test_a_bad_id_in_a_path_is_400(client, segment):
    event = {"event_type": "note", "payload": 1}
    refused(client.post(f"{CELLS}/{segment}/events", json=event), 400, "invalid_request")


@pytest.mark.parametrize("bad", ["", "..", "\x1fmemories", 7])
def test_a_bad_id_in_a_body_is_400(client, cell, bad):
    cell.create()
    refused(client.post(CELLS, json={"id": bad}), 400, "invalid_request")
    refused(cell.post("/fork", id=bad), 400, "invalid_request")


def test_unknown_paths_and_methods_get_json_errors(client, cell):
    refused(client.get("/api/v1/nothing"), 404, "not_found")
    answer = client.put(cell.path)
    refused(answer, 405, "method_not_allowed")
    assert answer.headers["allow"] == "DELETE, GET, PATCH"
    assert client.head("/health").status_code == 200


def test_a_patch_changes_only_what_it_names(cell):
    cell.create(name="n", metadata={"a": 1}, ttl_seconds=1000)
    changed = ok(cell.patch(metadata={"b": 2}, summary="s"))["cell"]
    assert (changed["name"], changed["metadata"], changed["summary"]) == ("n", {"b": 2}, "s")
    assert changed["expires_at"] > changed["created_at"]
    cleared = ok(cell.patch(ttl_seconds=None))["cell"]
    assert (cleared["expires_at"], cleared["metadata"], cleared["summary"]) == (None, {"b": 2}, "s")
    refused(cell.patch(ttl_seconds=0), 400, "invalid_request")


def test_a_closed_cell_takes_no_history_until_it_is_reopened(cell):
    cell.say("a")
    refused(cell.post("/close", outcome="open"), 400, "invalid_request")
    closed = ok(cell.post("/close", outcome="success", summary="done"))["cell"]
    assert (closed["status"], closed["outcome"], closed["summary"]) == ("terminated", "success", "done")
    refused(cell.post("/events", event_type="note", payload=1), 409, "cell_closed")
    refused(cell.post("/kv", key="k", value=1), 409, "cell_closed")
    refused(cell.post("/restore", sequence=0), 409, "cell_closed")
    ok(cell.patch(name="still fine"))
    assert ok(cell.post("/fork"), 201)["cell"]["status"] == "active"
    assert ok(cell.post("/reopen"))["cell"]["outcome"] == "open"
    assert cell.say("b")["sequence"] == 2


def test_a_fork_copies_up_to_its_point(client, cell):
    first = cell.say("a")
    checkpoint = ok(cell.post("/checkpoints"), 201)["checkpoint"]
    cell.say("b")
    for point in ({"sequence": 1}, {"event_id": first["id"]}, {"checkpoint_id": checkpoint["id"]}):
        child = ok(cell.post("/fork", name="child", **point), 201)["cell"]
        assert (child["name"], child["forked_from"]) == ("child", {"cell_id": cell.id, "sequence": 1})
        assert Cell(client, child["id"]).contents() == ["a"]
    refused(cell.post("/fork", sequence=1, event_id=first["id"]), 400, "invalid_request")
    refused(cell.post("/fork", sequence=9), 404, "entry_not_found")
    refused(cell.post("/fork", checkpoint_id="none"), 404, "checkpoint_not_found")
    refused(cell.post("/fork", id=cell.id), 409, "cell_exists")


def test_a_redaction_names_the_forks_that_it_does_not_reach(client, cell):
    cell.say("secret")
    ok(cell.post("/kv", key="k", value="secret"))
    child = Cell(client, ok(cell.post("/fork"), 201)["cell"]["id"])
    assert ok(cell.post("/redact", sequences=[1], keys=["k"])) == {"forks": [child.id], "trashed_forks": []}
    assert "secret" not in cell.get("/export").text
    assert child.contents() == ["secret"]


def test_a_listing_filters_and_pages_newest_first(client, cell):
    cells = [Cell(client, f"{cell.id}{n}") for n in range(5)]
    made = [each.create(caller_id=f"caller-{n % 2}") for n, each in enumerate(cells)]
    Cell(client, f"{cell.id}t").create(kind="thread")
    ok(cells[0].post("/close", outcome="failure"))

    def page(**query):
        return ok(client.get(CELLS, params={"id_prefix": cell.id, **query}))

    def listed(**query):
        return "".join(each["id"][-1] for each in page(**query)["cells"])

    assert (listed(), listed(kind="*"), listed(kind="thread")) == ("43210", "t43210", "t")
    assert (listed(caller_id="caller-1"), listed(caller_id="caller")) == ("31", "")
    assert (listed(outcome="failure"), listed(open_only="true")) == ("0", "4321")
    moment = made[2]["created_at"]
    assert "2" in listed(since=moment, until=moment)
    assert "2" not in listed(since=(datetime.fromisoformat(moment) + timedelta(microseconds=1)).isoformat())
    assert listed(until="2001-01-01") == ""
    first = page(limit=3)
    assert listed(limit=3, cursor=first["next_cursor"]) == "10"
    assert page(limit=3, cursor=first["next_cursor"])["next_cursor"] is None


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "cursor=x", "since=soon", "outcome=x", "kind=%FF"])
def test_a_bad_listing_query_is_400(client, query):
    refused(client.get(f"{CELLS}?{query}"), 400, "invalid_request")


def test_an_export_imports_whole_or_in_parts(client, cell):
    cell.say("a")
    cell.say("x" * 5_000_000)
    ok(cell.post("/restore", sequence=1))
    document = cell.get("/export").content
    whole, pieced = Cell(client, f"{cell.id}-whole"), Cell(client, f"{cell.id}-pieced")
    assert ok(whole.post_text("/import", document), 201)["cell"]["id"] == whole.id
    parts = [
        ok(pieced.post_text("/import/parts", part), 201)["part"] for part in (document[:9], document[9:])
    ]
    ok(pieced.post("/import/finish", parts=parts), 201)
    for copy in (whole, pieced):
        assert (copy.contents(), copy.sequences(branch="all")) == (["a"], [1, 2, 3])
    refused(whole.post_text("/import", document), 409, "cell_exists")


@pytest.mark.parametrize("document", [b"", b"not json", json.dumps({"export": {"events": 3}}).encode()])
def test_a_bad_import_creates_nothing(cell, document):
    refused(cell.post_text("/import", document), 400, "invalid_request")
    refused(cell.post("/import/finish", parts=["no-such-part"]), 400, "invalid_request")
    refused(cell.get(), 404, "cell_not_found")


def test_a_create_or_fork_without_an_id_repeats_as_the_same_cell(client, cell):
    key = {"Idempotency-Key": cell.path}
    assert ok(client.post(CELLS, headers=key), 201) == ok(client.post(CELLS, headers=key), 201)
    refused(client.post(CELLS, headers=key, json={"name": "other"}), 422, "idempotency_mismatch")
    cell.say("a")
    key = {"Idempotency-Key": f"fork of {cell.path}"}
    child = ok(cell.post("/fork", key), 201)
    ok(cell.delete(headers=key), 204)
    ok(cell.delete(headers=key), 204)
    assert ok(cell.post("/fork", key), 201) == child


def test_the_gateway_reports_on_itself_and_the_shards(client, cell):
    cell.say("a")
    assert ok(client.get("/ready")) == {"status": "ready"}
    assert ok(client.get("/api/v1/whoami")) == {"workspace": "default", "role": "operator"}
    assert {shard["state"] for shard in ok(client.get("/api/v1/cluster"))["shards"]} == {"serving"}
    metrics = client.get("/metrics").text
    assert 'cellq_requests_total{method="POST",route="/api/v1/cells/{id}/events",status="201"}' in metrics
    assert 'cellq_request_seconds_count{method="POST",route="/api/v1/cells/{id}/events"}' in metrics
    assert 'cellq_shard_backlog_bytes{shard="0"}' in metrics
    assert cell.id[5:15] not in metrics
