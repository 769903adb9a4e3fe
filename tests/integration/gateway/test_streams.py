"""Following a cell by SSE and WebSocket."""

import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.integration.gateway.helpers import metric, ok, receive, refused
from tests.support.programs import wait_until


def append(content, **fields):
    event = {"action": "append_event", "event_type": "user_message", "payload": {"content": content}}
    return json.dumps(event | fields)


def test_a_stream_without_since_is_live_and_says_where_it_starts(cell):
    cell.say("past")
    with cell.stream() as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        assert stream.block() == {"": f"start 1 {stream.headers['x-cellq-incarnation']}"}
        event = cell.say("now")
        block = stream.block()
    assert (block["id"], block["event"], json.loads(block["data"])) == ("2", "user_message", event)


def test_a_stream_waits_for_its_cell_and_then_names_its_incarnation(cell):
    with cell.stream(named="false") as stream:
        assert stream.block() == {"": "start 0 0"}
        cell.fill(2)
        word, start, incarnation = stream.block()[""].split()
        assert (word, start) == ("start", "0")
        assert int(incarnation) > 0
        assert stream.block().keys() == {"id", "data"}


def test_a_stream_of_some_types_gives_only_those_and_its_bookmarks_pass_the_rest(cell):
    cell.say("wanted")
    cell.fill(2)
    with cell.stream(since=0, event_type=["user_message", "a,b"], bookmarks="true") as stream:
        assert [stream.block()["id"].partition(":")[0] for _ in range(3)] == ["0", "1", "3"]
    with cell.socket(since=1, event_type="user_message") as socket:
        event = cell.say("later")
        assert receive(socket)["data"] == event


def test_last_event_id_wins_over_since(cell):
    cell.fill(4)
    with cell.stream({"Last-Event-ID": "2"}, since=0) as stream:
        assert stream.sequences(2) == [3, 4]
    answer = cell.client.get(f"{cell.path}/stream", headers={"Last-Event-ID": "x"})
    refused(answer, 400, "invalid_request")


def test_a_stream_cannot_start_past_the_end(cell):
    cell.fill(1)
    refused(cell.get("/stream", since=2), 409, "sequence_conflict")
    with pytest.raises(InvalidStatus) as refusal:
        cell.socket(since=2)
    assert json.loads(refusal.value.response.body)["code"] == "sequence_conflict"


def test_a_restore_reaches_open_and_resumed_streams_once(cell):
    cell.fill(2)
    with cell.stream(since=0) as stream:
        ok(cell.post("/restore", sequence=1))
        cell.fill(1)
        seen = stream.events(4)
    assert [(e["sequence"], e["event_type"]) for e in seen] == list(
        enumerate(["note", "note", "rewound", "note"], 1)
    )
    with cell.stream(since=1) as resumed:
        assert resumed.events(3) == seen[1:]


def test_a_stream_resumes_far_behind_without_a_gap(cell):
    cell.fill(2000, "x" * 500)
    with cell.stream(since=0) as stream, cell.socket(since=1) as socket:
        cell.fill(5)
        assert stream.sequences(2005) == list(range(1, 2006))
        assert [receive(socket)["data"]["sequence"] for _ in range(2004)] == list(range(2, 2006))


def test_framing_survives_pretty_payloads_and_odd_types(cell):
    text = '{"event_type": " a: é",\r\n "payload": {\n\n"x": "1\u2028data: 2"\r}\n}'
    with cell.stream() as stream:
        event = ok(cell.post_text("/events", text.encode()), 201)["event"]
        block = next(block for block in iter(stream.block, None) if "data" in block)
    assert (block["event"], json.loads(block["data"])) == (" a: é", event)


def test_deleting_a_cell_ends_its_streams_and_their_resumption(cell):
    cell.fill(1)
    with cell.stream() as stream, cell.socket() as socket:
        incarnation = stream.headers["x-cellq-incarnation"]
        ok(cell.delete(), 204)
        cell.fill(3)
        assert stream.rest() == [{"": f"start 1 {incarnation}"}, {"": "deleted"}]
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv(30)
        assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (1000, "deleted")
    with cell.stream(since=1, incarnation=incarnation) as resumed:
        assert resumed.rest() == [{"": "deleted"}]


def blocks_of(cell, count, **query):
    with cell.stream(since=0, **query) as stream:
        stream.block()
        return [stream.block() for _ in range(count)]


def resume(cell, last_id, **query):
    """Only the status and the error, so that a stream which wrongly opens is not waited for."""
    path, headers = f"{cell.path}/stream", {"Last-Event-ID": last_id}
    with cell.client.stream("GET", path, headers=headers, params=query) as response:
        return response.status_code, response.is_error and json.loads(response.read())["code"]


@pytest.mark.parametrize("new_events", [0, 1, 2, 4])
def test_an_id_from_a_deleted_cell_does_not_resume_in_the_next(cell, new_events):
    for _ in range(2):
        cell.fill(2)
        last_id = blocks_of(cell, 2)[-1]["id"]
        ok(cell.delete(), 204)
        if new_events:
            cell.fill(new_events)
        assert resume(cell, last_id) == (409, "sequence_conflict")
        cell.delete()


def test_a_cell_that_was_made_again_gives_ids_that_resume_in_it(cell):
    cell.fill(2)
    ok(cell.delete(), 204)
    first, second, *_ = (cell.say(n) for n in range(4))
    ids = [block["id"] for block in blocks_of(cell, 4)]
    assert ids == [f"1:{first['id']}", f"2:{second['id']}", "3", "4"]
    for seen, last_id in enumerate(["0", *ids[:3]]):
        with cell.stream({"Last-Event-ID": last_id}, since=2, since_id="overruled") as stream:
            assert stream.sequences(1) == [seen + 1]
    assert resume(cell, "1", incarnation=stream.headers["x-cellq-incarnation"]) == (200, False)


def test_a_token_for_the_new_cell_does_not_vouch_for_an_id_from_the_old(cell):
    cell.fill(1)
    ok(cell.delete(), 204)
    cell.fill(2)
    assert resume(cell, "1", token=ok(cell.post("/tokens"), 201)["token"]) == (409, "sequence_conflict")


def test_since_id_is_held_against_the_event_at_since(cell):
    first, second = cell.say("one"), cell.say("two")
    with (
        cell.stream(since=1, since_id=first["id"]) as stream,
        cell.socket(since=1, since_id=first["id"]) as ws,
    ):
        assert stream.events(1) == [receive(ws)["data"]] == [second]
    refused(cell.get("/stream", since=1, since_id=second["id"]), 409, "events_lost")
    for query in ({"since_id": first["id"]}, {"since": 1, "since_id": ""}, {"since": 0, "since_id": "x"}):
        refused(cell.get("/stream", **query), 400, "invalid_request")
    for last_id in ("1:", ":x", "1:%ff", "1:%0a", f"{2**70}:x"):
        assert resume(cell, last_id) == (400, "invalid_request")


def test_an_imported_events_id_may_be_any_text(cell):
    cell.fill(2)
    document = ok(cell.get("/export"))
    document["export"]["events"][0]["id"] = ' a:"é\\%41\u2028'
    ok(cell.delete(), 204)
    ok(cell.post("/import", **document), 201)
    with cell.stream({"Last-Event-ID": blocks_of(cell, 1)[0]["id"]}) as stream:
        assert stream.sequences(1) == [2]


def test_bookmarks_give_a_full_id_at_the_start_and_after_events(cell):
    past = cell.say("past")
    with cell.stream(bookmarks="true") as stream:
        assert stream.block()["id"] == f"1:{past['id']}"
        now = cell.say("now")
        assert [stream.block()["id"], stream.block()] == ["2", {"id": f"2:{now['id']}"}]


def test_a_stream_whose_client_left_is_let_go(client, cell):
    with cell.stream(), cell.socket():
        assert metric(client, "cellq_open_streams") >= 2
    wait_until(lambda: metric(client, "cellq_open_streams") == 0, "the streams to close", 10)


def test_a_socket_appends_in_order_and_answers_pings(cell):
    with cell.socket() as socket:
        for n in range(5):
            socket.send(append(n, turn_id="t"))
        events = [receive(socket) for _ in range(5)]
        assert [(e["type"], e["data"]["payload"]["content"]) for e in events] == [
            ("event", n) for n in range(5)
        ]
        socket.send('{"action":"get_meta"}')
        socket.send(b'{"action":"ping"}')
        assert receive(socket) == {"type": "pong"}


def test_appends_sent_just_before_a_close_are_made(cell):
    cell.create()
    with cell.socket() as socket:
        for n in range(20):
            socket.send(append(n))
    wait_until(lambda: cell.contents() == list(range(20)), "every append", 20)


def test_a_bad_message_gets_an_error_and_the_socket_stays_open(cell):
    with cell.socket() as socket:
        for text, code in [
            ("not json", "invalid_request"),
            ('{"action":"dance"}', "invalid_request"),
            ('{"action":"append_event"}', "invalid_request"),
            (append(float("nan")), "invalid_request"),
            (append("a", expected_sequence=4), "sequence_conflict"),
            (append("a").replace('"a"', "[" * 300 + "]" * 300), "too_large"),
        ]:
            socket.send(text)
            error = receive(socket)
            assert (error["type"], error["code"]) == ("error", code)
        socket.send(append("fine"))
        assert receive(socket)["data"]["sequence"] == 1


def test_the_socket_route_explains_itself_over_plain_http(cell):
    assert "WebSocket" in refused(cell.get("/ws"), 400, "invalid_request")
