"""The route table, from which requests are served, OpenAPI is written and access is tested.

Every module under `cellq_gateway.routes` is imported. `declared` adds the operations of `cellq_core.api`, and
the others add routes by hand:

    @route("GET", "/api/v1/whoami", needs="read", answers=Identity)
    async def get_identity(call: Call) -> Identity:
        '''This line is the route's summary in OpenAPI.'''

After `call`, such a handler may take `query` and then `body`, each annotated with a struct. It returns JSON
as bytes, a struct to encode, an async generator of pieces, a `Response`, or a `Stream`.

Paths are matched before they are decoded, so `a%2Fb` is one segment. `{name}` matches a segment, which
arrives in `call.params`; the id in `CELL` is `call.cell`. A cell token opens only the routes that `scopes`
names.

Routes with other prefixes or another error format make an `Api` of their own. A module with state defines
`lifespan(gateway)`, an async context manager; handlers find what it yields with `call.gateway.state(Type)`.
"""

import inspect
import pkgutil
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, TypeVar, get_type_hints
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from cellq_core.api.base import CELL, Method, Request, Role
from cellq_core.api.forms import Form, form_of
from cellq_core.api.shapes import Queued
from cellq_core.errors import CellqError, InvalidRequest, OutcomeUnknown

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
# The header that any write takes, for a route's `headers`.
IDEMPOTENT = {"Idempotency-Key": "For 24 hours, a repeat with the same key gets the first result."}
_FENCED = {"Cellq-Lock": "A lock's token. The write gets 409 `lock_lost` unless that lock is held."}
_PREFER = {"Prefer": "`respond-async` gives 202 as soon as the append is in the log."}

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])


class Error(Struct, omit_defaults=True):
    error: str
    code: str
    idempotency_key: str | None = None


def describe_error(error: CellqError) -> tuple[int, Error]:
    key = error.idempotency_key if isinstance(error, OutcomeUnknown) else None
    return error.status, Error(str(error), error.code, key)


@dataclass(frozen=True, eq=False)
class Api:
    """Routes that share their prefixes and their form of errors. OpenAPI shows the first prefix."""

    prefixes: tuple[str, ...] = ("",)
    describe_error: Callable[[CellqError], tuple[int, Struct]] = describe_error
    error_shape: type[Struct] = Error

    def route(self, method: Method, path: str, **options: Any) -> Callable[[Handler], Handler]:
        """Add a route, with `options` as `Route` has them."""

        def add(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            for name in {"query", "body"} & hints.keys():
                options[name] = form_of(hints[name], in_query=name == "query")
            for prefix in self.prefixes:
                hidden: dict[str, Any] = {} if prefix == self.prefixes[0] else {"documented": False}
                about = handler.__name__, _tag(handler), inspect.getdoc(handler) or ""
                _ROUTES.append(Route(self, method, prefix + path, handler, *about, **options | hidden))
            return handler

        return add


@dataclass(eq=False, slots=True)
class Route:
    api: Api
    method: Method
    path: str
    handler: Callable[..., Awaitable[object]]
    # For OpenAPI.
    name: str
    tag: str
    description: str
    needs: Role | Literal["public"]
    query: Form | None = None
    body: Form | None = None
    answers: Any = None
    status: int = 200
    also_answers: dict[int, Any] = field(default_factory=dict)
    media_type: str = JSON
    # The request headers that it reads, and what each does.
    headers: dict[str, str] = field(default_factory=dict)
    # Runs on the call once its key is accepted, and before its body is read. It gives `call.checked`.
    check: Callable[[Any], Awaitable[object]] | None = None
    documented: bool = True
    on_cell: bool = field(init=False)
    params: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.on_cell = self.path.startswith(CELL)
        self.params = [part[1:-1] for part in self.path.split("/") if part.startswith("{")]


_ROUTES: list[Route] = []
MAIN_API = Api()
route = MAIN_API.route


def serves(kind: type[Request], **options: Any) -> Callable[[Handler], Handler]:
    """Add the route of a declared operation. Its handler takes the call and the request."""
    operation = kind.operation
    options |= {
        "query" if operation.in_query else "body": operation.form,
        "answers": operation.answers,
        "status": operation.status,
        "media_type": operation.media_type,
        "also_answers": {202: Queued}
        if operation.queueable
        else {204: None}
        if operation.may_be_empty
        else {},
        "headers": (IDEMPOTENT if operation.keyed else {})
        | (_FENCED if operation.keyed and operation.path.startswith(CELL) else {})
        | (_PREFER if operation.queueable else {}),
    }

    def add(handler: Handler) -> Handler:
        about = operation.name, _tag(kind), inspect.getdoc(kind) or "", operation.needs
        _ROUTES.append(Route(MAIN_API, operation.method, operation.path, handler, *about, **options))
        return handler

    return add


def _tag(source: Any) -> str:
    return str(source.__module__.split(".")[2])


@cache
def route_modules() -> list[ModuleType]:
    package = import_module("cellq_gateway.routes")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [import_module(module.name) for module in found]


def route_table() -> list[Route]:
    route_modules()
    return _ROUTES


def decode_segment(segment: bytes) -> str:
    """A path parameter: percent-encoded UTF-8, or the byte FF and then base64url.

    The second form is for proxies that decode %2F and resolve dots. No UTF-8 holds that byte, so no text in
    the first form can be taken for the second.
    """
    data = unquote_to_bytes(segment) if b"%" in segment else segment
    if not data.startswith(b"\xff"):
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise InvalidRequest("The path is not percent-encoded UTF-8.") from None
    packed = data[1:].rstrip(b"=")
    with suppress(ValueError):
        text = urlsafe_b64decode(packed + b"==")
        # Decoding skips what is not base64url, which could turn a damaged id into another.
        if text and urlsafe_b64encode(text).rstrip(b"=") == packed:
            return text.decode()
    raise InvalidRequest("What follows %FF in the path is not UTF-8 text in base64url.")


@dataclass(slots=True)
class _Node:
    routes: dict[str, Route] = field(default_factory=dict)
    literals: dict[bytes, "_Node"] = field(default_factory=dict)
    segment: "_Node | None" = None


class Router:
    """A tree of path segments. A literal segment wins over a parameter, and the choice is final."""

    def __init__(self, routes: list[Route]) -> None:
        self._root = _Node()
        self._apis = {prefix.encode() + b"/": r.api for r in routes for prefix in r.api.prefixes if prefix}
        for entry in routes:
            node = self._root
            for part in entry.path.split("/"):
                if part.startswith("{"):
                    node.segment = node = node.segment or _Node()
                else:
                    node = node.literals.setdefault(part.encode(), _Node())
            assert entry.method not in node.routes, f"two routes for {entry.method} {entry.path}"
            node.routes[entry.method] = entry

    def find(self, raw_path: bytes) -> tuple[dict[str, Route], list[bytes]]:
        """The path's routes by method, and its parameters, still encoded."""
        node, values = self._root, []
        for part in raw_path.split(b"/"):
            if child := node.literals.get(part):
                node = child
            elif node.segment:
                node = node.segment
                values.append(part)
            else:
                return {}, []
        return node.routes, values

    def api_of(self, raw_path: bytes) -> Api:
        """Whose error format a path without a route gets."""
        return next((api for prefix, api in self._apis.items() if raw_path.startswith(prefix)), MAIN_API)
