"""What the client returns, and how results are read into it.

Users' JSON comes as plain Python values, parsed in the same pass as the rest of the result. A caller that
passes JSON on can ask for it as `msgspec.Raw`, the bytes that were sent, and can send `Raw` too.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from cellq_core.api import shapes
from cellq_core.api.shapes import Branch as Branch
from cellq_core.api.shapes import CellFields, ChangeFields, CheckpointFields, EventFields, MessageFields
from cellq_core.api.shapes import Queue as Queue
from cellq_core.api.shapes import QueueDetail as QueueDetail
from cellq_core.api.shapes import Turn as Turn
from cellq_core.json import jsontext

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


class CellInfo(CellFields[datetime, Any]):
    pass


class TrashedCell(CellInfo, kw_only=True):
    deleted_at: datetime
    undelete_until: datetime
    cause: shapes.Cause


class TrashedFork(shapes.TrashedForkFields[datetime]):
    pass


class Change(ChangeFields[CellInfo]):
    """A cell as it now is, or its deletion."""


class NewEvent(Struct):
    """An event to append. One whose `key` the cell already has is not added again."""

    event_type: str
    payload: Any
    turn_id: str | None = None
    key: str | None = None


class Event(EventFields[datetime, Any], gc=True):
    pass


class Message(MessageFields[datetime, Any]):
    pass


class Checkpoint(CheckpointFields[datetime]):
    pass


class LockInfo(shapes.LockFields[datetime]):
    pass


class Holder(shapes.HolderFields[datetime]):
    pass


class Taken(shapes.TakenFields[LockInfo]):
    pass


class Wake(shapes.WakeFields[datetime]):
    pass


class ListedWake(Wake):
    state: shapes.WakeState
    attempts: int


class Hit(shapes.HitFields[datetime]):
    pass


class HitPage(Struct):
    hits: list[Hit]
    next_cursor: str | None
    unread_cells: list[str] = []


class KvEntry(Struct):
    key: str
    value: Any
    version: int


class Restored(int):
    """The sequence that a restore went to. Restoring `undo_checkpoint_id` brings back what it left."""

    undo_checkpoint_id: str

    @classmethod
    def read(cls, result: bytes) -> "Restored":
        answer = _decode(result)
        restored = cls(answer["target_sequence"])
        restored.undo_checkpoint_id = answer["undo_checkpoint_id"]
        return restored


class RawCellInfo(CellInfo):
    metadata: Raw


class RawTrashedCell(TrashedCell):
    metadata: Raw


class RawChange(Change):
    cell: RawCellInfo | None


class RawEvent(Event):
    payload: Raw


class EventList(list[Event]):
    """Events, whether `limit` left some out, and the cell's caller if that was asked for."""

    has_more: bool = False
    caller_id: str | None = None


class CellList(list[CellInfo]):
    """Cells, and the cursor of the next page if `limit` left some out."""

    next_cursor: str | None = None


class TrashList(list[TrashedCell]):
    next_cursor: str | None = None


class _Redacted(Struct):
    forks: list[str]
    trashed_forks: list[TrashedFork]


class ForkList(list[str]):
    """The ids of a cell's forks. `trashed` has those in the trash, even under a later cell of their id."""

    trashed: list[TrashedFork]

    @classmethod
    def read(cls, result: bytes) -> "ForkList":
        answer = msgspec.json.decode(result, type=_Redacted)
        forks = cls(answer.forks)
        forks.trashed = answer.trashed_forks
        return forks


class ChangeList(list[Change]):
    """Changes, and the cursor after them."""

    cursor: str = ""


class HitList(list[Hit]):
    """Hits; the cursor after them, unless the search has ended; and the cells that it could not read."""

    next_cursor: str | None = None
    unread_cells: tuple[str, ...] = ()


def to_json(value: Any) -> bytes:
    if type(value) is Raw:
        return jsontext.checked(bytes(value))
    # msgspec is several times faster than the standard library even with this check, which it needs because
    # it quietly writes NaN as null, and bytes, sets and dates as something else.
    try:
        text = _encode(value)
        if _decode(text) == value:
            return text
    except (TypeError, ValueError, OverflowError, RecursionError):
        pass
    return jsontext.dumps(value)


def reader(kind: type[T], *, raw: bool = False) -> Callable[[bytes], T]:
    """Reads a result as `kind`. Say `raw` if that holds users' JSON in `Raw` fields, and not in `Any`."""
    decoder = msgspec.json.Decoder(kind)
    if raw:
        return lambda result: jsontext.decode(decoder, result)

    def read(result: bytes) -> T:
        try:
            return decoder.decode(result)
        except ValueError:
            # msgspec rejects lone surrogates and numbers past a float's range.
            return msgspec.convert(jsontext.loads(result), kind)

    return read


def field_reader(name: str, kind: type[T], *, raw: bool = False) -> Callable[[bytes], T]:
    """Reads one field of a result."""
    read: Callable[[bytes], Any] = reader(msgspec.defstruct("Result", [(name, kind)]), raw=raw)
    return lambda result: getattr(read(result), name)


def page_reader(
    page: type[T], name: str, item: type, *markers: str, raw: bool = False
) -> Callable[[bytes], T]:
    """Reads the items in the field `name` into a list of the class `page`, which also gets `markers`."""
    fields: list[Any] = [(name, list[item])]  # type: ignore[valid-type]
    fields += [(marker, Any, None) for marker in markers]
    read: Callable[[bytes], Any] = reader(msgspec.defstruct("Page", fields), raw=raw)

    def read_page(result: bytes) -> T:
        body = read(result)
        items = page(getattr(body, name))  # type: ignore[call-arg]
        for marker in markers:
            setattr(items, marker, getattr(body, marker))
        return items

    return read_page


def to_metadata(value: Any) -> bytes:
    return b"{}" if (text := to_json(value)) == b"null" else text


def nothing(result: bytes) -> None:
    """Reads a result that says no more than that the command applied."""
