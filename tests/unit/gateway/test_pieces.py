"""The gateway's parts that need no server."""

from dataclasses import replace

import pytest
from msgspec import Raw

from cellq_core.api.streams import StreamEvent
from cellq_core.errors import Forbidden, SetupError, Unauthorized
from cellq_gateway import openapi, scopes, tokens
from cellq_gateway.browsers import Origins
from cellq_gateway.routes.sse import frame
from cellq_gateway.routing import Router, route_table

CLAIMS = tokens.CellToken("team", "会话/1", 7, "key", 1000)


def test_a_token_gives_back_its_claims():
    assert tokens.verify(b"secret", tokens.CellToken, tokens.sign(b"secret", CLAIMS)) == CLAIMS


def test_a_token_that_0_2_0_issued_reads_events_alone():
    issued = "laR0ZWFtqOS8muivnS8xB6NrZXnNA-g.2B6s1ebec4MfjoJC_-rS9G3GgYeMcGZM"
    assert tokens.verify_cell_token(b"secret", issued) == CLAIMS
    assert (CLAIMS.scope, CLAIMS.event_types) == ("events", None)


def test_a_route_that_is_not_declared_open_takes_no_token():
    (events,) = (route for route in route_table() if route.name == "get_events")
    token = tokens.ScopedToken("team", "a", 7, "key", 1000, "all")
    scopes.check_opens(token, events, "a")
    with pytest.raises(Forbidden):
        scopes.check_opens(token, replace(events, name="get_something_new"), "a")


def test_a_token_with_any_character_changed_is_refused():
    token = tokens.sign(b"secret", CLAIMS)
    changed = [token[:at] + "AB"[token[at] == "A"] + token[at + 1 :] for at in range(len(token))]
    for other in [*changed, "", ".", "é", token + "A", tokens.sign(b"another secret", CLAIMS)]:
        with pytest.raises(Unauthorized):
            tokens.verify(b"secret", tokens.CellToken, other)


def test_a_token_of_one_kind_does_not_pass_for_another():
    class Lookalike(tokens.CellToken):
        pass

    with pytest.raises(Unauthorized):
        tokens.verify(b"secret", Lookalike, tokens.sign(b"secret", CLAIMS))


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        (b"127.0.0.1:8080", None),
        (b"LOCALHOST", None),
        (b"[::1]:8080", b"http://[::1]:8080"),
        (b"127.0.0.1:8080", b"http://localhost:8080"),
        (b"127.0.0.1:8080", b"https://app.example"),
    ],
)
def test_an_open_gateway_takes_its_own_and_listed_pages(host, origin):
    origins = Origins("https://App.example/, *")
    assert origins.check_local({b"host": host} | ({b"origin": origin} if origin else {})) is None


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        (b"other.example:8080", None),
        (b"127.0.0.1.other.example", None),
        (b"localhost@other.example", None),
        (b"", None),
        (b"127.0.0.1:8080", b"null"),
        (b"127.0.0.1:8080", b"http://other.example:8080"),
        (b"127.0.0.1:8080", b"http://127.0.0.1:3000"),
    ],
)
def test_an_open_gateway_refuses_other_pages_even_with_a_wildcard(host, origin):
    with pytest.raises(Forbidden):
        Origins("*").check_local({b"host": host} | ({b"origin": origin} if origin else {}))


def test_a_listed_origin_must_be_an_origin():
    with pytest.raises(SetupError, match=r"app\.example/page"):
        Origins("https://app.example/page")


def test_a_frame_has_one_line_a_field_whatever_the_payload_holds():
    event = StreamEvent(3, " a: b", Raw('{\r\n"x": "\u2028\x85"\n}'.encode()))
    assert frame(event, named=True) == b'id: 3\nevent:  a: b\ndata: {  "x": "\\u2028\\u0085" }\n\n'
    assert frame(event, named=False).startswith(b"id: 3\ndata: ")


def test_the_router_finds_every_route_and_its_parameters():
    router = Router(route_table())
    for route in route_table():
        path = route.path.format_map(dict.fromkeys(route.params, "a%2Fb"))
        routes, values = router.find(path.encode())
        assert (routes[route.method], values) == (route, [b"a%2Fb"] * len(route.params))


def test_openapi_names_each_documented_route_once_and_says_what_it_does():
    operations = [
        each for path in openapi.describe(route_table())["paths"].values() for each in path.values()
    ]
    assert len({each["operationId"] for each in operations}) == sum(r.documented for r in route_table())
    assert all(each["summary"] for each in operations)
