"""Limits on what a connection may cost before, or outside, a request that the application can see.

uvicorn bounds neither a request's head nor how long a client may take. These protocols count what arrives,
and one sweep a second drops the clients that have stalled, which spares each request a timer.
"""

import asyncio
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from cellq_core import limits
from cellq_core.errors import Unavailable
from cellq_gateway.capacity import Capacity
from cellq_gateway.gateway import Gateway

_HEAD_BYTES = 64 * 2**10
_HEADERS = 200
# A refused body is read and dropped up to here, since many clients read no answer until they have sent all.
_DRAINED_BYTES = 4 * limits.REQUEST_BYTES
# A client that sends less of its body than this in `stall_seconds` has stalled.
_PROGRESS_BYTES = 64 * 2**10
_SWEEP_SECONDS = 0.5
_TRY_AGAIN_LATER = 1013


class HttpConnection(HttpToolsProtocol):
    _counted: object = None
    _request_bytes = 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.scope is not self._counted:
            # This read began a request. It may have ended the one before, so it is not counted.
            self._counted, self._request_bytes = self.scope, 0
            return
        self._request_bytes += len(data)
        if self._request_bytes > _DRAINED_BYTES:
            self.transport.close()
        elif len(self.headers or ()) > _HEADERS or (self._in_head() and self._request_bytes > _HEAD_BYTES):
            self.send_400_response("The request's headers are too large.")

    def _in_head(self) -> bool:
        return self.cycle is None or self.cycle.scope is not self.scope

    def progress(self) -> object:
        """Changes as a request arrives, and is None unless the gateway is waiting for more of one."""
        if self._in_head() or self.cycle.more_body:
            return id(self.cycle), self._request_bytes // _PROGRESS_BYTES
        return None


class SocketConnection(WebSocketsSansIOProtocol):
    """Counts a message that has only partly arrived against the gateway's limit on bytes in flight."""

    def __init__(self, capacity: Capacity, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._capacity = capacity
        self._held_bytes = 0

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
            if progress == before and now - since > patience_seconds:
                connection.transport.abort()
