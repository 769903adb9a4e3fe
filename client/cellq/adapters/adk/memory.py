"""`CellqMemoryService`: what was said, as the user's memories of type `message`.

A tag keeps each app's and user's apart, whoever their caller is. ADK adds a session again and again, so each
event that has been added leaves a mark. That also keeps a memory which someone has deleted from coming back.
An event that has been erased from its session's cell is not added.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any

from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, get_active_events
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai.types import Content, Part
from pydantic_core import to_jsonable_python

from cellq.adapters import base
from cellq.adapters.adk import names, origins
from cellq.adapters.base import Owner, Server
from cellq.cell.documents import Documents
from cellq.memory import MemoryHit
from cellq.models import to_json
from cellq_core.api.documents import GetDocument, NewDocument, WriteDocuments
from cellq_core.api.memory.commands import DEFAULT_TYPE, LABEL_BYTES, MESSAGE_TYPE, QUERY_BYTES
from cellq_core.api.records import MOST_QUERIES
from cellq_core.errors import CellNotFound, IdempotencyMismatch
from cellq_core.identity import new_key


def _tag(app_name: str, user_id: str) -> str:
    return "/".join(
        (names.SESSIONS, *(names.part(text, LABEL_BYTES // 2 - 8) for text in (app_name, user_id)))
    )


def _text(content: Content | None) -> str:
    parts = content.parts if content else None
    return "\n".join(part.text for part in parts or () if part.text and not part.thought)


def _entry(hit: MemoryHit) -> MemoryEntry:
    """A memory with the tag may also have been added by hand."""
    about = hit.metadata if isinstance(hit.metadata, dict) else {}
    return MemoryEntry(
        id=about.get("entry_id", hit.id),
        content=Content(role=about.get("role"), parts=[Part(text=hit.content)]),
        author=about.get("author"),
        timestamp=about.get("timestamp") or (hit.occurred_at or hit.created_at).isoformat(),
        custom_metadata=about.get("custom", {}),
    )


class CellqMemoryService(BaseMemoryService):
    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        caller_id: Owner = None,
        idle_seconds: int | None = None,
        top_k: int = 10,
    ) -> None:
        """`caller_id` is as for the session service. `idle_seconds` is each memory's time to live."""
        self._client, self._top_k = base.connect(url, api_key), top_k
        self._memory = self._client.memory("adk")
        self._defaults_for = base.defaults_by_name(caller_id, idle_seconds)

    async def add_session_to_memory(self, session: Session) -> None:
        await self.add_events_to_memory(
            app_name=session.app_name, user_id=session.user_id, events=session.events, session_id=session.id
        )

    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        marks, defaults = (
            Documents(self._client.cell(names.path(names.REMEMBERED, app_name))),
            self._defaults_for(user_id),
        )
        ttl_ms = defaults.idle_seconds and 1000 * defaults.idle_seconds
        said = {
            blake2b(to_json([app_name, user_id, session_id, event.id]), digest_size=16).digest(): event
            for event in get_active_events(list(events))
            if not event.partial and _text(event.content).strip()
        }
        for keys in base.batches(said, len, MOST_QUERIES):
            with suppress(CellNotFound):
                found = await marks.read([GetDocument([b"event"], key) for key in keys])
                keys = [key for key, each in zip(keys, found, strict=True) if not each.documents]
            erased = await origins.erased_among(said[key] for key in keys)
            keys = [key for key in keys if said[key].id not in erased]
            # One by one, since their order is the conversation's.
            for key in keys:
                event = said[key]
                assert event.content
                entry = MemoryEntry(id=event.id, content=event.content, author=event.author)
                with suppress(IdempotencyMismatch):
                    await self._remember(
                        app_name,
                        user_id,
                        entry,
                        custom_metadata,
                        type=MESSAGE_TYPE,
                        session_id=session_id and base.escape(session_id),
                        occurred_at=datetime.fromtimestamp(event.timestamp, UTC),
                        idempotency_key=key.hex(),
                    )
            await self._forget_erased(app_name, user_id, [said[key] for key in keys])
            if keys:
                owner = defaults.caller_id
                put = [NewDocument([b"event"], key, b"{}", ttl_ms=ttl_ms, caller_id=owner) for key in keys]
                await marks.write(WriteDocuments(put=put))

    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """One with the id of an earlier one replaces it."""
        if not all(_text(entry.content).strip() for entry in memories):
            raise ValueError("A memory needs some text.")
        for entry in memories:
            earlier = await self._ids_of(app_name, user_id, entry.id) if entry.id else []
            entry = entry.model_copy(update={"id": entry.id or new_key()})
            await self._remember(app_name, user_id, entry, custom_metadata, type=DEFAULT_TYPE)
            await base.gather_few(self._memory.forget, earlier)

    async def search_memory(self, *, app_name: str, user_id: str, query: str) -> SearchMemoryResponse:
        # ADK's `preload_memory` asks with the user's whole message, whatever its length.
        query = query.encode(errors="replace")[:QUERY_BYTES].decode(errors="ignore")
        if not query.strip():
            return SearchMemoryResponse()
        hits = await self._memory.search(query, top_k=self._top_k, **self._filters(app_name, user_id))
        return SearchMemoryResponse(memories=list(map(_entry, hits)))

    async def delete_memory(self, *, app_name: str, user_id: str, memory_id: str | None = None) -> None:
        if memory_id:
            await self._memory.forget_all(
                **self._filters(app_name, user_id), metadata={"entry_id": memory_id}
            )

    async def _forget_erased(self, app_name: str, user_id: str, events: list[Event]) -> None:
        """Takes back the memories of those that were erased while they were being added."""

        async def forget(event_id: str) -> None:
            await self.delete_memory(app_name=app_name, user_id=user_id, memory_id=event_id)

        try:
            await base.gather_few(forget, await origins.erased_among(events))
        except SessionNotFoundError:
            await base.gather_few(forget, [event.id for event in events])
            raise

    def _filters(self, app_name: str, user_id: str) -> Any:
        return {"tag": _tag(app_name, user_id), "caller_id": self._defaults_for(user_id).caller_id}

    async def _ids_of(self, app_name: str, user_id: str, entry_id: str) -> list[str]:
        found = await self._memory.memories(
            **self._filters(app_name, user_id), metadata={"entry_id": entry_id}
        )
        return [memory.id for memory in found]

    async def _remember(
        self,
        app_name: str,
        user_id: str,
        entry: MemoryEntry,
        custom: Mapping[str, object] | None,
        **more: Any,
    ) -> None:
        defaults = self._defaults_for(user_id)
        about = {
            "entry_id": entry.id,
            "author": entry.author,
            "role": entry.content.role,
            "timestamp": entry.timestamp,
            "custom": to_jsonable_python({**(custom or {}), **entry.custom_metadata}),
        }
        await self._memory.remember(
            _text(entry.content),
            tags=[_tag(app_name, user_id)],
            metadata={name: value for name, value in about.items() if value},
            caller_id=defaults.caller_id,
            ttl_seconds=defaults.idle_seconds,
            **more,
        )
