"""A cell's handle, blocking and async. Its operations are written once, in the classes that it is made of."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, overload

from cellq.calls import Awaiting, Blocking, Call, Request, body, cell_path, check, key_for, task
from cellq.history import History
from cellq.lifecycle import Lifecycle
from cellq.models import nothing
from cellq.records import Records
from cellq.streams import AsyncStream, Stream
from cellq_core import operations
from cellq_core.commands.cells import Fork, Point
from cellq_core.identity import default_cell_id

P = ParamSpec("P")


class CellMethod(Protocol[P]):
    """A task that gives a handle of its caller's kind."""

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, "Cell"]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, "AsyncCell"]]: ...


def cell_task(work: Callable[Concatenate[Any, P], Coroutine[Any, Any, "Operations"]]) -> CellMethod[P]:
    return task(work)  # type: ignore[arg-type]


class Operations(History, Lifecycle, Records):
    @cell_task
    async def fork(
        self,
        id: str | None = None,
        *,
        name: str | None = None,
        sequence: int | None = None,
        event_id: str | None = None,
        checkpoint_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> "Operations":
        """Copy the history up to a point, by default the head, into a new cell, and return that."""
        key = key_for(idempotency_key)
        child = type(self)(self._connection, default_cell_id(key) if id is None else id)
        point = Point(sequence, event_id, checkpoint_id)
        check(Fork(self.id, point, name, seed=operations.NO_SEED))
        fields = body(
            id=child.id, name=name, sequence=sequence, event_id=event_id, checkpoint_id=checkpoint_id
        )
        call = Call(
            self.id,
            lambda sender, workspace: operations.fork(sender, workspace, self.id, child.id, point, name, key),
            lambda: Request("POST", cell_path(self.id, "/fork"), fields),
            nothing,
            key,
            copies=True,
        )
        await self._connection.run(call)
        return child


class Cell(Operations, Blocking):
    def stream(self, since: int | None = None, *, since_id: str | None = None, raw: bool = False) -> Stream:
        """The events of every branch after `since`, or with None from now on, until the cell is deleted."""
        return Stream(AsyncStream(self, since, raw, since_id))


class AsyncCell(Operations, Awaiting):
    def stream(
        self, since: int | None = None, *, since_id: str | None = None, raw: bool = False
    ) -> AsyncStream:
        """The events of every branch after `since`, or with None from now on, until the cell is deleted."""
        return AsyncStream(self, since, raw, since_id)
