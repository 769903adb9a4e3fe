"""uvicorn's connections, made to cost less, and no more than a limit.

uvicorn bounds neither a request's head nor how long a client may take. These protocols count what arrives,
and a regular sweep drops the clients that have stalled or gone idle, which spares each request a timer.
"""

import asyncio
from time import monotonic
from typing import Any

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from cellq_core import limits
from cellq_core.errors import InvalidRequest, Unavailable
from cellq_gateway import request_ids
from cellq_gateway.capacity import Capacity
from cellq_gateway.gateway import Gateway

# Longer than clients and load balancers keep an idle connection, so that they are the ones to close it.
KEEP_ALIVE_SECONDS = 120
_HEAD_BYTES = 64 * 2**10
_HEADERS = 200
# How many pipelined requests, or pings, a client may send without reading their answers.
_UNANSWERED = 256
# A refused body is read and dropped up to here, since many clients read no answer until they have sent all.
_DRAINED_BYTES = 4 * limits.REQUEST_BYTES
# A client that sends less of its body than this in `stall_seconds` has stalled.
_PROGRESS_BYTES = 64 * 2**10
_SWEEP_SECONDS = 0.5
_TRY_AGAIN_LATER = 1013


class HttpConnection(HttpToolsProtocol):
    _counted: object = None
    _requests = 0
    _request_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"answer_at_once": self.answer_at_once}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state = {}

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data_left := self._parse(data):
            data = data_left
        if len(self.pipeline) > _UNANSWERED:
            self.transport.abort()
        elif self.scope is not self._counted:
            # This read began a request. It may have ended the one before, so it is not counted.
            self._counted, self._request_bytes = self.scope, 0
            self._requests += 1
            return
        self._request_bytes += len(data)
        if self._request_bytes > _DRAINED_BYTES:
            self.transport.close()
        elif len(self.headers or ()) > _HEADERS or (self._in_head() and self._request_bytes > _HEAD_BYTES):
            self.send_400_response("The request's headers are too large.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP request.")
        except httptools.HttpParserUpgrade as upgrade:
            if super()._should_upgrade():
                self.handle_websocket_upgrade()
            elif self._should_upgrade() and not self.pipeline:
                return self._decline_upgrade() + data[upgrade.args[0] :]
            else:
                self.transport.close()
        return b""

    def send_400_response(self, msg: str) -> None:
        body = msgspec.json.encode({"error": msg, "code": InvalidRequest.code})
        fields = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d" % len(body)
        named = request_ids.HEADER, request_ids.request_id()
        self.transport.write(b"%b%b\r\n%b: %b\r\n\r\n%b" % (STATUS_LINE[400], fields, *named, body))
        self.transport.close()

    def _should_upgrade(self) -> bool:
        # This keeps uvicorn from starting any request that offers an upgrade.
        return any(name == b"upgrade" for name, _ in self.headers)

    def _decline_upgrade(self) -> bytes:
        """The request's head without its offer, of HTTP/2 say, after which the parser would skip its body."""
        self.parser = httptools.HttpRequestParser(self)
        fields = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.scope["method"].encode(), self.url, fields)

    def answer_at_once(self, scope: object, status: int, headers: bytes, body: bytes) -> bool:
        """Write a whole response, or return False if anything about the connection is out of the ordinary.

        Through ASGI, head and body are two system calls and two packets, and wake the client twice.
        """
        cycle = self.cycle
        if cycle.scope is not scope or cycle.disconnected or not cycle.keep_alive or self.flow.write_paused:
            return False
        cycle.response_started = cycle.response_complete = True
        date = cycle.default_headers[0][1]
        self.transport.write(
            b"%bdate: %b\r\n%bcontent-length: %d\r\n\r\n%b"
            % (STATUS_LINE[status], date, headers, len(body), body)
        )
        self.on_response_complete()
        return True

    def on_response_complete(self) -> None:
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()

    def _in_head(self) -> bool:
        return self.cycle is None or self.cycle.scope is not self.scope

    def progress(self) -> tuple[int, int] | None:
        """Changes as a request arrives, and is None while the gateway owes an answer to a whole one."""
        if self._in_head() or self.cycle.more_body or self.cycle.response_complete:
            return self._requests, self._request_bytes // _PROGRESS_BYTES
        return None

    def is_idle(self) -> bool:
        return not self._in_head() and not self.cycle.more_body and self.cycle.response_complete


class SocketConnection(WebSocketsSansIOProtocol):
    """Counts a message that has only partly arrived against the gateway's limit on bytes in flight."""

    def __init__(self, capacity: Capacity, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._capacity = capacity
        self._held_bytes = 0
        self._unread_pongs = 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.read_paused or not (self.frames or self.conn.reader.buffer):
            self._release()
        elif not self.close_sent:
            try:
                self._capacity.take_bytes(len(data))
                self._held_bytes += len(data)
            except Unavailable:
                self.conn.fail(_TRY_AGAIN_LATER, "too many bytes in flight")
                self.transport.write(b"".join(self.conn.data_to_send()))
                self.transport.close()

    def handle_ping(self) -> None:
        self._unread_pongs = 0 if self.writable.is_set() else self._unread_pongs + 1
        if self._unread_pongs > _UNANSWERED:
            self.transport.abort()
        else:
            super().handle_ping()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        super().connection_lost(exc)

    def _release(self) -> None:
        self._capacity.body_bytes -= self._held_bytes
        self._held_bytes = 0


async def drop_stalled(gateway: Gateway, connections: set[Any]) -> None:
    waiting: dict[object, tuple[object, float]] = {}
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        now, earlier, waiting = monotonic(), waiting, {}
        patience_seconds = 2 * _SWEEP_SECONDS if gateway.stopping.is_set() else gateway.settings.stall_seconds
        for connection in list(connections):
            unsent = connection.transport.get_write_buffer_size()
            progress = unsent or (connection.progress() if isinstance(connection, HttpConnection) else None)
            if progress is None:
                continue
            before, since = earlier.get(connection, (None, now))
            waiting[connection] = progress, since if progress == before else now
            idle = not unsent and connection.is_idle()
            if progress == before and now - since > (KEEP_ALIVE_SECONDS if idle else patience_seconds):
                connection.transport.abort()
