"""The HTTP load generator: keep-alive connections that write prepared bytes and parse next to nothing."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import cast

from httptools import HttpResponseParser

from cellq_ops.bench.plan import BenchError
from cellq_ops.bench.programs import HOST

_APPEND = (
    b"POST /api/v1/cells/%b/events HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
)
_READ_LAST = b"GET /api/v1/cells/%b/events?order=desc&limit=%d HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
_STREAM = b"GET /api/v1/cells/%b/stream HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._answer: asyncio.Future[bytes] | None = None
        self._status = 0
        self._pieces: list[bytes] = []
        self._take: Callable[[bytes], None] = self._pieces.append

    def append(self, cell: str, body: bytes) -> "asyncio.Future[bytes]":
        return self._ask(_APPEND % (cell.encode(), len(body), body), 201)

    def read_last(self, cell: str, count: int) -> "asyncio.Future[bytes]":
        return self._ask(_READ_LAST % (cell.encode(), count), 200)

    def _ask(self, request: bytes, status: int) -> "asyncio.Future[bytes]":
        if self.transport.is_closing():
            raise BenchError("The server closed a connection.")
        self._answer, self._status = self._loop.create_future(), status
        self.transport.write(request)
        return self._answer

    def follow(self, cell: str, take: Callable[[bytes], None]) -> None:
        """Give the connection over to a cell's stream, whose bytes go to `take`."""
        self._take = take
        self.transport.write(_STREAM % cell.encode())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._take(piece)

    def on_message_complete(self) -> None:
        body, status = b"".join(self._pieces), self._parser.get_status_code()
        self._pieces.clear()
        if status != self._status:
            self._fail(f"A request was answered with {status}: {body[:300].decode(errors='replace')}")
        elif self._answer and not self._answer.done():
            self._answer.set_result(body)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("The server closed a connection without answering.")

    def _fail(self, sentence: str) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(BenchError(sentence))


@asynccontextmanager
async def connections(port: int, count: int) -> AsyncIterator[list[Connection]]:
    opened: list[Connection] = []
    try:
        for _ in range(count):
            opened.append((await asyncio.get_running_loop().create_connection(Connection, HOST, port))[1])
        yield opened
    finally:
        for connection in opened:
            connection.transport.close()
