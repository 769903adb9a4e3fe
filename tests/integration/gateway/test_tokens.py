"""What a cell token opens, and what it shows there. An open gateway holds a token to its limits too."""

import json
from urllib.parse import quote

import pytest

from cellq import Client, Forbidden
from cellq_gateway.routing import route_table
from tests.integration.gateway.helpers import Cell, attempt, http, ok, receive, refused

EVENTS = {"/events", "/turns", "/messages", "/context", "/search", "/stream", "/ws"}
NO_EVENTS = {"/kv", "/kv/{key}", "/documents/read", "/lock", "/wakes", "/checkpoints", "/branches"}
UNFILTERED = {"", "/read", "/export", "/file"}
SHOWN = ["user_message", "it's ?3"]


def token_for(cell, **fields):
    return ok(cell.post("/tokens", **fields), 201)["token"]


@pytest.fixture
def chat(cell):
    """Events 2, 5 and 6 are of the types in `SHOWN`."""
    cell.say("word secret", "system_message")
    cell.say("word one")
    cell.say("word secret", "agent_message")
    ok(cell.post("/events", event_type="compaction", payload={"summary": "word secret"}), 201)
    cell.say("word two")
    cell.say("word three", SHOWN[1])
    cell.say("word secret", "tool_result")
    ok(cell.patch(summary="secret"))
    return cell


@pytest.mark.parametrize(
    ("fields", "opened"),
    [
        ({}, EVENTS),
        ({"scope": "streams"}, set()),
        ({"scope": "all"}, EVENTS | NO_EVENTS | UNFILTERED),
        ({"event_types": SHOWN}, EVENTS),
        ({"scope": "all", "event_types": SHOWN}, EVENTS | NO_EVENTS),
    ],
)
def test_a_token_opens_these_routes_and_no_other(chat, fields, opened):
    token, found = token_for(chat, **fields), set()
    for route in route_table():
        if route.needs != "public":
            wanted = {"q": "word", "since": 0}
            query = {
                f.label: wanted[f.label] for f in getattr(route.query, "fields", ()) if f.label in wanted
            }
            status, text = attempt(
                chat.client, route, quote(chat.id, safe=""), params=query | {"token": token}
            )
            if status != 403:
                assert (route.needs, status in (200, 400, 404)) == ("read", True), route.path
                assert "event_types" not in fields or "secret" not in text, route.path
                found.add(route.path.removeprefix("/api/v1/cells/{id}"))
    assert found == opened


def test_pages_are_cut_after_the_hidden_events_are_left_out(chat):
    token = token_for(chat, event_types=SHOWN)

    def page(route, **query):
        body = ok(chat.get(route, token=token, **query))
        has_more = body.pop("has_more")
        return [each["sequence"] for each in body.popitem()[1]], has_more

    for route, query in (("/events", {}), ("/turns", {}), ("/search", {"q": "word"})):
        assert page(route, limit=2, **query) == ([2, 5], True)
        assert page(route, limit=1, since=5, **query) == ([6], False)
        assert page(route, event_type="user_message", **query) == ([2, 5], False)
        assert page(route, event_type="agent_message", **query) == ([], False)
    assert page("/events", limit=1, order="desc") == ([6], True)
    ok(chat.post("/restore", sequence=3))
    assert [page("/events"), page("/events", branch="all")] == [([2], False), ([2, 5, 6], False)]


def test_a_page_of_the_newest_events_is_filtered_too(cell):
    cell.say("shown")
    token = token_for(cell, event_types=SHOWN)
    ok(cell.post("/evict"))
    cell.say("secret", "note")
    assert cell.sequences(token=token, order="desc", limit=1) == [1]


@pytest.mark.parametrize("route", ["/events", "/turns"])
def test_a_page_names_the_caller_only_to_who_may_read_the_description(stack, cell, route):
    owned = Cell(cell.client, f"{cell.id}-owned")
    owned.create(caller_id="user-7")
    owned.say("Hello")
    with Client(stack.url) as client:
        pages = [client.cell(owned.id).events(with_caller=asked) for asked in (True, False)]
    assert [page.caller_id for page in pages] == ["user-7", None]
    for query in ({}, {"order": "desc", "limit": 1}):
        assert "caller_id" not in ok(owned.get(route, **query))
        asking = query | {"with_caller": "true"}
        assert ok(owned.get(route, token=token_for(owned, scope="all"), **asking))["caller_id"] == "user-7"
        for fields in ({}, {"scope": "all", "event_types": SHOWN}):
            refused(owned.get(route, token=token_for(owned, **fields), **asking), 403, "forbidden")


def test_messages_and_context_are_made_of_the_shown_events(chat):
    def contents(route, event_types, **query):
        body = ok(chat.get(route, token=token_for(chat, event_types=event_types), **query))
        return [message["content"] for message in body["messages"]]

    assert contents("/messages", SHOWN) == contents("/context", SHOWN) == ["word one", "word two"]
    assert contents("/context", SHOWN, max_messages=1) == ["word two"]
    assert contents("/context", ["user_message", "compaction"]) == ["word secret", "word two"]
    assert contents("/context", ["system_message"]) == ["word secret"]
    assert (
        "secret"
        not in chat.get("/context", token=token_for(chat, event_types=SHOWN), format="anthropic").text
    )


def test_streams_pass_over_hidden_events_and_resume_after_them(chat):
    token = token_for(chat, event_types=SHOWN)
    with (
        chat.stream(token=token, since=0, bookmarks=True) as stream,
        chat.socket(token=token, since=0) as socket,
        chat.stream(token=token, since=0, event_type=["agent_message"]) as of_hidden_type,
    ):
        assert stream.sequences(3) == [receive(socket)["data"]["sequence"] for _ in range(3)] == [2, 5, 6]
        bookmark = stream.block()["id"]
        chat.say("secret", "note")
        chat.say("live")
        assert stream.sequences(1) == [receive(socket)["data"]["sequence"]] == [9]
        with chat.stream({"Last-Event-ID": bookmark}, token=token) as resumed:
            assert (bookmark[:2], resumed.sequences(1)) == ("7:", [9])
        chat.delete()
        assert [block for block in of_hidden_type.rest() if "data" in block] == []


def test_the_client_and_the_command_issue_tokens_that_work_as_bearer(stack, chat):
    printed = stack.cli("token", chat.id, "--scope", "all", "--event-type", "user_message", "--json").stdout
    with Client(stack.url) as issuer:
        issued = issuer.cell(chat.id).token(scope="all", event_types="user_message")
    for token in (issued, json.loads(printed)["token"]):
        with Client(stack.url, api_key=token) as client:
            cell = client.cell(chat.id)
            assert ([event.sequence for event in cell.events()], cell.kv()) == ([2, 5], {})
            with pytest.raises(Forbidden, match="event_types"):
                cell.export()
    with http(stack.url, token_for(chat)) as page:
        assert "scope" in refused(Cell(page, chat.id).get("/kv"), 403, "forbidden")


@pytest.mark.parametrize("fields", [{"event_types": []}, {"event_types": [""]}, {"scope": "kv"}])
def test_a_limit_that_makes_no_sense_is_refused(chat, fields):
    refused(chat.post("/tokens", **fields), 400, "invalid_request")
