"""A gateway without keys serves this machine's programs, and no web page but its own."""

import pytest
from websockets.exceptions import InvalidStatus

from tests.integration.gateway.helpers import CELLS, ok, refused


@pytest.mark.parametrize("headers", [{"Host": "other.example"}, {"Origin": "https://other.example"}])
def test_a_foreign_host_or_origin_is_refused(client, cell, headers):
    answer = cell.post("/events", headers, event_type="note", payload=1)
    refused(answer, 403, "forbidden")
    assert "access-control-allow-origin" not in answer.headers
    refused(client.get(CELLS, headers=headers), 403, "forbidden")
    refused(client.get("/health", headers=headers), 403, "forbidden")
    refused(cell.get(), 404, "cell_not_found")


def test_a_foreign_page_cannot_open_a_socket(stack, cell):
    with pytest.raises(InvalidStatus, match="403"):
        cell.socket(origin="https://other.example")
    with cell.socket(origin=stack.url) as socket:
        assert socket.response.status_code == 101


def test_an_authorization_header_is_ignored(client):
    identity = ok(client.get("/api/v1/whoami", headers={"Authorization": "Bearer anything"}))
    assert identity["workspace"] == "default"
