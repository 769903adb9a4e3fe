"""Lets a checkpoint's put pass its wait on to the writes that follow it.

LangGraph shows a saver the next checkpoint only once this one's put has returned. By then a node may have
changed the values in place, so the slower the put, the more that leaks. But the next checkpoint exists only
after a task has put its writes on this one, and a run waits for those too before it ends. So when such
writes come, the put returns, and *they* return only once the checkpoint is durable, or raise its failure.

With `durability="sync"`, LangGraph runs no task before the put has returned, so nothing is passed on.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# A cell's id, and a checkpoint's key.
Place = tuple[str, bytes | None]


@dataclass
class _Leg:
    """The calls at work on one checkpoint."""

    calls: int = 0
    writers: int = 0
    storing: asyncio.Task[None] | None = None
    may_return: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    def __init__(self) -> None:
        self._legs: dict[tuple[asyncio.AbstractEventLoop, Place], _Leg] = {}

    async def put(
        self, place: Place, parent: Place, store: Callable[[], Awaitable[None]], *, may_pass: bool
    ) -> None:
        """Checkpoints are stored in order, and none on top of one that failed."""
        before = self._legs.get((asyncio.get_running_loop(), parent))
        earlier = before.storing if before else None

        async def in_turn() -> None:
            if earlier:
                await asyncio.shield(earlier)
            await store()

        with self._leg(place) as leg:
            if leg.storing or not may_pass:
                await in_turn()
                return
            leg.storing = storing = asyncio.create_task(in_turn())
            storing.add_done_callback(lambda _: leg.may_return.set())
            try:
                if not leg.writers:
                    leg.may_return.clear()
                    await leg.may_return.wait()
            except asyncio.CancelledError:
                storing.cancel()
                raise
            if storing.done() or not leg.writers:
                await storing

    async def put_writes(self, place: Place, store: Callable[[], Awaitable[None]]) -> None:
        with self._leg(place) as leg:
            leg.writers += 1
            leg.may_return.set()
            try:
                await store()
            finally:
                try:
                    if leg.storing:
                        await asyncio.shield(leg.storing)
                finally:
                    leg.writers -= 1

    @contextmanager
    def _leg(self, place: Place) -> Iterator[_Leg]:
        key = asyncio.get_running_loop(), place
        leg = self._legs.get(key) or self._legs.setdefault(key, _Leg())
        leg.calls += 1
        try:
            yield leg
        finally:
            leg.calls -= 1
            if not leg.calls:
                del self._legs[key]
