"""A client whose connections to a real gateway or Redis are cut."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest

from cellq import AsyncClient, NewEvent, OutcomeUnknown
from cellq_core.redis.address import is_redis_url, parse_address

pytestmark = pytest.mark.anyio


class Wire:
    """Passes bytes on. While `lose` is above 0, an answer that holds the bait is lost with its connection."""

    def __init__(self, stack, url):
        self.stack, self.direct = stack, is_redis_url(url)
        self.lose = 0
        self.down = False
        self.writers, self.tasks = [], []

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()

    async def copy(self, reader, writer, answers):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                if answers and self.lose and b"bait" in data:
                    self.lose -= 1
                    return
                writer.write(data)

    async def relay(self, reader, writer):
        self.tasks.append(asyncio.current_task())
        if self.down:
            return writer.close()
        if self.direct:
            far = await asyncio.open_unix_connection(parse_address(self.stack.redis_url).path)
        else:
            far = await asyncio.open_connection("127.0.0.1", self.stack.port)
        self.writers += writer, far[1]
        return await asyncio.gather(self.copy(reader, far[1], False), self.copy(far[0], writer, True))


@asynccontextmanager
async def wired(stack, url, **options):
    wire = Wire(stack, url)
    async with await asyncio.start_server(wire.relay, "127.0.0.1", 0) as server:
        address = f"{'redis' if wire.direct else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with AsyncClient(address, **options) as client:
            yield client, wire
        wire.cut()
        await asyncio.gather(*wire.tasks)


async def test_writes_whose_answers_are_lost_apply_once(stack, url, name):
    async with wired(stack, url) as (client, wire):
        cell, wire.lose = client.cell(name), 2
        assert (await cell.append("note", "bait")).sequence == 1
        assert wire.lose == 0
        wire.lose = 1
        for n in range(20):
            await cell.enqueue("note", f"bait {n}")
            await asyncio.sleep(0.002)
        await cell.flush()
        assert [event.payload for event in await cell.events()] == ["bait", *(f"bait {n}" for n in range(20))]


async def test_an_unknown_outcome_is_settled_with_its_key(stack, url, name):
    async with wired(stack, url, timeout_seconds=1.5, connect_seconds=20) as (client, wire):
        wire.lose = 1000
        with pytest.raises(OutcomeUnknown) as unknown:
            await client.create(metadata={"bait": name}, caller_id=name)
    async with AsyncClient(url) as client:
        key = unknown.value.idempotency_key
        cell = await client.create(metadata={"bait": name}, caller_id=name, idempotency_key=key)
        assert [found.id for found in await client.list_cells(caller_id=name)] == [cell.id]


async def test_a_stream_resumes_with_no_hole_and_no_repeat(stack, url, name):
    async with AsyncClient(url) as other, wired(stack, url) as (client, wire):
        await other.cell(name).append("note", "before")
        async with client.cell(name).stream() as stream:
            for round_ in range(2):
                wire.down = True
                wire.cut()
                await other.cell(name).append_batch([NewEvent("note", 0)] * 1000)
                wire.down = False
                start = 2 + 1000 * round_
                assert [(await anext(stream)).sequence for _ in range(1000)] == [*range(start, start + 1000)]


async def test_a_stream_does_not_resume_into_a_new_cell_of_the_same_id(stack, url, name):
    async with (
        AsyncClient(url) as other,
        wired(stack, url) as (client, wire),
        client.cell(name).stream() as stream,
    ):
        await other.cell(name).append("note", "old")
        assert (await anext(stream)).payload == "old"
        wire.down = True
        wire.cut()
        await other.cell(name).delete()
        await other.cell(name).append_batch([NewEvent("note", "new")] * 3)
        wire.down = False
        assert [event async for event in stream] == []
