"""Operations on a cell's history: events, KV, checkpoints and branches."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import Raw

from cellq.cell.handle import Handle
from cellq.methods import operation, task
from cellq.models import (
    Branch,
    Checkpoint,
    Event,
    EventList,
    Hit,
    KvEntry,
    Message,
    NewEvent,
    RawEvent,
    Restored,
    Turn,
    field_reader,
    nothing,
    page_reader,
    reader,
    to_json,
)
from cellq.transports.call import Call
from cellq_core import limits
from cellq_core.api import events as api
from cellq_core.api.branches import CheckpointCell, ReadBranches, ReadCheckpoints, RestoreCell
from cellq_core.api.cells import Defaults
from cellq_core.api.kv import DeleteKv, GetKv, ReadKv, SetKv
from cellq_core.api.search import SearchCell
from cellq_core.errors import InvalidRequest, KeyNotFound, TooLarge
from cellq_core.json import jsontext

_EVENT = field_reader("event", Event)
_EVENTS = field_reader("events", list[Event])
_EVENT_PAGE = page_reader(EventList, "events", Event, "has_more", "caller_id")
_RAW_EVENT_PAGE = page_reader(EventList, "events", RawEvent, "has_more", "caller_id", raw=True)
_MESSAGES = field_reader("messages", list[Message])
_CONTEXT = field_reader("messages", list[dict[str, Any]])
_TURNS = field_reader("turns", list[Turn])
_HITS = field_reader("hits", list[Hit])
_KV = field_reader("kv", dict[str, Any])
_RAW_KV = field_reader("kv", dict[str, Raw], raw=True)
_KV_ENTRY = reader(KvEntry)
_VERSION = field_reader("version", int)
_CHECKPOINT = field_reader("checkpoint", Checkpoint)
_CHECKPOINTS = field_reader("checkpoints", list[Checkpoint])
_BRANCHES = field_reader("branches", list[Branch])


def _new_event(event: NewEvent | Mapping[str, Any]) -> api.NewEvent:
    if not isinstance(event, NewEvent):
        try:
            event = NewEvent(**event)
        except TypeError as error:
            raise InvalidRequest(f"An event has event_type, payload, turn_id and key: {error}.") from None
    return api.NewEvent(event.event_type, to_json(event.payload), event.turn_id, event.key)


class History(Handle):
    @operation
    def append(
        self,
        event_type: str,
        payload: Any,
        *,
        turn_id: str | None = None,
        key: str | None = None,
        expected_sequence: int | None = None,
        parent_sequence: int | None = None,
        wake: str | None = None,
        defaults: Defaults | None = None,
        preempt: bool = False,
        idempotency_key: str | None = None,
    ) -> Call[Event]:
        """Append an event, creating the cell if need be, and return it once it is durable.

        `expected_sequence` must equal the cell's `event_sequence`. `parent_sequence` starts a sibling branch
        after that event. If the cell has an event with this `key`, that one is returned instead. `wake`
        names a queue in which the same write makes the cell due. `defaults` says whose it is. While another
        holds the cell's lock, starting a branch raises `CellLocked`; `preempt` ends that lock instead.
        """
        options = expected_sequence, parent_sequence, wake, defaults, preempt
        request = api.AppendEvent(event_type, to_json(payload), turn_id, key, *options)
        return self._call(request, _EVENT, idempotency_key)

    @operation
    def append_batch(
        self,
        events: Iterable[NewEvent | Mapping[str, Any]],
        *,
        expected_sequence: int | None = None,
        parent_sequence: int | None = None,
        wake: str | None = None,
        defaults: Defaults | None = None,
        preempt: bool = False,
        idempotency_key: str | None = None,
    ) -> Call[list[Event]]:
        """Append all of the events or none."""
        request = api.AppendEvents(
            list(map(_new_event, events)), expected_sequence, parent_sequence, wake, defaults, preempt
        )
        return self._call(request, _EVENTS, idempotency_key)

    @task
    async def enqueue(
        self, event_type: str, payload: Any, *, turn_id: str | None = None, key: str | None = None
    ) -> None:
        """Append in the background, in order. This waits only while the client's queue is full.

        The event is not durable until `flush` has returned. Later calls on this cell come after it. Under a
        lock it is appended at once, since it must not outlast that.
        """
        event = api.NewEvent(event_type, to_json(payload), turn_id, key)
        # A bad event is refused here, where it cannot take its batch down with it.
        event.check()
        jsontext.canonical(event.payload)
        if len(event.payload) > limits.REQUEST_BYTES:
            raise TooLarge(f"The payload is over {limits.REQUEST_BYTES // 2**20} MiB.")
        if self.lock_token is None:
            await self._connection.channel().queue.add(self.id, event)
        else:
            await self._connection.run(self._call(api.AppendEvents([event]), nothing))

    @task
    async def flush(self) -> None:
        """Wait until the events enqueued on this cell are durable, or raise what stopped them."""
        await self._connection.channel().queue.flush(self.id)

    @operation
    def events(
        self,
        *,
        since: int = 0,
        before: int | None = None,
        limit: int | None = None,
        order: Literal["asc", "desc"] = "asc",
        event_type: str | None = None,
        turn_id: str | None = None,
        branch: Literal["active", "all"] = "active",
        raw: bool = False,
        with_caller: bool = False,
    ) -> Call[EventList]:
        """The events between `since` and `before`, both exclusive. With `raw`, payloads stay JSON."""
        request = api.GetEvents(
            since, before, -1 if limit is None else limit, order, event_type, turn_id, branch, with_caller
        )
        return self._call(request, _RAW_EVENT_PAGE if raw else _EVENT_PAGE)

    @operation
    def messages(self) -> Call[list[Message]]:
        """The user, assistant and system messages of the active branch."""
        return self._call(api.ReadMessages(), _MESSAGES)

    @operation
    def turns(
        self,
        *,
        since: int = 0,
        before: int | None = None,
        limit: int | None = None,
        order: Literal["asc", "desc"] = "asc",
        branch: Literal["active", "all"] = "active",
    ) -> Call[list[Turn]]:
        """What each of those events says, in one form for every framework."""
        request = api.GetTurns(since, before, -1 if limit is None else limit, order, branch=branch)
        return self._call(request, _TURNS)

    @operation
    def search(
        self, query: str, *, since: int = 0, limit: int = 20, event_type: str | None = None
    ) -> Call[list[Hit]]:
        """The first events after `since` that match, as `Client.search` finds them."""
        return self._call(SearchCell(query, since, limit, event_type), _HITS)

    @operation
    def context(
        self, max_messages: int | None = None, *, format: Literal["openai", "anthropic"] = "openai"
    ) -> Call[Any]:
        """What to send to a model: a list of chat messages, or for Anthropic `system` and `messages`."""
        return self._call(
            api.ReadContext(max_messages, format), _CONTEXT if format == "openai" else jsontext.loads
        )

    @operation
    def set(
        self, key: str, value: Any, *, expected_version: int | None = None, idempotency_key: str | None = None
    ) -> Call[int]:
        """Write a KV value and return its version. An `expected_version` of 0 means absent."""
        return self._call(SetKv(key, to_json(value), expected_version), _VERSION, idempotency_key)

    @operation
    def entry(self, key: str) -> Call[KvEntry]:
        """A KV value with its version. Raises `KeyNotFound`."""
        return self._call(GetKv(key), _KV_ENTRY)

    @task
    async def get(self, key: str, default: Any = None) -> Any:
        """A KV value, or `default` if the cell does not have the key."""
        try:
            return (await self._connection.run(self._call(GetKv(key), _KV_ENTRY))).value
        except KeyNotFound:
            return default

    @operation
    def unset(self, key: str, *, idempotency_key: str | None = None) -> Call[None]:
        """Delete a KV key."""
        return self._call(DeleteKv(key), nothing, idempotency_key)

    @operation
    def kv(self, *, raw: bool = False) -> Call[dict[str, Any]]:
        """Every KV value at the head. With `raw`, they stay JSON."""
        return self._call(ReadKv(), _RAW_KV if raw else _KV)

    @operation
    def checkpoint(self, label: str = "manual", *, idempotency_key: str | None = None) -> Call[Checkpoint]:
        """Name the head, to restore or fork it later."""
        return self._call(CheckpointCell(label), _CHECKPOINT, idempotency_key)

    @operation
    def checkpoints(self) -> Call[list[Checkpoint]]:
        return self._call(ReadCheckpoints(), _CHECKPOINTS)

    @operation
    def restore(
        self,
        checkpoint_id: str | None = None,
        *,
        sequence: int | None = None,
        branch_id: str | None = None,
        expected_sequence: int | None = None,
        preempt: bool = False,
        idempotency_key: str | None = None,
    ) -> Call[Restored]:
        """Move the head, and KV with it, to a point on any branch, and return the sequence that it went to.

        In a LangGraph thread that is before `sequence`, if one checkpoint added that message and later ones.
        While another holds the cell's lock this raises `CellLocked`; `preempt` ends that lock instead.
        """
        request = RestoreCell(checkpoint_id, sequence, expected_sequence, branch_id, preempt)
        return self._call(request, Restored.read, idempotency_key)

    @operation
    def branches(self) -> Call[list[Branch]]:
        return self._call(ReadBranches(), _BRANCHES)
