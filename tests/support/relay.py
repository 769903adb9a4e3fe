"""`relay.py FROM TO` passes loopback connections on. Killed it refuses them, and frozen it lets them hang."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def main(listen_port, target_port):
    async def relay(reader, writer):
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(copy(reader, target_writer), copy(target_reader, writer))

    await (await asyncio.start_server(relay, "127.0.0.1", listen_port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
