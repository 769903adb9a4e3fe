"""fakeredis on a loopback port, with the test standing in for a worker."""

import threading

import fakeredis
import pytest

from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.connection import RedisConnection
from cellq_core.redis.sender import Sender
from tests.support.stand_in import CHANNELS, StandIn


@pytest.fixture
def url(monkeypatch):
    info = RedisConnection.info

    async def info_with_replication(self, *sections):
        return await info(self, *sections) | {"run_id": "run", "master_replid": "1"}

    monkeypatch.setattr(RedisConnection, "info", info_with_replication)
    with fakeredis.TcpFakeServer(("127.0.0.1", 0)) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"redis://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
async def worker(url):
    worker, address = StandIn(), parse_address(url)
    worker.connection = await RedisConnection.connect(address)
    ear = await RedisConnection.connect(address, worker.hear)
    for channel in (CHANNELS.inbox("worker"), CHANNELS.requests(0)):
        await ear.call("SUBSCRIBE", channel)
    await worker.connection.call("HSET", names.CLUSTER, "shards", 1)
    await worker.set(run=worker.connection.run, limit=2**20, share=2**19)
    yield worker
    for connection in (worker.connection, ear):
        connection.close()
        await connection.closed


@pytest.fixture
async def sender(url, worker):
    async with Sender(url) as sender:
        await sender.shards()
        yield sender
