"""What the HTTP client concludes from each run of answers, given by a server that follows a script."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

import cellq
from cellq import Client
from cellq.transports.http import _proxy_for
from tests.support.programs import free_port

HANG_UP = None
WRITTEN = 200, {"status": "ok", "version": 7}
PROXY_ERROR = 502, "<h1>Bad gateway</h1>"


def refusal(error):
    return error.status, {"error": f"The server says {error.code}.", "code": error.code}


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self.headers)
        script = self.server.script
        if answer := script.pop(0) if len(script) > 1 else script[0]:
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Gives each answer of its script in turn, and the last one from then on."""
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_every_attempt_carries_the_same_key(server):
    server.script = [HANG_UP, refusal(cellq.BacklogFull), PROXY_ERROR, refusal(cellq.OutcomeUnknown), WRITTEN]
    with Client(server.url) as client:
        assert client.cell("a").set("k", 1) == 7
    assert len(server.seen) == 5
    assert len({headers["idempotency-key"] for headers in server.seen}) == 1


@pytest.mark.parametrize(
    "script",
    [
        [HANG_UP, refusal(cellq.BacklogFull)],
        [HANG_UP, refusal(cellq.Unauthorized)],
        [refusal(cellq.OutcomeUnknown), refusal(cellq.Unavailable)],
        [PROXY_ERROR, (404, "No such backend")],
        [(500, {"error": "A bug.", "code": "internal"})],
    ],
)
def test_a_write_that_may_have_been_sent_is_never_refused(server, script):
    server.script = script
    with Client(server.url, timeout_seconds=0.4) as client, pytest.raises(cellq.OutcomeUnknown) as unknown:
        client.cell("a").set("k", 1)
    assert unknown.value.idempotency_key == server.seen[0]["idempotency-key"]


@pytest.mark.parametrize("error", [cellq.BacklogFull, cellq.Unavailable, cellq.Forbidden])
def test_a_write_that_was_only_turned_away_is_refused_in_the_servers_words(server, error):
    server.script = [refusal(error)]
    with Client(server.url, timeout_seconds=0.4) as client, pytest.raises(error, match="The server says"):
        client.cell("a").set("k", 1)


def test_the_cells_own_refusal_settles_a_doubt(server):
    server.script = [HANG_UP, refusal(cellq.CellClosed)]
    with Client(server.url) as client, pytest.raises(cellq.CellClosed):
        client.cell("a").set("k", 1)


def test_a_read_with_no_answer_is_unavailable(server):
    server.script = [HANG_UP]
    with Client(server.url, timeout_seconds=0.4) as client, pytest.raises(cellq.Unavailable):
        client.cell("a").kv()


@pytest.mark.parametrize("scheme", ["http", "redis"])
def test_a_write_to_a_server_that_is_not_there_is_refused(scheme):
    address = f"127.0.0.1:{free_port()}"
    with (
        Client(f"{scheme}://{address}", connect_seconds=0.2) as client,
        pytest.raises(cellq.Unavailable, match=address),
    ):
        client.cell("a").set("k", 1)


def test_the_environment_gives_address_and_key_and_its_proxy_is_not_used_for_loopback(server, monkeypatch):
    server.script, proxy = [WRITTEN], f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("CELLQ_URL", server.url)
    monkeypatch.setenv("CELLQ_API_KEY", "secret\n")
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "inner.example")
    with Client(connect_seconds=1) as client:
        assert client.cell("a").set("k", 1) == 7
    assert server.seen[0]["authorization"] == "Bearer secret"
    hosts = ["localhost", "[::1]", "inner.example", "outer.example"]
    assert [_proxy_for(httpx.URL(f"http://{host}:8080")) for host in hosts] == [None, None, None, proxy]


@pytest.mark.parametrize(
    "options",
    [
        {"url": "127.0.0.1:8080"},
        {"url": "http://me:secret@127.0.0.1"},
        {"url": "redis://:secret@127.0.0.1:port"},
        {"api_key": "sec\nret"},
        {"workspace": "acme"},
        {"timeout_seconds": 0},
    ],
)
def test_a_bad_setting_is_refused_without_its_secret(options):
    with pytest.raises(cellq.SetupError) as error:
        Client(**options)
    assert "secret" not in str(error.value)


def test_a_direct_write_waits_out_a_full_backlog_with_one_key(monkeypatch):
    keys = []

    async def shards(sender, seconds):
        return 1

    async def send(sender, workspace, cell, op, key, seconds):
        keys.append(key)
        if cell == "stuck" or len(keys) < 3:
            raise cellq.BacklogFull("Full.")
        return json.dumps(WRITTEN[1]).encode()

    monkeypatch.setattr("cellq_core.redis.sender.Sender.shards", shards)
    monkeypatch.setattr("cellq_core.redis.sender.Sender.send", send)
    url = f"redis://127.0.0.1:{free_port()}"
    with Client(url) as client:
        assert client.cell("a").set("k", 1) == 7
    assert keys == [keys[0]] * 3
    with Client(url, timeout_seconds=0.3) as client, pytest.raises(cellq.BacklogFull):
        client.cell("stuck").set("k", 1)
