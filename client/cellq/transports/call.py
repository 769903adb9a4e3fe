"""One call to the server, and its form over HTTP."""

from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import quote

import msgspec

from cellq_core.api.base import Request
from cellq_core.errors import InvalidRequest
from cellq_core.identity import check_key, new_key
from cellq_core.redis.sender import Sender

T = TypeVar("T")

# Takes a sender, the workspace and a write's key.
Direct = Callable[[Sender, str, str | None], Awaitable[bytes]]


@dataclass(slots=True)
class HttpRequest:
    """Query parameters that are None are left out. A `slow` request gets ten times the client's deadline."""

    method: str
    path: str
    body: bytes = b""
    query: Mapping[str, object] | None = None
    headers: Mapping[str, str] | None = None
    slow: bool = False
    # The same without a gateway.
    direct: Direct | None = None


@dataclass(slots=True)
class Call(Generic[T]):
    # The cell whose enqueued events must be stored first, and which the request's path names.
    cell: str
    # Only the memory routes are not declared.
    request: Request | HttpRequest
    # The result's bytes are the same over either transport.
    read: Callable[[bytes], T]
    # The idempotency key of a write.
    key: str | None = None
    # The token of the lock that it needs.
    fence: str | None = None


def key_for(idempotency_key: str | None) -> str:
    if idempotency_key is None:
        return new_key()
    # A key must mean the same over either transport, so it is held to what a header carries unchanged.
    if not check_key(idempotency_key).isascii() or idempotency_key != idempotency_key.strip():
        raise InvalidRequest("An idempotency key is ASCII, with no space at either end.")
    return idempotency_key


def check_types(request: Request) -> None:
    """A worker could not even read a request with a float for an int."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(request), type=type(request))
    except (TypeError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"An argument has the wrong type: {error}.") from None
    except (UnicodeEncodeError, OverflowError) as error:
        request.check()
        raise InvalidRequest(f"An argument cannot be sent: {error}.") from None


def check(request: Request) -> None:
    """Refuse a request that could never apply."""
    check_types(request)
    request.check()


def segment(text: str) -> str:
    """Text as one segment of a path. What a proxy would split, resolve or refuse goes as base64url."""
    if "/" in text or "\0" in text or text in (".", ".."):
        return "%FF" + urlsafe_b64encode(text.encode()).decode().rstrip("=")
    return quote(text, safe="")


def over_http(cell: str, request: Request) -> HttpRequest:
    check(request)
    operation, form = request.operation, request.operation.form
    parts = {name: segment(getattr(request, name)) for name in form.in_path}
    made = HttpRequest(
        operation.method, operation.path.format(id=segment(cell), **parts), slow=operation.slow
    )
    if form.is_upload:
        made.body = getattr(request, form.fields[0].name)
        made.headers = {"content-type": "application/octet-stream"}
    elif operation.in_query:
        made.query = msgspec.to_builtins(form.write(request))
    else:
        made.body = msgspec.json.encode(form.write(request))
    return made


def body(**fields: object) -> bytes:
    """A JSON object of the fields that are not None."""
    return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
