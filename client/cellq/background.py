"""The event loop behind blocking clients: one daemon thread a process, started when first needed.

All I/O is written once, as coroutines, and a blocking call waits here for one. So threads share
connections and batches. A forked child has no such thread, and starts its own with its own connections.
"""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
# A child keeps its parent's loop from the garbage collector, which would wind up the parent's work.
_inherited: list[asyncio.AbstractEventLoop] = []
# True once the program is ending, and nothing is left that would finish work in the background.
wound_up = False


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> "asyncio.Future[T]":
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:
            # Thread pools close when the main thread ends, and host names must still be looked up.
            result: asyncio.Future[T] = self.create_future()
            result.set_result(func(*args))
            return result


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    loop = _loop or _start_loop()
    if asyncio._get_running_loop() is loop:
        work.close()
        raise RuntimeError("A blocking client cannot be used from its own callback, such as `progress`.")
    return asyncio.run_coroutine_threadsafe(work, loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    except BaseException:
        # The wait was interrupted, or else this does nothing.
        future.cancel()
        raise


def _start_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            # An epoll set is shared with a forked child, which could take the parent's sockets out of it.
            selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
            loop = _Loop(selector)
            threading.Thread(target=loop.run_forever, name="cellq", daemon=True).start()
            _loop = loop
        return _loop


def _forget() -> None:
    global _lock, _loop
    if _loop is not None:
        # A loop holds its tasks only weakly. This handler keeps them for as long as the loop lives, and
        # stops a child that ends from reporting them as its own unfinished work.
        tasks = asyncio.all_tasks(_loop)
        _loop.set_exception_handler(lambda *_: tasks)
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
    global wound_up
    wound_up = True
    if _loop is not None:
        run(_cancel_tasks())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
