"""A stand-in for the worker that owns a cluster's only shard."""

import asyncio

from cellq_core.api import op_decoder
from cellq_core.redis import names
from cellq_core.redis.wire import Reply, decode_envelope, decode_fetch, encode

CHANNELS = names.Channels(0)


class StandIn:
    def __init__(self):
        self.requests, self.fetches = asyncio.Queue(), asyncio.Queue()

    def hear(self, channel, data):
        if channel.decode() == CHANNELS.inbox("worker"):
            self.fetches.put_nowait(decode_fetch(data))
        else:
            self.requests.put_nowait(decode_envelope(data.partition(b" ")[2]))

    async def set(self, **state):
        await self.connection.call("HSET", names.state(0), *(part for pair in state.items() for part in pair))

    async def log(self, least=0):
        async with asyncio.timeout(20):
            while len(entries := await self.connection.call("XRANGE", names.log(0), "-", "+")) < least:
                await asyncio.sleep(0.01)
        return [decode_envelope(fields[1]) for _, fields in entries]

    async def request(self):
        envelope = await asyncio.wait_for(self.requests.get(), 20)
        return envelope, op_decoder().decode(envelope.op)

    async def answer(self, asked, body, code=""):
        await self.connection.call(
            "PUBLISH", CHANNELS.inbox(asked.sender), encode([Reply(asked.token, body, code)])
        )

    async def take_over(self):
        await self.connection.call("PUBLISH", CHANNELS.served, 0)
