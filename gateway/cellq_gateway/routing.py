"""The route table, from which requests are served, OpenAPI is written and access is tested.

Every module under `cellq_gateway.routes` is imported, and adds its routes with a decorator:

    @route("POST", f"{CELL}/kv", needs="write", answers=KvWritten)
    async def set_kv(call: Call, body: KvBody) -> bytes:
        '''This line is the route's summary in OpenAPI.'''

After `call`, a handler may take `query` and then `body`, each annotated with a struct; `body: bytes` is the
raw body. It returns JSON as bytes, a struct to encode, an async generator of pieces, a `Response`, or a
`Stream`. Paths are matched before they are decoded, so `a%2Fb` is one segment. `{name}` matches a segment
and `{name*}` the rest of the path; both arrive in `call.params`, and the id in `CELL` as `call.cell`.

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
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_type_hints
from urllib.parse import unquote_to_bytes

import msgspec
from msgspec import Struct

from cellq_core.access import Role
from cellq_core.errors import CellqError, InvalidRequest, OutcomeUnknown

if TYPE_CHECKING:
    from cellq_gateway.call import Call

CELLS = "/api/v1/cells"
CELL = f"{CELLS}/{{id}}"
JSON = "application/json"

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

    def route(
        self,
        method: Literal["GET", "POST", "PATCH", "DELETE"],
        path: str,
        *,
        needs: Role | Literal["public"],
        answers: Any = None,
        status: int = 200,
        also_answers: dict[int, Any] | None = None,
        media_type: str = JSON,
        headers: dict[str, str] | None = None,
        check: "Callable[[Call], Awaitable[object]] | None" = None,
        takes_tokens: bool = True,
        documented: bool = True,
    ) -> Callable[[Handler], Handler]:
        """Add a route. `headers` describes the request headers that it reads.

        `check` runs once the key is accepted and before the body is read; what it returns is `call.checked`.
        A cell token opens the routes of its cell that need only `read`, unless `takes_tokens` is false.
        """

        def add(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            inputs = list(inspect.signature(handler).parameters)[1:]
            assert inputs == [name for name in ("query", "body") if name in hints], handler
            body = hints.get("body")
            for prefix in self.prefixes:
                on_cell = (prefix + path).startswith(CELL)
                _ROUTES.append(
                    Route(
                        api=self,
                        method=method,
                        path=prefix + path,
                        handler=handler,
                        needs=needs,
                        query=hints.get("query"),
                        body=body,
                        decoder=None if body in (None, bytes) else msgspec.json.Decoder(body),
                        answers=answers,
                        status=status,
                        also_answers=also_answers or {},
                        media_type=media_type,
                        headers=headers or {},
                        check=check,
                        on_cell=on_cell,
                        takes_tokens=takes_tokens and on_cell and needs == "read",
                        documented=documented and prefix == self.prefixes[0],
                        params=[part.strip("{*}") for part in path.split("/") if part.startswith("{")],
                    )
                )
            return handler

        return add


@dataclass(frozen=True, eq=False, slots=True)
class Route:
    api: Api
    method: str
    path: str
    handler: Callable[..., Awaitable[object]]
    needs: Role | Literal["public"]
    query: type[Struct] | None
    body: Any
    decoder: "msgspec.json.Decoder[Any] | None"
    answers: Any
    status: int
    also_answers: dict[int, Any]
    media_type: str
    headers: dict[str, str]
    check: "Callable[[Call], Awaitable[object]] | None"
    on_cell: bool
    takes_tokens: bool
    documented: bool
    params: list[str]


_ROUTES: list[Route] = []
MAIN_API = Api()
route = MAIN_API.route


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
    rest: "_Node | None" = None


class Router:
    """A tree of path segments. A literal segment wins over a parameter, and the choice is final."""

    def __init__(self, routes: list[Route]) -> None:
        self._root = _Node()
        self._apis = {prefix.encode() + b"/": r.api for r in routes for prefix in r.api.prefixes if prefix}
        for entry in routes:
            node = self._root
            for part in entry.path.split("/"):
                if part.endswith("*}"):
                    node.rest = node = node.rest or _Node()
                elif part.startswith("{"):
                    node.segment = node = node.segment or _Node()
                else:
                    node = node.literals.setdefault(part.encode(), _Node())
            assert entry.method not in node.routes, f"two routes for {entry.method} {entry.path}"
            node.routes[entry.method] = entry

    def find(self, raw_path: bytes) -> tuple[dict[str, Route], list[bytes]]:
        """The path's routes by method, and its parameters, still encoded."""
        node, values = self._root, []
        parts = iter(raw_path.split(b"/"))
        for part in parts:
            if child := node.literals.get(part):
                node = child
            elif node.segment:
                node = node.segment
                values.append(part)
            elif node.rest:
                return node.rest.routes, [*values, b"/".join([part, *parts])]
            else:
                return {}, []
        return node.routes, values

    def api_of(self, raw_path: bytes) -> Api:
        """Whose error format a path without a route gets."""
        return next((api for prefix, api in self._apis.items() if raw_path.startswith(prefix)), MAIN_API)
