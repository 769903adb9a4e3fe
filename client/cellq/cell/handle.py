"""The base of a cell's operations, which the other modules add to by topic."""

from collections.abc import Callable
from typing import TypeVar

from cellq.methods import Bound
from cellq.transports.call import Call, key_for
from cellq.transports.connection import Connection
from cellq_core.api.base import Request
from cellq_core.identity import check_id

T = TypeVar("T")


class Handle(Bound):
    """Names a cell, which need not exist. Making one sends nothing."""

    def __init__(self, connection: Connection, cell_id: str) -> None:
        self.id = check_id(cell_id)
        self._connection = connection

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _call(self, request: Request, read: Callable[[bytes], T], key: str | None = None) -> Call[T]:
        return Call(self.id, request, read, key_for(key) if request.operation.keyed else None)
