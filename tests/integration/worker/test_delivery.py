"""Commands and results between real senders, Redis and a worker, when one of them is slow or loses some."""

import asyncio
import signal
from collections import Counter
from contextlib import AsyncExitStack, contextmanager
from uuid import uuid4

import httpx
import pytest

from cellq import AsyncClient, OutcomeUnknown, Unavailable
from cellq_core.api.events import Append, NewEvent
from cellq_core.api.kv import GetKv
from cellq_core.api.transfer import UploadPart
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.connection import RedisConnection
from cellq_core.redis.sender import Sender
from cellq_core.redis.wire import decode_envelope
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet, Gateway
from tests.support.redis_servers import RedisServer
from tests.support.slow_link import SlowLink
from tests.support.stack import is_ready
from tests.support.steps import run_steps

pytestmark = pytest.mark.anyio
NOTE = Append([NewEvent("note", b"1")])
PATIENT_SECONDS = 120


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delivery")
    # Redis's own default, which is what a managed one has.
    options = {"client-output-buffer-limit": "pubsub 32mb 8mb 60"}
    # The gateway soon answers `outcome_unknown`, and the log is not trimmed under a test that counts it.
    settings = {"CELLQ_SHARDS": "1", "CELLQ_REQUEST_SECONDS": "1", "CELLQ_CONFIRM_SECONDS": "400"}
    with (
        RedisServer(folder / "redis", options) as redis,
        Fleet(folder, redis, FileBucket(folder / "bucket"), **settings) as running,
    ):
        yield running


@pytest.fixture
def name():
    return uuid4().hex


@pytest.fixture
async def near(fleet):
    async with AsyncClient(fleet.redis.url, timeout_seconds=PATIENT_SECONDS) as client:
        yield client


@contextmanager
def nobody_dropped(fleet):
    def drops():
        return fleet.redis.call("INFO", "stats")["client_output_buffer_limit_disconnections"]

    before = drops()
    yield
    assert drops() == before


@contextmanager
def frozen(worker):
    worker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.process.send_signal(signal.SIGCONT)


async def connect(stack, fleet, on_message=None):
    connection = await RedisConnection.connect(parse_address(fleet.redis.url), on_message)
    stack.push_async_callback(asyncio.wait, [connection.closed])
    stack.callback(connection.close)
    return connection


def entries_added(fleet):
    script = "redis.setresp(3) return redis.call('XINFO', 'STREAM', KEYS[1]).map['entries-added']"
    return fleet.redis.call("EVAL", script, 1, names.log(0))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


async def test_what_waits_for_a_slow_worker_is_sent_once(fleet, name):
    heard = []
    async with AsyncExitStack() as stack, Sender(fleet.redis.url, 60) as sender:
        spy = await connect(stack, fleet, lambda channel, data: heard.append(data.partition(b" ")[2]))
        await spy.call("SUBSCRIBE", names.Channels(0).requests(0))
        before = entries_added(fleet)
        with frozen(fleet.workers[0]):
            waiting = asyncio.gather(
                *(sender.send("default", name, NOTE) for _ in range(50)),
                *(sender.send("default", name, GetKv("k")) for _ in range(50)),
                return_exceptions=True,
            )
            await asyncio.sleep(2.5)
        assert not any(isinstance(result, Unavailable | OutcomeUnknown) for result in await waiting)
    assert entries_added(fleet) == before + 50
    assert sum(decode_envelope(message).cell == name for message in heard) == 50


async def test_a_write_that_waits_for_its_cell_is_logged_once(fleet, near, name):
    """The worker is quick, but the cell's replica is not to be had for a while."""
    await near.cell(name).append("note", 1)
    await near.cell(name).evict()
    cells = fleet.folder / "bucket" / "cells"
    before = entries_added(fleet)
    cells.rename(away := cells.with_name("away"))
    try:
        write = asyncio.create_task(near.cell(name).append("note", 2))
        await asyncio.sleep(1.5)
        assert not write.done()
    finally:
        away.rename(cells)
    assert (await write).sequence == 2
    assert entries_added(fleet) == before + 1


async def test_the_http_clients_repeat_of_a_waiting_write_is_not_logged(fleet, name):
    before = entries_added(fleet)
    async with AsyncClient(fleet.url, timeout_seconds=PATIENT_SECONDS) as client:
        with frozen(fleet.workers[0]):
            write = asyncio.create_task(client.cell(name).append("note", 1))
            await asyncio.sleep(3)
        assert (await write).sequence == 1
    assert entries_added(fleet) == before + 1


async def test_a_repeat_of_a_write_that_never_arrived_applies(fleet, name):
    async with Sender(fleet.redis.url) as sender:
        first = await sender.send_again("default", name, NOTE, "key")
        assert b'"sequence":1' in first
        assert await sender.send_again("default", name, NOTE, "key") == first


async def test_requests_that_a_worker_lost_with_its_subscription_are_sent_again(fleet, near, name):
    """Redis stays the same and so does the owner, so nothing is announced."""
    await near.cell(name).set("k", 1)
    heard = asyncio.Event()
    async with AsyncExitStack() as stack:
        # While this listens, Redis tells the sender that its request was heard.
        spy = await connect(stack, fleet, lambda channel, data: name.encode() in data and heard.set())
        subscribers = fleet.redis.call("CLIENT LIST", "TYPE", "pubsub")
        await spy.call("SUBSCRIBE", names.Channels(0).requests(0))
        with frozen(fleet.workers[0]):
            for subscriber in subscribers:
                fleet.redis.call("CLIENT", "KILL", "ID", subscriber["id"])
            sender = await stack.enter_async_context(Sender(fleet.redis.url, 60))
            read = asyncio.create_task(sender.send("default", name, GetKv("k")))
            await heard.wait()
        assert b'"value":1' in await read


async def test_large_reads_through_a_gateway_behind_a_slow_link_are_answered_once_each(fleet, near, name):
    await near.cell(name).set("k", "x" * 900_000)
    with SlowLink(fleet.redis.port) as connection, nobody_dropped(fleet):
        settings = {"CELLQ_REDIS_URL": connection.url, "CELLQ_REQUEST_SECONDS": "60"}
        gateway = Gateway(fleet.folder, "far-gateway", fleet.env | settings).start()
        try:
            await until(lambda: is_ready(gateway.url))
            limits = httpx.Limits(max_connections=None)
            async with httpx.AsyncClient(trust_env=False, timeout=PATIENT_SECONDS, limits=limits) as http:
                url = f"{gateway.url}/api/v1/cells/{name}/kv/k"
                with frozen(fleet.workers[0]):
                    reads = asyncio.gather(*(http.get(url) for _ in range(150)))
                    await asyncio.sleep(0.5)
                answers = await reads
        finally:
            gateway.kill()
    assert Counter((a.status_code, len(a.json().get("value", ""))) for a in answers) == {(200, 900_000): 150}
    assert connection.down.bytes < 1.1 * 150 * 900_000


async def test_many_middling_reads_by_several_senders_are_answered_once_each(fleet, near, name):
    await near.cell(name).set("k", "x" * 40_000)
    with SlowLink(fleet.redis.port, down=50e6) as connection, nobody_dropped(fleet):
        async with Sender(connection.url, 60) as one, Sender(connection.url, 60) as other:
            senders = [one, other] * 1200
            results = await asyncio.gather(*(each.send("default", name, GetKv("k")) for each in senders))
    assert [len(result) // 1000 for result in set(results)] == [40]
    assert connection.down.bytes < 1.1 * 2400 * 40_000


async def test_large_write_results_arrive_once_each(fleet, name):
    append = Append([NewEvent("note", b'"%b"' % (b"x" * 500_000))])
    before = entries_added(fleet)
    with SlowLink(fleet.redis.port, up=1e9) as connection, nobody_dropped(fleet):
        async with Sender(connection.url, 60) as sender:
            with frozen(fleet.workers[0]):
                writes = asyncio.gather(*(sender.send("default", name, append) for _ in range(120)))
                await until(lambda: entries_added(fleet) >= before + 120)
            assert len(set(await writes)) == 120
    assert entries_added(fleet) == before + 120
    assert connection.down.bytes < 1.1 * 120 * 500_000


async def test_live_events_do_not_outrun_a_slow_link(fleet, near, name):
    with SlowLink(fleet.redis.port, down=1e6) as connection, nobody_dropped(fleet):
        async with AsyncClient(connection.url) as far, far.cell(name).stream() as stream:
            await asyncio.gather(*(near.cell(name).append("note", "x" * 60_000) for _ in range(800)))
            connection.down.bytes_a_second = 1e9
            assert [(await anext(stream)).sequence for _ in range(800)] == [*range(1, 801)]


async def test_one_senders_import_parts_do_not_flood_a_slow_worker(fleet, name):
    part = b" " * 4 * 2**20
    with nobody_dropped(fleet):
        async with Sender(fleet.redis.url, 60) as sender:
            with frozen(fleet.workers[0]):
                parts = asyncio.gather(*(run_steps(sender, name, UploadPart(part)) for _ in range(12)))
                await asyncio.sleep(1.5)
            assert len(await parts) == 12
