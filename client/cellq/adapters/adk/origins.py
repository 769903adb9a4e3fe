"""Which cell each of ADK's `Event` objects is stored in.

ADK hands a memory service events without saying whose session service they are from. With this, the memory
service can tell an event that has been erased since from one that was never in a cell.
"""

import weakref
from collections.abc import Iterable
from contextlib import aclosing, suppress

import msgspec
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event

from cellq.adapters import base
from cellq.cell import AsyncCell

# By the object's `id`, since an event cannot be hashed. An entry goes with its event.
_CELLS: dict[int, AsyncCell] = {}


class _Identified(msgspec.Struct):
    id: str | None = None


def note(cell: AsyncCell, events: Iterable[Event]) -> None:
    for event in events:
        if id(event) not in _CELLS:
            weakref.finalize(event, _CELLS.pop, id(event))
        _CELLS[id(event)] = cell


async def erased_among(events: Iterable[Event]) -> set[str]:
    """The ids of those that their cells no longer have. Raises `SessionNotFoundError` if a cell is empty."""
    sought: dict[str, tuple[AsyncCell, set[str]]] = {}
    for event in events:
        if cell := _CELLS.get(id(event)):
            sought.setdefault(cell.id, (cell, set()))[1].add(event.id)
    for cell, missing in sought.values():
        is_empty = True
        async with aclosing(base.newest_first(cell, len(missing), raw=True)) as stored:
            async for each in stored:
                is_empty = False
                with suppress(msgspec.ValidationError):
                    missing -= {msgspec.json.decode(each.payload, type=_Identified).id}
                if not missing:
                    break
        if is_empty:
            raise SessionNotFoundError(
                f"The session {cell.id!r} was deleted or cleared, so it is not remembered."
            )
    return {event_id for _, missing in sought.values() for event_id in missing}
