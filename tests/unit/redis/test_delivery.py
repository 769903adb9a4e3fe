"""When a message is sent again, and what its sender may conclude when it gets no answer."""

import asyncio
import json

import pytest

from cellq_core.api.delivery import ReadPending
from cellq_core.api.kv import GetKv, SetKv
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.identity import cell_name
from cellq_core.redis import names
from cellq_core.redis.delivery import WritesRefused

pytestmark = pytest.mark.anyio
WRITE = SetKv("k", b"1")


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"bytes": 2**20}, "backlog is full"),
        ({"of:w": 2**19}, "its share"),
        ({"blocked": cell_name("w", "c")}, "parked"),
    ],
)
async def test_a_full_log_refuses_at_once(sender, worker, state, said):
    await worker.set(**state)
    with pytest.raises(BacklogFull, match=said):
        await sender.send("w", "c", WRITE)
    assert await worker.log() == []


async def test_a_cluster_that_takes_no_writes_says_why(sender, worker):
    await worker.connection.call("HSET", names.CLUSTER, "refusal", "Redis does not fsync.")
    with pytest.raises(WritesRefused, match="does not fsync"):
        await sender.send("w", "c", WRITE)


async def test_writes_wait_in_order_for_a_closed_log(sender, worker):
    await worker.set(run="an earlier run")
    waiting = []
    for key in "abc":
        waiting.append(asyncio.create_task(sender.enqueue("w", "c", WRITE, key)))
        await asyncio.sleep(0.06)
    assert await worker.log() == []
    await worker.set(run=worker.connection.run)
    await asyncio.gather(*waiting)
    assert [each.key for each in await worker.log()] == list("abc")


async def test_a_write_is_refused_only_while_it_cannot_be_in_the_log(sender, worker):
    with pytest.raises(OutcomeUnknown) as unknown:
        await sender.send("w", "c", WRITE, "logged", seconds=0.3)
    assert unknown.value.idempotency_key == "logged"
    await worker.set(run="an earlier run")
    with pytest.raises(Unavailable, match="no answer"):
        await sender.send("w", "c", GetKv("k"), seconds=0.3)
    await worker.set(run=worker.connection.run, bytes=2**20)
    with pytest.raises(BacklogFull):
        await sender.send("w", "c", WRITE, "never logged")
    assert [each.key for each in await worker.log()] == ["logged"]


async def test_a_new_owner_is_sent_what_waits_and_a_full_log_then_refuses_none_of_it(sender, worker):
    writing = asyncio.create_task(sender.send("w", "c", WRITE))
    await worker.log(1)
    await worker.take_over()
    first, again = await worker.log(2)
    assert (again.key, again.token) == (first.key, first.token)
    await worker.set(bytes=2**20)
    await worker.take_over()
    await asyncio.sleep(0.2)
    await worker.answer(first, b"written")
    assert await writing == b"written"


async def test_of_two_late_writes_only_the_one_that_the_owner_lacks_is_sent_again(sender, worker):
    writing = asyncio.gather(*(sender.send("w", cell, WRITE) for cell in ("slow", "lost")))
    slow, lost = await worker.log(2)
    probe, op = await worker.request()
    assert isinstance(op, ReadPending)
    await worker.answer(probe, json.dumps([slow.token]).encode())
    assert [each.cell for each in await worker.log(3)] == ["slow", "lost", "lost"]
    for each in (slow, lost):
        await worker.answer(each, each.cell.encode())
    assert await writing == [b"slow", b"lost"]
