"""How a gateway starts, stops and behaves without its cluster."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import UUID, uuid4

import pytest
from websockets.exceptions import ConnectionClosed

from tests.integration.gateway.helpers import (
    CELLS,
    Cell,
    GatewayProcess,
    http,
    metric,
    ok,
    raw_connection,
    refused,
    request_head,
)
from tests.support.programs import free_port, paused, spawn, wait_until
from tests.support.stack import Stack


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        yield holder.getsockname()[1]


@pytest.mark.parametrize(
    ("host", "settings", "advice"),
    [
        ("127.0.0.1", {}, "in use"),
        # The port is taken, so this one could not listen even if the check were missing.
        ("0.0.0.0", {}, "cellq keys create"),
        ("127.0.0.1", {"CELLQ_BOOTSTRAP_KEY": "short"}, "16 to 512"),
        ("127.0.0.1", {"CELLQ_CORS_ORIGINS": "app.example"}, "CELLQ_CORS_ORIGINS"),
    ],
)
def test_a_gateway_that_cannot_start_says_why_in_a_sentence(stack, busy_port, host, settings, advice):
    ended = stack.cli("gateway", "--host", host, "--port", busy_port, env=settings)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1), ended.stderr
    assert advice in ended.stderr


def test_without_redis_a_gateway_is_alive_but_serves_nobody(tmp_path):
    nowhere = f"unix://{tmp_path}/none"
    with GatewayProcess(nowhere, tmp_path, CELLQ_REQUEST_SECONDS=0.3) as gateway, http(gateway.url) as client:
        ok(client.get("/health"))
        for path in ("/ready", CELLS, "/openapi.json"):
            refused(client.get(path), 503, "unavailable")


def test_sigterm_ends_streams_and_lets_a_request_finish(stack, tmp_path):
    body = b'{"event_type":"note","payload":1}'
    with GatewayProcess(stack.redis_url, tmp_path) as gateway, http(gateway.url) as client:
        cell = Cell(client, str(uuid4()))
        with cell.stream() as stream, cell.socket() as websocket, raw_connection(gateway.url) as upload:
            upload.sendall(request_head("POST", f"{cell.path}/events", Content_Length=len(body)) + body[:5])
            wait_until(lambda: metric(client, "cellq_body_bytes_in_flight") == 5, "the request to begin")
            gateway.process.terminate()
            assert stream.rest() == [{"": "start 0 0"}]
            upload.sendall(body[5:])
            assert upload.recv(1000).startswith(b"HTTP/1.1 201")
            with pytest.raises(ConnectionClosed, match="1012"):
                websocket.recv(30)
        assert gateway.process.wait(30) == 0
        assert '"level": "error"' not in gateway.log.read_text()


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("impatient")
    with (
        Stack(folder / "data") as stack,
        GatewayProcess(stack.redis_url, folder, CELLQ_REQUEST_SECONDS=1) as gateway,
        http(gateway.url) as client,
        http(stack.url) as patient,
    ):
        wait_until(lambda: client.get("/ready").status_code == 200, "the gateway")
        yield stack, client, patient


def test_a_create_whose_outcome_is_unknown_is_retried_as_the_same_cell(impatient):
    stack, client, patient = impatient
    with paused(stack.pids()["worker-0"]), ThreadPoolExecutor() as pool:
        read = pool.submit(client.get, f"{CELLS}/any")
        unknown = ok(client.post(CELLS, json={"kind": "retried"}), 503)
        refused(read.result(), 503, "unavailable")
    assert unknown["code"] == "outcome_unknown"
    key = {"Idempotency-Key": unknown["idempotency_key"]}
    cell = ok(patient.post(CELLS, json={"kind": "retried"}, headers=key), 201)["cell"]
    assert ok(patient.get(CELLS, params={"kind": "retried"}))["cells"] == [cell]
    assert UUID(cell["id"]).version == 7


def test_an_old_snapshot_of_the_keys_serves_nobody_and_streams_ride_it_out(impatient):
    stack, client, patient = impatient
    cell = Cell(patient, "outage")
    with cell.stream() as stream:
        with paused(stack.pids()["redis"]):
            wait_until(lambda: client.get("/api/v1/whoami").status_code == 503, "the snapshot to age", 10)
        cell.say("after")
        assert stream.sequences(1) == [1]


def test_a_gateway_beyond_loopback_is_never_open_and_stops_once_it_finds_no_key(impatient, tmp_path):
    stack, _, _ = impatient
    port, log = free_port(), tmp_path / "log"
    # It listens on loopback, but believes otherwise.
    program = (
        f"import cellq_gateway.server as s; s.is_loopback = lambda _: False; s.serve('127.0.0.1', {port})"
    )
    with http(f"http://127.0.0.1:{port}") as client, ExitStack() as cleanup:
        with paused(stack.pids()["redis"]):
            process = cleanup.enter_context(spawn([sys.executable, "-c", program], log, stack.env))
            cleanup.callback(process.kill)
            wait_until(lambda: "listening" in log.read_text(), log.read_text)
            refused(client.get(CELLS), 401, "unauthorized")
        assert process.wait(30) == 1
    assert "cellq keys create" in log.read_text()


@pytest.fixture(scope="module")
def bootstrapped(tmp_path_factory):
    settings = {"CELLQ_SHARDS": "1", "CELLQ_BACKLOG_BYTES": 2**20, "CELLQ_BOOTSTRAP_KEY": uuid4().hex}
    with Stack(tmp_path_factory.mktemp("bootstrapped") / "data", **settings) as stack:
        yield stack


def test_a_new_cluster_with_a_bootstrap_key_is_closed_once_it_is_ready(bootstrapped):
    with (
        http(bootstrapped.url) as nobody,
        http(bootstrapped.url, bootstrapped.env["CELLQ_BOOTSTRAP_KEY"]) as operator,
    ):
        refused(nobody.get(CELLS), 401, "unauthorized")
        assert ok(operator.get(CELLS))["cells"] == []


def test_a_full_backlog_is_429_with_retry_after(bootstrapped):
    key = bootstrapped.env["CELLQ_BOOTSTRAP_KEY"]
    with http(bootstrapped.url, key) as client, paused(bootstrapped.pids()["worker-0"]):
        cell, queued = Cell(client, "full"), {"Prefer": "respond-async"}
        answers = [cell.post("/events", queued, event_type="note", payload="x" * 2**19) for _ in range(4)]
    ok(answers[0], 202)
    refused(answers[-1], 429, "backlog_full")
    assert answers[-1].headers["retry-after"] == "1"
