"""The base of a cell's operations, which the other modules add to by topic."""

from collections.abc import Callable
from typing import Self, TypeVar

from cellq.cell.hold import Hold
from cellq.methods import Bound
from cellq.transports.call import Call, key_for
from cellq.transports.connection import Connection
from cellq_core.api.base import Request, check_token
from cellq_core.identity import check_id

T = TypeVar("T")


class Handle(Bound):
    """Names a cell, which need not exist. Making one sends nothing."""

    def __init__(self, connection: Connection, cell_id: str, hold: Hold | str | None = None) -> None:
        """Its writes are fenced by `hold`, which may be just a token."""
        self.id = check_id(cell_id)
        self._connection = connection
        self._hold = hold if isinstance(hold, Hold) else None
        # Of the lock that its writes need, if any.
        self.lock_token = hold.lock.token if isinstance(hold, Hold) else hold

    def fenced(self, token: str) -> Self:
        """A handle whose writes apply only while that lock is held, by whichever process."""
        return type(self)(self._connection, self.id, check_token(token))

    def check_lock(self) -> None:
        """In a lock's block, raise `LockLost` if that is known to be lost. It sends nothing."""
        if self._hold:
            self._hold.check()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _call(self, request: Request, read: Callable[[bytes], T], key: str | None = None) -> Call[T]:
        self.check_lock()
        if not request.operation.keyed:
            return Call(self.id, request, read)
        return Call(self.id, request, read, key_for(key), self.lock_token)
