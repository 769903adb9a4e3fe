"""How an adapter learns that something was erased since it read a session, so as not to write it again."""

from collections import OrderedDict
from contextlib import suppress
from hashlib import blake2b
from typing import Any, TypeVar

from cellq.adapters.base import member, with_derived
from cellq.cell import AsyncCell
from cellq.models import CellInfo, to_json
from cellq_core.errors import CellNotFound

T = TypeVar("T")

REDACTED = {"redacted": True}
_REDACTED_JSON = to_json(REDACTED)
# A member of `derived`, which every redaction removes from the metadata.
_FLAG = "no_new_redactions"
_MOST_REMEMBERED = 10_000


def is_flagged(info: CellInfo | None) -> bool:
    """Whether nothing has been redacted since a write stored `flagged` metadata."""
    return info is not None and member(member(info.metadata, "derived"), _FLAG) is True


def flagged(metadata: dict[str, Any]) -> dict[str, Any]:
    return with_derived(metadata, **{_FLAG: True})


async def redactions(cell: AsyncCell, info: CellInfo | None) -> str:
    """Text that changes with each redaction, and is empty if the flag stands or there has been none.

    Without the flag this reads the whole cell. So a writer sets it again, in a commit that also appends an
    event, which outdates whoever holds the text from before.
    """
    if info and not is_flagged(info):
        with suppress(CellNotFound):
            events, kv = await cell.events(branch="all", raw=True), await cell.kv(raw=True)
            values = {event.sequence: event.payload for event in events} | kv
            if gone := [name for name, value in values.items() if bytes(value) == _REDACTED_JSON]:
                return "+" + blake2b(to_json(gone), digest_size=8).hexdigest()
    return ""


class Seen(OrderedDict[str, T]):
    """By cell id, what an adapter found in the cells that it used last."""

    def note(self, cell_id: str, found: T) -> None:
        self.pop(cell_id, None)
        self[cell_id] = found
        if len(self) > _MOST_REMEMBERED:
            self.popitem(last=False)
