"""An agent's session: opened when first needed, opened again if its token is rejected, revoked at the end."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from cellq.models import nothing, reader
from cellq.transports.call import Call, HttpRequest, body
from cellq.transports.connection import Connection
from cellq_core.api.memory.shapes import MemorySession
from cellq_core.errors import InvalidRequest, OutcomeUnknown, Unauthorized, Unavailable
from cellq_core.redis.address import is_redis_url

T = TypeVar("T")

_SESSION = reader(MemorySession)
_REVOKE_SECONDS = 5


class Session:
    """It is in `unrevoked`, its client's set, for as long as it holds a token."""

    def __init__(
        self, connection: Connection, unrevoked: "set[Session]", agent_id: str, scopes: Sequence[str] | None
    ) -> None:
        self._is_direct = is_redis_url(connection.target.url)
        if self._is_direct and scopes is not None:
            raise InvalidRequest("Only a gateway can hold a session to its scopes; give the client its URL.")
        self.connection, self._unrevoked, self.agent_id = connection, unrevoked, agent_id
        self._scopes = None if scopes is None else list(scopes)
        self._current: MemorySession | None = None
        self._locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
        self._closed = False

    async def run(self, request: HttpRequest, read: Callable[[bytes], T], key: str | None = None) -> T:
        """A write has a `key`, and keeps it across a change of session."""
        if self._is_direct and not self._closed:
            return await self.connection.run(Call("", request, read, key))
        session = await self._open(None)
        try:
            return await self._send(session, request, read, key)
        except Unauthorized:
            return await self._send(await self._open(session), request, read, key)

    async def close(self) -> None:
        self._closed = True
        async with self._lock():
            session, self._current = self._current, None
        self._unrevoked.discard(self)
        if session:
            # A token that is rejected needs no revoking.
            with suppress(Unauthorized):
                await self._send(session, HttpRequest("DELETE", f"/v1/sessions/{session.id}"), nothing, None)

    def _lock(self) -> asyncio.Lock:
        return self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    async def _open(self, rejected: MemorySession | None) -> MemorySession:
        """The current session. However many calls find it missing or rejected, one of them opens the next."""
        async with self._lock():
            if self._closed:
                raise Unavailable("The memory client is closed.")
            if self._current is None or self._current is rejected:
                request = HttpRequest(
                    "POST", "/v1/sessions", body(agent_id=self.agent_id, scopes=self._scopes)
                )
                self._current = await self.connection.run(Call("", request, _SESSION))
                self._unrevoked.add(self)
            return self._current

    async def _send(
        self, session: MemorySession, request: HttpRequest, read: Callable[[bytes], T], key: str | None
    ) -> T:
        signed = replace(request, headers={"x-agent-id": self.agent_id, "x-claw-session": session.token})
        try:
            return await self.connection.run(Call("", signed, read, key))
        except OutcomeUnknown as error:
            raise OutcomeUnknown(str(error), key or "") from None


async def revoke_all(sessions: set[Session]) -> None:
    """For a client that is closing. It does not wait out an outage: a token expires in any case."""
    if sessions:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REVOKE_SECONDS):
                await asyncio.gather(*(session.close() for session in list(sessions)), return_exceptions=True)
