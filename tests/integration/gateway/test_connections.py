"""The corners of HTTP/1.1 that clients really use."""

import json
from http.client import HTTPResponse

import pytest

from tests.integration.gateway.helpers import CELLS, raw_connection, request_head

EVENT = b'{"event_type":"note","payload":1}'


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_declined_and_the_body_is_kept(stack, cell, chunked):
    """Java's HTTP client and `curl --http2` make this offer."""
    body = json.dumps({"id": cell.id}).encode()
    framing = {"Transfer_Encoding": "chunked"} if chunked else {"Content_Length": len(body)}
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    with raw_connection(stack.url) as connection:
        offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAMAAABk"}
        connection.sendall(request_head("POST", CELLS, **offer, **framing) + body)
        status, answer = read_response(connection)
        assert (status, answer["cell"]["id"]) == (201, cell.id)
        connection.sendall(request_head("GET", cell.path, **offer))
        assert read_response(connection) == (200, answer)


def test_a_body_is_asked_for_with_100_continue(stack, cell):
    with raw_connection(stack.url) as connection:
        path = f"{cell.path}/events"
        connection.sendall(request_head("POST", path, Expect="100-continue", Content_Length=len(EVENT)))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(EVENT)
        assert read_response(connection)[0] == 201


def test_pipelined_requests_are_answered_in_order(stack, cell):
    append = request_head("POST", f"{cell.path}/events", Content_Length=len(EVENT)) + EVENT
    with raw_connection(stack.url) as connection, connection.makefile("rb") as answers:
        connection.sendall(append * 3 + request_head("GET", cell.path, Connection="close"))
        text = answers.read()
    marks = [b'"sequence":1', b'"sequence":2', b'"sequence":3', b'"event_sequence":3']
    assert sorted(marks, key=text.index) == marks


def test_a_request_that_is_cut_short_writes_nothing(stack, cell):
    with raw_connection(stack.url) as connection:
        connection.sendall(request_head("POST", f"{cell.path}/events", Content_Length=len(EVENT) + 1) + EVENT)
    assert cell.say("whole")["sequence"] == 1
