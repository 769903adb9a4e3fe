"""`CellqSession`: the OpenAI Agents SDK's `Session`, as a cell with one event for each item.

The payload is the item, unchanged. Messages get cellq's message types, so that they show as messages
everywhere; any other item's type is `item.` and its own. Events of other types are not the session's, and
are passed over, as are redacted ones.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, cast

from agents.items import TResponseInputItem
from agents.memory.session import SessionABC, await_session_mutation
from agents.memory.session_settings import SessionSettings, coerce_session_settings, resolve_session_limit

from cellq import ops
from cellq.adapters.base import Server, connect, escape
from cellq.models import Event, NewEvent
from cellq_core.errors import CellNotFound, SequenceConflict

_TYPES = {
    "user": "user_message",
    "assistant": "agent_message",
    "system": "system_message",
    "developer": "system_message",
}
_ROLES = {"user_message": "user", "agent_message": "assistant", "system_message": "system"}
_ITEM = "item."
_REDACTED = {"redacted": True}
_SPARE_EVENTS = 4


def _event_type(item: Any) -> str:
    kind = item.get("type", "message")
    if kind == "message" and (message_type := _TYPES.get(str(item.get("role")))):
        return message_type
    return _ITEM + escape(str(kind), 100)


def _item_in(event: Event) -> TResponseInputItem | None:
    item = event.payload
    if not isinstance(item, dict) or item == _REDACTED:
        return None
    if event.event_type in _ROLES:
        # A message that was appended by other means says its role by its type alone.
        return cast(
            TResponseInputItem, item if "role" in item else {"role": _ROLES[event.event_type], **item}
        )
    return cast(TResponseInputItem, item) if event.event_type.startswith(_ITEM) else None


class CellqSession(SessionABC):
    """`cell` is the session's cell, whose id is the session's wherever a cell id can hold that."""

    def __init__(
        self,
        session_id: str,
        url: Server = None,
        *,
        api_key: str | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings = coerce_session_settings(session_settings or {})
        # Applications make a session for each request, which should not cost a connection.
        self.cell = connect(url, api_key, shared=True).cell(escape(session_id))

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, oldest first."""
        limit = resolve_session_limit(limit, self.session_settings)
        if limit == 0:
            return []
        items = []
        page_events = None if limit is None or limit < 0 else limit + _SPARE_EVENTS
        async with aclosing(self._newest_first(page_events)) as events:
            async for event in events:
                if (item := _item_in(event)) is not None:
                    items.append(item)
                    if len(items) == limit:
                        break
        return items[::-1]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append all of the items or none."""
        if items:
            events = [NewEvent(_event_type(item), item) for item in items]
            await await_session_mutation(self.cell.append_batch(events))

    async def pop_item(self) -> TResponseInputItem | None:
        """Erase the latest item and return it. No two callers get the same one."""
        return await await_session_mutation(self._pop())

    async def clear_session(self) -> None:
        """Delete the cell."""
        with suppress(CellNotFound):
            await await_session_mutation(self.cell.delete())

    async def _newest_first(self, page_events: int | None) -> AsyncGenerator[Event, None]:
        before = None
        with suppress(CellNotFound):
            while page := await self.cell.events(before=before, limit=page_events, order="desc"):
                for event in page:
                    yield event
                if not (page.has_more and page_events):
                    return
                before, page_events = page[-1].sequence, 4 * page_events

    async def _pop(self) -> TResponseInputItem | None:
        while True:
            newest_id = None
            async with aclosing(self._newest_first(_SPARE_EVENTS)) as events:
                async for event in events:
                    newest_id = newest_id or event.id
                    if (item := _item_in(event)) is not None:
                        break
                else:
                    return None
            # The new event is what makes a rival's commit fail. It then reads again.
            changes = ops.redact([event.sequence]), ops.append("popped", {"sequence": event.sequence})
            with suppress(SequenceConflict):
                await self.cell.commit(changes, expected_event_id=newest_id)
                return item
