"""Routes that append events, and read them back as they are or as messages."""

import re
from collections.abc import AsyncIterator
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from cellq_core.commands.history import Append, NewEvent, ReadContext, ReadEvents, ReadMessages
from cellq_core.shapes import ContextResult, EventPage, EventResult, EventsResult, MessagesResult
from cellq_gateway.call import IDEMPOTENT, Call, Response
from cellq_gateway.routing import CELL, route

_RESPOND_ASYNC = re.compile(rb"(?:^|,)\s*respond-async\s*(?:$|[,;])", re.IGNORECASE)
_HEADERS = IDEMPOTENT | {"Prefer": "`respond-async` gives 202 as soon as the append is in the log."}


class EventBody(Struct, gc=False):
    event_type: str
    payload: Raw
    turn_id: str | None = None
    key: str | None = None

    def event(self) -> NewEvent:
        return NewEvent(self.event_type, bytes(self.payload), self.turn_id, self.key)


class AppendBody(EventBody, gc=False):
    expected_sequence: int | None = None
    parent_sequence: int | None = None

    def command(self) -> Append:
        return Append([self.event()], False, self.expected_sequence, self.parent_sequence)


class BatchBody(Struct):
    events: list[EventBody]
    expected_sequence: int | None = None
    parent_sequence: int | None = None


class Queued(Struct):
    status: Literal["queued"]
    idempotency_key: str


class EventsQuery(Struct):
    since: int = 0
    limit: int = 500
    before: int | None = None
    order: Literal["asc", "desc"] = "asc"
    event_type: str | None = None
    turn_id: str | None = None
    branch: Literal["active", "all"] = "active"


class ContextQuery(Struct):
    max_messages: int | None = None


async def _append(call: Call, append: Append) -> bytes | Response:
    prefer = call.headers.get(b"prefer")
    if prefer is None or not _RESPOND_ASYNC.search(prefer):
        return await call.write(append)
    key = await call.gateway.sender.enqueue(call.workspace, call.cell, append, call.idempotency_key)
    applied = [(b"preference-applied", b"respond-async")]
    return Response(msgspec.json.encode(Queued("queued", key)), 202, headers=applied)


@route(
    "POST",
    f"{CELL}/events",
    needs="write",
    answers=EventResult,
    status=201,
    also_answers={202: Queued},
    headers=_HEADERS,
)
async def append_event(call: Call, body: AppendBody) -> bytes | Response:
    """Append an event, creating the cell if it is missing."""
    return await _append(call, body.command())


@route(
    "POST",
    f"{CELL}/events/batch",
    needs="write",
    answers=EventsResult,
    status=201,
    also_answers={202: Queued},
    headers=_HEADERS,
)
async def append_events(call: Call, body: BatchBody) -> bytes | Response:
    """Append several events, all or none."""
    events = [each.event() for each in body.events]
    return await _append(call, Append(events, True, body.expected_sequence, body.parent_sequence))


@route("GET", f"{CELL}/events", needs="read", answers=EventPage)
async def get_events(call: Call, query: EventsQuery) -> AsyncIterator[bytes]:
    """Read the events of the active branch, or of all branches."""
    return call.read_pieces(
        ReadEvents(
            since=query.since,
            before=query.before,
            limit=query.limit,
            descending=query.order == "desc",
            event_type=query.event_type,
            turn_id=query.turn_id,
            all_branches=query.branch == "all",
        )
    )


@route("GET", f"{CELL}/messages", needs="read", answers=MessagesResult)
async def get_messages(call: Call) -> AsyncIterator[bytes]:
    """Read the user, assistant and system messages of the active branch."""
    return call.read_pieces(ReadMessages())


@route("GET", f"{CELL}/context", needs="read", answers=ContextResult)
async def get_context(call: Call, query: ContextQuery) -> AsyncIterator[bytes]:
    """Read what to send to a model, as chat messages with their tool calls."""
    return call.read_pieces(ReadContext(query.max_messages))
