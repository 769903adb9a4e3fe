"""The transport that talks HTTP to a gateway.

httpx's own pool looks at every connection for every request, which costs more than the request once dozens
are under way. So each connection here is a pool of one, and the idle ones wait on a stack.
"""

import asyncio
import ipaddress
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx

from cellq.transports import sse
from cellq.transports.base import SLOW_FACTOR, Attempts, Page, Target
from cellq.transports.call import Call, HttpRequest, over_http, segment
from cellq_core import __version__, errors, limits, tracing
from cellq_core.api.base import CELLS, Read
from cellq_core.api.locks import Renew
from cellq_core.api.streams import Bookmark
from cellq_core.errors import CellqError, OutcomeUnknown, Unavailable
from cellq_core.json import jsontext

_REQUESTS_AT_ONCE = 100
_CONNECT_SECONDS = 5
# A last attempt with no time to hear its answer would turn a plain refusal into an unknown outcome.
_LEAST_ATTEMPT_SECONDS = 1
# The gateway sends a comment every 15 seconds, so a stream that is silent for three times that is dead.
_SILENCE_SECONDS = 45
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_BY_STATUS: dict[int, type[CellqError]] = {
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.TooLarge,
    429: errors.BacklogFull,
}


def _proxy_for(url: httpx.URL) -> str | None:
    """The environment's proxy, except for this machine, which a proxy would take for its own."""
    with suppress(ValueError):
        address = ipaddress.ip_address(url.host)
        if address.is_loopback or address.is_unspecified:
            return None
    if url.host.rstrip(".").rpartition(".")[2] == "localhost" or proxy_bypass(url.netloc.decode()):
        return None
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _error_in(response: httpx.Response) -> tuple[CellqError, bool]:
    """The error that a response stands for, and whether it has one of cellq's codes."""
    status = response.status_code
    try:
        fields = jsontext.loads(response.content)
        message = str(fields.get("detail") or fields["error"])
        error = errors.error_for(fields.get("code", ""), message)
        if type(error) is not CellqError:
            return error, True
    except (CellqError, AttributeError, KeyError):
        message = f"The server answered {status} {response.reason_phrase}, and not as cellq does."
    return _BY_STATUS.get(status, errors.InvalidRequest if status < 500 else Unavailable)(message), False


class GatewayTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._loop = asyncio.get_running_loop()
        url = httpx.URL(target.url)
        self._base = str(url).rstrip("/")
        self._proxy = _proxy_for(url)
        # Loading the trusted certificates takes longer than a request, and plain HTTP needs none.
        secure = url.scheme == "https"
        self._tls = httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._headers = {"user-agent": f"cellq/{__version__}", "content-type": "application/json"}
        if target.api_key:
            self._headers["authorization"] = f"Bearer {target.api_key}"
        self._all: list[httpx.AsyncHTTPTransport] = []
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._reached = False
        self._closed = False

    async def run(self, call: Call[Any]) -> bytes:
        request = (
            call.request if isinstance(call.request, HttpRequest) else over_http(call.cell, call.request)
        )
        if len(request.body) > limits.REQUEST_BYTES:
            raise errors.TooLarge(f"The request is over {limits.REQUEST_BYTES // 2**20} MiB.")
        if call.fence is not None:
            request.headers = {**(request.headers or {}), "cellq-lock": call.fence}
        attempts = self._attempts(call.key, request.slow)
        # Those who wait for a lock must not use up the connections that its holder needs.
        is_apart = isinstance(call.request, Renew) or getattr(call.request, "wait_seconds", False)
        async with nullcontext() if is_apart else self._slots:
            if self._loop.time() > attempts.deadline:
                raise Unavailable(
                    "Nothing was sent: earlier requests held every connection until the deadline."
                )
            line = self._take()
            try:
                return (await self._exchange(line, request, attempts)).content
            finally:
                self._idle.append(line)

    async def export(self, cell: str, read: Read) -> AsyncGenerator[bytes, None]:
        seconds = SLOW_FACTOR * self._target.timeout_seconds
        async with self._open(over_http(cell, read), seconds) as chunks:
            async for chunk in chunks:
                yield chunk

    async def follow(self, cell: str, start: Bookmark, event_types: list[str]) -> AsyncGenerator[Page, None]:
        place = {
            "since": start.sequence,
            "since_id": start.event_id,
            "incarnation": start.incarnation or None,
        }
        query = place | {"named": False, "bookmarks": True, "event_type": event_types}
        request = HttpRequest("GET", f"{CELLS}/{segment(cell)}/stream", query=query)
        async with self._open(request, _SILENCE_SECONDS) as chunks, aclosing(sse.read_pages(chunks)) as pages:
            async for page in pages:
                yield page

    async def close(self) -> None:
        self._closed = True
        for line in self._all:
            await line.aclose()

    def _attempts(self, key: str | None, slow: bool) -> Attempts:
        return Attempts(key, self._loop.time() + self._target.timeout_seconds * (SLOW_FACTOR if slow else 1))

    def _take(self) -> httpx.AsyncHTTPTransport:
        if self._idle:
            return self._idle.pop()
        self._all.append(httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy))
        return self._all[-1]

    @asynccontextmanager
    async def _open(
        self, request: HttpRequest, silence_seconds: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The body of a response that may be of any length."""
        line = self._take()
        try:
            response = await self._exchange(line, request, self._attempts(None, False), silence_seconds)
            async with aclosing(response):
                yield response.aiter_bytes()
        except httpx.RequestError as error:
            raise self._cut(error) from None
        finally:
            self._idle.append(line)

    def _cut(self, error: httpx.RequestError) -> Unavailable:
        cause = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, _NEVER_SENT):
            return Unavailable(f"Cannot connect to cellq at {self._base} ({cause}); is it running?")
        return Unavailable(f"The connection to {self._base} failed ({cause}).")

    def _build(
        self, request: HttpRequest, attempts: Attempts, silence_seconds: float | None
    ) -> httpx.Request:
        url = self._base + request.path
        if query := {name: value for name, value in (request.query or {}).items() if value is not None}:
            url += f"?{httpx.QueryParams(query)}"  # type: ignore[arg-type]
        headers = {**self._headers, **(request.headers or {})}
        if traceparent := tracing.traceparent():
            headers["traceparent"] = traceparent
        if attempts.key:
            headers["idempotency-key"] = attempts.key
            if attempts.maybe_applied:
                # The gateway then waits for the first attempt's result, and does not log the write again.
                headers["x-cellq-repeat"] = "true"
        left = max(attempts.seconds_left(), _LEAST_ATTEMPT_SECONDS)
        timeout = {"connect": min(left, _CONNECT_SECONDS), "write": left, "read": silence_seconds or left}
        return httpx.Request(
            request.method, url, headers=headers, content=request.body, extensions={"timeout": timeout}
        )

    async def _exchange(
        self,
        line: httpx.AsyncHTTPTransport,
        request: HttpRequest,
        attempts: Attempts,
        silence_seconds: float | None = None,
    ) -> httpx.Response:
        """Try until a response succeeds. With `silence_seconds`, its body is left for the caller to read."""
        writes = attempts.key is not None
        reach_by = self._loop.time() + self._target.connect_seconds
        while not self._closed:
            try:
                response = await line.handle_async_request(self._build(request, attempts, silence_seconds))
                self._reached = True
                if not (response.is_success and silence_seconds):
                    async with aclosing(response):
                        await response.aread()
            except httpx.RequestError as failure:
                error: CellqError = self._cut(failure)
                attempts.maybe_applied |= writes and not isinstance(failure, _NEVER_SENT)
                passing, retry_after = self._reached or self._loop.time() < reach_by, ""
            else:
                if response.is_success:
                    return response
                error, coded = _error_in(response)
                if request_id := response.headers.get("x-request-id"):
                    error.add_note(f"The request's id was {request_id}.")
                status, retry_after = response.status_code, response.headers.get("retry-after", "")
                passing = status in _PASSING_STATUSES
                if coded and not passing and status not in (401, 403):
                    raise error
                if coded and response.headers.get("x-should-retry") == "false":
                    passing = False
                # Only cellq's own word shows that a request which met a server error was not passed on.
                doubt = isinstance(error, OutcomeUnknown) or (status >= 500 and not coded)
                attempts.maybe_applied |= writes and doubt
            if not passing:
                raise attempts.verdict(error)
            await attempts.pause(error, int(retry_after) if retry_after.isdecimal() else 0)
        raise attempts.verdict(Unavailable("The client was closed."))
