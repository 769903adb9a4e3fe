"""What the adapters share: their client, cell ids for any framework's ids, and requests of bounded size."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import Any, TypeVar
from urllib.parse import quote, unquote
from uuid import UUID

from cellq.cell import AsyncCell
from cellq.cell.hold import HELD, Hold
from cellq.cell.locking import LockOptions, acquire
from cellq.client import AsyncClient, Client
from cellq_core import limits
from cellq_core.api.cells import Create, Defaults
from cellq_core.api.records import MOST_OPS
from cellq_core.errors import InvalidRequest
from cellq_core.identity import check_id

T = TypeVar("T")

# A URL, a client of either kind, or None for `CELLQ_URL`.
Server = str | Client | AsyncClient | None

# Half of what a request may hold, which leaves room for base64 and for field names.
_BATCH_BYTES = limits.REQUEST_BYTES // 2


@lru_cache(maxsize=32)
def _shared_client(url: str | None, api_key: str) -> AsyncClient:
    return AsyncClient(url, api_key=api_key)


def connect(server: Server, api_key: str | None, *, shared: bool = False) -> AsyncClient:
    """A new client closes with the adapter that holds it. A `shared` one stays open for the next adapter."""
    if isinstance(server, Client | AsyncClient):
        if api_key is not None:
            raise InvalidRequest("Give an adapter an api_key with a URL; a client has its own.")
        return server.as_async()
    if not shared:
        return AsyncClient(server, api_key=api_key)
    api_key = os.environ.get("CELLQ_API_KEY", "") if api_key is None else api_key
    return _shared_client(server or os.environ.get("CELLQ_URL"), api_key)


def defaults_of(caller_id: object, idle_seconds: int | None) -> Defaults | None:
    """For each write, since a wake-up, a lock or an earlier release may have made the cell."""
    if isinstance(caller_id, int | UUID):
        caller_id = str(caller_id)
    if not isinstance(caller_id, str | None):
        raise InvalidRequest("A caller_id is text, a whole number or a UUID.")
    (defaults := Defaults(caller_id, idle_seconds)).check()
    return None if defaults == Defaults() else defaults


def held(cell: AsyncCell, otherwise: Hold | None = None) -> AsyncCell:
    """The handle to write through: a fenced one, if the running code is in a block with the cell's lock."""
    hold = HELD.get().get(cell.id, otherwise)
    return AsyncCell(cell._connection, cell.id, hold) if hold else cell


async def hold_of(cell: AsyncCell, options: LockOptions, create: Create | None = None) -> Hold:
    """For an adapter's `lock`. Inside a job on the cell, it would otherwise wait for itself."""
    hold = HELD.get().get(cell.id)
    if hold and hold.is_job and not hold.has_ended:
        return hold
    return await acquire(cell._connection, cell.id, create, **options)


def escape(text: str, most_bytes: int = limits.ID_BYTES, *, slashes: bool = True) -> str:
    """Any text as a cell id or a part of one, and no two texts as the same.

    Most text stays as it is. The rest becomes `%=` and its percent-encoding, or if that is too long, `%#`
    and its hash.
    """
    data = text.encode(errors="surrogatepass")
    if len(data) <= most_bytes and not text.startswith("%") and (slashes or "/" not in text):
        try:
            return check_id(text)
        except InvalidRequest:
            pass
    quoted = "%=" + quote(data, safe="")
    return quoted if len(quoted) <= most_bytes else "%#" + blake2b(data, digest_size=16).hexdigest()


def unescape(part: str, hint: Any) -> str:
    """The text that `part` was made from. A hash needs a `hint`, which is the text as metadata keeps it."""
    if part.startswith("%="):
        return unquote(part[2:], errors="surrogatepass")
    return hint if isinstance(hint, str) and escape(hint, 0) == part else part


def member(metadata: Any, name: str) -> Any:
    """A member of a cell's metadata, which may be any JSON."""
    return metadata.get(name) if isinstance(metadata, dict) else None


def batches(
    items: Iterable[T], size_of: Callable[[T], int], most: int = MOST_OPS, most_bytes: int = _BATCH_BYTES
) -> Iterator[list[T]]:
    """The items in order, in as few requests as will hold them."""
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        size_bytes = size_of(item) + 200
        if batch and (batch_bytes + size_bytes > most_bytes or len(batch) == most):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size_bytes
    if batch:
        yield batch
