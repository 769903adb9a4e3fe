"""`CellqSession`: the OpenAI Agents SDK's `Session`, as a cell with one event for each item.

The payload is the item, unchanged. Messages get cellq's message types, so that they show as messages
everywhere; any other item's type is `item.` and its own. Events of other types are not the session's, and
are passed over, as are redacted ones.

A compaction erases nothing. It is one `compaction` event, whose `items` stand for the session's items from
the sequence `replaces_from` on. Redacting one of those events redacts it too, and the others count again.

The SDK's wrappers look for the private methods that are not called here. Those do what `SQLiteSession`'s do.
Where the compacting wrapper cannot use them, it calls `clear_session` and `add_items` as a user would, and
only the call stack tells the two apart.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from types import CodeType
from typing import Any, NamedTuple, Unpack, cast

from agents.items import TResponseInputItem
from agents.memory import (
    OpenAIResponsesCompactionSession,
    SessionABC,
    SessionSettings,
    await_session_mutation,
    coerce_session_settings,
    resolve_session_limit,
)
from agents.memory.session import _CompactionSnapshot

from cellq import ops
from cellq.adapters import base
from cellq.adapters.base import Server, connect, escape, hold_of
from cellq.adapters.erasure import REDACTED
from cellq.cell import AsyncCell, Locking
from cellq.cell.hold import Hold
from cellq.cell.locking import LockOptions
from cellq.models import CellInfo, Event, NewEvent
from cellq_core import limits, threads
from cellq_core.api import documents
from cellq_core.api.records import AppendOp
from cellq_core.errors import CellNotFound, Conflict, SequenceConflict
from cellq_core.transcript.reading import COMPACTION, ITEM, MESSAGE_ROLES

_TYPES = {
    "user": "user_message",
    "assistant": "agent_message",
    "system": "system_message",
    "developer": "system_message",
}
# Says that the session has no item before it. cellq 0.2.0 wrote it for a compaction.
_REPLACED = "items_replaced"
# The compacting wrapper's methods: it reads what to compact, replaces that, and puts it back if that fails.
_READING, _REPLACING, _RESTORING = (
    OpenAIResponsesCompactionSession._ensure_compaction_candidates.__code__,
    OpenAIResponsesCompactionSession._replace_underlying_session_items.__code__,
    OpenAIResponsesCompactionSession._restore_underlying_session_items.__code__,
)
# Where the other adapters put their cells by default.
_OTHERS = "langgraph/", "langgraph-store/", "claude/", "adk/", "adk-state/", "adk-remembered/", "pydantic-ai/"
# What their cells' metadata has.
_THEIR_MEMBERS = (
    ("project_key", "session_id"),
    ("app_name", "user_id", "session_id"),
    ("conversation_id", "scope"),
)

Item = TResponseInputItem


class _Held(NamedTuple):
    """An item, and its event."""

    sequence: int
    id: str
    item: Item
    # For an item of a compaction.
    replaces_from: int | None = None


def _is_called_by(*methods: CodeType) -> bool:
    return any(frame.f_code in methods for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _event_type(item: Any) -> str:
    kind = item.get("type", "message")
    if kind == "message" and (message_type := _TYPES.get(str(item.get("role")))):
        return message_type
    return ITEM + escape(str(kind), 100)


def _item_in(event: Event) -> Item | None:
    item = event.payload
    if not isinstance(item, dict) or item == REDACTED:
        return None
    if role := MESSAGE_ROLES.get(event.event_type):
        # A message that was appended by other means says its role by its type alone.
        return cast(Item, item if "role" in item else {"role": role, **item})
    return cast(Item, item) if event.event_type.startswith(ITEM) else None


def _compaction_in(event: Event) -> tuple[int, list[Item]] | None:
    match event.event_type == COMPACTION and event.payload:
        case {"replaces_from": int(first), "items": list(items)}:
            return first, items
    return None


def _compaction(held: list[_Held], start: int, output: Sequence[Item]) -> AppendOp:
    """The event that puts `output` in place of the items from `start` on."""
    # An earlier compaction can be replaced only whole.
    kept = [each.item for each in held[:start] if each.id == held[start].id]
    # With 0, a reader stops here instead of going through all that is replaced.
    replaces_from = held[start].replaces_from or held[start].sequence if start > len(kept) else 0
    return ops.append(COMPACTION, {"replaces_from": replaces_from, "items": [*kept, *output]})


def _is_anothers(info: CellInfo) -> bool:
    has = info.metadata.keys() if isinstance(info.metadata, dict) else set()
    return info.kind in (threads.KIND, documents.KIND) or any(has >= set(each) for each in _THEIR_MEMBERS)


class CellqSession(SessionABC):
    """`cell` is the session's cell, whose id is the session's wherever a cell id can hold that."""

    _preserves_history_on_append = True

    def __init__(
        self,
        session_id: str,
        url: Server = None,
        *,
        api_key: str | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
        caller_id: str | None = None,
        idle_seconds: int | None = None,
    ) -> None:
        self._defaults = base.defaults_of(caller_id, idle_seconds)
        self._takes_cells_caller, self._idle_seconds = caller_id is None, idle_seconds
        # The ids of the events that the compacting wrapper has read or written, once it has read any.
        self._compactable: set[str] | None = None
        self.session_id = session_id
        self.session_settings = coerce_session_settings(session_settings or {})
        # Applications make a session for each request, which should not cost a connection.
        client = connect(url, api_key, shared=True)
        self._plain_cell = client.cell(escape(session_id))
        self.cell = client.cell(escape(session_id, slashes=not session_id.startswith(_OTHERS)))
        # Only an id with a slash can be another adapter's.
        self._is_checked = "/" not in self._plain_cell.id

    def lock(self, **options: Unpack[LockOptions]) -> Locking:
        """For `with` and `async with`: one run at a time on the session, whose writes inside are fenced."""

        async def get() -> Hold:
            return await hold_of(await self._own_cell(), options)

        return Locking(get)

    async def get_items(self, limit: int | None = None) -> list[Item]:
        """The latest `limit` items, oldest first."""
        window, limit = self._take_history_window(), resolve_session_limit(limit, self.session_settings)
        if window is not None:
            window.limit = limit
        latest, _ = await self._latest(limit)
        # Of a session that has been erased, OpenAI could still compact its own copy.
        if _is_called_by(_READING) and (latest or not self._compactable):
            self._compactable = {held.id for held in latest}
        return [held.item for held in latest]

    _windowed_get_items = get_items

    async def add_items(self, items: list[Item]) -> None:
        """Append all of the items or none."""
        # A compaction is stored whole or not at all, so there is never anything to put back.
        if items and not _is_called_by(_RESTORING):
            await await_session_mutation(
                self._compact(items) if _is_called_by(_REPLACING) else self._add(items)
            )

    async def pop_item(self) -> Item | None:
        """Erase the latest item and return it. No two callers get the same one."""
        return await self._pop_item_with_validation()

    _validatable_pop = pop_item

    async def clear_session(self) -> None:
        """Erase all that the cell holds. It stays only if it has a description, a lock or a wake-up."""
        if not _is_called_by(_REPLACING, _RESTORING):
            await await_session_mutation(self._clear())

    async def _pop_item_with_validation(self, validate: Callable[[Item], None] | None = None) -> Item | None:
        return await await_session_mutation(self._pop(validate))

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[Item], bool] | None = None
    ) -> _CompactionSnapshot | None:
        # A subclass may change items on their way in or out, which this would go round.
        if type(self) is not CellqSession:
            return None
        latest, _ = await self._latest(limit + 1)
        seen = latest[-limit:] if limit else []

        async def replace_suffix(start: int, output: list[Item]) -> bool:
            suffix = seen[start:]

            def plan(held: list[_Held]) -> AppendOp | None:
                if not suffix or held[-len(suffix) :] != suffix:
                    return None
                earlier = [each.item for each in held[: -len(suffix)]]
                has_expired = prune_prefix and all(map(prune_prefix, earlier))
                return _compaction(held, 0 if has_expired else len(earlier), output)

            return await await_session_mutation(self._replace(plan))

        return _CompactionSnapshot([held.item for held in seen], len(latest) <= limit, replace_suffix)

    def _note_caller(self, caller_id: str | None) -> None:
        """Should the cell be deleted during a run, what the run then adds is still its caller's."""
        self._defaults = base.defaults_of(caller_id or None, self._idle_seconds)

    async def _own_cell(self) -> AsyncCell:
        """An id that starts like another adapter's is escaped, unless a session is stored under it."""
        if not self._is_checked:
            with suppress(CellNotFound):
                if not _is_anothers(await self._plain_cell.info()):
                    self.cell = self._plain_cell
                elif self.cell.id == self._plain_cell.id:
                    raise Conflict(
                        f"The cell {self.cell.id!r} is another adapter's; give the session another id."
                    )
            self._is_checked = True
        return base.held(self.cell)

    async def _latest(self, limit: int | None) -> tuple[list[_Held], str | None]:
        """The latest items, oldest first, and the id of the newest event."""
        found: list[_Held] = []
        newest_id, replaced_from = None, limits.INTEGER
        if limit != 0:
            cell = await self._own_cell()
            note_caller = self._note_caller if self._takes_cells_caller else None
            async with aclosing(base.newest_first(cell, limit, note_caller=note_caller)) as events:
                async for event in events:
                    newest_id = newest_id or event.id
                    if event.sequence >= replaced_from:
                        continue
                    if compaction := _compaction_in(event):
                        replaced_from, items = compaction
                        found += [_Held(event.sequence, event.id, i, replaced_from) for i in reversed(items)]
                    elif (item := _item_in(event)) is not None:
                        found.append(_Held(event.sequence, event.id, item))
                    is_enough = limit is not None and 0 < limit <= len(found)
                    if is_enough or replaced_from <= 1 or event.event_type == _REPLACED:
                        break
        return found[: limit if limit and limit > 0 else None][::-1], newest_id

    async def _add(self, items: list[Item]) -> None:
        events = [NewEvent(_event_type(item), item) for item in items]
        added = await (await self._own_cell()).append_batch(events, defaults=self._defaults)
        if self._compactable is not None:
            self._compactable |= {event.id for event in added}

    async def _pop(self, validate: Callable[[Item], None] | None) -> Item | None:
        await base.require_unlocked(cell := await self._own_cell())
        limit: int | None = 1
        while True:
            info = await base.info_of(cell)
            held, newest_id = await self._latest(limit)
            if not held:
                return None
            sequence, _, item, replaces_from = held[-1]
            if validate:
                validate(item)
            # The new event is what makes a rival's commit fail. It then reads again.
            if replaces_from is None:
                mark = ops.append("popped", {"sequence": sequence})
            elif limit is None:
                mark = _compaction(held, len(held) - 1, [])
            else:
                limit = None
                continue
            with suppress(SequenceConflict):
                await base.commit_after(cell, newest_id, [ops.redact([sequence]), mark], unchanged=info)
                self._compactable = self._compactable and set()
                return item

    async def _compact(self, output: list[Item]) -> None:
        """Put `output` in place of all that the wrapper has seen. Items that came after those stay."""
        seen = self._compactable

        def plan(held: list[_Held]) -> AppendOp | None:
            if seen is None or not seen <= {each.id for each in held}:
                return None
            last = max((index for index, each in enumerate(held) if each.id in seen), default=-1)
            return _compaction(held, 0, [*output, *(each.item for each in held[last + 1 :])])

        if not await self._replace(plan):
            raise Conflict("Items were erased or replaced during the compaction, so it was not stored.")

    async def _replace(self, plan: Callable[[list[_Held]], AppendOp | None]) -> bool:
        """Append the compaction that `plan` makes of the items as they are, and say whether it made one."""
        while True:
            info = await base.info_of(cell := await self._own_cell())
            held, newest_id = await self._latest(None)
            if (compaction := plan(held)) is None:
                return False
            with suppress(SequenceConflict):
                done = await base.commit_after(cell, newest_id, [compaction], self._defaults, info)
                self._compactable = {result.event.id for result in done.results if result.event}
                return True

    async def _clear(self) -> None:
        cell = await self._own_cell()
        with suppress(CellNotFound):
            info = await cell.info()
            is_bare = (info.name, info.metadata, info.caller_id, info.expires_at) == (cell.id, {}, None, None)
            is_bare = is_bare and info.kind == "session" and not (await cell.holder() or await cell.wakes())
            await (cell.delete(now=True) if is_bare else cell.clear())
        self._compactable = set()
