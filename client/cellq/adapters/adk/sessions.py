"""`CellqSessionService`: a session is a cell, with an event for each of ADK's and its state as KV.

So a restore or a fork takes both back together. Events that others append to the cell, and redacted ones, are
passed over. A `Session` keeps the id of the newest event that it has seen, by which a stale one is known. It
also keeps what had been redacted, so that it cannot store state or a summary made from what has been since.
"""

import asyncio
import json
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple, Unpack

import msgspec
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform.time import get_time
from google.adk.platform.uuid import new_uuid
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions._session_util import extract_json_safe_state_delta
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from cellq import ops
from cellq.adapters import base, erasure
from cellq.adapters.adk import names, origins
from cellq.adapters.adk.shared import SharedState
from cellq.adapters.base import Owner, Server
from cellq.cell import AsyncCell, Locking
from cellq.cell.locking import LockOptions
from cellq.cell.records import CommitResult
from cellq.models import CellInfo
from cellq_core.api.events import REWOUND
from cellq_core.api.records import AppendOp, AskedOp
from cellq_core.errors import CellNotFound, SequenceConflict
from cellq_core.transcript.reading import ADK_EVENT, SESSION_CREATED, TOOL_RESULT

_TYPES = "user_message", "agent_message", TOOL_RESULT, ADK_EVENT


class _Signature(msgspec.Struct):
    """What every event of ADK's has."""

    invocation_id: str
    author: str
    timestamp: float


class _Own(NamedTuple):
    """An event that changed the session, and its JSON if it is one of ADK's."""

    id: str
    timestamp: float
    json: bytes | None = None


class _Marker(NamedTuple):
    """What a `Session` has seen of its cell. One that has been through JSON has none."""

    event_id: str = ""
    is_flagged: bool = False
    # None if they were not read.
    redactions: str | None = None

    @classmethod
    def of(cls, session: Session) -> "_Marker":
        """Another service's marker names no event of the cell, so its session is stale."""
        marker = session._storage_update_marker or ""
        return cls(*json.loads(marker)) if marker.startswith("[") else cls(marker)

    def give_to(self, session: Session) -> None:
        session._storage_update_marker = json.dumps(self)


def _as_own(event: Any) -> _Own | None:
    with suppress(msgspec.ValidationError):
        if event.event_type in _TYPES:
            signature = msgspec.json.decode(event.payload, type=_Signature)
            return _Own(event.id, signature.timestamp, bytes(event.payload))
        if event.event_type == SESSION_CREATED:
            return _Own(event.id, msgspec.json.decode(event.payload, type=dict[str, float])["timestamp"])
    is_mark = event.event_type in (REWOUND, SESSION_CREATED)
    return _Own(event.id, event.created_at.timestamp()) if is_mark else None


async def _latest(cell: AsyncCell, events: int | None) -> tuple[list[_Own], str | None]:
    """From the newest: at least one, and so many of ADK's. Also the id of the cell's newest event."""
    found, count, newest_id = list[_Own](), 0, None
    async with aclosing(base.newest_first(cell, events, raw=True)) as stored:
        async for event in stored:
            newest_id = newest_id or event.id
            if own := _as_own(event):
                found.append(own)
                count += own.json is not None
                if events is not None and count >= events:
                    break
    return found, newest_id


def _append(event: Event) -> AppendOp:
    delta = event.actions.state_delta
    kept = {key: value for key, value in delta.items() if not key.startswith(State.TEMP_PREFIX)}
    stored = event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": kept})})
    if not (event.content and event.content.parts):
        event_type = ADK_EVENT
    elif event.get_function_responses():
        event_type = TOOL_RESULT
    else:
        event_type = "user_message" if (event.content.role or event.author) == "user" else "agent_message"
    return AppendOp(event_type, stored.model_dump_json(exclude_none=True).encode())


def _is_same(event: Event, other: Event) -> bool:
    """Whether both would be stored as the same event."""
    return event.id == other.id and json.loads(_append(event).payload) == json.loads(_append(other).payload)


def _set(state: dict[str, Any]) -> list[AskedOp]:
    return [ops.set(key, value) for key, value in state.items()]


def _last_event_id(done: CommitResult) -> str:
    return [result.event.id for result in done.results if result.event][-1]


class CellqSessionService(BaseSessionService):
    def __init__(
        self,
        url: Server = None,
        *,
        api_key: str | None = None,
        caller_id: Owner = None,
        idle_seconds: int | None = None,
    ) -> None:
        """A session is its user's, unless `caller_id` names another caller, or is a function of the user."""
        self._client = base.connect(url, api_key)
        self._defaults_for = base.defaults_by_name(caller_id, idle_seconds)
        self._order = base.WriteOrder()

    def cell(self, *, app_name: str, user_id: str, session_id: str) -> AsyncCell:
        return self._client.cell(names.path(names.SESSIONS, app_name, user_id, session_id.strip()))

    def lock(
        self, *, app_name: str, user_id: str, session_id: str, **options: Unpack[LockOptions]
    ) -> Locking:
        """For `with` and `async with`: one run at a time on the session, whose writes inside are fenced."""
        cell = self.cell(app_name=app_name, user_id=user_id, session_id=session_id)
        return Locking(partial(base.hold_of, cell, options))

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        session_id = (session_id or "").strip() or new_uuid()
        about = {"app_name": app_name, "user_id": user_id, "session_id": session_id}
        cell, shared = self.cell(**about), SharedState(self._client, app_name, user_id)
        deltas, defaults = extract_json_safe_state_delta(state or {}), self._defaults_for(user_id)
        pending, now = shared.pending(deltas, defaults.caller_id), get_time()
        while True:
            # A lock, a wake-up or a user's own event may have made the cell.
            own, newest_id = await _latest(cell, 0)
            if own:
                raise AlreadyExistsError(f"Session with id {session_id} already exists.")
            info = await base.info_of(cell)
            described = ops.update(metadata=erasure.flagged(base.metadata_in(info) | about))
            changes = *pending, *_set(deltas["session"]), ops.append(SESSION_CREATED, {"timestamp": now})
            with suppress(SequenceConflict):
                done = await base.commit_after(cell, newest_id, [*changes, described], defaults, info)
                break
        for record in pending:
            await shared.apply(cell, record.value, done.results[0].version)
        state = deltas["session"] | await shared.read()
        session = Session(
            app_name=app_name, user_id=user_id, id=session_id, state=state, last_update_time=now
        )
        _Marker(_last_event_id(done), True, "").give_to(session)
        return session

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        cell = self.cell(app_name=app_name, user_id=user_id, session_id=session_id)
        # These come first, so that a redaction during the read makes the session stale.
        info = await base.info_of(cell)
        marker = _Marker("", erasure.is_flagged(info), await erasure.redactions(cell, info))
        return await self._read(app_name, user_id, session_id, config or GetSessionConfig(), marker)

    async def _read(
        self, app_name: str, user_id: str, session_id: str, config: GetSessionConfig, marker: _Marker
    ) -> Session | None:
        shared = SharedState(self._client, app_name, user_id)
        most, since = config.num_recent_events, config.after_timestamp
        cell = self.cell(app_name=app_name, user_id=user_id, session_id=session_id)

        async def read_shared() -> dict[str, Any]:
            await shared.finish(cell)
            return await shared.read()

        # The events come first: should the state be newer than they are, the session is known to be stale.
        own, _ = await _latest(cell, most if since is None else None)
        if not own:
            return None
        try:
            state, more = await asyncio.gather(cell.kv(), read_shared())
        except CellNotFound:
            return None
        wanted = [each.json for each in own if each.json and (since is None or each.timestamp >= since)]
        session = Session(
            app_name=app_name,
            user_id=user_id,
            id=session_id.strip(),
            state=state | more,
            events=[Event.model_validate_json(each) for each in reversed(wanted[:most])],
            last_update_time=own[0].timestamp,
        )
        marker._replace(event_id=own[0].id).give_to(session)
        origins.note(cell, session.events)
        return session

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        async def load(info: CellInfo) -> Session | None:
            if len(parts := info.id.split("/")) != 4:
                return None
            user = base.unescape(parts[2], base.member(info.metadata, "user_id"))
            session_id = base.unescape(parts[3], base.member(info.metadata, "session_id"))
            marker = _Marker("", True, "") if erasure.is_flagged(info) else _Marker()
            return await self._read(app_name, user, session_id, GetSessionConfig(num_recent_events=0), marker)

        prefix = names.path(names.SESSIONS, app_name, *([] if user_id is None else [user_id]))
        sessions = await base.gather_few(
            load, await self._client.list_cells(id_prefix=f"{prefix}/", kind="*")
        )
        return ListSessionsResponse(
            sessions=sorted(filter(None, sessions), key=lambda s: (s.last_update_time, s.user_id, s.id))
        )

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        with suppress(CellNotFound):
            await base.held(self.cell(app_name=app_name, user_id=user_id, session_id=session_id)).delete()

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        state, prefix = await SharedState(self._client, app_name, user_id).read(), State.USER_PREFIX
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    async def append_event(self, session: Session, event: Event) -> Event:
        return (await self._append_all(session, [event]))[0]

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        return await self._append_all(session, events)

    async def _append_all(self, session: Session, events: list[Event]) -> list[Event]:
        """As in ADK's own services, overlapping appends take turns, and a repeated event is stored once."""
        cell = self.cell(app_name=session.app_name, user_id=session.user_id, session_id=session.id)
        if whole := [event for event in events if not event.partial]:
            async with self._order.of(cell):
                if new := await self._new_among(cell, session, whole):
                    await self._store(cell, session, new)
        return list(events)

    async def _new_among(self, cell: AsyncCell, session: Session, events: list[Event]) -> list[Event]:
        ids, times = {event.id for event in events}, {event.timestamp for event in events}
        # The session may hold only its latest events, and some that are not stored.
        held, known, new = session.events, list[Event](), list[Event]()
        is_older = min(times) < held[0].timestamp if held else min(times) <= session.last_update_time
        if is_older or any(event.id in ids for event in held):
            own, _ = await _latest(cell, None)
            known = [Event.model_validate_json(e.json) for e in own if e.json and e.timestamp in times]
        for event in events:
            if not any(_is_same(event, other) for other in (*known, *new)):
                new.append(event)
        return new

    async def _store(self, cell: AsyncCell, session: Session, events: list[Event]) -> None:
        shared, defaults = (
            SharedState(self._client, session.app_name, session.user_id),
            self._defaults_for(session.user_id),
        )
        changes: list[AskedOp] = []
        merged: dict[str, dict[str, Any]] = {"app": {}, "user": {}}
        for event in events:
            deltas = extract_json_safe_state_delta(event.actions.state_delta)
            # An event's sequence names the state right after it, which has to include its own changes.
            changes += *_set(deltas["session"]), _append(event)
            merged = {scope: delta | deltas[scope] for scope, delta in merged.items()}
        pending = shared.pending(merged, defaults.caller_id)
        if any(event.actions.rewind_before_invocation_id for event in events):
            await base.require_unlocked(cell)
        marker = _Marker.of(session)
        newest_id = marker.event_id or await self._newest_unless_stale(cell, session)
        # State and summaries are made from what the session holds. Other events need not wait for this check.
        may_copy = any(event.actions.state_delta or event.actions.compaction for event in events)
        is_checked = may_copy or not marker.is_flagged
        while True:
            info = await self._info_unless_redacted(cell, session) if is_checked else None
            needs_flag = is_checked and not erasure.is_flagged(info)
            flag = [ops.update(metadata=erasure.flagged(base.metadata_in(info)))] if needs_flag else []
            with suppress(SequenceConflict):
                done = await base.commit_after(cell, newest_id, [*pending, *changes, *flag], defaults, info)
                break
            newest_id = await self._newest_unless_stale(cell, session)
        # Until this is done the session is stale, and whoever gets it again finishes the change.
        for record in pending:
            await shared.apply(cell, record.value, done.results[0].version)
        _Marker(_last_event_id(done), True, "").give_to(session)
        session.last_update_time = events[-1].timestamp
        for event in events:
            await BaseSessionService.append_event(self, session, event)
        origins.note(cell, events)

    async def _info_unless_redacted(self, cell: AsyncCell, session: Session) -> CellInfo:
        if (info := await base.info_of(cell)) is None:
            raise SessionNotFoundError(f"Session {session.id} not found.")
        if _Marker.of(session).redactions not in (None, await erasure.redactions(cell, info)):
            raise StaleSessionError(f"Session {session.id} has changed since it was read. Get it again.")
        return info

    async def _newest_unless_stale(self, cell: AsyncCell, session: Session) -> str:
        own, newest_id = await _latest(cell, 0)
        if not (own and newest_id):
            raise SessionNotFoundError(f"Session {session.id} not found.")
        # One that has been through JSON has only its time to go by.
        seen = _Marker.of(session).event_id
        if seen != own[0].id if seen else session.last_update_time < own[0].timestamp:
            raise StaleSessionError(f"Session {session.id} has changed since it was read. Get it again.")
        return newest_id
