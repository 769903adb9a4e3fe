"""What appends cost in bucket traffic, counted by a proxy in front of a real S3 server.

Workers, Litestream and jobs all reach the bucket through the proxy, which passes bytes on unchanged.
"""

import asyncio
import secrets
import shutil
import signal
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter

from httptools import HttpRequestParser
from obstore.exceptions import BaseError
from obstore.store import S3Store

from cellq_core.errors import SetupError
from cellq_ops.bench.lab import CELLS, Lab, Measure
from cellq_ops.bench.load import open_loop
from cellq_ops.bench.plan import Figures
from cellq_ops.bench.programs import HOST, free_port, is_listening, run_to_end, running
from cellq_ops.bench.stack import Stack
from cellq_ops.bench.workload import Cells

_BUCKET = "bench"
_REGION = "us-east-1"
# SeaweedFS also listens this far above each of its ports.
_TWIN_PORT = 10_000
_APPENDS_A_SECOND = 100
_LARGE_CELL_BYTES = 100_000_000
_SILENT_SECONDS = 3
_PATIENCE_SECONDS = 60


class _Requests:
    """Counts the requests of one connection by kind."""

    def __init__(self, traffic: Counter[str]) -> None:
        self.parser = HttpRequestParser(self)
        self._traffic, self._url = traffic, b""

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_headers_complete(self) -> None:
        kind, query = self.parser.get_method().decode().lower(), self._url.partition(b"?")[2]
        if kind == "get" and b"list-type=" in query:
            kind = "list"
        elif kind == "post" and query.startswith(b"delete"):
            kind = "delete"
        self._traffic.update(["requests", kind])
        self._url = b""


@asynccontextmanager
async def _counting_proxy(traffic: Counter[str], target_port: int) -> AsyncIterator[int]:
    async def copy(
        source: asyncio.StreamReader, sink: asyncio.StreamWriter, way: str, see: Callable[[bytes], object]
    ) -> None:
        try:
            with suppress(OSError):
                while piece := await source.read(2**18):
                    traffic[way] += len(piece)
                    see(piece)
                    sink.write(piece)
                    await sink.drain()
        finally:
            sink.close()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection(HOST, target_port)
        await asyncio.gather(
            copy(reader, requests, "sent_bytes", _Requests(traffic).parser.feed_data),
            copy(answers, writer, "received_bytes", len),
        )

    server = await asyncio.start_server(relay, HOST, 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


def _free_twin_port() -> int:
    while True:
        with suppress(OSError):
            # Below the range of outgoing connections, which could take a port before SeaweedFS does.
            return free_port(free_port(_TWIN_PORT * 2 + secrets.randbelow(_TWIN_PORT)) - _TWIN_PORT)


@asynccontextmanager
async def _start_bucket(traffic: Counter[str], folder: Path) -> AsyncIterator[Mapping[str, str]]:
    if not (weed := shutil.which("weed")):
        raise SetupError("The bucket measures need SeaweedFS: put its `weed` on PATH.")
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    env = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    ports = {name: _free_twin_port() for name in ("master", "volume", "filer", "s3")}
    home = folder / "seaweedfs"
    home.mkdir(0o700)
    command = [
        *(weed, "server", f"-dir={home}", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=30"),
        *("-volume.minFreeSpace=100MiB", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}.port={port}" for name, port in ports.items()),
    ]
    store = S3Store(
        _BUCKET,
        endpoint=f"http://{HOST}:{ports['s3']}",
        region=_REGION,
        access_key_id=key,
        secret_access_key=secret,
        client_options={"allow_http": True},
    )

    def takes_writes() -> bool:
        with suppress(BaseError, FileNotFoundError):
            return bool(store.put("probe", bytes(4096)))
        return False

    async with AsyncExitStack() as started:
        for name, port in ports.items():
            # SeaweedFS makes these sockets whatever its folder, and leaves them behind.
            started.callback(Path(f"/tmp/seaweedfs-{name}-grpc-{port + _TWIN_PORT}.sock").unlink, True)
        server = await started.enter_async_context(running(command, home / "weed.log", env, signal.SIGKILL))
        await server.wait_until(lambda: is_listening(ports["s3"]))
        script = home / "script"
        script.write_text(f"s3.bucket.create -name {_BUCKET}\n")
        with script.open() as lines:
            shell = [weed, "shell", f"-master={HOST}:{ports['master']}"]
            await run_to_end(shell, home / "weed-shell.log", stdin=lines)
        await server.wait_until(takes_writes)
        async with _counting_proxy(traffic, ports["s3"]) as port:
            url = f"s3://{_BUCKET}/cellq?endpoint=http://{HOST}:{port}&region={_REGION}"
            yield env | {"CELLQ_BUCKET_URL": url}


async def _wait_for_silence(traffic: Counter[str]) -> None:
    """Wait for the jobs to delete what the last rounds left."""
    seen, deadline = None, perf_counter() + _PATIENCE_SECONDS
    while seen != traffic and perf_counter() < deadline:
        seen = traffic.copy()
        await asyncio.sleep(_SILENT_SECONDS)


def _per_thousand(traffic: Counter[str], appends: int) -> Figures:
    names = dict.fromkeys(["requests", "put", "list", "get", "delete", *traffic, "sent_bytes"])
    return {name: 1000 * traffic[name] / max(appends, 1) for name in names}


async def _count(lab: Lab, stack: Stack, traffic: Counter[str], cells: Cells, warm_periods: int) -> Figures:
    await stack.replicate()
    await _wait_for_silence(traffic)
    at_rest = traffic.copy()
    async with open_loop(stack.appending(cells), 16, _APPENDS_A_SECOND) as load:
        await asyncio.sleep(warm_periods * lab.plan.period_seconds)
        warm, first = traffic.copy(), len(load.latencies)
        await asyncio.sleep(lab.plan.interval_seconds(2 / 3))
        steady = _per_thousand(traffic - warm, len(load.latencies) - first)
    await stack.settle()
    await _wait_for_silence(traffic)
    return {
        "appends": len(load.latencies),
        "appends_per_second": _APPENDS_A_SECOND,
        "steady_per_1000": steady,
        "rest_to_rest_per_1000": _per_thousand(traffic - at_rest, len(load.latencies)),
    }


async def _bucket_small_cells(lab: Lab) -> Figures:
    traffic: Counter[str] = Counter()
    stack = await lab.stack("small cells on S3", bucket=partial(_start_bucket, traffic))
    cells = stack.new_cells(lab.plan.size(CELLS))
    await stack.fill(cells, 10)
    return {"cells": len(cells.ids), **await _count(lab, stack, traffic, cells, warm_periods=1)}


async def _bucket_large_cell(lab: Lab) -> Figures:
    traffic: Counter[str] = Counter()
    stack = await lab.stack("a large cell on S3", bucket=partial(_start_bucket, traffic))
    cells, size_bytes = stack.new_cells(1), 0
    while size_bytes < lab.plan.size(_LARGE_CELL_BYTES):
        await stack.fill(cells, 1000)
        size_bytes = (await stack.cell(cells.ids[0]).info()).size_bytes
    # A cell is uploaded whole until it has changed in two rounds running.
    return {"cell_mb": size_bytes / 1e6, **await _count(lab, stack, traffic, cells, warm_periods=2)}


MEASURES = [
    Measure("bucket_small_cells", _bucket_small_cells),
    Measure("bucket_large_cell", _bucket_large_cell),
]
