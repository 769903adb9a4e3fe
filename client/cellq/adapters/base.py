"""What the adapters share: their client, cell ids for any framework's ids, and reads and writes of a cell."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Literal, TypeVar
from urllib.parse import quote, unquote
from uuid import UUID
from weakref import WeakValueDictionary

from cellq.cell import AsyncCell
from cellq.cell.hold import HELD, Hold
from cellq.cell.locking import LockOptions, acquire
from cellq.cell.records import CommitResult
from cellq.client import AsyncClient, Client
from cellq.models import CellInfo, Event
from cellq_core import limits
from cellq_core.api.cells import Create, Defaults
from cellq_core.api.records import MOST_OPS, AskedOp
from cellq_core.errors import CellLocked, CellNotFound, InvalidRequest
from cellq_core.identity import check_id

T = TypeVar("T")
R = TypeVar("R")

# A URL, a client of either kind, or None for `CELLQ_URL`.
Server = str | Client | AsyncClient | None
# A caller, or a function of the name by which a framework knows its user, or None for that name itself.
Owner = str | Callable[[str], str | None] | None

# Half of what a request may hold, which leaves room for base64 and for field names.
_BATCH_BYTES = limits.REQUEST_BYTES // 2
_SPARE_EVENTS = 4
_FIRST_PAGE_EVENTS = 1000
_CELLS_AT_ONCE = 16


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


def _as_caller(name: str) -> str:
    """For memories, a star would mean every caller."""
    return "%=%2A" if name == "*" else escape(name)


def defaults_by_name(owner: Owner, idle_seconds: int | None) -> Callable[[str | None], Defaults]:
    def defaults_for(name: str | None) -> Defaults:
        choose = _as_caller if owner is None else owner
        caller_id = (None if name is None else choose(name)) if callable(choose) else choose
        return defaults_of(caller_id, idle_seconds) or Defaults()

    defaults_for(None)
    return defaults_for


def held(cell: AsyncCell, otherwise: Hold | None = None) -> AsyncCell:
    """The handle to write through: a fenced one, if the running code is in a block with the cell's lock."""
    hold = HELD.get().get(cell.id, otherwise)
    return AsyncCell(cell._connection, cell.id, hold) if hold else cell


async def require_unlocked(cell: AsyncCell) -> None:
    """For an undo that the cell takes for a plain write, and so would apply under a running agent."""
    with suppress(CellNotFound):
        if held(cell).lock_token is None and await cell.holder():
            raise CellLocked(
                f"The cell {cell.id!r} is locked, so nothing was undone. Do this inside the session's lock."
            )


class WriteOrder:
    """Makes an adapter's overlapping writes to one cell run one at a time, in the order of their calls."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def of(self, cell: AsyncCell) -> asyncio.Lock:
        return self._locks.setdefault((asyncio.get_running_loop(), cell.id), asyncio.Lock())


async def hold_of(cell: AsyncCell, options: LockOptions, create: Create | None = None) -> Hold:
    """For an adapter's `lock`. Inside a job on the cell, it would otherwise wait for itself."""
    hold = HELD.get().get(cell.id)
    if hold and hold.is_job and not hold.has_ended:
        return hold
    return await acquire(cell._connection, cell.id, create, **options)


async def newest_first(
    cell: AsyncCell,
    likely: int | None,
    *,
    last: int | None = None,
    raw: bool = False,
    note_caller: Callable[[str | None], None] | None = None,
) -> AsyncGenerator[Event, None]:
    """The events that lead to the head, or to the sequence `last`. The reader will want `likely` of them.

    They are of one branch, even if the cell is restored meanwhile. `note_caller` is told the cell's caller.
    """
    limit = (
        _FIRST_PAGE_EVENTS
        if likely is None or likely < 0
        else min(likely + _SPARE_EVENTS, _FIRST_PAGE_EVENTS)
    )
    branch: Literal["active", "all"] = "active"
    with suppress(CellNotFound):
        while last != 0:
            page = await cell.events(
                before=last and last + 1,
                limit=limit,
                order="desc",
                branch=branch,
                raw=raw,
                with_caller=note_caller is not None,
            )
            if note_caller:
                note_caller(page.caller_id)
            if not page or last not in (None, page[0].sequence):
                if last is None or branch == "all":
                    return
                branch = "all"
                continue
            for event in page:
                if last in (None, event.sequence):
                    last = event.parent_sequence or 0
                    yield event
            limit *= 4


async def commit_after(
    cell: AsyncCell,
    newest_id: str | None,
    changes: list[AskedOp],
    defaults: Defaults | None = None,
    unchanged: CellInfo | None = None,
) -> CommitResult:
    """Raises `SequenceConflict` unless that is still the cell's newest event, or it still has none.

    So it does after any change since `unchanged` was read, such as a redaction or new metadata.
    """
    return await held(cell).commit(
        changes,
        expected_sequence=None if newest_id else 0,
        expected_event_id=newest_id,
        expected_updated_at=unchanged.updated_at if unchanged else None,
        defaults=defaults,
    )


async def info_of(cell: AsyncCell) -> CellInfo | None:
    with suppress(CellNotFound):
        return await cell.info()
    return None


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {} if value is None else {"value": value}


def metadata_in(info: CellInfo | None) -> dict[str, Any]:
    """For an adapter to add members to. Metadata that is not an object is kept as the member `value`."""
    return _as_object(info.metadata if info else None)


def with_derived(metadata: dict[str, Any], /, **members: Any) -> dict[str, Any]:
    return metadata | {"derived": _as_object(metadata.get("derived")) | members}


async def gather_few(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """In order, with a bounded number under way."""
    results: list[R] = []
    for batch in batches(items, lambda _: 0, _CELLS_AT_ONCE):
        results += await asyncio.gather(*map(work, batch))
    return results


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
