"""The kinds of request, and the decorator that gives one a route.

| A request that is | Is a | And has |
|---|---|---|
| one command, field for field | `Write` or `Read` | a handler in the worker |
| one command, spelt another way | `Request` | `command` |
| several commands | `Steps` | `run` |
| answered by the gateway itself | `GatewayRequest` | a function under `@serves` in the gateway |

A command's tag and fields are a stored format. One with a field that a worker does not know is parked, never
half understood. So a field with a default can be added freely, since it travels only when set.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import dataclass
from hashlib import sha256
from time import monotonic
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.forms import Form, form_of
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.identity import cell_name, check_label, check_text, shard_of

CELLS = "/api/v1/cells"
CELL = f"{CELLS}/{{id}}"

Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
# An operator's key writes like any other, and also sees the cluster's status.
Role = Literal["read", "write", "operator"]

R = TypeVar("R", bound="type[Request]")
S = TypeVar("S", bound=Struct)

_CHECK_SECONDS = 1
_encode = msgspec.msgpack.Encoder().encode


@dataclass(frozen=True)
class Operation:
    """What `declare` says of a request."""

    name: str
    method: Method
    path: str
    answers: Any
    status: int
    needs: Role
    keyed: bool
    slow: bool
    queueable: bool
    in_query: bool
    form: Form
    media_type: str
    may_be_empty: bool


def declare(
    name: str,
    method: Method,
    path: str,
    answers: Any = None,
    *,
    status: int = 200,
    needs: Role | None = None,
    keyed: bool = True,
    slow: bool = False,
    queueable: bool = False,
    media_type: str = "application/json",
    may_be_empty: bool = False,
) -> Callable[[R], R]:
    """Make a request an operation of the API. The first line of its docstring is its summary in OpenAPI.

    Its fields are the query of a GET or DELETE, and otherwise the body; `{name}` in the path holds one.
    It `needs` a key that may write unless it is a GET or a `Read`, and then takes an idempotency key unless
    `keyed` is false. A client gives a `slow` one ten times its deadline. A `queueable` one may be answered
    as soon as it is in the log. One that `may_be_empty` answers 204 if its result is no bytes.
    """

    def add(kind: R) -> R:
        role = needs or ("read" if method == "GET" or issubclass(kind, Read) else "write")
        in_query = method in ("GET", "DELETE")
        in_path = tuple(part[1:-1] for part in path.removeprefix(CELL).split("/") if part.startswith("{"))
        how = role, keyed and role == "write", slow, queueable, in_query, form_of(kind, in_query, in_path)
        kind.operation = Operation(
            name, method, path, answers, status if answers else 204, *how, media_type, may_be_empty
        )
        return kind

    return add


class Request(Struct):
    operation: ClassVar[Operation]

    def command(self) -> "Write | Read":
        raise NotImplementedError

    def check(self) -> None:
        """Raise `Refused` if this could never apply. It is called before anything is sent."""
        self.command().check()


class Op(Request, tag_field="op", omit_defaults=True, forbid_unknown_fields=True):
    """A command."""

    def check(self) -> None:
        pass

    @property
    def audit(self) -> str:
        """What the audit log calls it, if it belongs there."""
        return ""


class Write(Op, kw_only=True):
    """Changes one cell. It goes through the log, and leaves a receipt."""

    # The token of a lock that has to be held. Over HTTP it is a header.
    fence: str | None = None

    def command(self) -> Self:
        return self

    def under(self, fence: str | None) -> Self:
        return self if fence is None else replace(self, fence=check_token(fence))

    def request(self) -> object:
        """What the caller asked for, for comparing a repeat: no seeds or vectors, and JSON made canonical.

        Making JSON canonical also checks it, so every JSON field must pass through `jsontext.canonical`.
        """
        return self

    def fingerprint(self) -> bytes:
        """Tells a repeat of a request from another request with the same key. Raises if its JSON is bad."""
        asked = self if self.fence is None else replace(self, fence=None)
        return sha256(_encode(asked.request())).digest()[:12]


class Read(Op):
    """Reads one cell. It stays out of the log, but is answered after what was logged before it."""

    # True for a read that always runs beside the shard loop, on a read-only view.
    slow: ClassVar[bool] = False

    def command(self) -> Self:
        return self


class EventRead(Read, kw_only=True):
    """A read whose answer is made of events, and which can leave some out."""

    # Answer as if the cell had only events of these types. The gateway sets it from a cell token.
    shown_types: list[str] | None = None


class ShardOp(Op):
    """A request to a shard's owner that names no cell."""


class Notices(Protocol):
    """A channel's messages. `news` is set by each, and when one may have been missed."""

    news: asyncio.Event
    messages: deque[bytes]
    missed: bool

    def take(self) -> bytes: ...

    async def subscribe(self) -> None:
        """From here on nothing is missed without that being told."""


class Ticket(Protocol):
    """See `redis.desk`."""

    is_served: asyncio.Event

    async def stop_waiting(self) -> None: ...

    def cell(self) -> str | None: ...


class Sends(Protocol):
    """What several commands need of a sender."""

    request_seconds: float

    async def shards(self) -> int: ...

    async def send(
        self, workspace: str, cell: str, op: Write | Read, key: str | None = ..., seconds: float | None = ...
    ) -> bytes: ...

    async def ask(self, shard: int, workspace: str, op: ShardOp) -> bytes: ...

    def notices(
        self, name: str, news: asyncio.Event | None = ...
    ) -> AbstractAsyncContextManager[Notices]: ...

    def line_up(self, workspace: str, queue: str, claim: str) -> AbstractContextManager[Ticket]: ...


async def _sleep(seconds: float) -> bool:
    return await asyncio.sleep(seconds, True)


class Asked(NamedTuple):
    """Where a request runs. `cell` is the one in its path, if any, and `key` its idempotency key."""

    sender: Sends
    workspace: str
    cell: str
    key: str | None
    # For a long poll: waits so many seconds, and says whether to go on.
    pause: Callable[[float], Awaitable[bool]] = _sleep
    fence: str | None = None

    def write(self, op: Write, key: str | None) -> Awaitable[bytes]:
        return self.sender.send(self.workspace, self.cell, op.under(self.fence), key)

    async def ask_owner(self, op: ShardOp) -> bytes:
        """Ask the shard that the cell is in."""
        shard = shard_of(cell_name(self.workspace, self.cell), await self.sender.shards())
        return await self.sender.ask(shard, self.workspace, op)

    async def wait(self, event: asyncio.Event, until: float) -> bool:
        """Whether the event comes by that monotonic time, and while the request is still wanted."""
        while (seconds := until - monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(seconds, _CHECK_SECONDS)):
                    await event.wait()
            if not await self.pause(0):
                break
            if event.is_set():
                return True
        return False


class Steps(Request):
    def check(self) -> None:
        pass

    def run(self, asked: Asked) -> AsyncIterator[bytes]:
        """Send the commands, and yield the result in pieces. A refusal comes before the first."""
        raise NotImplementedError


class GatewayRequest(Request):
    def check(self) -> None:
        pass


def recast(struct: Struct, kind: type[S], **others: Any) -> S:
    """A struct of another kind, from the fields that both have."""
    shared = (name for name in kind.__struct_fields__ if name in struct.__struct_fields__)
    return kind(**{name: getattr(struct, name) for name in shared} | others)


def check_items(what: str, count: int) -> None:
    if count > limits.REQUEST_ITEMS:
        raise TooLarge(f"A request holds at most {limits.REQUEST_ITEMS} {what}.")


def check_count(what: str, number: int | None, least: int = 0, most: int = limits.INTEGER) -> None:
    if number is not None and (type(number) is not int or not least <= number <= most):
        raise InvalidRequest(f"The {what} must be a whole number between {least} and {most}.")


def check_filter(what: str, text: str | None, most_bytes: int = limits.ID_BYTES) -> None:
    if text is not None and not check_text(what, text, most_bytes):
        raise InvalidRequest(f"The {what} is empty; give it a value, or leave it out.")


def check_seconds(what: str, seconds: float, most: float, least: float = 0) -> None:
    if not least <= seconds <= most:
        raise InvalidRequest(f"The {what} must be between {least} and {most}.")


def check_token(token: str) -> str:
    return check_label("lock's token", token, limits.IDEMPOTENCY_KEY_BYTES)
