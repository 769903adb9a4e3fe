"""What a sender makes of a command, and of its reply."""

import asyncio

import pytest

from cellq_core.api import op_decoder
from cellq_core.api.cells import Delete
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.kv import GetKv, SetKv
from cellq_core.errors import InvalidRequest, KeyNotFound, TooLarge
from cellq_core.limits import REQUEST_BYTES
from cellq_core.logs import REQUESTER, Requester
from cellq_core.redis.wire import PIECE_BYTES, Origin, Spooled

pytestmark = pytest.mark.anyio
WRITE = SetKv("k", b'{"a":1,"b":2}')


async def test_a_write_goes_through_the_log_and_a_read_beside_it(sender, worker):
    writing = asyncio.create_task(sender.send("w", "c", WRITE, "key"))
    reading = asyncio.create_task(sender.send("w", "c", GetKv("k")))
    (logged,), (asked, op) = await worker.log(1), await worker.request()
    assert (logged.workspace, logged.cell, logged.key, op_decoder().decode(logged.op)) == (
        "w",
        "c",
        "key",
        WRITE,
    )
    assert (op, asked.key) == (GetKv("k"), "")
    await worker.answer(asked, b"No such key.", "key_not_found")
    await worker.answer(logged, b"written")
    assert await writing == b"written"
    with pytest.raises(KeyNotFound, match="No such key"):
        await reading


async def test_writes_keep_their_order_and_get_rising_keys_and_the_same_digest_for_the_same_json(
    sender, worker
):
    writes = WRITE, SetKv("k", b'{"b": 2, "a": 1}'), SetKv("k", b"3")
    keys = await asyncio.gather(*(sender.enqueue("w", "c", write) for write in writes))
    first, second, third = logged = await worker.log(3)
    assert [each.key for each in logged] == keys == sorted(set(keys))
    assert first.digest == second.digest != third.digest
    assert {each.sender for each in logged} == {""}


@pytest.mark.parametrize(
    ("write", "key", "error"),
    [
        (SetKv("", b"1"), None, InvalidRequest),
        (SetKv("k", b"NaN"), None, InvalidRequest),
        (WRITE, "", InvalidRequest),
        (SetKv("k", b'"%b"' % (b"x" * (REQUEST_BYTES + 2**17))), None, TooLarge),
    ],
    ids=["key", "json", "idempotency key", "size"],
)
async def test_what_could_never_apply_is_not_sent(sender, worker, write, key, error):
    with pytest.raises(error):
        await sender.send("w", "c", write, key)
    assert await worker.log() == []


async def test_a_repeat_is_logged_only_if_its_cell_has_no_receipt(sender, worker):
    for receipt in (b"the first result", b""):
        repeating = asyncio.create_task(sender.send_again("w", "c", WRITE, "key"))
        asked, op = await worker.request()
        assert op == FindReceipt("key", WRITE.fingerprint())
        await worker.answer(asked, receipt)
        if not receipt:
            await worker.answer((await worker.log(1))[0], b"a new result")
        assert (await repeating, len(await worker.log())) == (receipt or b"a new result", 0 if receipt else 1)


async def test_a_large_result_is_fetched_piece_by_piece(sender, worker):
    reading = asyncio.create_task(sender.send("w", "c", GetKv("k")))
    await worker.answer((await worker.request())[0], Spooled("worker", "handle", PIECE_BYTES + 3))
    for offset, piece in ((0, b"x" * PIECE_BYTES), (PIECE_BYTES, b"end")):
        fetch = await worker.fetches.get()
        assert (fetch.handle, fetch.offset) == ("handle", offset)
        await worker.answer(fetch, piece)
    assert await reading == b"x" * PIECE_BYTES + b"end"


async def test_only_an_audited_command_says_whom_it_came_from(sender, worker):
    async def in_a_request():
        REQUESTER.set(Requester("request", "key id"))
        for write in (WRITE, Delete()):
            await sender.enqueue("w", "c", write)

    await asyncio.create_task(in_a_request())
    assert [each.origin for each in await worker.log(2)] == [None, Origin("request", "key id")]
