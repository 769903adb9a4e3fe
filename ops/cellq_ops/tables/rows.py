"""The columns of the two tables, and a cell's rows."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from msgspec import Struct

from cellq import Cell, CellInfo, Event
from cellq_core import transcript
from cellq_core.api.base import recast
from cellq_core.json import jsontext
from cellq_core.transcript.turn import Call, Result, Turn

# Raise it when an event gives another row. Tables of an earlier version are then written again.
VERSION = 1
_PAGE_EVENTS = 200


class ToolUse(Struct):
    tool: str | None
    # None for a call, and for a result whether it went well.
    ok: bool | None


class EventRow(Struct):
    cell_id: str
    sequence: int
    parent_sequence: int | None
    active: bool
    id: str
    turn_id: str | None
    created_at: datetime
    event_type: str
    role: str
    text: str
    tool: str | None
    ok: bool | None
    tools: list[ToolUse]
    payload: str


class CellRow(Struct):
    cell_id: str
    name: str
    kind: str
    caller_id: str | None
    outcome: str
    summary: str | None
    event_sequence: int
    size_bytes: int
    forked_from: str | None
    created_at: datetime
    updated_at: datetime
    ended_at: datetime | None
    expires_at: datetime | None
    metadata: str


Row = EventRow | CellRow
TABLES: dict[str, type[EventRow] | type[CellRow]] = {"events": EventRow, "cells": CellRow}


def _queryable(source: bytes) -> str:
    """DuckDB refuses JSON with half a surrogate pair, and then fails the query of the whole table."""
    return jsontext.without_lone_surrogates(source).decode()


def cell_row(info: CellInfo) -> CellRow:
    parent = info.forked_from.cell_id if info.forked_from else None
    return recast(
        info, CellRow, cell_id=info.id, forked_from=parent, metadata=_queryable(bytes(info.metadata))
    )


def _events(cell: Cell, last: int, branch: Literal["active", "all"]) -> Iterator[Event]:
    since, has_more = 0, last > 0
    while has_more:
        page = cell.events(since=since, before=last + 1, limit=_PAGE_EVENTS, branch=branch, raw=True)
        yield from page
        since, has_more = page[-1].sequence if page else last, page.has_more


def _storable(text: str) -> str:
    """JSON can hold half a surrogate pair, and a column of text cannot."""
    return text.encode(errors="replace").decode()


class _Tools:
    """Gives a result the name of the latest call that it can answer."""

    def __init__(self) -> None:
        self._by_id: dict[str | None, list[str]] = {}

    def used_in(self, turn: Turn) -> list[ToolUse]:
        uses, calls = [], turn.of(Call)
        for result in turn.of(Result):
            names = self._by_id.get(result.id) or []
            name = result.name or (names[0] if names else None)
            # The last one stays, for a result on another branch.
            if name in names and len(names) > 1:
                names.remove(name)
            uses.append(ToolUse(name and _storable(name), not result.failed))
        if calls:
            self._by_id |= {call_id: [] for call_id in (None, *(call.id for call in calls))}
        for call in calls:
            for call_id in {call.id, None}:
                self._by_id[call_id].append(call.name)
        return uses + [ToolUse(_storable(call.name), None) for call in calls]


def event_rows(cell: Cell, info: CellInfo) -> Iterator[EventRow]:
    """Of every branch, as far as `info` goes. A later write is a later change, and brings the cell again."""
    last, tools = info.event_sequence, _Tools()
    active = {each.sequence for each in _events(cell, last, "active")} if len(cell.branches()) > 1 else None
    for event in _events(cell, last, "all"):
        turn = transcript.read(event.event_type, payload := bytes(event.payload))
        uses = tools.used_in(turn)
        main = min(uses, key=lambda use: use.ok is not False, default=ToolUse(None, None))
        yield recast(
            event,
            EventRow,
            active=active is None or event.sequence in active,
            role=turn.role,
            text=_storable("\n".join(filter(None, [*(each.text for each in turn.of(Result)), turn.text]))),
            tool=main.tool,
            ok=main.ok,
            tools=uses,
            payload=_queryable(payload),
        )
