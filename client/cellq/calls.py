"""An operation is written once, and serves both transports and both kinds of client.

A method marked `@operation` does no I/O. It returns a `Call`: the command, its HTTP form, and how to read
the result, whose bytes are the same over either transport. A `@task` is a coroutine, for work of several
steps. Each returns its result on a `Blocking` object, and a coroutine on an `Awaiting` one.
"""

from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload
from urllib.parse import quote

import msgspec

from cellq import portal
from cellq_core.commands.base import Op, Read, Write
from cellq_core.errors import InvalidRequest
from cellq_core.identity import check_key, new_key
from cellq_core.sender import Sender

if TYPE_CHECKING:
    from cellq.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

CELLS = "/api/v1/cells"


@dataclass(slots=True)
class Request:
    """The HTTP form of a call. Query parameters that are None are left out."""

    method: str
    path: str
    body: bytes = b""
    query: Mapping[str, str | int | None] | None = None
    headers: Mapping[str, str] | None = None
    # False for a write that the server cannot recognise again. It is not sent twice.
    repeatable: bool = True


@dataclass(slots=True)
class Call(Generic[T]):
    # The cell whose enqueued events must be stored first, and on which a command runs.
    cell: str
    # A command; or work of several, given a sender and a workspace; or None if only HTTP offers this.
    direct: Write | Read | Callable[[Sender, str], Awaitable[bytes]] | None
    # Called only over HTTP, so that the direct path builds no JSON that it will not send.
    http: Callable[[], Request]
    read: Callable[[bytes], T]
    # The idempotency key of a write.
    key: str | None = None
    # True for work that grows with the cell, which gets ten times the client's deadline.
    slow: bool = False
    # True for work of several commands that copies the cell's history, which must then be whole.
    copies: bool = False


def key_for(idempotency_key: str | None) -> str:
    if idempotency_key is None:
        return new_key()
    # A key must mean the same over either transport, so it is held to what a header carries unchanged.
    if not check_key(idempotency_key).isascii() or idempotency_key != idempotency_key.strip():
        raise InvalidRequest("An idempotency key is ASCII, with no space at either end.")
    return idempotency_key


def check(command: Op) -> None:
    """Refuse a command that could never apply. A worker could not even read one with a float for an int."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=type(command))
    except (TypeError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"An argument has the wrong type: {error}.") from None
    except (UnicodeEncodeError, OverflowError) as error:
        command.check()
        raise InvalidRequest(f"An argument cannot be sent: {error}.") from None
    command.check()


def segment(text: str) -> str:
    """Text as one segment of a path. What a proxy would split, resolve or refuse goes as base64url."""
    if "/" in text or "\0" in text or text in (".", ".."):
        return "%FF" + urlsafe_b64encode(text.encode()).decode().rstrip("=")
    return quote(text, safe="")


def cell_path(cell: str, rest: str = "") -> str:
    return f"{CELLS}/{segment(cell)}{rest}"


def body(**fields: object) -> bytes:
    """A JSON object of the fields that are not None."""
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})


class Bound:
    """An object whose operations run on a connection."""

    _connection: "Connection"

    def _finish(self, work: Coroutine[Any, Any, Any]) -> Any:
        raise NotImplementedError


class Blocking(Bound):
    def _finish(self, work: Coroutine[Any, Any, T]) -> T:
        return portal.run(work)


class Awaiting(Bound):
    def _finish(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return work


class Method(Protocol[P, T_co]):
    """What a type checker sees of an operation. At run time it is a plain function."""

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T_co]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T_co]]: ...


def operation(build: Callable[Concatenate[Any, P], Call[T]]) -> Method[P, T]:
    @wraps(build)
    def method(self: Bound, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._finish(self._connection.run(build(self, *args, **kwargs)))

    return method


def task(work: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Method[P, T]:
    @wraps(work)
    def method(self: Bound, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._finish(work(self, *args, **kwargs))

    return method
