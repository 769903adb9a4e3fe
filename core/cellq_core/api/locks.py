"""A cell's lock. It expires by the log's time, and a write with its token applies only while it holds."""

import math
from collections.abc import AsyncIterator
from hashlib import blake2b
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import (
    CELL,
    Asked,
    Read,
    Request,
    Steps,
    Write,
    check_seconds,
    check_token,
    declare,
    recast,
)
from cellq_core.api.cells import Create
from cellq_core.api.shapes import Done, HolderResult, LockResult
from cellq_core.errors import CellLocked, OutcomeUnknown
from cellq_core.identity import cell_name, check_key, check_label, new_key

TTL_SECONDS = 30
_LOOK_SECONDS = 15


def to_ms(seconds: float) -> int:
    return math.ceil(1000 * seconds)


def freeing_of(name: str) -> str:
    """The channel that tells of a cell's lock being free, if somebody has been refused it."""
    return f"{name}.lock"


def claim_of(key: str) -> str:
    """Stands for a request that may take several commands, so that its repeat finds the lock that it got."""
    return blake2b(check_key(key).encode(), digest_size=12).hexdigest()


def _check_ttl(seconds: float) -> None:
    check_seconds("ttl_seconds", seconds, limits.LOCK_SECONDS, 0.001)


class Terms(Struct, omit_defaults=True):
    """Who asks for a lock, and for how long."""

    ttl_seconds: float = TTL_SECONDS
    holder: str | None = None

    def check(self) -> None:
        _check_ttl(self.ttl_seconds)
        if self.holder is not None:
            check_label("holder", self.holder, limits.ID_BYTES)


class Waiting(Terms):
    wait_seconds: float = 0

    def check(self) -> None:
        super().check()
        check_seconds("wait_seconds", self.wait_seconds, limits.WAIT_SECONDS)


class Acquire(Write, tag="lock"):
    """Answers `LockResult`."""

    terms: Terms
    claim: str = ""
    create: Create | None = None

    def check(self) -> None:
        self.terms.check()
        if self.create:
            self.create.check()

    def request(self) -> object:
        return "lock", self.terms, self.create.request() if self.create else None


async def attempt(asked: Asked, cell: str, op: Write, key: str) -> bytes:
    """One of several tries under the caller's `key`. A refusal is kept by key, so each needs its own."""
    try:
        return await asked.sender.send(asked.workspace, cell, op.under(asked.fence))
    except OutcomeUnknown as error:
        raise OutcomeUnknown(str(error), key) from None


@declare("lock_cell", "POST", f"{CELL}/lock", LockResult, status=201, slow=True)
class LockCell(Waiting, Steps):
    """Lock a cell, creating it if it is missing. Writes that carry the token apply only while it holds."""

    create: Create | None = None

    def check(self) -> None:
        super().check()
        if self.create:
            self.create.check()

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        op, key = Acquire(recast(self, Terms), create=self.create), asked.key or new_key()
        yield await (self._wait(asked, op, key) if self.wait_seconds else asked.write(op, asked.key))

    async def _wait(self, asked: Asked, op: Acquire, key: str) -> bytes:
        op.claim, until = claim_of(key), monotonic() + self.wait_seconds
        async with asked.sender.notices(freeing_of(cell_name(asked.workspace, asked.cell))) as notices:
            while True:
                notices.news.clear()
                await notices.subscribe()
                try:
                    return await attempt(asked, asked.cell, op, key)
                except CellLocked:
                    # A notice can be lost with nothing to show for it.
                    look_at = min(until, monotonic() + _LOOK_SECONDS)
                    is_told = await asked.wait(notices.news, look_at)
                    if not is_told and not look_at <= monotonic() < until:
                        raise


@declare("renew_lock", "POST", f"{CELL}/lock/renew", LockResult)
class Renew(Write, tag="renew_lock"):
    """Keep a lock for `ttl_seconds` from now, by default as many as it last got."""

    token: str
    ttl_seconds: float | None = None

    def check(self) -> None:
        check_token(self.token)
        _check_ttl(TTL_SECONDS if self.ttl_seconds is None else self.ttl_seconds)


class Release(Write, tag="release_lock"):
    """Answers `Done`."""

    token: str
    done: bool = True
    # Whether the cell's idle time starts again.
    resets_idle: bool = False

    def check(self) -> None:
        check_token(self.token)

    def request(self) -> object:
        return replace(self, resets_idle=False)


@declare("release_lock", "POST", f"{CELL}/lock/release", Done)
class ReleaseLock(Request):
    """Give a lock up. The wake-ups that it was taken for are cleared if `done`, and else delivered again."""

    token: str
    done: bool = True

    def command(self) -> Release:
        return Release(self.token, self.done, resets_idle=True)


@declare("get_lock", "GET", f"{CELL}/lock", HolderResult)
class ReadLock(Read, tag="read_lock"):
    """Tell who holds the cell's lock, if anyone."""
