"""Values and ids that other stores mangle."""

import json

import pytest

from tests.integration.gateway.helpers import CELLS, Cell, ok, receive, refused
from tests.support.programs import paths_in


@pytest.mark.parametrize(
    "text", [rb'"a\u0000b"', rb'"\udc88"', b"18446744073709551616", b"1.0", b'{"b":1,"a":2}', b"1e999"]
)
def test_a_value_comes_back_as_it_was_sent(client, cell, text):
    value = b'{"content":%b}' % text
    ok(client.post(CELLS, content=b'{"id":%b,"metadata":%b}' % (json.dumps(cell.id).encode(), value)), 201)
    with cell.stream() as live, cell.socket() as socket:
        ok(cell.post_text("/events", b'{"event_type":"user_message","payload":%b}' % value), 201)
        live.block()
        assert value.decode() in live.block()["data"]
        assert value.decode() in socket.recv(30)
    ok(cell.post_text("/kv", b'{"key":"k","value":%b}' % value))
    for route in ("", "/events", "/kv", "/kv/k"):
        assert value in cell.get(route).content
    assert b'"content":%b' % text in cell.get("/messages").content
    assert value in client.get(CELLS, params={"id_prefix": cell.id}).content
    export = ok(cell.get("/export"))["export"]
    assert (
        export["meta"]["metadata"] == export["events"][0]["payload"] == export["kv"]["k"] == json.loads(value)
    )
    with cell.stream(since=0) as replay:
        assert replay.events(1)[0]["payload"] == json.loads(value)


def test_nan_is_refused_by_name(client, cell):
    for answer in (
        cell.post_text("/events", b'{"event_type":"a","payload":{"x": NaN}}'),
        cell.post_text("/kv", b'{"key":"a","value":NaN}'),
        client.post(CELLS, content=b'{"id":%b,"metadata":[NaN]}' % json.dumps(cell.id).encode()),
    ):
        assert "NaN" in refused(answer, 400, "invalid_request")
    refused(cell.get(), 404, "cell_not_found")


def test_awkward_ids_are_separate_cells_and_never_file_names(stack, client):
    cells = [
        Cell(client, name) for name in ("a:b", "a/b", "../x", "a[b]", "A", "a", "会话 1", "a%2Fb", "a+b")
    ]
    beside_the_data = set(stack.data.parent.iterdir())
    for cell in cells:
        cell.delete()
        assert cell.say(cell.id)["cell_id"] == cell.id
    ok(cells[2].post("/backup"))
    assert [cell.contents() for cell in cells] == [[cell.id] for cell in cells]
    assert set(stack.data.parent.iterdir()) == beside_the_data
    assert not {"x", "b", "a:b", "会话 1"} & {path.stem for path in paths_in(stack.data)}


def test_a_three_megabyte_value_is_stored_read_streamed_and_forked(client, cell):
    large = "é" * 1_500_000
    with cell.stream() as stream, cell.socket() as socket:
        assert cell.say(large)["payload"] == {"content": large}
        assert stream.events(1)[0]["payload"] == receive(socket)["data"]["payload"] == {"content": large}
    ok(cell.post("/kv", key="k", value=large))
    child = Cell(client, ok(cell.post("/fork"), 201)["cell"]["id"])
    assert child.contents() == [ok(child.get("/kv/k"))["value"]] == [large]


def test_a_result_larger_than_any_request_arrives_in_chunks(cell):
    for letter in "ab":
        cell.say(letter * 9_000_000)
    answer = cell.get("/messages")
    assert answer.headers["transfer-encoding"] == "chunked"
    assert [m["content"] for m in ok(answer)["messages"]] == ["a" * 9_000_000, "b" * 9_000_000]
    ok(cell.delete(), 204)
