"""`CellqSessionStore`: the Claude Agent SDK's `SessionStore`, as a cell for each transcript.

An entry is an event whose key is the entry's `uuid`, so the cell itself drops a retried one. A session's
summary is kept in its cell's metadata, by the commit that appends, so listing a project opens no cell. It
names the cell and sequence that it is true of. After a fork, a restore, a redaction or anything else that the
adapter did not do, it is folded afresh from the events.

A session's own cell stands for its subagents' too: they take its caller and idle time, its lock fences them,
and once it has been erased they take no more entries.
"""

import asyncio
import math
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

from cellq import ops
from cellq.adapters import base
from cellq.adapters.base import Server, batches, connect, defaults_of, escape, held, hold_of, member, unescape
from cellq.adapters.erasure import REDACTED, Seen
from cellq.cell import AsyncCell, Locking
from cellq.cell.hold import Hold
from cellq.cell.locking import LockOptions
from cellq.models import CellInfo
from cellq_core import limits
from cellq_core.api.cells import Defaults
from cellq_core.api.records import MOST_OPS, AppendOp
from cellq_core.errors import CellNotFound, Conflict, SequenceConflict
from cellq_core.transcript.reading import ENTRY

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


def _begins_a_conversation(entry: SessionStoreEntry) -> bool:
    """The entry at which Claude compacts has no parent either, but a logical one."""
    return bool(entry.get("uuid")) and not any(
        map(entry.get, ("parentUuid", "logicalParentUuid", "isSidechain"))
    )


def _for_subagents(session: Defaults) -> Defaults:
    """A subagent's transcript must outlive its session's, though it is renewed only now and then."""
    idle_seconds = session.idle_seconds and min(session.idle_seconds * 5 // 4 + 1, limits.TTL_SECONDS)
    return Defaults(session.caller_id, idle_seconds)


def _mtime(info: CellInfo) -> int:
    return (info.updated_at - _EPOCH) // timedelta(milliseconds=1)


def _last_part(info: CellInfo, start: str, name: str) -> str:
    return unescape(info.id.removeprefix(start), member(info.metadata, name))


async def _entries(cell: AsyncCell) -> list[SessionStoreEntry]:
    """Claude stops at a missing parent, so the child of a redacted entry gets the entry before it."""
    entries, has_gap, last_id = list[SessionStoreEntry](), False, None
    ids = {last_id}
    for entry in (event.payload for event in await cell.events() if event.event_type.startswith(ENTRY)):
        if entry == REDACTED:
            has_gap = True
            continue
        if has_gap and isinstance(parent_id := member(entry, "parentUuid"), str) and parent_id not in ids:
            entry["parentUuid"] = last_id
        if isinstance(member(entry, "uuid"), str) and "parentUuid" in entry:
            ids.add(last_id := entry["uuid"])
        entries.append(entry)
    return entries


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
        self._defaults = defaults_of(caller_id, idle_seconds) or Defaults()
        # The sessions that were seen to have entries, and their callers.
        self._seen = Seen[str | None]()
        # What each session's subagents were last given, and until when that keeps them alive.
        self._renewed = Seen[tuple[Defaults, float]]()
        self._client = connect(url, api_key)
        self._prefix = escape(prefix, _PREFIX_BYTES, slashes=False)
        self._order = base.WriteOrder()
        self._holds: WeakValueDictionary[str, Hold] = WeakValueDictionary()

    def cell_id(self, key: SessionKey) -> str:
        """The transcript's cell, as `cellq tail`, fork and restore take it."""
        main = self._project(key["project_key"]) + escape(key["session_id"], _SESSION_BYTES, slashes=False)
        return f"{main}/{escape(subpath, _SUBPATH_BYTES)}" if (subpath := key.get("subpath")) else main

    def lock(self, key: SessionKey, **options: Unpack[LockOptions]) -> Locking:
        """For `with` and `async with`: one run at a time on the session. Appends inside are fenced."""

        async def get() -> Hold:
            hold = await hold_of(self._client.cell(self.cell_id(key)), options)
            self._holds[hold.cell_id] = hold
            return hold

        return Locking(get)

    def _to_write(self, cell_id: str) -> AsyncCell:
        """The SDK appends from a task of its own, which may have been started before the block."""
        hold = self._holds.get(cell_id)
        return held(self._client.cell(cell_id), None if hold is None or hold.has_ended else hold)

    def _session_id(self, key: SessionKey | SessionListSubkeysKey) -> str:
        return self.cell_id({"project_key": key["project_key"], "session_id": key["session_id"]})

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        cell, pending = self._to_write(self.cell_id(key)), list(map(_pending, entries))
        append_batch = self._append_to_subagent if key.get("subpath") else self._append_with_summary
        async with self._order.of(cell):
            for batch in batches(pending, lambda each: len(each[1].payload) + 600, MOST_OPS - 1):
                await append_batch(cell, key, batch)

    def _check_session(self, cell_id: str, info: CellInfo | None, *, begins_anew: bool = False) -> Defaults:
        """The session's caller and idle time. Raises `Conflict` if it had entries and has been erased."""
        if info and info.event_sequence:
            self._seen.note(cell_id, info.caller_id)
        elif cell_id in self._seen and not begins_anew:
            raise Conflict(
                f"The session {cell_id!r} has been erased, so its transcript takes no more entries."
            )
        caller_id = (info and info.caller_id) or self._defaults.caller_id or self._seen.get(cell_id)
        idle_seconds = max((info and info.idle_seconds) or 0, self._defaults.idle_seconds or 0)
        return Defaults(caller_id or None, idle_seconds or None)

    async def _append_to_subagent(self, cell: AsyncCell, key: SessionKey, batch: list[_Pending]) -> None:
        session = self._to_write(self._session_id(key))
        defaults = _for_subagents(self._check_session(session.id, await base.info_of(session)))
        if session.lock_token:
            # A lock fences only writes to its own cell. This one changes nothing.
            await session.commit([])
        create = ops.create(kind="transcript", metadata=key)
        await cell.commit([append for _, append in batch], create=create, defaults=defaults)

    async def _keep_subagents(self, cell_id: str, session: Defaults) -> None:
        given, until = self._renewed.get(cell_id, (Defaults(), math.inf))
        if given != session or until < monotonic():
            for info in await self._cells(f"{cell_id}/"):
                if session.idle_seconds or not info.caller_id:
                    with suppress(CellNotFound):
                        await self._client.cell(info.id).commit(
                            [ops.update()], defaults=_for_subagents(session)
                        )
            seconds = min(session.idle_seconds / 4, _RENEW_SECONDS) if session.idle_seconds else math.inf
            self._renewed.note(cell_id, (session, monotonic() + seconds))

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        cell = self._client.cell(self.cell_id(key))
        with suppress(CellNotFound):
            info, entries = await asyncio.gather(cell.info(), _entries(cell))
            if entries:
                self._seen.note(cell.id, info.caller_id)
            # A lock or a wake-up may have made the cell.
            return entries if entries or await self._is_transcript(info) else None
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
        start = self._session_id(key) + "/"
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

    async def _append_with_summary(self, cell: AsyncCell, key: SessionKey, batch: list[_Pending]) -> None:
        entries, appends = [entry for entry, _ in batch], [append for _, append in batch]
        while True:
            info = await base.info_of(cell)
            defaults = self._check_session(
                cell.id, info, begins_anew=any(map(_begins_a_conversation, entries))
            )
            sequence = info.event_sequence if info else 0
            last = sequence + len(entries)
            with suppress(SequenceConflict, CellNotFound):
                summary = _fold(key, await self._summary(key, info) if info else {}, entries)
                metadata = base.with_derived(
                    {**base.metadata_in(info), **key}, of=[cell.id, last], summary=summary
                )
                done = await cell.commit(
                    [*appends, ops.update(metadata=metadata)],
                    expected_sequence=sequence,
                    # A redaction leaves the sequence alone, and after a deletion or a loss it can come again.
                    expected_updated_at=info.updated_at if info else None,
                    create=ops.create(metadata=key),
                    defaults=defaults,
                )
                self._seen.note(cell.id, defaults.caller_id)
                if done.event_sequence == last:
                    break
                # The cell had some of the entries, so they were folded twice. The summary is now out of
                # step with the sequence, and one more round folds it afresh.
                entries, appends = [], []
        await self._keep_subagents(cell.id, defaults)
