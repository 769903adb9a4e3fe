"""Operations on a cell's history: events, KV, checkpoints and branches."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import Raw

from cellq.appending import append_call
from cellq.calls import Call, check, key_for, operation, segment, task
from cellq.handle import Handle
from cellq.models import (
    Branch,
    Checkpoint,
    Event,
    EventList,
    KvEntry,
    Message,
    NewEvent,
    RawEvent,
    field_reader,
    page_reader,
    reader,
    to_json,
)
from cellq_core import jsontext, limits
from cellq_core.commands import history as commands
from cellq_core.commands.cells import Point
from cellq_core.errors import InvalidRequest, KeyNotFound, TooLarge

_EVENT_PAGE = page_reader(EventList, "events", Event, "has_more")
_RAW_EVENT_PAGE = page_reader(EventList, "events", RawEvent, "has_more", raw=True)
_MESSAGES = field_reader("messages", list[Message])
_CONTEXT = field_reader("messages", list[dict[str, Any]])
_KV = field_reader("kv", dict[str, Any])
_RAW_KV = field_reader("kv", dict[str, Raw], raw=True)
_KV_ENTRY = reader(KvEntry)
_VERSION = field_reader("version", int)
_CHECKPOINT = field_reader("checkpoint", Checkpoint)
_CHECKPOINTS = field_reader("checkpoints", list[Checkpoint])
_TARGET = field_reader("target_sequence", int)
_BRANCHES = field_reader("branches", list[Branch])


def _new_event(event: NewEvent | Mapping[str, Any]) -> commands.NewEvent:
    if not isinstance(event, NewEvent):
        try:
            event = NewEvent(**event)
        except TypeError as error:
            raise InvalidRequest(f"An event has event_type, payload, turn_id and key: {error}.") from None
    return commands.NewEvent(event.event_type, to_json(event.payload), event.turn_id, event.key)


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
        idempotency_key: str | None = None,
    ) -> Call[Event]:
        """Append an event, creating the cell if need be, and return it once it is durable.

        `expected_sequence` must equal the cell's `event_sequence`. `parent_sequence` starts a sibling branch
        after that event. If the cell has an event with this `key`, that one is returned instead.
        """
        event = commands.NewEvent(event_type, to_json(payload), turn_id, key)
        command = commands.Append([event], False, expected_sequence, parent_sequence)
        return append_call(self.id, command, key_for(idempotency_key))

    @operation
    def append_batch(
        self,
        events: Iterable[NewEvent | Mapping[str, Any]],
        *,
        expected_sequence: int | None = None,
        parent_sequence: int | None = None,
        idempotency_key: str | None = None,
    ) -> Call[list[Event]]:
        """Append all of the events or none."""
        command = commands.Append(list(map(_new_event, events)), True, expected_sequence, parent_sequence)
        return append_call(self.id, command, key_for(idempotency_key))

    @task
    async def enqueue(
        self, event_type: str, payload: Any, *, turn_id: str | None = None, key: str | None = None
    ) -> None:
        """Append in the background, in order. This waits only while the client's outbox is full.

        The event is not durable until `flush` has returned. Later calls on this cell come after it.
        """
        event = commands.NewEvent(event_type, to_json(payload), turn_id, key)
        # A bad event is refused here, where it cannot take its batch down with it.
        event.check()
        jsontext.canonical(event.payload)
        if len(event.payload) > limits.REQUEST_BYTES:
            raise TooLarge(f"The payload is over {limits.REQUEST_BYTES // 2**20} MiB.")
        await self._connection.channel().outbox.add(self.id, event)

    @task
    async def flush(self) -> None:
        """Wait until the events enqueued on this cell are durable, or raise what stopped them."""
        await self._connection.channel().outbox.flush(self.id)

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
    ) -> Call[EventList]:
        """The events between `since` and `before`, both exclusive. With `raw`, payloads stay JSON."""
        if order not in ("asc", "desc") or branch not in ("active", "all"):
            raise InvalidRequest("The order is 'asc' or 'desc', and the branch 'active' or 'all'.")
        limit = -1 if limit is None else limit
        descending, everywhere = order == "desc", branch == "all"
        command = commands.ReadEvents(since, before, limit, descending, event_type, turn_id, everywhere)
        query = {
            "since": since,
            "before": before,
            "limit": limit,
            "order": order if descending else None,
            "event_type": event_type,
            "turn_id": turn_id,
            "branch": branch if everywhere else None,
        }
        return self._get(command, "/events", _RAW_EVENT_PAGE if raw else _EVENT_PAGE, query)

    @operation
    def messages(self) -> Call[list[Message]]:
        """The user, assistant and system messages of the active branch."""
        return self._get(commands.ReadMessages(), "/messages", _MESSAGES)

    @operation
    def context(self, max_messages: int | None = None) -> Call[list[dict[str, Any]]]:
        """What to send to a model, as OpenAI chat messages."""
        query = {"max_messages": max_messages}
        return self._get(commands.ReadContext(max_messages), "/context", _CONTEXT, query)

    @operation
    def set(
        self, key: str, value: Any, *, expected_version: int | None = None, idempotency_key: str | None = None
    ) -> Call[int]:
        """Write a KV value and return its version. An `expected_version` of 0 means absent."""
        command = commands.SetKv(key, to_json(value), expected_version)
        fields = {"key": key, "value": Raw(command.value), "expected_version": expected_version}
        return self._post(command, "/kv", _VERSION, idempotency_key, **fields)

    def _entry(self, key: str) -> Call[KvEntry]:
        command = commands.GetKv(key)
        check(command)
        return self._get(command, f"/kv/{segment(key)}", _KV_ENTRY)

    @operation
    def entry(self, key: str) -> Call[KvEntry]:
        """A KV value with its version. Raises `KeyNotFound`."""
        return self._entry(key)

    @task
    async def get(self, key: str, default: Any = None) -> Any:
        """A KV value, or `default` if the cell does not have the key."""
        try:
            return (await self._connection.run(self._entry(key))).value
        except KeyNotFound:
            return default

    @operation
    def unset(self, key: str, *, idempotency_key: str | None = None) -> Call[None]:
        """Delete a KV key."""
        command = commands.DeleteKv(key)
        check(command)
        return self._delete(command, f"/kv/{segment(key)}", idempotency_key)

    @operation
    def kv(self, *, raw: bool = False) -> Call[dict[str, Any]]:
        """Every KV value at the head. With `raw`, they stay JSON."""
        return self._get(commands.ReadKv(), "/kv", _RAW_KV if raw else _KV)

    @operation
    def checkpoint(self, label: str = "manual", *, idempotency_key: str | None = None) -> Call[Checkpoint]:
        """Name the head, to restore or fork it later."""
        command = commands.MakeCheckpoint(label)
        return self._post(command, "/checkpoints", _CHECKPOINT, idempotency_key, label=label)

    @operation
    def checkpoints(self) -> Call[list[Checkpoint]]:
        return self._get(commands.ReadCheckpoints(), "/checkpoints", _CHECKPOINTS)

    @operation
    def restore(
        self,
        checkpoint_id: str | None = None,
        *,
        sequence: int | None = None,
        expected_sequence: int | None = None,
        idempotency_key: str | None = None,
    ) -> Call[int]:
        """Move the head, and KV with it, to a point on any branch. Returns that point's sequence."""
        command = commands.Restore(Point(sequence, None, checkpoint_id), expected_sequence)
        fields = {
            "checkpoint_id": checkpoint_id,
            "sequence": sequence,
            "expected_sequence": expected_sequence,
        }
        return self._post(command, "/restore", _TARGET, idempotency_key, **fields)

    @operation
    def branches(self) -> Call[list[Branch]]:
        return self._get(commands.ReadBranches(), "/branches", _BRANCHES)
