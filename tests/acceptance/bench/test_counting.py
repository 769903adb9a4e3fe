"""What the benchmark counts: bucket requests by kind, and the growth of what is carried."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from cellq_ops.bench.carrying import watching_carried
from cellq_ops.bench.lab import Lab
from cellq_ops.bench.plan import Plan
from cellq_ops.bench.programs import HOST
from cellq_ops.bench.proxy import start_proxy
from cellq_ops.bench.workload import Cells, make_corpus

ANSWER = b"HTTP/1.1 204 No Content\r\n\r\n"


async def send_through_proxy(requests):
    async def serve(reader, writer):
        with closing(writer):
            for _ in requests:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(ANSWER)

    async with (
        await asyncio.start_server(serve, HOST, 0) as server,
        start_proxy(server.sockets[0].getsockname()[1]) as proxy,
    ):
        reader, writer = await asyncio.open_connection(HOST, proxy.port)
        with closing(writer), proxy.delaying(0.001):
            for request in requests:
                writer.write(request)
                assert await reader.readexactly(len(ANSWER)) == ANSWER
            assert await reader.read() == b""
        await writer.wait_closed()
    return proxy


def test_the_proxy_counts_requests_as_they_are_billed_and_keeps_the_pulse_apart():
    work = [
        *("PUT /b/c/cells/1", "POST /b/c/cells/1?uploads", "POST /b/c/cells/1?uploadId=7"),
        *("GET /b?prefix=c%2Fcells%2F&list-type=2", "GET /b?uploads=", "GET /b/c/cells/1"),
        *("POST /b?delete", "DELETE /b/c/cells/1"),
    ]
    pulse = ["PUT /b/c/pulses/1", "GET /b?list-type=2&prefix=c%2Fpulses%2F"]
    work, pulse = ([f"{line} HTTP/1.1\r\n\r\n".encode() for line in lines] for lines in (work, pulse))

    proxy = asyncio.run(send_through_proxy([*pulse, *work]))

    def totals(requests):
        sizes = {"sent_bytes": len(b"".join(requests)), "received_bytes": len(requests) * len(ANSWER)}
        return {"requests": len(requests), **sizes}

    assert proxy.work == {"put": 3, "list": 2, "get": 1, "delete": 2, **totals(work)}
    assert proxy.pulse == {"put": 1, "list": 1, **totals(pulse)}
    assert proxy.delay_seconds == 0


@pytest.mark.parametrize(("growth_bytes", "grew"), [(-500_000, False), (140_000, False), (160_000, True)])
def test_a_measure_warns_when_it_leaves_over_a_fifth_of_its_writes_carried(tmp_path, growth_bytes, grew):
    lab = Lab(Plan(peers=False, seconds=30, rounds=1), make_corpus(), tmp_path)
    cells, readings = Cells(lab.corpus, "cell", 1), iter([10**6, 10**6 + growth_bytes])
    side = SimpleNamespace(carried_bytes=lambda: asyncio.sleep(0, next(readings)))

    async def measure():
        async with watching_carried(lab, side, cells) as figures:
            cells.acknowledged[0] += 1000
        return figures

    figures = asyncio.run(measure())
    assert figures["written_bytes"] == pytest.approx(750_000, rel=0.03)
    assert figures["carried_end_bytes"] - figures["carried_start_bytes"] == growth_bytes
    assert figures["carried_grew"] == bool(lab.warnings) == grew
