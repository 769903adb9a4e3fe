"""`CellqConversationStore`: a conversation of Pydantic AI is a cell, and its history the active branch.

Each message is an event whose `turn_id` names its entry. A save ends with an event that holds the record, so
a restore or a fork takes both back together. The title and metadata, which no save or branch changes, are in
the cell's description. Every write appends an event, which is what makes a rival's commit fail. A
redaction changes the revision, so that a copy from before it cannot be saved.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Unpack

from msgspec import Raw
from pydantic import TypeAdapter
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_core import to_jsonable_python

from cellq import ops
from cellq.adapters import base, erasure
from cellq.adapters.base import Owner, Server, member
from cellq.cell import AsyncCell, Locking
from cellq.cell.locking import LockOptions
from cellq.models import CellInfo, Event, to_json
from cellq_core.api.cells import Patch
from cellq_core.api.events import REWOUND
from cellq_core.api.records import AppendOp, AskedOp
from cellq_core.errors import CellExists, CellNotFound, EntryNotFound, SequenceConflict
from cellq_core.json.values import Value
from cellq_core.transcript.reading import SAVED, UPDATED, events_in

_PREFIX = "pydantic-ai/"
_ID_BYTES = 480
_ENTRY = "entry:"
_NAME_CHARACTERS = 200
_LISTED_CELLS = 200
_RECORD = TypeAdapter(ConversationRecord)


class _Stored(NamedTuple):
    record: ConversationRecord | None
    newest_id: str | None
    info: CellInfo | None
    # By the cluster's clock, as a cell's `updated_at` is.
    saved_at: datetime | None = None


def _entry_id(event: Event) -> str | None:
    return event.turn_id.removeprefix(_ENTRY) if event.turn_id and event.turn_id.startswith(_ENTRY) else None


def _appends(entry: ConversationEntry) -> Iterator[AppendOp]:
    [message] = Value(ModelMessagesTypeAdapter.dump_json([entry.message])).elements
    for event_type, payload in events_in(message):
        yield ops.append(event_type, Raw(payload.source), turn_id=_ENTRY + entry.id)


async def _event_of(cell: AsyncCell, entry_id: str) -> Event:
    with suppress(CellNotFound):
        for event in await cell.events(turn_id=_ENTRY + entry_id, branch="all", order="desc", limit=1):
            return event
    raise KeyError(entry_id)


async def _history(cell: AsyncCell, head_id: str | None, limit: int | None) -> list[ConversationEntry]:
    """A redacted message is left out. Raises `KeyError` if the entry is not there, or goes meanwhile."""
    if head_id is None or limit == 0:
        return []
    messages: dict[str, Any] = {}
    last, is_whole, has_head = (await _event_of(cell, head_id)).sequence, False, False
    # One more than is wanted shows the first one's parent.
    async with aclosing(base.newest_first(cell, limit and 2 * limit, last=last)) as events:
        async for event in events:
            entry_id, is_whole = _entry_id(event), not event.parent_sequence
            has_head |= entry_id == head_id
            if entry_id and "parts" in event.payload:
                later = messages.setdefault(entry_id, event.payload | {"parts": []})
                later["parts"][:0] = event.payload["parts"]
                if is_whole := is_whole or len(messages) - 1 == limit:
                    break
    if not (has_head and is_whole):
        raise KeyError(head_id)
    ids, found = (
        [*reversed(messages)],
        ModelMessagesTypeAdapter.validate_json(to_json([*reversed(messages.values())])),
    )
    entries = [
        ConversationEntry(id=entry_id, parent_id=parent_id, message=message)
        for entry_id, parent_id, message in zip(ids, [None, *ids], found, strict=False)
    ]
    return entries[-limit:] if limit else entries


def _name(conversation_id: str, title: Any) -> str:
    return " ".join(str(title or conversation_id).split())[:_NAME_CHARACTERS] or "untitled"


def _describe(
    conversation_id: str, info: CellInfo | None, before: dict[str, Any], details: Mapping[str, Any]
) -> Patch:
    """A title replaces any name. Without one, only a name that nobody chose gives way to the id."""
    metadata = before | to_jsonable_python(details) | {"conversation_id": conversation_id}
    is_chosen = info and info.name not in (info.id, _name(conversation_id, before.get("title")))
    renames = details.get("title") or not is_chosen
    return ops.update(
        name=_name(conversation_id, metadata.get("title")) if renames else None, metadata=metadata
    )


class CellqConversationStore(ConversationStore):
    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        caller_id: Owner = None,
        idle_seconds: int | None = None,
    ) -> None:
        """A conversation is its scope's, unless `caller_id` names a caller, or is a function of that."""
        self._client = base.connect(url, api_key)
        self._defaults_for = base.defaults_by_name(caller_id, idle_seconds)
        self._scope_gives_caller = caller_id is None or callable(caller_id)

    def cell(self, conversation_id: str) -> AsyncCell:
        return self._client.cell(_PREFIX + base.escape(conversation_id, _ID_BYTES))

    def lock(self, conversation_id: str, **options: Unpack[LockOptions]) -> Locking:
        """For `with` and `async with`: one run at a time on the conversation, whose save inside is fenced."""
        return Locking(partial(base.hold_of, self.cell(conversation_id), options))

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        return (await self._stored(conversation_id)).record

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> list[ConversationRecord]:
        async def load(info: CellInfo) -> _Stored:
            hint = member(info.metadata, "conversation_id")
            return await self._stored(base.unescape(info.id.removeprefix(_PREFIX), hint))

        caller_id = self._defaults_for(scope).caller_id if self._scope_gives_caller else None
        page_cells = min(limit or _LISTED_CELLS, _LISTED_CELLS) + 1
        found: dict[str, tuple[datetime, ConversationRecord]] = {}
        latest, cursor = [], None
        while limit != 0:
            page = await self._client.list_cells(
                id_prefix=_PREFIX,
                kind="*",
                caller_id=caller_id,
                order="created" if limit is None else "updated",
                limit=page_cells,
                cursor=cursor,
            )
            likely = [
                info for info in page if scope is None or member(info.metadata, "scope") in (scope, None)
            ]
            for record, _, _, saved_at in await base.gather_few(load, likely):
                if record and saved_at and scope in (None, record.scope):
                    found[record.conversation_id] = saved_at, record
            latest = sorted(found.values(), key=lambda each: (each[0], each[1].updated_at), reverse=True)[
                :limit
            ]
            # No cell that follows has been saved since it last changed.
            if not (cursor := page.next_cursor) or (
                len(latest) == limit and page[-1].updated_at < latest[-1][0]
            ):
                break
        return [record for _, record in latest]

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        cell, defaults = (
            self.cell(conversation_id := record.conversation_id),
            self._defaults_for(record.scope),
        )
        parent_id = new_entries[0].parent_id if new_entries else record.head_id
        saved = AppendOp(SAVED, _RECORD.dump_json(record, exclude={"title", "metadata"}))
        first, *rest = *(op for entry in new_entries for op in _appends(entry)), saved
        is_new, forked_at = expected_revision is None, None
        try:
            if is_new and parent_id:
                source = self.cell(record.forked_from or conversation_id)
                forked_at = (await _event_of(source, parent_id)).id
                await source.fork(cell.id, event_id=forked_at)
            while True:
                stored = await self._stored(conversation_id)
                revision = stored.record and stored.record.revision
                if stored.newest_id != forked_at if forked_at else revision != expected_revision:
                    raise ConversationConflict(conversation_id)
                first.parent_sequence = None
                if stored.record and stored.record.head_id != parent_id:
                    first.parent_sequence = (await _event_of(cell, parent_id)).sequence if parent_id else 0
                changes: list[AskedOp] = [first, *rest]
                if is_new:
                    changes.append(self._first_description(record, stored.info, is_fork=bool(forked_at)))
                elif not erasure.is_flagged(stored.info):
                    changes.append(ops.update(metadata=erasure.flagged(base.metadata_in(stored.info))))
                with suppress(SequenceConflict):
                    await base.commit_after(cell, stored.newest_id, changes, defaults, stored.info)
                    return
        except (KeyError, CellExists, CellNotFound, EntryNotFound):
            raise ConversationConflict(conversation_id) from None

    def _first_description(
        self, record: ConversationRecord, info: CellInfo | None, *, is_fork: bool
    ) -> Patch:
        """What the cell was given beforehand stays, unless it is of another conversation or scope."""
        before = base.metadata_in(info)
        details: dict[str, Any] = {"scope": record.scope, "title": record.title, "metadata": record.metadata}
        is_same_scope = before.get("scope") == record.scope
        if not is_fork and (is_same_scope or before.get("scope") is None):
            details = {
                name: value for name, value in details.items() if value is not None or name not in before
            }
        described = _describe(record.conversation_id, info, erasure.flagged(before), details)
        caller_id = self._defaults_for(record.scope).caller_id
        if is_fork and caller_id and not (is_same_scope and self._scope_gives_caller):
            described.caller_id = caller_id
        return described

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        record, newest_id, info, _ = await self._stored(conversation_id)
        wanted = {"revision": expected_revision, **(expected or {})}
        if record and all(getattr(record, name) == value for name, value in wanted.items()):
            changes = (
                ops.append(UPDATED, {"changed": [*details]}),
                _describe(conversation_id, info, base.metadata_in(info), details),
            )
            with suppress(SequenceConflict):
                await base.commit_after(self.cell(conversation_id), newest_id, [*changes], unchanged=info)
                return replace(record, **details)
        raise ConversationConflict(conversation_id)

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """The cell goes to the trash, with all its entries. A fork has copies of its own."""
        record, newest_id, _, _ = await self._stored(conversation_id)
        if record and record.revision == expected_revision:
            with suppress(CellNotFound, SequenceConflict):
                return await base.held(self.cell(conversation_id)).delete(expected_event_id=newest_id)
        raise ConversationConflict(conversation_id)

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        for entry in await self.read_history(entry_id, limit=1):
            if entry.id == entry_id:
                return entry
        raise KeyError(entry_id)

    async def read_history(self, head_id: str | None, *, limit: int | None = None) -> list[ConversationEntry]:
        """An entry's id does not say whose it is, so this asks each conversation, from the latest."""
        if head_id is None:
            return []
        for info in await self._client.list_cells(id_prefix=_PREFIX, kind="*", order="updated"):
            with suppress(KeyError):
                return await _history(self._client.cell(info.id), head_id, limit)
        raise KeyError(head_id)

    async def _history_of(
        self, record: ConversationRecord, *, limit: int | None = None, up_to: str | None = None
    ) -> list[ConversationEntry] | None:
        """The base class reads every history through this, which knows the conversation."""
        try:
            return await _history(self.cell(record.conversation_id), up_to or record.head_id, limit)
        except KeyError:
            current = await self.read_record(record.conversation_id)
            if current and current.revision == record.revision:
                raise
            return None

    async def _stored(self, conversation_id: str) -> _Stored:
        newest_id = head_id = None
        # The newest event that changed the history, and the newest record.
        change: Event | None = None
        saved: Event | None = None
        async with aclosing(base.newest_first(cell := self.cell(conversation_id), 0)) as events:
            async for event in events:
                newest_id, head_id = newest_id or event.id, head_id or _entry_id(event)
                if event.event_type in (SAVED, REWOUND) or _entry_id(event):
                    change = change or event
                if event.event_type == SAVED and "revision" in event.payload:
                    saved = event
                    break
        # After the events: should this be newer than they are, a commit that goes by them fails.
        metadata = base.metadata_in(info := await base.info_of(cell))
        if change is None:
            return _Stored(None, newest_id, info)
        if saved:
            record = _RECORD.validate_json(to_json(saved.payload))
        else:
            record = ConversationRecord(
                conversation_id=conversation_id, head_id=None, scope=metadata.get("scope")
            )
        # What follows was done to the cell itself, and not through the store: a restore, and then a fork.
        if change is not saved:
            record.revision, record.updated_at = change.id, change.created_at
            if head_id:
                record.head_id, record.deferred_tool_requests = head_id, None
        if record.conversation_id != conversation_id:
            record.forked_from, record.forked_at = record.conversation_id, record.head_id
            record.conversation_id, record.branches, record.branch_deferred_tool_requests = (
                conversation_id,
                [],
                {},
            )
        record.title, record.metadata = metadata.get("title"), metadata.get("metadata")
        record.revision += await erasure.redactions(cell, info)
        return _Stored(record, newest_id, info, change.created_at)
