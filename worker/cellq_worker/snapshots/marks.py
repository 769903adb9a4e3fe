"""Keeping the removal of unused files apart from those who may be about to use them.

Each side first puts a *mark* in the archive, and then looks for the other's. So at least one sees the other.
A mark is renewed while its work goes on, and one that a killed process has left runs out.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from typing import Literal

from cellq_core.positions import now_ms
from cellq_worker.storage.bucket import Bucket

Work = Literal["taking", "sweeping"]

_RUNNING = "running/"
_RENEW_SECONDS, _LIFE_SECONDS = 10, 120


def is_running(bucket: Bucket, work: Work) -> bool:
    found = False
    for path in bucket.objects(_RUNNING):
        if path.startswith(f"{_RUNNING}{work}."):
            with suppress(FileNotFoundError, ValueError):
                if now_ms() < int(bucket.get(path)):
                    found = True
                else:
                    bucket.delete(path)
    return found


@asynccontextmanager
async def marked(bucket: Bucket, work: Work) -> AsyncIterator[Callable[[], bool]]:
    """Yields a way to tell that the mark has held all along, with time to spare."""
    path, until = f"{_RUNNING}{work}.{secrets.token_hex(8)}", time.time() + _LIFE_SECONDS / 2

    def renew() -> None:
        nonlocal until
        now = time.time()
        bucket.put(path, BytesIO(b"%d" % (1000 * (now + _LIFE_SECONDS))))
        until = now + _LIFE_SECONDS / 2 if time.time() < until else 0

    async def keep() -> None:
        while not done.is_set():
            with suppress(OSError):
                await asyncio.wait_for(done.wait(), _RENEW_SECONDS)
            with suppress(OSError):
                await asyncio.to_thread(renew)
        with suppress(OSError):
            await asyncio.to_thread(bucket.delete, path)

    await asyncio.to_thread(renew)
    done = asyncio.Event()
    keeping = asyncio.create_task(keep())
    try:
        yield lambda: time.time() < until
    finally:
        done.set()
        await keeping
