"""The ASGI application: every request takes the same steps, and the cheap refusals come first.

Route, room, caller, path, query, body, handler, answer. Nothing of a body is read before its caller is
known. This is the path of every append, so it starts no task and sets no timer.
"""

import logging
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from time import monotonic

import msgspec
from opentelemetry.trace import SpanKind

from cellq_core import tracing
from cellq_core.api.streams import ReadStream, StreamPage
from cellq_core.errors import (
    CellqError,
    Forbidden,
    InvalidRequest,
    NotFound,
    Refused,
    Unauthorized,
    Unavailable,
)
from cellq_core.identity import check_id
from cellq_core.logs import REQUESTER, Requester
from cellq_core.redis.delivery import WritesRefused
from cellq_gateway import inputs, request_ids, scopes
from cellq_gateway.browsers import Headers
from cellq_gateway.call import Call, ClientGone, Receive, Response, Scope, Send, Stream, race
from cellq_gateway.gateway import Gateway
from cellq_gateway.routes import sse
from cellq_gateway.routing import EVENT_STREAM, JSON, Route, Router, decode_segment, route_table
from cellq_gateway.tokens import CellToken

log = logging.getLogger(__name__)

_RANKS = {"read": 0, "write": 1, "operator": 2}
_PRIVATE = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_JSON_LINE = b"content-type: application/json\r\n"
_USUAL_HEADERS = {"POST": _JSON_LINE, "GET": _JSON_LINE + b"".join(b"%b: %b\r\n" % pair for pair in _PRIVATE)}
_AT_ONCE_BYTES = 64 * 2**10
_RETRY = [(b"retry-after", b"1")]
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: _RETRY, 503: _RETRY}
# A body that took longer than this to arrive may have outlasted its key.
_RECHECK_SECONDS = 1


class MethodNotAllowed(Refused):
    code, status = "method_not_allowed", 405


class App:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._router = Router(route_table())
        self._is_traced = tracing.is_on()

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        call = Call(self._gateway, scope, receive, send)
        routes, values = self._router.find(scope["raw_path"])
        method = scope.get("method", "GET")
        route = call.route = routes.get("GET" if method == "HEAD" else method)
        REQUESTER.set(Requester(call.request_id.decode()))
        serving = self._serve(call, routes, values)
        return _traced(call, route, serving) if self._is_traced and route else serving

    async def _serve(self, call: Call, routes: dict[str, Route], values: list[bytes]) -> None:
        route, capacity = call.route, self._gateway.capacity
        try:
            # Probes are answered however busy the gateway is.
            if route and route.needs == "public":
                capacity.requests += 1
            else:
                capacity.take_request()
            try:
                if len(call.headers) != len(call.scope["headers"]):
                    inputs.join_repeats(call.headers, call.scope["headers"])
                result = await (self._run(call, route, values) if route else self._no_route(call, routes))
                if type(result) is bytes and route:
                    if not _answer_at_once(call, route, result):
                        await _answer(call, route.status, route.media_type, result, [])
                    return
                await _answer_other(call, result)
            finally:
                capacity.requests -= 1
                capacity.body_bytes -= call.held_bytes
            if type(result) is Stream:
                with capacity.stream():
                    await result.run()
        except ClientGone:
            pass
        except CellqError as error:
            await self._refuse(call, routes, error)
        except Exception:
            log.exception("a request failed", extra={"route": route and route.path})
            await self._refuse(call, routes, CellqError("The gateway failed; its log has the cause."))

    async def _run(self, call: Call, route: Route, values: list[bytes]) -> object:
        guard = self._gateway.guard
        if route.needs != "public":
            caller = None
            if b"token" not in call.scope["query_string"]:
                caller = guard.recognise(call.headers.get(b"authorization"), call.began)
            if caller is None:
                await self._identify(call)
            else:
                call.caller = caller
            REQUESTER.get().key_id = call.caller.key_id
        if guard.is_open:
            self._gateway.origins.check_local(call.headers)
        if route.needs != "public" and _RANKS[call.caller.role] < _RANKS[route.needs]:
            kind = "an operator's key" if route.needs == "operator" else "a key that may write"
            raise Forbidden(f"This request needs {kind}.")
        if route.on_cell:
            call.cell = check_id(decode_segment(values[0]))
        if len(values) > route.on_cell:
            call.params = dict(zip(route.params, map(decode_segment, values), strict=True))
            call.params.pop("id", None)
        if call.scope["type"] != "http" and route.status != 101:
            raise InvalidRequest("This route is not a WebSocket.")
        token = call.caller.token if route.needs != "public" else None
        if token:
            scopes.check_opens(token, route, call.cell)
        if b"cellq-lock" in call.headers and route.needs == "write" and not route.on_cell:
            raise InvalidRequest("A Cellq-Lock header fences a write to its cell, and this route names none.")
        if route.check:
            call.checked = await route.check(call)
        given, query = [], call.scope["query_string"]
        # A link to the console may have picked up any parameters.
        if route.query or (query and route.path != "/"):
            asked = inputs.read_query(route.query or inputs.NOTHING, query, call.params)
            if route.query:
                given.append(asked)
        if route.body or (route.needs != "public" and call.has_body):
            body = await call.body()
            if monotonic() - call.began > _RECHECK_SECONDS and route.needs != "public":
                await guard.confirm(call.caller)
            asked = inputs.read_body(route.body or inputs.NOTHING, body, call.params)
            if route.body:
                given.append(asked)
        handling = route.handler(call, *given)
        return await (_with_token(call, token, handling) if token else handling)

    async def _identify(self, call: Call) -> None:
        guard, authorization = self._gateway.guard, call.headers.get(b"authorization")
        if (token := inputs.token_in(call.scope["query_string"])) and not authorization:
            call.caller = await guard.redeem(token)
        else:
            call.caller = guard.recognise(authorization, monotonic()) or await guard.identify(authorization)

    async def _no_route(self, call: Call, routes: dict[str, Route]) -> Response:
        origins, headers = self._gateway.origins, call.headers
        # A browser asks leave without credentials.
        preflight = call.scope.get("method") == "OPTIONS" and b"origin" in headers
        if not preflight:
            await self._identify(call)
        if self._gateway.guard.is_open:
            origins.check_local(headers)
        if preflight:
            return Response(b"", 204, headers=origins.preflight(headers))
        if routes:
            raise MethodNotAllowed(f"This path takes {', '.join(sorted(routes))}.")
        raise NotFound(
            "There is no such route; /openapi.json lists them. A '/' in an id is written %2F. "
            "If a proxy decodes that, write the id as %FF and then its base64url."
        )

    async def _refuse(self, call: Call, routes: dict[str, Route], error: CellqError) -> None:
        call.refusal = error.code
        if call.status:
            # Too late for a status. The connection is cut, so that the client cannot take a part for all.
            log.warning("a response was cut short", extra={"cause": error.code})
            return
        if isinstance(error, Unavailable) and sse.is_resuming_source(call):
            await sse.send_away(call)
            return
        api = call.route.api if call.route else self._router.api_of(call.scope["raw_path"])
        status, body = api.describe_error(error)
        headers = [*_ERROR_HEADERS.get(status, ())]
        if status == MethodNotAllowed.status:
            headers.append((b"allow", ", ".join(sorted(routes)).encode()))
        if isinstance(error, WritesRefused):
            headers.append((b"x-should-retry", b"false"))
        # A WebSocket's client may be gone by now.
        with suppress(OSError):
            await _answer(call, status, JSON, msgspec.json.encode(body), headers)


async def _traced(call: Call, route: Route, serving: Awaitable[None]) -> None:
    # Nobody looks for the trace of a probe, and that of a stream would have no end.
    if route.needs == "public" or route.status == 101 or route.media_type == EVENT_STREAM:
        await serving
        return
    parent = call.headers.get(b"traceparent", b"").decode("latin-1")
    with tracing.span(f"{route.method} {route.path}", SpanKind.SERVER, parent) as span:
        await serving
        about = {"http.request.method": route.method, "http.route": route.path}
        span.set_attributes(about | {"cellq.request.id": call.request_id.decode()})
        span.set_attribute("http.response.status_code", call.status)
        if call.refusal:
            tracing.note_failure(span, call.refusal, call.status)


async def _with_token(call: Call, token: CellToken, handling: Awaitable[object]) -> object:
    """Check the cell's incarnation after the read: if it is the token's then, it was so all along."""
    try:
        result = await handling
        if isinstance(result, AsyncGenerator):
            result = _resumed(await anext(result), result)
    finally:
        page = msgspec.json.decode(await call.read(ReadStream()), type=StreamPage)
        if page.incarnation != token.incarnation:
            raise Unauthorized("The cell that this token was issued for has been deleted.")
    return result


async def _resumed(first: bytes, rest: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(rest):
        yield first
        async for piece in rest:
            yield piece


def _answer_at_once(call: Call, route: Route, body: bytes) -> bool:
    """The short way out for the usual answer: a little JSON, to a program."""
    scope = call.scope
    if len(body) > _AT_ONCE_BYTES or route.status == 204 or route.media_type != JSON:
        return False
    headers = _USUAL_HEADERS.get(scope["method"])
    if not headers or b"origin" in call.headers:
        return False
    headers += b"%b: %b\r\n" % (request_ids.HEADER, call.request_id)
    if scope["state"]["answer_at_once"](scope, route.status, headers, body):
        call.count(route.status)
    return bool(call.status)


async def _answer(call: Call, status: int, media_type: str, body: bytes, headers: Headers) -> None:
    if not headers and call.scope.get("method") == "GET":
        headers += _PRIVATE
    if status in (204, 304):
        body = b""
    else:
        headers += (b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))
    await call.begin(status, headers)
    await call.send_body(body)


async def _answer_other(call: Call, result: object) -> None:
    route = call.route
    if isinstance(result, Response):
        await _answer(call, result.status, result.media_type, result.body, [*result.headers])
    elif route and isinstance(result, AsyncGenerator):
        async with aclosing(result):
            await _answer_in_pieces(call, route, result)
    elif route and not isinstance(result, Stream):
        await _answer(call, route.status, route.media_type, msgspec.json.encode(result), [])


async def _answer_in_pieces(call: Call, route: Route, pieces: AsyncGenerator[bytes, None]) -> None:
    first, second = await anext(pieces), await anext(pieces, None)
    if second is None:
        if not first and 204 in route.also_answers:
            await _answer(call, 204, route.media_type, first, [])
        elif not _answer_at_once(call, route, first):
            await _answer(call, route.status, route.media_type, first, [])
        return

    async def pass_on() -> None:
        await call.begin(route.status, [(b"content-type", route.media_type.encode()), *_PRIVATE])
        await call.send_body(first, more=True)
        await call.send_body(second, more=True)
        async for piece in pieces:
            if route.needs != "public":
                await call.gateway.guard.confirm(call.caller)
            await call.send_body(piece, more=True)
        await call.send_body(b"")

    await race(pass_on(), call.until_gone())
