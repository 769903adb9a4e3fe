"""What the memory routes share: their prefixes, their errors, and the session that each call needs.

A session is a signed token, so opening one stores nothing. It works only together with the key that opened
it, and its scopes are cut down to what that key may do. Revocations are kept in the workspace's directory
cell, which every call asks, so one counts at once on every gateway.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from cellq_core.api.base import Method
from cellq_core.api.memory.directory import Admit
from cellq_core.api.memory.names import DIRECTORY
from cellq_core.errors import CellqError, Forbidden, InvalidRequest, NotFound, OutcomeUnknown, Unauthorized
from cellq_core.memory.branches import Branches
from cellq_core.positions import now_ms
from cellq_gateway import tokens
from cellq_gateway.call import Call
from cellq_gateway.routing import IDEMPOTENT, Api, Handler

Scope = Literal["memory:read", "memory:write", "branch:read", "branch:write"]
READ_SCOPES: tuple[Scope, ...] = "memory:read", "branch:read"

_SESSION_HEADER = {"x-claw-session": "The token from POST /v1/sessions."}


class MemoryFailure(Struct, omit_defaults=True):
    error: str
    detail: str
    code: str
    idempotency_key: str | None = None


class SessionToken(Struct, array_like=True):
    workspace: str
    key_id: str
    id: str
    agent_id: str
    role: str
    scopes: list[str]
    expires_ms: int


class OnBranch(Struct, kw_only=True):
    """`branch` is an id or a name."""

    branch: str = ""


def _describe_error(error: CellqError) -> tuple[int, MemoryFailure]:
    if isinstance(error, OutcomeUnknown):
        # Axonio's clients repeat a 503 without a key, which could store a memory twice.
        return 500, MemoryFailure(error.code, str(error), error.code, error.idempotency_key)
    name = error.code.replace("_", " ") if isinstance(error, NotFound) else error.code
    return error.status, MemoryFailure(name, str(error), error.code)


API = Api(("/v1", "/api/v1/gateway/v1"), _describe_error, MemoryFailure)


def grants(scopes: list[str], scope: Scope) -> bool:
    return not {"*", "*:*", f"{scope.partition(':')[0]}:*", scope}.isdisjoint(scopes)


async def _admit(call: Call, scope: Scope | None) -> SessionToken:
    token = call.headers.get(b"x-claw-session")
    if not token:
        raise Unauthorized("This request needs a session's token, sent as 'x-claw-session: TOKEN'.")
    session = tokens.verify(call.gateway.guard.signing_secret, SessionToken, token.decode("latin-1"))
    if (session.workspace, session.key_id) != (call.workspace, call.caller.key_id):
        raise Unauthorized("The session was opened with another API key.")
    if now_ms() >= session.expires_ms:
        raise Unauthorized("The session has expired.")
    await call.gateway.sender.send(call.workspace, DIRECTORY, Admit(session.id))
    if scope and not grants(session.scopes, scope):
        raise Forbidden(f"This request needs a session with the scope {scope}.")
    return session


def session_route(
    method: Method, path: str, scope: Scope | None, **options: Any
) -> Callable[[Handler], Handler]:
    """A route that needs a session, which its handler finds in `call.checked`."""

    def check(call: Call) -> Awaitable[SessionToken]:
        return _admit(call, scope)

    writes = scope is not None and scope not in READ_SCOPES
    headers = _SESSION_HEADER | (IDEMPOTENT if writes else {})
    return API.route(
        method, path, needs="write" if writes else "read", check=check, headers=headers, **options
    )


def either(**spellings: str | None) -> str:
    """The value of a field that has several names, or nothing."""
    if len(values := set(filter(None, spellings.values()))) > 1:
        raise InvalidRequest(f"{' and '.join(spellings)} are one field, and were given different values.")
    return "".join(values)


def branches_of(call: Call) -> Branches:
    return Branches(call.gateway.sender, call.workspace)


async def enter(call: Call, query: OnBranch) -> None:
    """Make the query's branch the cell that `call.read` and `call.write` go to."""
    call.cell = await branches_of(call).cell(query.branch)
