"""A cell's handle, blocking and async. Its operations are written once, in the classes that it is made of."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, Unpack, overload

from cellq.cell.history import History
from cellq.cell.lifecycle import Lifecycle
from cellq.cell.locking import Block, LockOptions, acquire
from cellq.cell.records import Records
from cellq.cell.streams import AsyncStream, EventTypes, Stream
from cellq.cell.wakes import Wakes
from cellq.methods import Awaiting, Blocking, task
from cellq.models import nothing
from cellq.transports.call import key_for
from cellq_core.api.branches import ForkCell
from cellq_core.identity import beside, default_cell_id

P = ParamSpec("P")


class CellMethod(Protocol[P]):
    """A task that gives a handle of its caller's kind."""

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, "Cell"]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, "AsyncCell"]]: ...


def cell_task(work: Callable[Concatenate[Any, P], Coroutine[Any, Any, "Operations"]]) -> CellMethod[P]:
    return task(work)  # type: ignore[arg-type]


class Locking(Block):
    """For `with` and `async with`. Gives a handle whose writes are fenced."""

    def __enter__(self) -> "Cell":
        hold = self._enter()
        return Cell(hold.connection, hold.cell_id, hold)

    async def __aenter__(self) -> "AsyncCell":
        hold = await self._aenter()
        return AsyncCell(hold.connection, hold.cell_id, hold)


class Operations(History, Lifecycle, Records, Wakes):
    def lock(self, **options: Unpack[LockOptions]) -> Locking:
        """Hold the cell's lock for a block, renewing it meanwhile. A missing cell is created."""
        return Locking(partial(acquire, self._connection, self.id, **options))

    @cell_task
    async def fork(
        self,
        id: str | None = None,
        *,
        name: str | None = None,
        sequence: int | None = None,
        event_id: str | None = None,
        checkpoint_id: str | None = None,
        branch_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> "Operations":
        """Copy the history up to a point, by default the head, into a new cell, and return that.

        Its default id is this cell's with a UUID after the last slash, where the cell's framework finds it.
        """
        key = key_for(idempotency_key)
        child = type(self)(self._connection, beside(self.id, default_cell_id(key)) if id is None else id)
        await self._connection.run(
            self._call(ForkCell(sequence, event_id, checkpoint_id, branch_id, child.id, name), nothing, key)
        )
        return child


class Cell(Operations, Blocking):
    def stream(
        self,
        since: int | None = None,
        *,
        since_id: str | None = None,
        raw: bool = False,
        event_type: EventTypes = None,
    ) -> Stream:
        """The events of every branch after `since`, or with None from now on, until the cell is deleted."""
        return Stream(AsyncStream(self, since, raw, since_id, event_type))


class AsyncCell(Operations, Awaiting):
    def stream(
        self,
        since: int | None = None,
        *,
        since_id: str | None = None,
        raw: bool = False,
        event_type: EventTypes = None,
    ) -> AsyncStream:
        """The events of every branch after `since`, or with None from now on, until the cell is deleted."""
        return AsyncStream(self, since, raw, since_id, event_type)
