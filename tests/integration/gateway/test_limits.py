"""Input past a limit is refused before it costs much. These gateways run under a 512 MB memory cap."""

import resource
from contextlib import ExitStack, contextmanager, suppress
from uuid import uuid4

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.integration.gateway.helpers import (
    Cell,
    GatewayProcess,
    http,
    memory_bytes,
    metric,
    ok,
    raw_connection,
    receive,
    refused,
    request_head,
)
from tests.support.programs import wait_until

MIB = 2**20


@contextmanager
def capped_gateway(stack, folder, **settings):
    with GatewayProcess(stack.redis_url, folder, **settings) as gateway:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_AS, (512 * 10**6,) * 2)
        yield gateway
        assert "Traceback" not in gateway.log.read_text()


@pytest.fixture(scope="module")
def gateway(stack, tmp_path_factory):
    settings = {"CELLQ_MAX_STREAMS": 2, "CELLQ_MAX_REQUESTS": 4, "CELLQ_MAX_BODY_BYTES_IN_FLIGHT": 20 * MIB}
    with capped_gateway(stack, tmp_path_factory.mktemp("limits"), **settings) as running:
        yield running


@pytest.fixture
def cell(gateway):
    with http(gateway.url) as client:
        yield Cell(client, str(uuid4()))
        gauges = ("cellq_open_streams", "cellq_body_bytes_in_flight")
        wait_until(lambda: client.get("/metrics").status_code == 200, "the requests to end", 10)
        wait_until(lambda: not any(metric(client, name) for name in gauges), "all to be given back", 10)


def event_of(payload):
    return b'{"event_type":"note","payload":%b}' % payload


def start_upload(gateway, cell, size_bytes, sent_bytes=0):
    connection = raw_connection(gateway.url)
    connection.sendall(
        request_head("POST", f"{cell.path}/events", Content_Length=size_bytes) + b" " * sent_bytes
    )
    return connection


def test_a_declared_gigabyte_is_refused_before_any_of_it_is_sent(gateway, cell):
    with start_upload(gateway, cell, 10**9) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_chunked_gigabyte_is_refused_and_cut_off(gateway, cell):
    sent = 0
    with raw_connection(gateway.url) as connection:
        connection.sendall(request_head("POST", f"{cell.path}/events", Transfer_Encoding="chunked"))
        with suppress(ConnectionError):
            while sent < 10**9:
                connection.sendall(b"%x\r\n%b\r\n" % (MIB, b" " * MIB))
                sent += MIB
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")
    assert sent < 128 * MIB


def test_a_request_may_be_16_mib_and_no_more(cell):
    largest = event_of(b'"%b"' % (b"x" * (16 * MIB - len(event_of(b'""')))))
    refused(cell.post_text("/events", largest + b" "), 413, "too_large")
    refused(cell.post_text("/events", iter([largest, b" "])), 413, "too_large")
    assert ok(cell.post_text("/events", largest), 201)["event"]["sequence"] == 1
    ok(cell.delete(), 204)


def test_nesting_may_be_200_levels_and_no_more(cell):
    for levels in (201, 100_000):
        refused(cell.post_text("/events", event_of(b"[" * levels + b"]" * levels)), 413, "too_large")
    refused(cell.post_text("/events", b'{"payload":' + b'{"a":' * 100_000), 413, "too_large")
    refused(cell.post_text("/events", b'{"unknown":' + b'{"a":' * 100_000), 400, "invalid_request")
    ok(cell.post_text("/events", event_of(b"[" * 200 + b"]" * 200)), 201)


def test_millions_of_tiny_values_fit_under_the_cap(cell):
    answer = cell.post_text("/events", event_of(b"[" + b"{}," * 5_000_000 + b"NaN]"))
    assert "NaN" in refused(answer, 400, "invalid_request")
    events = b'{"events":[' + b",".join([event_of(b"1")] * 450_000) + b"]}"
    refused(cell.post_text("/events/batch", events), 413, "too_large")


def test_an_oversized_message_closes_its_socket(cell):
    with cell.socket() as socket, pytest.raises(ConnectionClosed):  # noqa: PT012
        socket.send(iter([" " * MIB] * 17 + ['{"action":"ping"}']))
        socket.recv(30)


def test_endless_headers_are_cut_off(gateway, cell):
    with raw_connection(gateway.url) as connection, pytest.raises(ConnectionError):  # noqa: PT012
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ")
        for _ in range(32):
            connection.sendall(b"x" * MIB)


def test_a_client_that_pipelines_without_reading_is_cut_off(gateway, cell):
    with raw_connection(gateway.url) as connection, pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(200):
            connection.sendall(request_head("GET", "/health") * 5000)


def test_open_streams_are_limited(cell):
    with cell.stream(), cell.socket():
        answer = cell.get("/stream")
        assert "CELLQ_MAX_STREAMS" in refused(answer, 503, "unavailable")
        assert answer.headers["retry-after"] == "1"
        with pytest.raises(InvalidStatus, match="503"):
            cell.socket()
        cell.say("other requests go on")


def test_requests_in_flight_are_limited_but_probes_are_answered(gateway, cell):
    with ExitStack() as uploads:
        for _ in range(4):
            uploads.enter_context(start_upload(gateway, cell, 10))
        wait_until(lambda: "CELLQ_MAX_REQUESTS" in cell.get().text, "the gateway to be full", 10)
        ok(cell.client.get("/health"))


def test_bytes_in_flight_are_limited_for_bodies_and_messages(gateway, cell):
    with start_upload(gateway, cell, 16 * MIB, 15 * MIB):
        wait_until(lambda: metric(cell.client, "cellq_body_bytes_in_flight") == 15 * MIB, "the upload", 10)
        answer = cell.post_text("/events", event_of(b" " * 6 * MIB + b"1"))
        assert "CELLQ_MAX_BODY_BYTES_IN_FLIGHT" in refused(answer, 503, "unavailable")
        with cell.socket() as socket, pytest.raises(ConnectionClosed):  # noqa: PT012
            socket.send(" " * 8 * MIB + '{"action":"ping"}')
            socket.recv(30)
        cell.say("a small one fits")


def test_a_slow_reader_misses_nothing_and_holds_little(stack, tmp_path, client):
    writer = Cell(client, str(uuid4()))
    with capped_gateway(stack, tmp_path) as gateway, http(gateway.url) as reading:
        cell = Cell(reading, writer.id)
        with cell.stream() as stream, cell.socket() as socket:
            before = memory_bytes(gateway.process.pid, "VmHWM")
            for _ in range(20):
                writer.fill(100, "x" * 20_000)
            assert stream.sequences(2000) == list(range(1, 2001))
            assert [receive(socket)["data"]["sequence"] for _ in range(2000)] == list(range(1, 2001))
        # Each of the two readers fell 40 MB behind.
        assert memory_bytes(gateway.process.pid, "VmHWM") - before < 40 * MIB
    ok(writer.delete(), 204)


def test_clients_that_stall_are_dropped_and_quiet_streams_are_not(stack, tmp_path):
    with capped_gateway(stack, tmp_path, CELLQ_STALL_SECONDS=1) as gateway, http(gateway.url) as client:
        cell = Cell(client, str(uuid4()))
        with (
            cell.stream() as stream,
            start_upload(gateway, cell, 10) as upload,
            raw_connection(gateway.url) as head,
        ):
            head.sendall(b"GET /hea")
            assert upload.recv(1) == head.recv(1) == b""
            cell.fill(1)
            assert stream.sequences(1) == [1]
