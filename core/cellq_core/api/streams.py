"""The read behind a stream, and how a stream says where it is.

A sequence does not name an event for good. It is used again when a cell is deleted and made again, and when
acknowledged writes are lost. An event's id never is, and what is lost is always the end of a history. So if
the cell still has a stream's last event at its sequence, it has all that the stream gave.
"""

import re

import msgspec
from msgspec import Raw, Struct

from cellq_core import limits
from cellq_core.api.base import Read, check_count
from cellq_core.errors import InvalidRequest, SequenceConflict
from cellq_core.identity import check_label

# An event's JSON starts so, which spares parsing its payload.
_EVENT_ID = re.compile(rb'\{"sequence":\d+,"id":("(?:[^"\\]|\\.)*")')


class EventsLost(SequenceConflict):
    """The cell no longer has events that a stream has passed. Read the cell again, and open a new stream."""

    code = "events_lost"


class ReadStream(Read, tag="read_stream"):
    """Answers a `StreamPage` of bounded size, also for a missing cell, and asks for live events for a while.

    With no `since`, the page has no events, and stands after the cell's newest.
    """

    since: int | None = None
    # Set by the worker: the log's time of the first possible loss of writes in the cell's shard, or 0.
    lost_ms: int = 0

    def check(self) -> None:
        check_count("since", self.since)


class StreamEvent(Struct, array_like=True, gc=False):
    """An event on its way to a stream: `data` is the `Event`, ready to send."""

    sequence: int
    event_type: str
    data: Raw

    @property
    def id(self) -> str:
        found = _EVENT_ID.match(memoryview(self.data))
        assert found
        return msgspec.json.decode(found[1], type=str)


class StreamPage(Struct, omit_defaults=True):
    """Events of every branch, in sequence order. `incarnation` is 0 while the cell does not exist."""

    incarnation: int
    event_sequence: int
    events: list[StreamEvent]
    # The id of the last event up to `since`, and whether that may stand where a lost event stood.
    since_id: str | None = None
    since_follows_loss: bool = False
    # Whether the cell's shard has ever gone on after a possible loss.
    after_loss: bool = False
    # The highest sequence that a deleted cell with this id reached, and a position that no deletion is past.
    earlier_sequence: int = 0
    deleted_position: int = 0

    def may_reuse(self, sequence: int) -> bool:
        return self.after_loss or sequence <= self.earlier_sequence


class Bookmark(Struct, frozen=True):
    """Where a stream goes on: after an event, or with no `sequence` from now. The rest is checked if set."""

    sequence: int | None = None
    event_id: str | None = None
    incarnation: int = 0

    def check(self) -> None:
        check_count("since", self.sequence)
        if self.event_id is not None:
            if not self.sequence:
                raise InvalidRequest("A since_id goes with a since, which is that event's sequence.")
            check_label("since_id", self.event_id, limits.ID_BYTES)

    def settled(self, page: StreamPage) -> "Bookmark":
        """The same place with nothing left open, from the page that was read at it."""
        sequence = page.event_sequence if self.sequence is None else self.sequence
        return Bookmark(sequence, page.since_id, page.incarnation)

    def after(self, page: StreamPage) -> "Bookmark":
        if page.events:
            return Bookmark(page.events[-1].sequence, page.events[-1].id, page.incarnation)
        return self.settled(page)
