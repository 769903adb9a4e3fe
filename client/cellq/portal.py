"""The event loop behind blocking clients: one daemon thread a process, started when first needed.

All I/O is written once, as coroutines, and a blocking call waits here for one. So threads share
connections and batches. A forked child has no such thread, and starts its own with its own connections.
"""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
# A child keeps its parent's loop from the garbage collector, which would wind up the parent's work.
_inherited: list[asyncio.AbstractEventLoop | None] = []


def submit(work: Coroutine[Any, Any, T]) -> "Future[T]":
    return asyncio.run_coroutine_threadsafe(work, _loop or _start())


def run(work: Coroutine[Any, Any, T]) -> T:
    future = submit(work)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        raise


def _start() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            # An epoll set is shared with a forked child, which could take the parent's sockets out of it.
            selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
            loop = asyncio.SelectorEventLoop(selector)
            threading.Thread(target=loop.run_forever, name="cellq", daemon=True).start()
            _loop = loop
        return _loop


def _forget() -> None:
    global _lock, _loop
    _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None


async def _cancel_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@atexit.register
def _wind_up() -> None:
    """End as `asyncio.run` does, which makes clients that are still open store what they have enqueued."""
    if _loop is not None:
        run(_cancel_tasks())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
