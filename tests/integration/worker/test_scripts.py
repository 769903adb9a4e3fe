"""The Lua scripts and the sender on a real Redis, with the test standing in for the worker."""

import asyncio

import pytest

from cellq_core.api.cells import GetCell
from cellq_core.api.events import Append, NewEvent
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.identity import cell_name
from cellq_core.positions import now_ms, position_at, position_of
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.connection import RedisConnection
from cellq_core.redis.sender import Sender
from cellq_core.redis.wire import Reply, decode_envelope, encode
from cellq_worker import scripts
from cellq_worker.clock import Clock
from cellq_worker.protocol.lease import Lease
from cellq_worker.protocol.tenure import Renewal
from tests.support.redis_servers import RedisServer

pytestmark = pytest.mark.anyio
NOTE = Append([NewEvent("note", b"1")])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture
async def connection(server):
    connection = await RedisConnection.connect(parse_address(server.url))
    await connection.call("FLUSHALL")
    await connection.call("HSET", names.CLUSTER, "shards", 1, "pulse_run", connection.run)
    assert await scripts.take(connection, 0, Lease(), "me", 5)
    yield connection
    connection.close()
    await connection.closed


@pytest.fixture
async def sender(server, connection):
    async with Sender(server.url, request_seconds=30) as sender:
        await sender.shards()
        yield sender


async def open_log(connection, floor=0, limit=2**20, share=2**20):
    assert (await scripts.open_log(connection, 0, "me", 0, floor, limit, share))[0] in ("whole", "doubted")


async def renew(connection, holder, epoch, claimed=1, blocked="", crowding=""):
    held = scripts.Held(0, holder, epoch, claimed, blocked, 2**20, crowding)
    beat = await scripts.beat(connection, Clock(), "worker", True, 3000, 1, [held])
    return beat.renewals[0]


async def logged(connection, least=0):
    async with asyncio.timeout(30):
        while len(entries := await connection.call("XRANGE", names.log(0), "-", "+")) < least:
            await asyncio.sleep(0.01)
    return [(position_of(stream_id), decode_envelope(fields[1])) for stream_id, fields in entries]


async def provoke_resends(connection, send):
    while not send.done():
        await connection.call("PUBLISH", names.Channels(0).served, 0)
        await asyncio.sleep(0.05)


def answer(connection, envelope, body, holder="me"):
    message = [names.Channels(0).inbox(envelope.sender), encode([Reply(envelope.token, body)])]
    return scripts.publish(connection, [names.state(0)], [holder], message)


async def test_a_lease_is_taken_only_as_it_was_seen(connection):
    await renew(connection, "me", 5)
    assert not await scripts.take(connection, 0, Lease("me", 5, beat=0), "other", 6)
    assert await scripts.take(connection, 0, Lease("me", 5, beat=1), "other", 6)
    assert await renew(connection, "me", 5) is Renewal.LOST
    assert not await scripts.trim(connection, 0, "me", 1)


@pytest.mark.parametrize(
    ("epoch", "claimed", "renewal"),
    [(4, 1, Renewal.LOST), (5, 1, Renewal.CLOSED), (6, 1, Renewal.CLOSED), (6, 0, Renewal.LOST)],
)
async def test_only_a_claimed_epoch_is_written_back_and_it_closes_the_log(
    connection, epoch, claimed, renewal
):
    await open_log(connection)
    assert await renew(connection, "me", 5) is Renewal.OPEN
    assert await renew(connection, "other", epoch, claimed) is renewal
    assert await connection.call("HEXISTS", names.state(0), "run") == (renewal is Renewal.LOST)


async def test_a_released_lease_is_never_renewed(connection):
    await scripts.release(connection, 0, "me", 5)
    assert await renew(connection, "me", 5) is Renewal.LOST


async def test_a_log_trimmed_past_the_catalog_does_not_open(connection):
    await open_log(connection)
    assert await scripts.trim(connection, 0, "me", position_at(1000))
    assert await scripts.open_log(connection, 0, "me", position_at(999), 0, 1, 1) == (
        "trimmed",
        position_at(1000),
    )


async def test_positions_stay_above_the_floor_and_within_their_bits_when_the_clock_is_behind(
    connection, sender
):
    floor = position_at(now_ms() + 3_600_000) + 99_998
    await open_log(connection, floor)
    for _ in range(3):
        await sender.enqueue("w", "c", NOTE)
    assert [position for position, _ in await logged(connection)] == [
        floor + 1,
        floor + 2,
        floor - 99_998 + 2**20 + 1,
    ]


async def test_writes_wait_in_order_for_the_log_to_open_in_this_run(connection, sender):
    await open_log(connection)
    await connection.call("HSET", names.state(0), "run", "another")
    with pytest.raises(Unavailable, match="not sent"):
        await sender.send("w", "c", NOTE, seconds=0.3)
    sends = []
    for number in range(40):
        sends.append(asyncio.create_task(sender.enqueue("w", "c", NOTE, f"key-{number}")))
        await asyncio.sleep(0.005)
        if number == 20:
            await open_log(connection)
    assert await asyncio.gather(*sends) == [envelope.key for _, envelope in await logged(connection)]


async def test_a_write_is_sent_again_until_its_own_shards_owner_answers(connection, sender):
    await open_log(connection)
    send = asyncio.create_task(sender.send("w", "c", NOTE))
    while len(await logged(connection, 1)) < 2:
        await connection.call("PUBLISH", names.Channels(0).served, 0)
    (_, first), (_, second) = (await logged(connection, 2))[:2]
    assert (first.key, first.digest) == (second.key, second.digest)
    assert await answer(connection, first, b"stale", holder="deposed") == 1
    assert await answer(connection, first, b"result") == 0
    assert await send == b"result"


async def test_a_write_that_was_logged_is_never_refused_by_a_later_full_backlog(connection, sender):
    await open_log(connection, limit=1)
    send = asyncio.create_task(sender.send("w", "c", NOTE, "key", seconds=1.6))
    await provoke_resends(connection, send)
    with pytest.raises(OutcomeUnknown) as unknown:
        await send
    assert unknown.value.idempotency_key == "key"
    with pytest.raises(BacklogFull):
        await sender.send("w", "c", NOTE)
    with pytest.raises(Unavailable):
        await sender.send("w", "c", GetCell(), seconds=0.2)


async def test_a_workspace_and_a_parked_cell_are_held_to_their_parts_until_a_trim(connection, sender):
    await open_log(connection, share=1)
    await renew(connection, "me", 5, blocked=cell_name("parked", "c"))
    await sender.enqueue("greedy", "c", NOTE)
    with pytest.raises(BacklogFull, match="share"):
        await sender.enqueue("greedy", "c", NOTE)
    with pytest.raises(BacklogFull, match="parked"):
        await sender.enqueue("parked", "c", NOTE)
    await sender.enqueue("modest", "c", NOTE)
    assert await scripts.trim(connection, 0, "me", (await logged(connection))[0][0])
    await sender.enqueue("greedy", "c", NOTE)
    with pytest.raises(BacklogFull, match="share"):
        await sender.enqueue("modest", "c", NOTE)


async def test_a_workspace_that_carries_too_much_is_refused_alone_until_it_no_longer_does(connection, sender):
    await open_log(connection)
    await renew(connection, "me", 5, crowding="a team\nb")
    for _ in range(2):
        for workspace in ("a team", "b"):
            with pytest.raises(BacklogFull, match="share"):
                await sender.enqueue(workspace, "c", NOTE)
        await sender.enqueue("a", "c", NOTE)
        assert await scripts.trim(connection, 0, "me", (await logged(connection))[0][0])
    await renew(connection, "me", 5, crowding="b")
    await sender.enqueue("a team", "c", NOTE)
    used = await connection.call("HMGET", names.state(0), "bytes", "of:a team")
    assert used[0] == used[1]


async def test_at_its_memory_limit_redis_refuses_writes_but_still_renews_and_trims(connection, sender):
    await open_log(connection)
    await sender.enqueue("w", "c", NOTE)
    await connection.call("CONFIG", "SET", "maxmemory", 1)
    try:
        with pytest.raises(BacklogFull, match="memory"):
            await sender.send("w", "c", NOTE)
        assert await renew(connection, "me", 5) is Renewal.OPEN
        assert await scripts.trim(connection, 0, "me", (await logged(connection))[0][0])
    finally:
        await connection.call("CONFIG", "SET", "maxmemory", 0)
    assert await logged(connection) == []


async def test_keys_read_from_the_bucket_before_a_wipe_are_not_cached_after_it(connection):
    record = "cluster", 1, "secret"
    assert await scripts.load_cluster(connection, "nonce", record, {}, []) == 0
    await connection.call("SET", "nonce", 1)
    assert await scripts.load_cluster(connection, "nonce", record, {}, []) == 1
    assert await scripts.load_cluster(connection, "nonce", ("another", 1, "secret"), {}, []) == -1


async def test_a_refusal_is_told_even_while_the_log_is_closed(connection, sender):
    await connection.call("HSET", names.CLUSTER, "refusal", "The log was superseded.")
    with pytest.raises(Unavailable, match=r"^The log was superseded\.$"):
        await sender.send("w", "c", NOTE)
    assert await logged(connection) == []


async def test_a_write_that_was_logged_before_a_refusal_is_not_called_refused(connection, sender):
    await open_log(connection)
    send = asyncio.create_task(sender.send("w", "c", NOTE, seconds=2))
    await logged(connection, 1)
    await connection.call("HSET", names.CLUSTER, "refusal", "The log was superseded.")
    await provoke_resends(connection, send)
    with pytest.raises(OutcomeUnknown, match="superseded"):
        await send
    assert len(await logged(connection)) == 1
