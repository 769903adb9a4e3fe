"""A workspace's record of redactions and deleted callers, which keeps older copies from undoing them.

A snapshot, or the log of a superseded cluster, may hold what was erased later. So each such erasure adds an
event to one of cellq's own cells. It holds hashes and sequences, and none of a user's text.
"""

from hashlib import blake2b

import msgspec
from msgspec import Struct

from cellq_core.api.base import Asked, Read, Sends
from cellq_core.api.events import Append, NewEvent, ReadEvents
from cellq_core.errors import CellNotFound
from cellq_core.identity import INTERNAL_PREFIX, cell_name

ERASURES_CELL = f"{INTERNAL_PREFIX}erasures"

_EVENTS_A_PAGE = 1000


class Lifetime(Struct):
    # The positions of the id's last write and last deletion, or 0.
    position: int
    deleted_position: int
    # Tells the cell from others that have had its id; 0 while there is none.
    created_ms: int


class ReadLifetime(Read, tag="read_lifetime"):
    """Answers `Lifetime`, also for a cell that does not exist."""


class ErasedCaller(Struct, tag="caller"):
    caller: str
    # The names of the cells that were deleted.
    cells: list[str]


class Redaction(Struct, tag="redaction"):
    cell: str
    created_ms: int
    sequences: list[int]
    keys: list[str]


class Erasure(Struct):
    """An event of `ERASURES_CELL`. Its time is after that of the erasure itself."""

    sequence: int
    created_at: str
    payload: ErasedCaller | Redaction


class _Page(Struct):
    events: list[Erasure]


def hash_of(text: str) -> bytes:
    """Stores hold their items' callers in this form too, so it is a stored format."""
    return blake2b(text.encode(), digest_size=16).digest()


async def read_lifetime(sender: Sends, workspace: str, cell: str) -> Lifetime:
    return msgspec.json.decode(await sender.send(workspace, cell, ReadLifetime()), type=Lifetime)


async def _record(asked: Asked, erased: ErasedCaller | Redaction, key: str) -> None:
    payload = msgspec.json.encode(erased)
    own_key = hash_of(key + payload.decode()).hex()
    await asked.sender.send(asked.workspace, ERASURES_CELL, Append([NewEvent("erased", payload)]), own_key)


async def record_caller(asked: Asked, caller_id: str, cells: list[str], key: str) -> None:
    """`key` is the idempotency key of the deletion."""
    names = [cell_name(asked.workspace, cell) for cell in cells]
    await _record(asked, ErasedCaller(hash_of(caller_id).hex(), names), key)


async def record_redaction(asked: Asked, sequences: list[int], keys: list[str], key: str) -> None:
    """`key` is the idempotency key of the redaction."""
    created_ms = (await read_lifetime(asked.sender, asked.workspace, asked.cell)).created_ms
    hashes = [hash_of(each).hex() for each in keys]
    await _record(
        asked, Redaction(cell_name(asked.workspace, asked.cell), created_ms, sequences, hashes), key
    )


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
