"""A cluster with keys. The tests that walk the route table cover routes added later by themselves."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from uuid import uuid4

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from cellq_core.redis.address import parse_address
from cellq_gateway.routing import route_table
from cellq_gateway.scopes import takes_tokens
from tests.integration.gateway.helpers import (
    CELLS,
    Cell,
    GatewayProcess,
    attempt,
    http,
    memory_session,
    ok,
    receive,
    refused,
)
from tests.support.programs import paths_in, wait_until
from tests.support.stack import Stack

PAGE = "https://app.example"
GUARDED = [route for route in route_table() if route.needs != "public"]


def new_key(stack, *options):
    made = stack.cli("keys", "create", *options)
    assert made.returncode == 0, made.stderr
    assert made.stdout.count("\n") == 1
    return made.stdout.strip()


def revoke(stack, key):
    done = stack.cli("keys", "revoke", key)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """A stack that was open, with what an anonymous caller had by then, and now has keys."""
    data = tmp_path_factory.mktemp("keyed") / "data"
    # A folder without a model, since access does not depend on one.
    settings = {"CELLQ_EMBEDDING_MODEL": data.parent, "CELLQ_CORS_ORIGINS": PAGE, "CELLQ_LOG_LEVEL": "debug"}
    with Stack(data, **settings) as stack, http(stack.url) as nobody:
        early = Cell(nobody, "early")
        early.create()
        early_token = ok(early.post("/tokens"), 201)["token"]
        with early.stream() as stream:
            keys = {"red": new_key(stack, "--workspace", "red", "--label", "the red team")}
            first_answer = early.get()
            early_stream = stream.rest()
        keys["blue"] = new_key(stack, "--workspace", "blue", "--operator")
        keys["reader"] = new_key(stack, "--workspace", "red", "--read-only")
        with (
            http(stack.url, keys["red"]) as red,
            http(stack.url, keys["blue"]) as blue,
            http(stack.url, keys["reader"]) as reader,
        ):
            yield SimpleNamespace(**locals())


@pytest.fixture
def cell(keyed):
    made = Cell(keyed.red, f"keyed/{uuid4()}")
    made.say("hello")
    return made


def test_the_first_key_closes_the_gateway_and_what_was_open(keyed):
    refused(keyed.first_answer, 401, "unauthorized")
    assert keyed.first_answer.headers["www-authenticate"] == "Bearer"
    assert keyed.early_stream[-1] == {"": "unauthorized"}
    refused(keyed.early.get(token=keyed.early_token), 401, "unauthorized")


def test_only_probes_and_the_consoles_files_are_public():
    for route in set(route_table()) - set(GUARDED):
        is_file = not route.documented and not route.path.startswith(("/api", "/v1"))
        assert route.method == "GET"
        assert route.path.endswith(("/health", "/ready")) or is_file, route.path


def test_every_other_route_needs_a_key(keyed):
    assert [keyed.nobody.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    for route in GUARDED:
        for headers in (
            {},
            {"Authorization": f"Basic {keyed.keys['red']}"},
            {"Authorization": "Bearer cq_no"},
        ):
            status, text = attempt(keyed.nobody, route, headers=headers)
            assert (status, "API key" in text) == (401, True), (route.method, route.path)
    refused(keyed.nobody.get("/api/v1/nothing"), 401, "unauthorized")
    with pytest.raises(InvalidStatus, match="401"):
        Cell(keyed.nobody, "a").socket()


def test_a_read_only_key_changes_nothing_by_any_route(keyed, cell):
    before = cell.get("/export").content
    for route in GUARDED:
        status, _ = attempt(keyed.reader, route, cell.id)
        assert (status == 403) == (route.needs != "read"), (route.method, route.path)
    with Cell(keyed.reader, cell.id).socket() as socket:
        socket.send('{"action":"append_event","event_type":"note","payload":1}')
        assert receive(socket)["code"] == "forbidden"
    assert Cell(keyed.reader, cell.id).get("/export").content == before


def test_the_cluster_is_for_operators(keyed):
    for path in ("/metrics", "/api/v1/cluster"):
        refused(keyed.red.get(path), 403, "forbidden")
        assert keyed.blue.get(path).status_code == 200
    assert ok(keyed.reader.get("/api/v1/whoami")) == {"workspace": "red", "role": "read"}


@pytest.mark.parametrize("blue_has_one", [False, True])
def test_workspaces_with_one_cell_id_see_nothing_of_each_other(keyed, blue_has_one):
    marker, cell_id = uuid4().hex, str(uuid4())
    red, blue = Cell(keyed.red, cell_id), Cell(keyed.blue, cell_id)
    red.create(name=marker, metadata=marker)
    red.say(marker)
    ok(red.post("/kv", key="success", value=marker))
    ok(red.post("/checkpoints", label=marker), 201)
    ok(red.post("/fork", id=marker), 201)
    ok(keyed.red.post("/v1/memories", json={"content": marker}, headers=memory_session(keyed.red)))
    before, session = red.get("/export").content, memory_session(keyed.blue)
    for route in GUARDED:
        blue.delete()
        if blue_has_one:
            blue.say("own")
        query = {"since": 0} if route.on_cell else {}
        query |= {"q": marker} if route.path.endswith("/search") or not route.on_cell else {}
        status, text = attempt(keyed.blue, route, cell_id, params=query, headers=session)
        assert status not in (401, 500), (route.method, route.path)
        assert marker not in text, (route.method, route.path)
    assert marker not in keyed.blue.get(CELLS, params={"kind": "*"}).text
    assert marker not in json.dumps(ok(keyed.blue.get("/api/v1/changes", params={"limit": 1000})))
    assert marker in keyed.reader.get("/api/v1/changes", params={"id_prefix": cell_id}).text
    assert red.get("/export").content == before
    for client, count in ((keyed.blue, 0), (keyed.reader, 2)):
        assert len(ok(client.get("/api/v1/search", params={"q": marker}))["hits"]) == count
    # This cursor names a cell, which is then looked for in the caller's own workspace.
    red.say(marker)
    cursor = ok(keyed.red.get("/api/v1/search", params={"q": marker, "limit": 1}))["next_cursor"]
    assert ok(keyed.blue.get("/api/v1/search", params={"q": marker, "cursor": cursor}))["hits"] == []


def test_workspaces_share_no_queue_and_no_lock(keyed):
    red, blue = Cell(keyed.red, "woken"), Cell(keyed.blue, "woken")
    ok(red.post("/wake", queue="same"), 201)
    assert [ok(each.get("/api/v1/queues/same"))["due"] for each in (keyed.reader, keyed.blue)] == [1, 0]
    assert "same" not in keyed.blue.get("/api/v1/queues").text
    key = {"Idempotency-Key": "same"}
    token = ok(keyed.red.post("/api/v1/queues/same/take", headers=key))["lock"]["token"]
    ok(keyed.blue.post("/api/v1/queues/same/take", headers=key), 204)
    ok(blue.post("/lock"), 201)
    refused(blue.post("/lock/release", token=token), 409, "lock_lost")
    assert token not in keyed.reader.get(f"{red.path}/lock").text


@pytest.mark.parametrize("route", ["changes", "queues/quiet/take", "cells/held/lock"])
def test_a_long_poll_ends_when_its_key_is_revoked(keyed, route):
    key = new_key(keyed.stack, "--workspace", "quiet")
    with http(keyed.stack.url, key) as client, ThreadPoolExecutor(1) as pool:
        if route == "changes":
            cursor = ok(client.get("/api/v1/changes", params={"cursor": "now"}))["cursor"]
            waiting = pool.submit(
                client.get, "/api/v1/changes", params={"wait_seconds": 50, "cursor": cursor}
            )
        else:
            client.post(f"{CELLS}/held/lock", json={"ttl_seconds": 600})
            waiting = pool.submit(client.post, f"/api/v1/{route}", json={"wait_seconds": 50})
        keyed.stack.cli("keys", "revoke", key)
        refused(waiting.result(), 401, "unauthorized")


def test_workspaces_share_no_idempotency_keys_forks_or_live_events(keyed):
    red, blue = Cell(keyed.red, "shared"), Cell(keyed.blue, "shared")
    key = {"Idempotency-Key": "same"}
    with blue.stream() as stream, blue.socket() as socket:
        ok(red.post("/events", key, event_type="note", payload="red"), 201)
        assert ok(blue.post("/events", key, event_type="note", payload="blue"), 201)["event"]["sequence"] == 1
        assert stream.events(1)[0]["payload"] == receive(socket)["data"]["payload"] == "blue"
    child = ok(red.post("/fork", key), 201)["cell"]["id"]
    assert ok(keyed.blue.get(CELLS, params={"forked_from": "shared"}))["cells"] == []
    assert ok(blue.post("/fork", key), 201)["cell"]["id"] == child
    assert ok(Cell(keyed.blue, child).get("/events"))["events"][0]["payload"] == "blue"
    part = ok(Cell(keyed.red, "copy").post_text("/import/parts", red.get("/export").content), 201)["part"]
    refused(Cell(keyed.blue, "copy").post("/import/finish", parts=[part]), 400, "invalid_request")


def test_a_token_reads_its_cell_and_does_nothing_else(keyed, cell):
    token = ok(Cell(keyed.reader, cell.id).post("/tokens", scope="all"), 201)["token"]
    page = Cell(keyed.nobody, cell.id)
    assert ok(page.get("/messages", token=token))["messages"][0]["content"] == "hello"
    with page.stream(token=token, since=0) as stream, page.socket(token=token, since=0) as socket:
        assert stream.events(1) == [receive(socket)["data"]]
        socket.send('{"action":"append_event","event_type":"note","payload":1}')
        assert receive(socket)["code"] == "forbidden"
    for route in GUARDED:
        for sent in ({"params": {"token": token}}, {"headers": {"Authorization": f"Bearer {token}"}}):
            status = attempt(keyed.nobody, route, cell.id, **sent)[0]
            assert status in ((200, 400, 404) if takes_tokens(route) else (403,)), route.path
            assert attempt(keyed.nobody, route, "another", **sent)[0] == 403, route.path
    refused(page.get(token=token[:-2]), 401, "unauthorized")
    with http(keyed.stack.url, f"x{token}") as damaged:
        assert "token" in refused(Cell(damaged, cell.id).get("/events"), 401, "unauthorized")


def test_a_token_does_not_open_a_later_cell_with_the_same_id(keyed, cell):
    token = ok(cell.post("/tokens", scope="all"), 201)["token"]
    ok(cell.delete(), 204)
    cell.say("somebody else's")
    for route in ("", "/messages", "/export", "/stream", "/kv/none"):
        assert "deleted" in refused(Cell(keyed.nobody, cell.id).get(route, token=token), 401, "unauthorized")


def test_a_token_expires_and_its_stream_with_it(keyed, cell):
    token = ok(cell.post("/tokens", ttl_seconds=2), 201)["token"]
    page = Cell(keyed.nobody, cell.id)
    with page.stream(token=token) as stream:
        assert stream.rest()[-1] == {"": "unauthorized"}
    assert "expired" in refused(page.get(token=token), 401, "unauthorized")


def test_only_listed_pages_get_cors_headers(keyed, cell):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = keyed.nobody.options(cell.path, headers=asking | {"Origin": PAGE})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        204,
        "authorization",
    )
    with cell.stream({"Origin": PAGE}) as stream:
        denied = keyed.nobody.get(cell.path, headers={"Origin": PAGE})
        assert {each.headers["access-control-allow-origin"] for each in (preflight, stream, denied)} == {PAGE}
    other = {"Origin": "https://other.example"}
    refused(keyed.nobody.options(cell.path, headers=asking | other), 403, "forbidden")
    answer = keyed.red.get(cell.path, headers=other | {"Host": "cellq.example"})
    assert (answer.status_code, answer.headers.get("access-control-allow-origin")) == (200, None)


def test_keys_are_listed_without_their_secrets(keyed):
    listed = json.loads(keyed.stack.cli("keys", "list", "--json", "--workspace", "red").stdout)
    assert [(key["role"], key["label"]) for key in listed[:2]] == [("write", "the red team"), ("read", "")]
    table = keyed.stack.cli("keys", "list").stdout
    assert listed[0]["id"] in table
    assert keyed.keys["red"] not in table + json.dumps(listed)
    unknown = keyed.stack.cli("keys", "revoke", "nothing")
    assert (unknown.returncode, unknown.stderr.count("\n")) == (1, 1)


def test_a_bootstrap_key_is_an_operators_on_every_gateway(keyed, tmp_path):
    key = uuid4().hex
    with (
        GatewayProcess(keyed.stack.redis_url, tmp_path, CELLQ_BOOTSTRAP_KEY=key) as gateway,
        http(gateway.url, key) as here,
        http(keyed.stack.url, key) as there,
    ):
        for client in (here, there):
            assert ok(client.get("/api/v1/whoami")) == {"workspace": "default", "role": "operator"}
        ok(Cell(here, "early").get())
        revoke(keyed.stack, key)
        wait_until(lambda: here.get(CELLS).status_code == 401, "the revocation", 10)
        assert key not in gateway.log.read_text()


def test_a_new_bootstrap_key_revokes_the_one_before_and_no_other_key(keyed, tmp_path):
    stack, old, new = keyed.stack, uuid4().hex, uuid4().hex
    made = new_key(stack, "--operator")

    def status(key, url=stack.url):
        with http(url, key) as client:
            return client.get("/api/v1/whoami").status_code

    # The last is a gateway of a rolling restart, which still has the old value.
    for key, answer in ((old, 200), (new, 200), (old, 401)):
        with GatewayProcess(stack.redis_url, tmp_path, CELLQ_BOOTSTRAP_KEY=key) as gateway:
            assert status(key, gateway.url) == answer
    wait_until(lambda: status(old) == 401, "the revocation", 10)
    assert [status(new), status(made)] == [200, 200]
    assert "CELLQ_BOOTSTRAP_KEY" in stack.cli("keys", "create", "--operator", "--label", "bootstrap").stderr


def test_a_revoked_key_loses_its_streams_and_tokens_and_stays_revoked_when_redis_is_lost(keyed, cell):
    stack = keyed.stack
    key = new_key(stack, "--workspace", "red")
    with http(stack.url, key) as client:
        doomed, page = Cell(client, cell.id), Cell(keyed.nobody, cell.id)
        token = ok(doomed.post("/tokens"), 201)["token"]
        with doomed.stream() as stream, page.stream(token=token) as by_token, doomed.socket() as socket:
            revoke(stack, key)
            assert stream.rest()[-1] == by_token.rest()[-1] == {"": "unauthorized"}
            with pytest.raises(ConnectionClosed, match="1008"):
                socket.recv(30)
        attempts = [doomed.get, page.get, lambda: page.get(token=token)]
        assert [each().status_code for each in attempts] == [401] * 3

        statuses, finished = [], threading.Event()

        def keep_trying(attempt):
            while not finished.wait(0.01):
                try:
                    statuses.append(attempt().status_code)
                except httpx.TransportError:
                    finished.wait(0.05)

        threads = [threading.Thread(target=keep_trying, args=[each]) for each in attempts]
        for thread in threads:
            thread.start()
        try:
            # First under a gateway that has seen the keys, then with one that starts beside an empty Redis.
            with parse_address(stack.redis_url).blocking_client() as redis:
                redis.flushall()
            wait_until(lambda: cell.get().status_code == 200, "the cluster to recover")
            stack.stop()
            shutil.rmtree(stack.data / "redis")
            stack.start()
            assert cell.contents() == ["hello"]
        finally:
            finished.set()
            for thread in threads:
                thread.join()
        assert {401} <= set(statuses) <= {401, 503}
        assert [each().status_code for each in attempts] == [401] * 3


def test_keys_and_tokens_are_in_no_file_log_or_metric(keyed, cell):
    token = ok(cell.post("/tokens"), 201)["token"]
    page = Cell(keyed.nobody, cell.id)
    with page.stream(token=token), page.socket(token=token):
        keyed.nobody.get(f"/{token}")
    written = [keyed.stack.output().encode(), keyed.blue.get("/metrics").content]
    for folder in ("redis", "bucket"):
        for path in paths_in(keyed.stack.data / folder):
            with suppress(OSError):
                written.append(path.read_bytes())
    for secret in (token, *keyed.keys.values()):
        assert not any(secret.encode() in each for each in written)
