"""Health, and opening, showing and revoking sessions."""

import os
from hashlib import blake2b
from uuid import UUID

from msgspec import Struct

from cellq_core import __version__
from cellq_core.api.base import check_count
from cellq_core.api.memory import names
from cellq_core.api.memory.directory import RevokeSession
from cellq_core.api.memory.shapes import MemorySession
from cellq_core.embedding.embedder import Embedder
from cellq_core.errors import Forbidden, NotFound
from cellq_core.identity import check_text
from cellq_core.positions import now_ms, rfc3339
from cellq_gateway import tokens
from cellq_gateway.call import Call
from cellq_gateway.routes.memory.api import API, READ_SCOPES, SessionToken, grants, session_route
from cellq_gateway.routes.system import Readiness

_DEFAULT_SECONDS = 3600
_LONGEST_SECONDS = 366 * 86_400
# Scopes and role travel in the token, which has to fit in a header.
_MOST_SCOPES = 32
_WORD_BYTES = 64


class MemoryHealth(Struct):
    status: str
    ok: bool
    version: str
    components: dict[str, bool]


class SessionBody(Struct):
    agent_id: str
    role: str | None = None
    scopes: list[str] | None = None
    ttl_secs: int | None = None


def _session_id(key_id: str, agent_id: str, entropy: bytes) -> str:
    """Its first half is random and its second a hash, which tells whose it is with nothing stored."""
    first = UUID(bytes=entropy[:8] + bytes(8), version=4).bytes[:8]
    second = blake2b(first + f"{key_id} {agent_id}".encode(), digest_size=8).digest()
    return str(UUID(bytes=first + second, version=4))


def _shape(session: SessionToken, token: str) -> MemorySession:
    about = session.agent_id, session.role, session.scopes
    return MemorySession(session.id, session.id, *about, token, rfc3339(session.expires_ms))


@API.route("GET", "/health", needs="public", answers=MemoryHealth)
async def get_memory_health(call: Call) -> MemoryHealth:
    """Tell that this gateway is running, and whether storage and the embedding model work."""
    stores = await call.gateway.state(Readiness).obstacle() is None
    components = {"storage": stores, "embedding": call.gateway.state(Embedder).is_healthy}
    return MemoryHealth("ok", stores, __version__, components)


@API.route("POST", "/sessions", needs="read", answers=MemorySession)
async def open_session(call: Call, body: SessionBody) -> MemorySession:
    """Open a session for an agent, with no more scopes than the API key allows."""
    agent_id, scopes = names.agent_id(body.agent_id), ["*"] if body.scopes is None else body.scopes
    role = check_text("role", body.role or "assistant", _WORD_BYTES)
    check_count("ttl_secs", body.ttl_secs, 0, _LONGEST_SECONDS)
    check_count("number of scopes", len(scopes), 0, _MOST_SCOPES)
    for scope in scopes:
        check_text("scope", scope, _WORD_BYTES)
    if call.caller.role == "read":
        scopes = [scope for scope in READ_SCOPES if grants(scopes, scope)]
    key_id, expires_ms = call.caller.key_id, now_ms() + 1000 * (body.ttl_secs or _DEFAULT_SECONDS)
    session_id = _session_id(key_id, agent_id, os.urandom(8))
    session = SessionToken(call.workspace, key_id, session_id, agent_id, role, scopes, expires_ms)
    return _shape(session, tokens.sign(call.gateway.guard.signing_secret, session))


@session_route("GET", "/sessions/me", None, answers=MemorySession)
async def get_session(call: Call) -> MemorySession:
    """Describe the session that this request carries."""
    return _shape(call.checked, call.header(b"x-claw-session") or "")


@session_route("DELETE", "/sessions/{session_id}", None, status=204)
async def revoke_session(call: Call) -> bytes:
    """Revoke this session, or another that the same agent opened with the same key."""
    own: SessionToken = call.checked
    session_id = call.params["session_id"].lower()
    if not names.is_uuid(session_id):
        raise NotFound("A session's id is a UUID, and this is not one.")
    if session_id != _session_id(own.key_id, own.agent_id, UUID(session_id).bytes):
        raise Forbidden("This is not a session that this agent opened with this key.")
    expires_ms = own.expires_ms if session_id == own.id else now_ms() + 1000 * _LONGEST_SECONDS
    revoke = RevokeSession(session_id, expires_ms)
    return await call.gateway.sender.send(call.workspace, names.DIRECTORY, revoke)
