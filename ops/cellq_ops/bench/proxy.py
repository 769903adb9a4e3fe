"""A proxy in front of an S3 server. It passes bytes on unchanged, counts them, and can delay each request."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from urllib.parse import unquote_to_bytes

from httptools import HttpRequestParser

from cellq_ops.bench.programs import HOST
from cellq_worker.storage import layout

_PULSES = f"/{layout.PULSES}".encode()


class Proxy:
    port: int

    def __init__(self) -> None:
        # Requests by kind, and bytes each way. The pulse is kept apart, since it never stops.
        self.work: Counter[str] = Counter()
        self.pulse: Counter[str] = Counter()
        self.delay_seconds = 0.0

    def traffic(self) -> Counter[str]:
        return self.work + self.pulse

    @contextmanager
    def delaying(self, seconds: float) -> Iterator[None]:
        self.delay_seconds = seconds
        try:
            yield
        finally:
            self.delay_seconds = 0


class _Requests:
    """Counts the requests of one connection."""

    def __init__(self, proxy: Proxy) -> None:
        self._parser = HttpRequestParser(self)
        self._proxy, self._counts = proxy, proxy.work
        self._url, self._began = b"", False

    async def sent(self, piece: bytes) -> None:
        self._began = False
        self._parser.feed_data(piece)
        self._counts["sent_bytes"] += len(piece)
        if self._began and self._proxy.delay_seconds:
            await asyncio.sleep(self._proxy.delay_seconds)

    async def received(self, piece: bytes) -> None:
        self._counts["received_bytes"] += len(piece)

    def on_message_begin(self) -> None:
        self._url, self._began = b"", True

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_headers_complete(self) -> None:
        kind, query = self._parser.get_method().decode().lower(), self._url.partition(b"?")[2]
        names = {pair.partition(b"=")[0] for pair in query.split(b"&")}
        if kind == "get" and names & {b"list-type", b"uploads"}:
            kind = "list"
        elif kind == "post":
            kind = "delete" if b"delete" in names else "put"
        self._counts = self._proxy.pulse if _PULSES in unquote_to_bytes(self._url) else self._proxy.work
        self._counts.update(["requests", kind])


async def _copy(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, see: Callable[[bytes], Awaitable[None]]
) -> None:
    try:
        with suppress(OSError):
            while piece := await source.read(2**18):
                await see(piece)
                # The other way may have ended meanwhile.
                if sink.is_closing():
                    return
                sink.write(piece)
                await sink.drain()
    finally:
        sink.close()


@asynccontextmanager
async def start_proxy(target_port: int) -> AsyncIterator[Proxy]:
    proxy = Proxy()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection(HOST, target_port)
        counted = _Requests(proxy)
        await asyncio.gather(_copy(reader, requests, counted.sent), _copy(answers, writer, counted.received))

    server = await asyncio.start_server(relay, HOST, 0, backlog=1024)
    proxy.port = server.sockets[0].getsockname()[1]
    try:
        yield proxy
    finally:
        server.close()
