"""`CellqSession`: the OpenAI Agents SDK's `Session`, as a cell with one event for each item.

The payload is the item, unchanged. Messages get cellq's message types, so that they show as messages
everywhere; any other item's type is `item.` and its own. Events of other types are not the session's, and
are passed over, as are redacted ones.

The SDK's wrappers look for the private methods that are not called here. Those do what `SQLiteSession`'s do.
"""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from itertools import dropwhile
from typing import Any, NamedTuple, Unpack, cast

from agents.items import TResponseInputItem
from agents.memory.session import SessionABC, _CompactionSnapshot, await_session_mutation
from agents.memory.session_settings import SessionSettings, coerce_session_settings, resolve_session_limit

from cellq import ops
from cellq.adapters import base
from cellq.adapters.base import Server, batches, connect, escape, hold_of
from cellq.cell import AsyncCell, Locking
from cellq.cell.hold import Hold
from cellq.cell.locking import LockOptions
from cellq.models import CellInfo, Event, NewEvent
from cellq_core import threads
from cellq_core.api import documents
from cellq_core.api.records import AskedOp
from cellq_core.errors import CellNotFound, Conflict, SequenceConflict
from cellq_core.transcript.reading import ITEM, MESSAGE_ROLES

_TYPES = {
    "user": "user_message",
    "assistant": "agent_message",
    "system": "system_message",
    "developer": "system_message",
}
# Says that the session has no item before it, so that a read need not go over what a compaction erased.
_REPLACED = "items_replaced"
_REDACTED = {"redacted": True}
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


def _event_type(item: Any) -> str:
    kind = item.get("type", "message")
    if kind == "message" and (message_type := _TYPES.get(str(item.get("role")))):
        return message_type
    return ITEM + escape(str(kind), 100)


def _item_in(event: Event) -> Item | None:
    item = event.payload
    if not isinstance(item, dict) or item == _REDACTED:
        return None
    if role := MESSAGE_ROLES.get(event.event_type):
        # A message that was appended by other means says its role by its type alone.
        return cast(Item, item if "role" in item else {"role": role, **item})
    return cast(Item, item) if event.event_type.startswith(ITEM) else None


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
        return [held.item for held in (await self._latest(limit))[0]]

    _windowed_get_items = get_items

    async def add_items(self, items: list[Item]) -> None:
        """Append all of the items or none."""
        if items:
            events = [NewEvent(_event_type(item), item) for item in items]
            await await_session_mutation(
                (await self._own_cell()).append_batch(events, defaults=self._defaults)
            )

    async def pop_item(self) -> Item | None:
        """Erase the latest item and return it. No two callers get the same one."""
        return await self._pop_item_with_validation()

    _validatable_pop = pop_item

    async def clear_session(self) -> None:
        """Erase all that the cell holds. It stays only if it has a description, a lock or a wake-up."""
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
            replacing = self._replace(seen[start:], output, prune_prefix) if seen[start:] else None
            return replacing is not None and await await_session_mutation(replacing)

        return _CompactionSnapshot([held.item for held in seen], len(latest) <= limit, replace_suffix)

    async def _atomic_replace_items(self, items: list[Item]) -> bool:
        return type(self) is CellqSession and await await_session_mutation(self._replace(None, items, None))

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
        newest_id = None
        if limit != 0:
            async with aclosing(base.newest_first(await self._own_cell(), limit)) as events:
                async for event in events:
                    newest_id = newest_id or event.id
                    if (item := _item_in(event)) is not None:
                        found.append(_Held(event.sequence, event.id, item))
                    if len(found) == limit or event.event_type == _REPLACED:
                        break
        return found[::-1], newest_id

    async def _pop(self, validate: Callable[[Item], None] | None) -> Item | None:
        while True:
            latest, newest_id = await self._latest(1)
            if not latest:
                return None
            ((sequence, _, item),) = latest
            if validate:
                validate(item)
            # The new event is what makes a rival's commit fail. It then reads again.
            changes = ops.redact([sequence]), ops.append("popped", {"sequence": sequence})
            with suppress(SequenceConflict):
                await base.held(self.cell).commit(changes, expected_event_id=newest_id)
                return item

    async def _replace(
        self, suffix: list[_Held] | None, output: Sequence[Item], is_expired: Callable[[Item], bool] | None
    ) -> bool:
        """Put `output` in place of the last items, or with None of all, unless those are the last no more."""
        while True:
            held, newest_id = await self._latest(None)
            start = 0 if suffix is None else len(held) - len(suffix)
            if suffix is not None and [each.id for each in held[max(start, 0) :]] != [
                each.id for each in suffix
            ]:
                return False
            kept = list(dropwhile(lambda each: is_expired and is_expired(each.item), held[:start]))
            gone = [each.sequence for each in (*held[: start - len(kept)], *held[start:])]
            # A commit erases only so many. With none kept, the mark hides the rest until they follow.
            now, *later = [gone] if kept else [*batches(gone, lambda _: 0)] or [[]]
            mark = (
                ops.append("popped", {"sequences": now})
                if kept
                else ops.append(_REPLACED, {"items": len(gone)})
            )
            changes: list[AskedOp] = [
                *([ops.redact(now)] if now else []),
                mark,
                *(ops.append(_event_type(i), i) for i in output),
            ]
            with suppress(SequenceConflict):
                await base.held(self.cell).commit(
                    changes, expected_event_id=newest_id, defaults=self._defaults
                )
                for some in later:
                    await base.held(self.cell).commit([ops.redact(some)])
                return True

    async def _clear(self) -> None:
        cell = await self._own_cell()
        with suppress(CellNotFound):
            info = await cell.info()
            is_bare = (info.name, info.metadata, info.caller_id, info.expires_at) == (cell.id, {}, None, None)
            is_bare = is_bare and info.kind == "session" and not (await cell.holder() or await cell.wakes())
            await (cell.delete(now=True) if is_bare else cell.clear())
