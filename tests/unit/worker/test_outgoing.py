"""What a worker's outbox puts on its link to Redis, and when."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from cellq_core.redis.names import Channels
from cellq_core.redis.wire import Fetch, Reply, Spooled, decode_replies
from cellq_worker.outbox import Outbox
from cellq_worker.spool import Spool
from cellq_worker.windows import WINDOW_BYTES

pytestmark = pytest.mark.anyio
SHARD = SimpleNamespace(state_key="state", holder="me")


class RedisConnection:
    """Answers no call until it is told to."""

    run = "run"

    def __init__(self):
        self.replies, self.unanswered, self.unanswered_bytes = [], [], 0

    def script(self, script, keys, run, holder, *messages):
        return self.call("PUBLISH", *messages)

    def call(self, verb, *messages):
        for message in messages[1::2]:
            self.replies += decode_replies(message)
            self.unanswered_bytes += len(message)
        self.unanswered.append(asyncio.get_running_loop().create_future())
        return self.unanswered[-1]

    async def drain(self):
        """Returns the most that was ever waiting to be written."""
        most_bytes = 0
        await asyncio.sleep(0)
        while calls := self.unanswered:
            most_bytes = max(most_bytes, self.unanswered_bytes)
            self.unanswered, self.unanswered_bytes = [], 0
            for call in calls:
                call.set_result(0)
            await asyncio.sleep(0)
        return most_bytes


@pytest.fixture
def spool(tmp_path):
    spool = Spool("worker", tmp_path, idle_seconds=-1)
    yield spool
    spool.drop_idle()


@pytest.fixture
async def outbox(spool):
    outbox = Outbox(Channels(0), spool, on_fenced=pytest.fail)
    outbox.connection = RedisConnection()
    outbox.windows.keep_up(share=1)
    return outbox


async def give(outbox, sender, body):
    """Returns what the sender gets: the reply, and any mark."""
    outbox.connection.replies.clear()
    outbox.reply(SHARD, sender, Reply(1, body), len(body))
    await outbox.connection.drain()
    return [reply.body for reply in outbox.connection.replies]


async def test_many_senders_results_leave_room_for_the_heartbeat_and_cost_few_descriptors(outbox, spool):
    bodies = [bytes([n]) * 500_000 for n in range(1, 201)]
    descriptors = len(os.listdir("/proc/self/fd"))
    for body in bodies:
        outbox.reply(SHARD, f"sender-{body[0]}", Reply(body[0], body), len(body))
    assert await outbox.connection.drain() < 8 * 2**20
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
    for reply in list(outbox.connection.replies):
        if isinstance(reply.body, Spooled):
            outbox.take(Fetch(f"sender-{reply.token}", reply.token, reply.body.handle, 0))
    assert await outbox.connection.drain() < 4 * 2**20
    results = {reply.token: reply.body for reply in outbox.connection.replies}
    assert [results[body[0]] for body in bodies] == bodies
    assert len(spool) == 0


async def test_a_sender_that_keeps_up_never_has_to_fetch(outbox):
    body = b"x" * 100_000
    for _ in range(3 * WINDOW_BYTES // len(body)):
        result, *marks = await give(outbox, "sender", body)
        assert result == body
        for mark in marks:
            outbox.take(Fetch("sender", 0, mark.handle, mark.size_bytes))


async def test_a_window_whose_marks_were_lost_opens_again(outbox, spool):
    body = b"x" * 100_000
    while (await give(outbox, "sender", body))[0] == body:
        pass
    assert await give(outbox, "sender", b"small") == [b"small"]
    assert await give(outbox, "another", body) == [body]
    await asyncio.sleep(0.11)
    for spooled in await give(outbox, "sender", body):
        outbox.take(Fetch("sender", 0, spooled.handle, spooled.size_bytes))
    assert len(spool) == 1
    assert await give(outbox, "sender", body) == [body]


async def test_a_probes_answer_does_not_overtake_a_large_result(outbox):
    outbox.reply(SHARD, "sender", Reply(1, b"x" * 200_000), 200_000)
    outbox.reply_last(SHARD, "sender", Reply(2, b"[]"))
    await outbox.connection.drain()
    assert [reply.token for reply in outbox.connection.replies] == [1, 2]
