"""The base of a cell's operations, which the other modules add to by topic."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from cellq.calls import Bound, Call, Request, body, cell_path, key_for
from cellq.connection import Connection
from cellq_core.commands.base import Read, Write
from cellq_core.identity import check_id

T = TypeVar("T")


class Handle(Bound):
    """Names a cell, which need not exist. Making one sends nothing."""

    def __init__(self, connection: Connection, cell_id: str) -> None:
        self.id = check_id(cell_id)
        self._connection = connection

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _get(
        self,
        command: Read,
        route: str,
        read: Callable[[bytes], T],
        query: Mapping[str, str | int | None] | None = None,
    ) -> Call[T]:
        def http() -> Request:
            return Request("GET", cell_path(self.id, route), query=query)

        return Call(self.id, command, http, read, slow=command.slow)

    def _post(
        self, command: Write, route: str, read: Callable[[bytes], T], key: str | None, /, **fields: object
    ) -> Call[T]:
        def http() -> Request:
            return Request("POST", cell_path(self.id, route), body(**fields))

        return Call(self.id, command, http, read, key_for(key))

    def _delete(self, command: Write, route: str, key: str | None) -> Call[None]:
        def http() -> Request:
            return Request("DELETE", cell_path(self.id, route))

        return Call(self.id, command, http, lambda result: None, key_for(key))
