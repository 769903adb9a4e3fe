"""A workspace's record of redactions and deleted callers, which keeps older copies from undoing them.

A snapshot, or the log of a superseded cluster, may hold what was erased later. So each such erasure adds an
event to one of cellq's own cells. It holds hashes and sequences, and none of a user's text.
"""

from collections.abc import Iterable
from datetime import datetime
from hashlib import blake2b

import msgspec
from msgspec import Struct

from cellq_core.api.base import Asked, Read, Sends
from cellq_core.api.events import Append, NewEvent, ReadEvents
from cellq_core.errors import CellNotFound
from cellq_core.identity import INTERNAL_PREFIX, cell_name
from cellq_core.positions import ms_from

ERASURES_CELL = f"{INTERNAL_PREFIX}erasures"

_EVENTS_A_PAGE = 1000


class Lifetime(Struct):
    # The positions of the id's last write and last deletion, or 0.
    position: int
    deleted_position: int
    # Tells the cell from others that have had its id; 0 while there is none.
    created_ms: int
    # The position of the write with the key that was asked about, or 0.
    key_position: int = 0


class ReadLifetime(Read, tag="read_lifetime"):
    """Answers `Lifetime`, also for a cell that does not exist."""

    key: str | None = None


class ErasedCaller(Struct, tag="caller"):
    caller: str
    # The names of the cells that were deleted.
    cells: list[str]


class Redaction(Struct, tag="redaction"):
    cell: str
    # 0 if the cell had gone by the time of the record.
    created_ms: int
    sequences: list[int]
    keys: list[str]
    # Where it applied, or 0 if that is not known.
    position: int = 0

    def is_for(self, created_ms: int, position: int) -> bool:
        """Whether it is meant for a copy of a cell of its id, made at that time and last written there."""
        return self.created_ms == created_ms if self.created_ms else not 0 < self.position < position


class Erasure(Struct):
    """An event of `ERASURES_CELL`. Its time is after that of the erasure itself."""

    sequence: int
    created_at: datetime
    payload: ErasedCaller | Redaction


class _Page(Struct):
    events: list[Erasure]


def hash_of(text: str) -> bytes:
    """Stores hold their items' callers in this form too, so it is a stored format."""
    return blake2b(text.encode(), digest_size=16).digest()


class Erasures:
    """One workspace's, for looking up what was erased after a time. A cell is given by its name."""

    def __init__(self, erasures: Iterable[Erasure]) -> None:
        # The time of the last deletion of each caller's hash, and of each cell with its caller.
        self._callers: dict[str, int] = {}
        self._cells: dict[str, int] = {}
        self._redactions: dict[str, list[tuple[int, Redaction]]] = {}
        for erasure in sorted(erasures, key=lambda each: each.created_at):
            ms, erased = ms_from(erasure.created_at, False), erasure.payload
            if isinstance(erased, Redaction):
                self._redactions.setdefault(erased.cell, []).append((ms, erased))
            else:
                self._callers[erased.caller] = ms
                self._cells |= dict.fromkeys(erased.cells, ms)

    def __bool__(self) -> bool:
        return bool(self._callers or self._redactions)

    def has_deleted_caller(self, caller_id: str, after_ms: int) -> bool:
        return self._callers.get(hash_of(caller_id).hex(), 0) > after_ms

    def was_deleted(self, cell: str, caller_id: str | None, after_ms: int) -> bool:
        """With its caller. A cell that had none at that time may have been given one later."""
        return (
            self.has_deleted_caller(caller_id, after_ms) if caller_id else self._cells.get(cell, 0) > after_ms
        )

    def callers_after(self, after_ms: int) -> list[bytes]:
        return [bytes.fromhex(caller) for caller, ms in self._callers.items() if ms > after_ms]

    def redactions_after(self, cell: str, after_ms: int) -> list[Redaction]:
        return [redaction for ms, redaction in self._redactions.get(cell, ()) if ms > after_ms]


async def read_lifetime(sender: Sends, workspace: str, cell: str, key: str | None = None) -> Lifetime:
    return msgspec.json.decode(await sender.send(workspace, cell, ReadLifetime(key)), type=Lifetime)


async def _record(
    asked: Asked, erased: ErasedCaller | Redaction, key: str, event_key: str | None = None
) -> None:
    payload = msgspec.json.encode(erased)
    own_key = hash_of(key + payload.decode()).hex()
    event = NewEvent("erased", payload, key=event_key)
    await asked.sender.send(asked.workspace, ERASURES_CELL, Append([event]), own_key)


async def record_caller(asked: Asked, caller_id: str, cells: list[str], key: str) -> None:
    """`key` is the idempotency key of the deletion."""
    names = [cell_name(asked.workspace, cell) for cell in cells]
    await _record(asked, ErasedCaller(hash_of(caller_id).hex(), names), key)


async def record_redaction(
    asked: Asked, sequences: list[int], keys: list[str], key: str, created_ms: int | None = None
) -> None:
    """`key` is the idempotency key of the redaction, and `created_ms` that of a copy in the trash.

    A repeat may come when the id is another cell's, so the key's receipt says which cell was redacted.
    """
    lifetime = await read_lifetime(asked.sender, asked.workspace, asked.cell, key)
    position, name = lifetime.key_position, cell_name(asked.workspace, asked.cell)
    if created_ms is None:
        created_ms = 0 if 0 < position < lifetime.deleted_position else lifetime.created_ms
    hashes = [hash_of(each).hex() for each in keys]
    # The first record of a redaction knows its cell best, so no repeat adds another.
    event_key = f"{name}@{position}" if position else None
    await _record(asked, Redaction(name, created_ms, sequences, hashes, position), key, event_key)


def erasures_in(page: bytes) -> list[Erasure]:
    """Takes the answer to `ReadEvents`."""
    return msgspec.json.decode(page, type=_Page).events


async def read_erasures(sender: Sends, workspace: str) -> list[Erasure]:
    found: list[Erasure] = []
    try:
        while True:
            request = ReadEvents(since=found[-1].sequence if found else 0, limit=_EVENTS_A_PAGE)
            if not (page := erasures_in(await sender.send(workspace, ERASURES_CELL, request))):
                return found
            found += page
    except CellNotFound:
        return found
