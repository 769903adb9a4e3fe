"""A method is written once, and serves both transports and both kinds of client.

One marked `@operation` does no I/O. It returns a `Call`: a declared request, and how to read its result. A
`@task` is a coroutine, for work of several steps. Each returns its result on a `Blocking` object, and a
coroutine on an `Awaiting` one.
"""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from cellq import background
from cellq.transports.call import Call
from cellq.transports.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Bound:
    """An object whose operations run on a connection."""

    _connection: Connection

    def _finish(self, work: Coroutine[Any, Any, Any]) -> Any:
        raise NotImplementedError


class Blocking(Bound):
    def _finish(self, work: Coroutine[Any, Any, T]) -> T:
        return background.run(work)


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
