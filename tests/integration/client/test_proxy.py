"""The client through a real nginx that decodes and normalises paths."""

import json
import re
from base64 import urlsafe_b64encode
from urllib.parse import quote

import httpx
import pytest
from websockets.sync.client import connect

from cellq import Client
from cellq.transports.call import segment as in_path
from tests.support.nginx import nginx
from tests.support.programs import ROOT

AWKWARD = [
    *("a", "b", "a/b", "a/events", "a/kv/k", "a//b", "a/../b", "a/./b", "a/", "a/..", "../../../../health"),
    *("a%2Fb", "a%252Fb", "a%", "a?b#c", "a b+c;d", "a\\b", "ÿ", "%FFYS9i", "ÿYS9i", "日本/語", "é/" * 140),
]


@pytest.fixture(scope="module")
def proxied(stack, tmp_path_factory):
    with (
        nginx(tmp_path_factory.mktemp("nginx"), stack.url, "/cellq") as url,
        Client(url, timeout_seconds=20) as client,
    ):
        yield client


def test_no_id_is_taken_for_another_cell_or_route(proxied, stack, name):
    ids = [f"{name}{tail}" for tail in AWKWARD] + [f"/{name}", f"../{name}", f"x/../{name}a"]
    for cell_id in ids:
        assert proxied.cell(cell_id).append("note", cell_id).cell_id == cell_id
    with Client(stack.redis_url) as direct:
        for cell_id in ids:
            assert proxied.cell(cell_id).info().id == cell_id
            assert [event.payload for event in direct.cell(cell_id).events()] == [cell_id]
            proxied.cell(cell_id).delete()
            assert not direct.cell(cell_id).exists()


def test_no_key_is_taken_for_another(proxied, name):
    cell = proxied.cell(f"{name}/thread")
    keys = [*AWKWARD, "/", ".", "..", "../events", "a\0b", "a\nb", "\x1f", "/" * 1024]
    for key in keys:
        cell.set(key, key)
    assert [cell.entry(key).key for key in keys] == keys
    for at, key in enumerate(keys):
        cell.unset(key)
        assert cell.kv().keys() == set(keys[at + 1 :])


def test_a_stream_is_not_held_back_and_an_export_is_whole(proxied, name):
    cell = proxied.cell(f"{name}/thread")
    with cell.stream() as stream:
        for number in range(3):
            cell.append("note", number)
            assert next(stream).payload == number
    for _ in range(6):
        cell.append("note", "x" * 900_000)
    assert len(cell.export()["export"]["events"]) == 9


def test_the_documented_directives_pass_large_requests_and_websockets(stack, tmp_path, name):
    block = re.search(
        r"```nginx\n.*?proxy_pass [^\n]*(.*?)}", (ROOT / "docs/operations.md").read_text(), re.S
    )
    with nginx(tmp_path, stack.url, directives=block[1]) as url, Client(url) as client:
        cell = client.cell(f"{name}/thread")
        cell.set("k", "x" * 2**21)
        with connect(f"ws{url[4:]}/api/v1/cells/{in_path(cell.id)}/ws?since=0", proxy=None) as socket:
            cell.append("note", "Hello")
            assert json.loads(socket.recv(60))["data"]["cell_id"] == cell.id


def test_both_spellings_name_one_cell_and_a_bad_one_is_refused(stack, name):
    cell_id = f"{name}/?>~"
    packed = urlsafe_b64encode(cell_id.encode()).decode()
    with httpx.Client(base_url=f"{stack.url}/api/v1/cells", trust_env=False, timeout=60) as http:
        http.post(f"/{quote(cell_id, safe='')}/events", json={"event_type": "note", "payload": 1})
        for segment in (f"%FF{packed}", f"%ff{packed.rstrip('=')}", f"%FF{quote(packed)}"):
            assert http.get(f"/{segment}").json()["cell"]["id"] == cell_id
        internal = urlsafe_b64encode(b"\x1fmemory-directory").decode()
        for rest in ("", "A", "YS9i!", "YS%2Fi", "_w", "Li4", "%FFYS9i", internal):
            assert http.get(f"/%FF{rest}").status_code == 400, rest
