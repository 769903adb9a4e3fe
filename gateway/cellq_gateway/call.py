"""One request as a handler sees it, and the kinds of answer that a handler can give."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from cellq_core import limits
from cellq_core.api.base import Read, Write, check_token
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_gateway import request_ids
from cellq_gateway.browsers import Headers
from cellq_gateway.gateway import Gateway
from cellq_gateway.guard import Caller
from cellq_gateway.routing import JSON, Route

log = logging.getLogger(__name__)

# What ASGI gives an application.
Scope = dict[str, Any]
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class ClientGone(Exception):
    """The client hung up, so there is nobody to answer."""


@dataclass(slots=True)
class Response:
    """An answer that departs from its route's status, media type or headers."""

    body: bytes
    status: int = 200
    media_type: str = JSON
    headers: Sequence[tuple[bytes, bytes]] = ()


@dataclass(slots=True)
class Stream:
    """An answer that stays open. `run` writes it, and may still refuse before it has begun."""

    run: Callable[[], Awaitable[None]]


class Call:
    # Not set on a public route.
    caller: Caller
    # Set where the route has a `check`.
    checked: Any
    # The code of the error that it ended in, if any.
    refusal = ""

    def __init__(self, gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
        self.gateway = gateway
        self.scope = scope
        self.receive = receive
        self.send = send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = request_ids.request_id(self.headers.get(request_ids.HEADER))
        self.began = monotonic()
        # The cell id in the path, and its other parameters.
        self.cell = ""
        self.params: dict[str, str] = {}
        self.route: Route | None = None
        self.held_bytes = 0
        # Zero until the response has begun.
        self.status = 0

    @property
    def workspace(self) -> str:
        return self.caller.workspace

    @property
    def idempotency_key(self) -> str | None:
        return self.header(b"idempotency-key")

    @property
    def fence(self) -> str | None:
        return check_token(self.header(b"cellq-lock") or "") if b"cellq-lock" in self.headers else None

    @property
    def has_body(self) -> bool:
        declared = self.headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in self.headers
        return declared and self.scope["type"] == "http"

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        try:
            return None if value is None else value.decode()
        except UnicodeDecodeError:
            raise InvalidRequest(f"The {name.decode()} header is not UTF-8.") from None

    def write(self, op: Write) -> Awaitable[bytes]:
        """Run a write on the route's cell, under the request's idempotency key."""
        key = self.header(b"idempotency-key")
        if key and b"x-cellq-repeat" in self.headers:
            return self.gateway.sender.send_again(self.caller.workspace, self.cell, op, key)
        return self.gateway.sender.send(self.caller.workspace, self.cell, op, key)

    def read(self, op: Read) -> Awaitable[bytes]:
        """Run a read of the route's cell whose result is of bounded size."""
        return self.gateway.sender.send(self.caller.workspace, self.cell, op)

    def read_pieces(self, op: Read) -> AsyncIterator[bytes]:
        """Run a read of the route's cell whose result may be of any size."""
        return self.gateway.sender.stream(self.caller.workspace, self.cell, op)

    def hold(self, size_bytes: int) -> None:
        """Count bytes against the gateway's limit until the request ends."""
        self.gateway.capacity.take_bytes(size_bytes)
        self.held_bytes += size_bytes

    async def body(self) -> bytes:
        if int(self.headers.get(b"content-length", 0)) > limits.REQUEST_BYTES:
            raise _too_large()
        gathered = bytearray()
        while True:
            message = await self.receive()
            chunk: bytes | None = message.get("body")
            if chunk is None:
                raise ClientGone
            if len(gathered) + len(chunk) > limits.REQUEST_BYTES:
                raise _too_large()
            self.hold(len(chunk))
            if not message["more_body"]:
                return b"".join((gathered, chunk)) if gathered else chunk
            gathered += chunk

    def count(self, status: int) -> None:
        self.status = status
        self.gateway.metrics.count(self.route, status, seconds := monotonic() - self.began)
        if log.isEnabledFor(logging.DEBUG):
            route = self.route and f"{self.route.method} {self.route.path}"
            log.debug("answered", extra={"route": route, "status": status, "seconds": round(seconds, 4)})

    def begin(self, status: int, headers: Headers) -> Awaitable[None]:
        """Send the response's status and headers. For a WebSocket, 101 accepts it."""
        self.count(status)
        headers.append((request_ids.HEADER, self.request_id))
        if origin := self.headers.get(b"origin"):
            headers += self.gateway.origins.allow(origin)
        if self.scope["type"] == "http":
            kind = "http.response.start"
        else:
            kind = "websocket.accept" if status == 101 else "websocket.http.response.start"
        return self.send({"type": kind, "status": status, "headers": headers})

    def send_body(self, body: bytes, more: bool = False) -> Awaitable[None]:
        kind = "http.response.body" if self.scope["type"] == "http" else "websocket.http.response.body"
        return self.send({"type": kind, "body": body, "more_body": more})

    async def until_gone(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        raise ClientGone


def _too_large() -> TooLarge:
    return TooLarge(f"The request's body is over {limits.REQUEST_BYTES // 2**20} MiB.")


async def race(*work: Coroutine[Any, Any, object]) -> None:
    """Run these until one ends, and stop the others. Of those that ended, the earliest listed decides."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
