"""A sender on a real Redis, with the test standing in for a worker that loses messages or hangs."""

import asyncio

import msgspec
import pytest

from cellq_core.api import op_decoder
from cellq_core.api.delivery import ReadPending
from cellq_core.api.events import Append, NewEvent
from cellq_core.api.kv import GetKv
from cellq_core.errors import Unavailable
from cellq_core.identity import cell_name
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.connection import RedisConnection
from cellq_core.redis.sender import Sender
from cellq_core.redis.wire import Spooled
from cellq_worker import scripts
from cellq_worker.protocol.lease import Lease
from tests.support.redis_servers import RedisServer
from tests.support.stand_in import CHANNELS, StandIn

pytestmark = pytest.mark.anyio
NOTE = Append([NewEvent("note", b"1")])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture
async def worker(server):
    worker, address = StandIn(), parse_address(server.url)
    worker.connection, ear = (
        await RedisConnection.connect(address),
        await RedisConnection.connect(address, worker.hear),
    )
    await worker.connection.call("FLUSHALL")
    await worker.connection.call("HSET", names.CLUSTER, "shards", 1, "pulse_run", worker.connection.run)
    await scripts.take(worker.connection, 0, Lease(), "me", 5)
    await scripts.open_log(worker.connection, 0, "me", 0, 0, 2**20, 2**20)
    for channel in (CHANNELS.inbox("worker"), CHANNELS.requests(0)):
        await ear.call("SUBSCRIBE", channel)
    yield worker
    for connection in (worker.connection, ear):
        connection.close()
        await connection.closed


@pytest.fixture
async def sender(server, worker):
    async with Sender(server.url, request_seconds=600) as sender:
        yield sender


async def test_only_the_write_that_its_owner_does_not_name_is_logged_again(worker, sender):
    await sender.shards()
    sends = asyncio.gather(*(sender.send("w", cell, NOTE) for cell in ("slow", "lost")))
    slow, lost = await worker.log(2)
    probe = await worker.requests.get()
    assert sorted(op_decoder().decode(probe.op).names) == sorted(cell_name("w", c) for c in ("slow", "lost"))
    await worker.answer(probe, msgspec.json.encode([slow.token]))
    assert [envelope.key for envelope in await worker.log(3)] == [slow.key, lost.key, lost.key]
    for envelope in (slow, lost):
        await worker.answer(envelope, b"result")
    assert await sends == [b"result"] * 2


async def test_a_lost_probe_is_repeated_and_a_refused_one_vouches_for_nothing(worker, sender):
    send = asyncio.create_task(sender.send("w", "c", GetKv("k")))
    heard = [await worker.requests.get() for _ in range(3)]
    assert [type(op_decoder().decode(each.op)) for each in heard] == [GetKv, ReadPending, ReadPending]
    await worker.answer(heard[2], b"The request is newer than the worker.", Unavailable.code)
    again = await worker.requests.get()
    assert again.token == heard[0].token
    await worker.answer(again, b"result")
    assert await send == b"result"


async def test_a_lost_piece_is_fetched_again_once_a_later_fetch_is_answered(worker, sender):
    send = asyncio.create_task(sender.send("w", "c", GetKv("k")))
    await worker.answer(await worker.requests.get(), Spooled("worker", "handle", 6))
    lost, probe = await worker.fetches.get(), await worker.fetches.get()
    assert (lost.handle, probe.handle) == ("handle", "")
    await worker.answer(probe, b"No such result.", Unavailable.code)
    assert await worker.fetches.get() == lost
    await worker.answer(lost, b"result")
    assert await send == b"result"


async def test_a_result_on_a_hung_worker_is_asked_of_the_shards_next_owner(worker, sender):
    send = asyncio.create_task(sender.send("w", "c", GetKv("k")))
    await worker.answer(await worker.requests.get(), Spooled("worker", "handle", 6))
    await worker.fetches.get()
    await worker.connection.call("PUBLISH", CHANNELS.served, 0)
    await worker.answer(await worker.requests.get(), b"result")
    assert await send == b"result"


async def test_a_result_that_nobody_waits_for_is_given_back(worker, sender):
    send = asyncio.create_task(sender.send("w", "c", GetKv("k")))
    request = await worker.requests.get()
    send.cancel()
    await worker.answer(request, Spooled("worker", "handle", 6))
    fetch = await worker.fetches.get()
    assert (fetch.token, fetch.handle) == (0, "handle")
