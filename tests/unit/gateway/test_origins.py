"""Which pages a gateway without keys answers when a proxy has changed the port."""

import pytest

from cellq_core.errors import Forbidden
from cellq_gateway.browsers import Origins


@pytest.mark.parametrize(
    ("host", "origin", "site"),
    [
        (b"127.0.0.1:8080", b"http://127.0.0.1:3000", b"same-site"),
        (b"127.0.0.1:8080", b"http://localhost:3000", b"cross-site"),
        (b"127.0.0.1:8080", b"http://rebound.example", b"same-origin"),
        (b"127.0.0.1:8080", b"null", b"same-origin"),
        (b"rebound.example", b"http://127.0.0.1:3000", b"same-origin"),
    ],
)
def test_only_a_loopback_page_that_calls_its_own_origin_is_let_in(host, origin, site):
    proxied = {b"host": b"127.0.0.1:8080", b"origin": b"http://127.0.0.1:3000"}
    Origins("").check_local(proxied | {b"sec-fetch-site": b"same-origin"})
    with pytest.raises(Forbidden):
        Origins("").check_local({b"host": host, b"origin": origin, b"sec-fetch-site": site})
