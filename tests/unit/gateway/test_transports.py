"""A request means the same over HTTP as straight onto Redis. That goes for any added later too."""

from contextlib import suppress
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import httpx
import msgspec
import pytest
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from cellq.models import to_json, to_metadata
from cellq.transports.call import check, over_http
from cellq_core.api import declared
from cellq_core.api.base import Asked, GatewayRequest, Steps, Write
from cellq_core.api.forms import Json, Metadata
from cellq_core.errors import Refused
from cellq_gateway import inputs
from cellq_gateway.routing import Router, decode_segment, route_table

ROUTER = Router(route_table())
# The first of each is the one that a request starts from.
VALUES = {
    str: ["a", "", " ", "null", "true", "0", "*", "..", "a/b +%41&é=#?", "2030-01-01T00:00:00+01:00"],
    int: [1, 0, -1, 2**63 - 1],
    float: [1.5, 0.0, -1.0, 1e-7, 30, float("inf"), float("nan")],
    bool: [True, False],
    bytes: [b"a", b"", b"null", b"\xff" * 16],
    type(None): [None],
    UnsetType: [UNSET],
}
RAW_JSON = [b"{}", b"null", b'""', b"[]", b"0", b"false", b'{"a": 1,"a":"\\ud800"}', b" 1\n"]
# Not JSON, though a request that held them would be.
RAW_JSON += [b"", b'1,"turn_id":"t"', b'1,"expected_version":7', b'{},"caller_id":"eve"']


def values_of(hint):
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in (Json, Metadata):
        texts = (unless_refused(to_json if hint == Json else to_metadata, Raw(raw)) for raw in RAW_JSON)
        return [text for text in texts if text is not None]
    if origin is Annotated:
        return values_of(arguments[0])
    if origin is Literal:
        return list(arguments)
    if origin in (Union, UnionType):
        return [value for choice in arguments for value in values_of(choice)]
    if origin is list:
        return [*([value] for value in values_of(arguments[0])), [], values_of(arguments[0])[:1] * 2]
    if origin is dict:
        return [*({"a": value} for value in values_of(arguments[1])), {}]
    if origin is tuple:
        return [*zip(*map(values_of, arguments), strict=False)]
    if issubclass(hint, Struct):
        return [least(hint), *(each for _, each in variants(least(hint)))]
    return VALUES[hint]


def least(kind):
    return kind(**{f.name: values_of(f.type)[0] for f in msgspec.structs.fields(kind) if f.required})


def variants(struct):
    """With each field in turn set to each of its values. The two left out are in no body or query."""
    for field in msgspec.structs.fields(struct):
        for value in values_of(field.type) if field.name not in ("fence", "shown_types") else ():
            yield field.name, replace(struct, **{field.name: value})


def unless_refused(function, *arguments):
    try:
        return function(*arguments)
    except Refused:
        return None


class Sending(Exception):
    pass


class NoSender:
    """Stops a request of several steps at its first, since some refuse bad input just before that."""

    def __getattr__(self, name):
        raise Sending


def accepted(request):
    check(request)
    if isinstance(request, Steps):
        with suppress(Sending, StopIteration):
            anext(request.run(Asked(NoSender(), "default", "cell", "key"))).send(None)
    elif not isinstance(request, GatewayRequest) and isinstance(request.command(), Write):
        request.command().fingerprint()
    return request


def through_gateway(request):
    sent = over_http("cell", request)
    routes, segments = ROUTER.find(sent.path.encode())
    route = routes[sent.method]
    assert route.name == request.operation.name
    path = dict(zip(route.params, map(decode_segment, segments), strict=True))
    path.pop("id", None)
    if route.query:
        return accepted(inputs.read_query(route.query, str(httpx.QueryParams(sent.query)).encode(), path))
    return accepted(inputs.read_body(route.body, sent.body, path))


@pytest.mark.parametrize("kind", declared(), ids=lambda kind: kind.operation.name)
def test_a_request_means_the_same_on_both_transports(kind):
    # Some requests need one of their optional fields.
    starts = [least(kind), *(each for _, each in variants(least(kind)))]
    start = next(each for each in starts if unless_refused(accepted, each))
    differing, taken = [], set()
    for name, request in [("", start), *variants(least(kind)), *variants(start)]:
        direct = unless_refused(accepted, request)
        taken |= {name} if direct else set()
        if unless_refused(through_gateway, request) != direct:
            differing.append((name, request))
    assert differing == []
    assert {field.name for field in kind.operation.form.fields} <= taken, "Add a value that the field takes."
