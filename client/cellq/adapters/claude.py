"""`CellqSessionStore`: the Claude Agent SDK's `SessionStore`, as a cell for each transcript.

An entry is an event whose key is the entry's `uuid`, so the cell itself drops a retried one. A session's
summary is kept in its cell's metadata, by the commit that appends, so listing a project opens no cell. It
names the cell and sequence that it is true of. After a fork, a restore, a redaction or anything else that the
adapter did not do, it is folded afresh from the events.
"""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Any, Unpack, cast
from weakref import WeakValueDictionary

from claude_agent_sdk import (
    SessionKey,
    SessionListSubkeysKey,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
    SessionSummaryEntry,
    fold_session_summary,
)
from msgspec.structs import replace

from cellq import ops
from cellq.adapters.base import Server, batches, connect, defaults_of, escape, held, hold_of, member, unescape
from cellq.cell import AsyncCell, Locking
from cellq.cell.hold import Hold
from cellq.cell.locking import LockOptions
from cellq.models import CellInfo
from cellq_core import limits
from cellq_core.api.cells import Create, Defaults
from cellq_core.api.records import MOST_OPS, AppendOp
from cellq_core.errors import CellNotFound, SequenceConflict
from cellq_core.transcript.reading import ENTRY

_REDACTED = {"redacted": True}
_FIRST_EVENTS = 20
_RENEW_SECONDS = 3600
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# What each part may take of a cell's id.
_PREFIX_BYTES, _PROJECT_BYTES, _SESSION_BYTES, _SUBPATH_BYTES = 40, 240, 80, 148

_Pending = tuple[SessionStoreEntry, AppendOp]


def _pending(entry: SessionStoreEntry) -> _Pending:
    uuid = entry.get("uuid")
    key = escape(uuid) if uuid and isinstance(uuid, str) else None
    return entry, ops.append(ENTRY + escape(str(entry.get("type")), 100), entry, key=key)


def _mtime(info: CellInfo) -> int:
    return (info.updated_at - _EPOCH) // timedelta(milliseconds=1)


def _last_part(info: CellInfo, start: str, name: str) -> str:
    return unescape(info.id.removeprefix(start), member(info.metadata, name))


async def _entries(cell: AsyncCell) -> list[SessionStoreEntry]:
    events = await cell.events()
    return [e.payload for e in events if e.event_type.startswith(ENTRY) and e.payload != _REDACTED]


def _fold(key: SessionKey, data: dict[str, Any], entries: list[SessionStoreEntry]) -> dict[str, Any]:
    return fold_session_summary({"session_id": key["session_id"], "mtime": 0, "data": data}, key, entries)[
        "data"
    ]


class CellqSessionStore(SessionStore):
    """Stores with different `prefix`es see none of each other's sessions."""

    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        prefix: str = "claude",
        caller_id: str | None = None,
        idle_seconds: int | None = None,
    ) -> None:
        self._defaults = defaults_of(caller_id, idle_seconds)
        self._idle_seconds = idle_seconds
        # The sessions whose subagents were lately kept alive, and until when that holds.
        self._renewed: dict[str, float] = {}
        self._client = connect(url, api_key)
        self._prefix = escape(prefix, _PREFIX_BYTES, slashes=False)
        self._turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self._holds: WeakValueDictionary[str, Hold] = WeakValueDictionary()

    def cell_id(self, key: SessionKey) -> str:
        """The transcript's cell, as `cellq tail`, fork and restore take it."""
        main = self._project(key["project_key"]) + escape(key["session_id"], _SESSION_BYTES, slashes=False)
        return f"{main}/{escape(subpath, _SUBPATH_BYTES)}" if (subpath := key.get("subpath")) else main

    def lock(self, key: SessionKey, **options: Unpack[LockOptions]) -> Locking:
        """For `with` and `async with`: one run at a time on the transcript. Appends inside are fenced."""

        async def get() -> Hold:
            hold = await hold_of(self._client.cell(self.cell_id(key)), options)
            self._holds[hold.cell_id] = hold
            return hold

        return Locking(get)

    def _to_write(self, cell_id: str) -> AsyncCell:
        """The SDK appends from a task of its own, which may have been started before the block."""
        hold = self._holds.get(cell_id)
        return held(self._client.cell(cell_id), None if hold is None or hold.has_ended else hold)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        cell = self._to_write(self.cell_id(key))
        create = ops.create(kind="transcript" if key.get("subpath") else "session", metadata=key)
        pending = list(map(_pending, entries))
        # A lock is fair, so appends that overlap are stored in the order of their calls.
        async with self._turns.setdefault((asyncio.get_running_loop(), cell.id), asyncio.Lock()):
            for batch in batches(pending, lambda each: len(each[1].payload) + 600, MOST_OPS - 1):
                if key.get("subpath"):
                    await cell.commit(
                        [append for _, append in batch], create=create, defaults=self._for_subagents()
                    )
                else:
                    await self._append_with_summary(cell, key, batch, create)
        if self._idle_seconds and not key.get("subpath"):
            await self._keep_subagents(cell.id, self._idle_seconds)

    def _for_subagents(self) -> Defaults | None:
        """A subagent's transcript must outlive its session's, though it is renewed only now and then."""
        if not (self._defaults and self._idle_seconds):
            return self._defaults
        return replace(self._defaults, idle_seconds=min(self._idle_seconds * 5 // 4 + 1, limits.TTL_SECONDS))

    async def _keep_subagents(self, cell_id: str, idle_seconds: int) -> None:
        if self._renewed.get(cell_id, 0) < (now := monotonic()):
            for info in await self._cells(f"{cell_id}/"):
                with suppress(CellNotFound):
                    await self._client.cell(info.id).commit([ops.update()], defaults=self._for_subagents())
            self._renewed = {each: until for each, until in self._renewed.items() if until > now}
            self._renewed[cell_id] = now + min(idle_seconds / 4, _RENEW_SECONDS)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        cell = self._client.cell(self.cell_id(key))
        try:
            # A lock or a wake-up may have made the cell.
            return await _entries(cell) or ([] if await self._is_transcript(await cell.info()) else None)
        except CellNotFound:
            return None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        sessions = await self._sessions(project_key)
        return [{"session_id": session_id, "mtime": _mtime(info)} for session_id, info in sessions]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        summaries: list[SessionSummaryEntry] = []
        for session_id, info in await self._sessions(project_key):
            with suppress(CellNotFound):
                data = await self._summary({"project_key": project_key, "session_id": session_id}, info)
                summaries.append({"session_id": session_id, "mtime": _mtime(info), "data": data})
        return summaries

    async def delete(self, key: SessionKey) -> None:
        """The main transcript goes last, so that a deletion that was cut short still shows in listings."""
        cell_id = self.cell_id(key)
        cells = [] if key.get("subpath") else await self._cells(f"{cell_id}/")
        with suppress(CellNotFound):
            if await self._is_transcript(info := await self._client.cell(cell_id).info()):
                cells.append(info)
        for each in cells:
            with suppress(CellNotFound):
                await self._to_write(each.id).delete()

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        start = self.cell_id({"project_key": key["project_key"], "session_id": key["session_id"]}) + "/"
        return sorted(_last_part(info, start, "subpath") for info in await self._cells(start))

    def _project(self, project_key: str) -> str:
        return f"{self._prefix}/{escape(project_key, _PROJECT_BYTES, slashes=False)}/"

    async def _cells(self, start: str) -> list[CellInfo]:
        cells = await self._client.list_cells(kind="*", id_prefix=start)
        return [info for info in cells if await self._is_transcript(info)]

    async def _is_transcript(self, info: CellInfo) -> bool:
        """Another adapter's cell may have an id of this form. An imported transcript has no metadata."""
        if member(info.metadata, "project_key") is not None:
            return True
        with suppress(CellNotFound):
            first = await self._client.cell(info.id).events(limit=_FIRST_EVENTS, raw=True)
            return any(event.event_type.startswith(ENTRY) for event in first)
        return False

    async def _sessions(self, project_key: str) -> list[tuple[str, CellInfo]]:
        start = self._project(project_key)
        cells = [info for info in await self._cells(start) if "/" not in info.id.removeprefix(start)]
        return [(_last_part(info, start, "session_id"), info) for info in cells]

    async def _summary(self, key: SessionKey, info: CellInfo) -> dict[str, Any]:
        derived = member(info.metadata, "derived")
        is_current = member(derived, "of") == [info.id, info.event_sequence]
        if is_current and isinstance(member(derived, "summary"), dict):
            return cast(dict[str, Any], derived["summary"])
        return _fold(key, {}, await _entries(self._client.cell(info.id)))

    async def _append_with_summary(
        self, cell: AsyncCell, key: SessionKey, batch: list[_Pending], create: Create
    ) -> None:
        entries, appends = [entry for entry, _ in batch], [append for _, append in batch]
        while True:
            try:
                info = await cell.info()
                sequence, data = info.event_sequence, await self._summary(key, info)
                metadata = info.metadata if isinstance(info.metadata, dict) else {}
                # A redaction leaves the sequence alone, and after a deletion or a loss it can come again.
                updated_at: datetime | None = info.updated_at
            except CellNotFound:
                sequence, data, metadata, updated_at = 0, {}, {}, None
            last = sequence + len(entries)
            derived = {"of": [cell.id, last], "summary": _fold(key, data, entries)}
            update = ops.update(metadata={**metadata, **key, "derived": derived})
            with suppress(SequenceConflict):
                done = await cell.commit(
                    [*appends, update],
                    expected_sequence=sequence,
                    expected_updated_at=updated_at,
                    create=create,
                    defaults=self._defaults,
                )
                if done.event_sequence == last:
                    return
                # The cell had some of the entries, so they were folded twice. The summary is now out of
                # step with the sequence, and one more round folds it afresh.
                entries, appends = [], []
