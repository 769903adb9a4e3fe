"""The same job done on PostgreSQL: one statement an append, a pool, and a FastAPI service in front.

asyncpg prepares each statement once per connection. Payloads are `json`, which like cellq keeps their text,
and is cheaper to write and to read than `jsonb`.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

import asyncpg
import msgspec
from fastapi import FastAPI, Request
from pydantic import BaseModel

POOL_CONNECTIONS = 32
DSN_VARIABLE = "PEER_DSN"

SCHEMA = """
CREATE TABLE cells (id text PRIMARY KEY, event_sequence bigint NOT NULL) WITH (fillfactor = 50);
CREATE TABLE events (
    sequence bigint NOT NULL,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    created_at timestamptz NOT NULL DEFAULT now(),
    cell_id text COLLATE "C" NOT NULL,
    turn_id text,
    event_type text NOT NULL,
    payload json NOT NULL,
    PRIMARY KEY (cell_id, sequence)
)
"""
APPEND = """
WITH cell AS (
    INSERT INTO cells VALUES ($1, 1)
    ON CONFLICT (id) DO UPDATE SET event_sequence = cells.event_sequence + 1
    RETURNING event_sequence
)
INSERT INTO events (cell_id, sequence, turn_id, event_type, payload)
SELECT $1, event_sequence, $2, $3, $4 FROM cell
RETURNING *
"""
APPEND_BATCH = """
WITH cell AS (
    INSERT INTO cells VALUES ($1, $2)
    ON CONFLICT (id) DO UPDATE SET event_sequence = cells.event_sequence + $2
    RETURNING event_sequence - $2 AS before
)
INSERT INTO events (cell_id, sequence, event_type, payload)
SELECT $1, before + number, event_type, payload
FROM cell, unnest($3::text[], $4::json[]) WITH ORDINALITY AS batch (event_type, payload, number)
RETURNING *
"""
READ_LAST = "SELECT * FROM events WHERE cell_id = $1 ORDER BY sequence DESC LIMIT $2"
READ_ALL = "SELECT sequence, event_type, payload FROM events WHERE cell_id = $1 ORDER BY sequence"
COUNT_EVENTS = "SELECT cell_id, count(*) FROM events GROUP BY cell_id"


async def _use_msgspec(connection: Any) -> None:
    await connection.set_type_codec(
        "json", schema="pg_catalog", encoder=msgspec.json.encode, decoder=msgspec.json.decode, format="binary"
    )


async def _skip_reset(connection: Any) -> None:
    """By default the pool spends a round trip after every call, to clear state that nothing here sets."""


def create_pool(dsn: str) -> "asyncpg.Pool[asyncpg.Record]":
    return asyncpg.create_pool(
        dsn,
        min_size=POOL_CONNECTIONS,
        max_size=POOL_CONNECTIONS,
        max_queries=2**62,
        max_inactive_connection_lifetime=0,
        init=_use_msgspec,
        reset=_skip_reset,
    )


class NewEvent(BaseModel):
    event_type: str
    payload: Any
    turn_id: str | None = None


class Event(NewEvent):
    sequence: int
    id: UUID
    cell_id: str
    created_at: datetime


class EventResult(BaseModel):
    event: Event


class EventPage(BaseModel):
    events: list[Event]
    has_more: bool


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with create_pool(os.environ[DSN_VARIABLE]) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=_lifespan, openapi_url=None)


@app.post("/api/v1/cells/{cell_id}/events", status_code=201)
async def append_event(cell_id: str, event: NewEvent, request: Request) -> EventResult:
    row = await request.state.pool.fetchrow(APPEND, cell_id, event.turn_id, event.event_type, event.payload)
    return EventResult(event=Event(**row))


@app.get("/api/v1/cells/{cell_id}/events")
async def last_events(cell_id: str, order: Literal["desc"], limit: int, request: Request) -> EventPage:
    rows = await request.state.pool.fetch(READ_LAST, cell_id, limit)
    return EventPage(events=[Event(**row) for row in rows], has_more=bool(rows) and rows[-1]["sequence"] > 1)
