"""Lets a checkpoint's put pass its wait on to the writes that follow it.

LangGraph shows a saver the next checkpoint only once this one's put has returned. By then a node may have
changed the values in place, so the slower the put, the more that leaks. But the next checkpoint exists only
after a task has put its writes on this one, and a run waits for those too before it ends. So when such
writes come, the put returns, and *they* return only once the checkpoint is durable, or raise its failure.

A sync graph's threads release each other here. A way through the background loop would cost two more
wake-ups of a thread, which on a busy machine take as long as the put would have.

With `durability="sync"`, LangGraph runs no task before the put has returned, so nothing is passed on.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cellq import background

# A cell's id, and a checkpoint's key.
Place = tuple[str, bytes | None]
Store = Callable[[], Coroutine[Any, Any, None]]
_Storing = asyncio.Future[None] | Future[None]


@dataclass
class _Leg:
    """The calls at work on one checkpoint."""

    calls: int = 0
    writers: int = 0
    storing: _Storing | None = None
    release: Callable[[], None] = lambda: None


def _ended(storing: _Storing) -> Awaitable[None]:
    return asyncio.shield(asyncio.wrap_future(storing))


async def _in_turn(earlier: _Storing | None, store: Store) -> None:
    """Checkpoints are stored in order, and none on top of one that failed."""
    if earlier:
        await _ended(earlier)
    await store()


class Relay:
    def __init__(self) -> None:
        # By event loop, which is None for blocking calls.
        self._legs: dict[tuple[object, Place], _Leg] = {}
        self._lock = threading.Lock()

    async def aput(self, place: Place, parent: Place, store: Store, *, may_pass: bool) -> None:
        loop, may_return = asyncio.get_running_loop(), asyncio.Event()
        with self._leg(loop, place) as leg:
            work = _in_turn(self._storing(loop, parent), store)
            if leg.storing or not may_pass:
                await work
                return
            storing = loop.create_task(work)
            with self._offer(leg, storing, may_return.set):
                await may_return.wait()
            if storing.done() or not leg.writers:
                await storing

    def put(self, place: Place, parent: Place, store: Store, *, may_pass: bool) -> None:
        may_return = threading.Event()
        with self._leg(None, place) as leg:
            work = _in_turn(self._storing(None, parent), store)
            if leg.storing or not may_pass:
                background.run(work)
                return
            storing = background.start(work)
            with self._offer(leg, storing, may_return.set):
                may_return.wait()
            if storing.done() or not leg.writers:
                storing.result()

    async def aput_writes(self, place: Place, store: Store) -> None:
        with self._leg(asyncio.get_running_loop(), place) as leg, self._taking_over(leg) as to_wait_for:
            try:
                await store()
            finally:
                if storing := to_wait_for():
                    await _ended(storing)

    def put_writes(self, place: Place, store: Store) -> None:
        with self._leg(None, place) as leg, self._taking_over(leg) as to_wait_for:
            try:
                background.run(store())
            finally:
                if storing := to_wait_for():
                    storing.result()

    def _storing(self, loop: object, place: Place) -> _Storing | None:
        leg = self._legs.get((loop, place))
        return leg.storing if leg else None

    @contextmanager
    def _offer(self, leg: _Leg, storing: _Storing, release: Callable[[], None]) -> Iterator[None]:
        """`release` is called when the checkpoint is stored, or a writer is sure to wait for that."""
        storing.add_done_callback(lambda _: release())
        with self._lock:
            leg.storing, leg.release = storing, release
            if leg.writers:
                release()
        try:
            yield
        except BaseException:
            storing.cancel()
            raise

    @contextmanager
    def _taking_over(self, leg: _Leg) -> Iterator[Callable[[], _Storing | None]]:
        is_counted = True

        def to_wait_for() -> _Storing | None:
            """With nothing to wait for, the writer leaves in the same step, so no put can count on it."""
            nonlocal is_counted
            with self._lock:
                if not leg.storing:
                    leg.writers, is_counted = leg.writers - 1, False
                return leg.storing

        with self._lock:
            leg.writers += 1
            leg.release()
        try:
            yield to_wait_for
        finally:
            with self._lock:
                leg.writers -= is_counted

    @contextmanager
    def _leg(self, loop: object, place: Place) -> Iterator[_Leg]:
        with self._lock:
            leg = self._legs.get((loop, place)) or self._legs.setdefault((loop, place), _Leg())
            leg.calls += 1
        try:
            yield leg
        finally:
            with self._lock:
                leg.calls -= 1
                if not leg.calls:
                    del self._legs[loop, place]
