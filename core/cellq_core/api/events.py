"""A cell's events: appending them, and reading them back as they are or as messages."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import CELL, EventRead, Request, Write, check_count, check_filter, declare
from cellq_core.api.cells import Defaults
from cellq_core.api.forms import Json
from cellq_core.api.preemption import IfLocked, as_asked, if_locked
from cellq_core.api.shapes import (
    ContextResult,
    EventPage,
    EventResult,
    EventsResult,
    MessagesResult,
    TurnPage,
)
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.identity import check_label, check_queue, check_text
from cellq_core.json import jsontext

REWOUND = "rewound"


class Entry(Struct, gc=False):
    """What a caller says of an event."""

    event_type: str
    payload: Json
    turn_id: str | None = None
    key: str | None = None

    def event(self) -> "NewEvent":
        return NewEvent(self.event_type, self.payload, self.turn_id, self.key)


class NewEvent(Entry, array_like=True):
    def check(self) -> None:
        if len(self.event_type) > limits.EVENT_TYPE_CHARACTERS:
            raise InvalidRequest(f"An event_type is at most {limits.EVENT_TYPE_CHARACTERS} characters long.")
        if check_label("event_type", self.event_type, 4 * limits.EVENT_TYPE_CHARACTERS) == REWOUND:
            raise InvalidRequest("Only a restore can append a 'rewound' event.")
        if self.turn_id is not None:
            check_text("turn_id", self.turn_id, limits.ID_BYTES)
        if self.key is not None:
            check_text("event key", self.key, limits.ID_BYTES)


class Append(Write, tag="append"):
    """Answers `EventsResult` for a batch, else `EventResult`."""

    events: list[NewEvent]
    batch: bool = False
    expected_sequence: int | None = None
    parent_sequence: int | None = None
    wake: str | None = None
    defaults: Defaults | None = None
    if_locked: IfLocked = None
    # As in `queues.Wake`.
    keeps_cell: bool = False

    def check(self) -> None:
        if self.wake is not None:
            check_queue(self.wake)
        if self.defaults:
            self.defaults.check()
        if len(self.events) > limits.BATCH_EVENTS:
            raise TooLarge(f"A batch holds at most {limits.BATCH_EVENTS} events.")
        if not self.batch and len(self.events) != 1:
            raise InvalidRequest("An append that is not a batch holds exactly one event.")
        check_count("expected_sequence", self.expected_sequence)
        check_count("parent_sequence", self.parent_sequence)
        for event in self.events:
            event.check()

    def request(self) -> object:
        events = [(e.event_type, jsontext.canonical(e.payload), e.turn_id, e.key) for e in self.events]
        request = "append", events, self.batch, self.expected_sequence, self.parent_sequence
        if self.if_locked and as_asked(self.if_locked):
            return *request, self.wake, self.defaults, self.if_locked
        # Stored receipts hold the digest of these five.
        return request if (self.wake, self.defaults) == (None, None) else (*request, self.wake, self.defaults)


@declare("append_event", "POST", f"{CELL}/events", EventResult, status=201, queueable=True)
class AppendEvent(Entry, Request):
    """Append an event, creating the cell if it is missing."""

    expected_sequence: int | None = None
    parent_sequence: int | None = None
    wake: str | None = None
    defaults: Defaults | None = None
    preempt: bool = False

    def command(self) -> Append:
        return _command(self, [self.event()], False)


@declare("append_events", "POST", f"{CELL}/events/batch", EventsResult, status=201, queueable=True)
class AppendEvents(Request):
    """Append several events, all or none."""

    events: list[NewEvent]
    expected_sequence: int | None = None
    parent_sequence: int | None = None
    wake: str | None = None
    defaults: Defaults | None = None
    preempt: bool = False

    def command(self) -> Append:
        return _command(self, self.events, True)


def _command(asked: AppendEvent | AppendEvents, events: list[NewEvent], batch: bool) -> Append:
    op = Append(events, batch, asked.expected_sequence, asked.parent_sequence, asked.wake, asked.defaults)
    if asked.preempt or asked.parent_sequence is not None:
        op.if_locked = if_locked(asked.preempt)
    if asked.wake is not None:
        op.keeps_cell = True
    return op


class ReadEvents(EventRead, tag="read_events"):
    """Answers `EventPage`. A negative `limit` means all."""

    since: int = 0
    before: int | None = None
    limit: int = 500
    descending: bool = False
    event_type: str | None = None
    turn_id: str | None = None
    all_branches: bool = False
    # Answer a `TurnPage`.
    as_turns: bool = False
    with_caller: bool = False

    def check(self) -> None:
        check_count("since", self.since, -limits.INTEGER)
        check_count("before", self.before)
        check_count("limit", self.limit, -limits.INTEGER, limits.INTEGER - 1)
        check_filter("event_type", self.event_type, limits.TEXT_BYTES)
        check_filter("turn_id", self.turn_id, limits.TEXT_BYTES)


@declare("get_events", "GET", f"{CELL}/events", EventPage)
class GetEvents(Request):
    """Read the events of the active branch, or of all branches."""

    since: int = 0
    before: int | None = None
    limit: int = 500
    order: Literal["asc", "desc"] = "asc"
    event_type: str | None = None
    turn_id: str | None = None
    branch: Literal["active", "all"] = "active"
    # Also give the cell's `caller_id`.
    with_caller: bool = False

    def command(self) -> ReadEvents:
        page = self.since, self.before, self.limit, self.order == "desc"
        filters = self.event_type, self.turn_id, self.branch == "all"
        return ReadEvents(*page, *filters, with_caller=self.with_caller)


@declare("get_turns", "GET", f"{CELL}/turns", TurnPage)
class GetTurns(GetEvents):
    """Read what events say, in one form for every framework."""

    def command(self) -> ReadEvents:
        return replace(super().command(), as_turns=True)


@declare("get_messages", "GET", f"{CELL}/messages", MessagesResult)
class ReadMessages(EventRead, tag="read_messages"):
    """Read the user, assistant and system messages of the active branch."""


@declare("get_context", "GET", f"{CELL}/context", ContextResult)
class ReadContext(EventRead, tag="read_context"):
    """Read what to send to a model, with its tool calls, in OpenAI's or Anthropic's format."""

    max_messages: int | None = None
    format: Literal["openai", "anthropic"] = "openai"

    def check(self) -> None:
        check_count("max_messages", self.max_messages)
