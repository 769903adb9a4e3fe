"""Who is calling, judged from a recent reading of the cluster's keys.

The guard polls Redis, so a request costs a hash and a lookup. Three rules make that safe. A reading counts
for `_FRESH_SECONDS` from when its read began; without one, requests wait briefly and then get 503. What
closes access is remembered: a gateway that has seen a key is never open again, and a key seen revoked stays
so. And a key that the reading does not know may be newer than it, so it is judged by a later one.
"""

import asyncio
import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from cellq_core import cluster
from cellq_core.api.base import Role
from cellq_core.api.keys import BOOTSTRAP_LABEL, ApiKey, describe_key, digest_secret
from cellq_core.errors import CellqError, SetupError, Unauthorized, Unavailable
from cellq_core.identity import DEFAULT_WORKSPACE
from cellq_core.positions import now_ms
from cellq_core.redis.access import Access, read_access
from cellq_core.redis.sender import Sender
from cellq_gateway import tokens
from cellq_gateway.tokens import CellToken

log = logging.getLogger(__name__)

_FRESH_SECONDS = 3
_POLL_SECONDS = 1
# An open gateway looks more often, so that the first key closes it at once.
_OPEN_POLL_SECONDS = 0.25
# However many unknown keys arrive, reads are this far apart.
_PAUSE_SECONDS = 0.05
_WAIT_SECONDS = 5
_IGNORED_KEYS = 1024
_BOOTSTRAP_KEY = re.compile(r"[!-~]{16,512}")
_NEEDS_KEY = "This request needs an API key, sent as 'Authorization: Bearer KEY'."


@dataclass(frozen=True, slots=True)
class Caller:
    workspace: str
    role: Role
    # Empty while the gateway is open.
    key_id: str = ""
    token: CellToken | None = None


ANYONE = Caller(DEFAULT_WORKSPACE, "operator")


def _bootstrap_key(secret: str) -> ApiKey:
    if not _BOOTSTRAP_KEY.fullmatch(secret):
        raise SetupError(
            "CELLQ_BOOTSTRAP_KEY must be 16 to 512 ASCII characters without spaces; "
            "`openssl rand -hex 24` makes one."
        )
    return describe_key(secret, DEFAULT_WORKSPACE, "operator", BOOTSTRAP_LABEL)


def _bearer(authorization: bytes | None) -> str | None:
    scheme, _, secret = (authorization or b"").partition(b" ")
    return secret.strip().decode("latin-1") if scheme.lower() == b"bearer" else None


class Guard:
    def __init__(self, sender: Sender, bootstrap_key: str | None, beyond_loopback: bool) -> None:
        self._sender = sender
        self._bootstrap = None if bootstrap_key is None else _bootstrap_key(bootstrap_key)
        self._locked = beyond_loopback or bootstrap_key is not None
        self._access = Access("", b"", {}, frozenset())
        self._callers: dict[str, Caller] = {}
        self._revoked: set[str] = set()
        # Keys that an open gateway has looked for in vain, and now ignores without looking again.
        self._ignored: set[str] = set()
        self._read_at = -math.inf
        self._trouble = "The API keys have not been read yet."
        self._wanted = asyncio.Event()
        self._renewed = asyncio.Event()
        self._watches: dict[asyncio.Future[None], Caller] = {}

    @property
    def is_open(self) -> bool:
        return not self._locked and bool(self._access.cluster_id)

    @property
    def signing_secret(self) -> bytes:
        return self._access.signing_secret

    def recognise(self, authorization: bytes | None, now: float) -> Caller | None:
        """The caller, if that can be told without waiting. If not, ask `identify`."""
        if now - self._read_at > _FRESH_SECONDS:
            return None
        digest = digest_secret(secret) if (secret := _bearer(authorization)) else None
        if self._locked:
            return self._callers.get(digest) if digest else None
        return ANYONE if digest is None or digest in self._ignored else None

    async def identify(self, authorization: bytes | None) -> Caller:
        secret = _bearer(authorization)
        digest = digest_secret(secret) if secret else None
        if self._locked and digest is None:
            raise Unauthorized(_NEEDS_KEY)
        unknown = "The API key is unknown or revoked."
        if secret and tokens.FORM.fullmatch(secret):
            await self._until(self._is_fresh)
            try:
                claims = tokens.verify_cell_token(self.signing_secret, secret)
            except Unauthorized:
                unknown = "This is neither a token that this cluster issued, nor an API key that it takes."
            else:
                return await self._admit(claims)
        await self._read_since(monotonic())
        if self._bootstrap and digest == self._bootstrap.digest:
            await self.check_ready(_WAIT_SECONDS)
        if not self._locked:
            if len(self._ignored) >= _IGNORED_KEYS:
                self._ignored.clear()
            self._ignored.add(digest or "")
            return ANYONE
        if digest is None:
            raise Unauthorized(_NEEDS_KEY)
        if digest not in self._callers:
            raise Unauthorized(unknown)
        return self._callers[digest]

    async def redeem(self, token: str) -> Caller:
        await self._until(self._is_fresh)
        return await self._admit(tokens.verify_cell_token(self.signing_secret, token))

    async def _admit(self, claims: CellToken) -> Caller:
        if claims.key_id and claims.key_id not in self._access.keys:
            await self._read_since(monotonic())
        caller = Caller(claims.workspace, "read", claims.key_id, claims)
        await self.confirm(caller)
        return caller

    async def confirm(self, caller: Caller, seconds: float | None = _WAIT_SECONDS) -> None:
        """Raise unless the caller still has access. With None for `seconds`, wait out any outage."""
        await self._until(self._is_fresh, seconds)
        if denial := self._denial(caller):
            raise denial

    async def watch(self, caller: Caller) -> None:
        """Wait until the caller loses access, and raise the reason."""
        lost = asyncio.get_running_loop().create_future()
        self._watches[lost] = caller
        try:
            await lost
        finally:
            del self._watches[lost]

    async def check_ready(self, seconds: float) -> None:
        await self._until(lambda: self._is_fresh() and not self._lacks_bootstrap(), seconds)

    async def has_keys(self, seconds: float | None) -> bool:
        await self._until(self._is_fresh, seconds)
        return bool(self._access.keys)

    async def keep_current(self) -> None:
        while True:
            self._wanted.clear()
            began = monotonic()
            try:
                self._adopt(await read_access(await self._sender.connection(_POLL_SECONDS)), began)
            except Unavailable as error:
                self._trouble = str(error)
                self._wanted.set()
            for lost, caller in self._watches.items():
                if not lost.done() and (denial := self._denial(caller)):
                    lost.set_exception(denial)
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self._locked else _OPEN_POLL_SECONDS):
                    await self._wanted.wait()

    async def register_bootstrap_key(self) -> None:
        """A new one replaces those before it. They go first, so that a crash cannot leave them valid."""
        while self._bootstrap:
            await self._until(lambda: self._is_fresh() and self._lacks_bootstrap(), None)
            try:
                for key in list(self._access.keys.values()):
                    if key.is_bootstrap and key.id not in self._revoked:
                        await cluster.revoke_key(self._sender, key.id)
                await cluster.add_key(self._sender, self._bootstrap)
                await self._read_since(monotonic())
            except CellqError as error:
                log.warning("the bootstrap key is not registered yet", extra={"cause": str(error)})
            await asyncio.sleep(_POLL_SECONDS)

    def _adopt(self, access: Access, began: float) -> None:
        if access != self._access:
            if access.cluster_id != self._access.cluster_id:
                self._revoked.clear()
            self._access = access
            self._locked = self._locked or bool(access.keys or access.revoked)
            self._revoked |= access.revoked
            self._callers = {
                key.digest: Caller(key.workspace, key.role, key.id)
                for key in access.keys.values()
                if key.id not in self._revoked
            }
        self._read_at = began
        self._trouble = (
            "The bootstrap key is not stored yet." if self._lacks_bootstrap() else "Redis is slow."
        )
        self._renewed.set()
        self._renewed.clear()

    def _denial(self, caller: Caller) -> Unauthorized | None:
        if caller.token and now_ms() >= caller.token.expires_ms:
            return Unauthorized("The token has expired.")
        if not caller.key_id:
            return Unauthorized(_NEEDS_KEY) if self._locked else None
        if caller.key_id in self._revoked or caller.key_id not in self._access.keys:
            return Unauthorized("The API key has been revoked.")
        return None

    def _is_fresh(self) -> bool:
        return monotonic() - self._read_at <= _FRESH_SECONDS

    def _lacks_bootstrap(self) -> bool:
        return self._bootstrap is not None and self._bootstrap.id not in self._access.keys

    async def _read_since(self, moment: float) -> None:
        self._wanted.set()
        await self._until(lambda: self._read_at >= moment and self._is_fresh())

    async def _until(self, holds: Callable[[], bool], seconds: float | None = _WAIT_SECONDS) -> None:
        if holds():
            return
        try:
            async with asyncio.timeout(seconds and min(seconds, self._sender.request_seconds)):
                while not holds():
                    await self._renewed.wait()
        except TimeoutError:
            raise Unavailable(f"Access cannot be checked. {self._trouble}") from None
