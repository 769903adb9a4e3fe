"""The client, blocking and async: where to connect, and the operations that name no existing cell."""

import io
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import httpx

from cellq.cell import AsyncCell, Cell, Operations, cell_task, transfer
from cellq.cell.locking import LockOptions
from cellq.feed import Feed
from cellq.filters import Filters, as_fields
from cellq.memory import AsyncMemory, Memory
from cellq.memory.session import Session, revoke_all
from cellq.methods import Awaiting, Blocking, Bound, operation, task
from cellq.models import (
    CellInfo,
    CellList,
    Change,
    ChangeList,
    HitList,
    HitPage,
    RawCellInfo,
    RawChange,
    RawTrashedCell,
    TrashedCell,
    TrashList,
    nothing,
    page_reader,
    reader,
    to_json,
    to_metadata,
)
from cellq.transports.base import Target
from cellq.transports.call import Call, key_for
from cellq.transports.connection import Connection
from cellq.work import Job, Work, take
from cellq_core.api.callers import DeleteCaller, DeletedCaller
from cellq_core.api.cells import CreateCell
from cellq_core.api.changes import GetChanges
from cellq_core.api.listing import FindCells, Order
from cellq_core.api.memory.names import TRUNK_NAME, agent_id
from cellq_core.api.queues import GetQueue, GetQueues
from cellq_core.api.retention import GetRetention, PutRetention, Retention
from cellq_core.api.search import MOST_HITS, Search
from cellq_core.api.shapes import Queue, QueueDetail, QueuePage
from cellq_core.api.trash import GetTrash
from cellq_core.errors import SetupError
from cellq_core.identity import DEFAULT_WORKSPACE, check_workspace, default_cell_id
from cellq_core.redis.address import is_redis_url, parse_address

DEFAULT_URL = "http://127.0.0.1:8080"

_CELL_PAGE = page_reader(CellList, "cells", CellInfo, "next_cursor")
_RAW_CELL_PAGE = page_reader(CellList, "cells", RawCellInfo, "next_cursor", raw=True)
_CHANGES = page_reader(ChangeList, "changes", Change, "cursor")
_RAW_CHANGES = page_reader(ChangeList, "changes", RawChange, "cursor", raw=True)
_TRASH = page_reader(TrashList, "cells", TrashedCell, "next_cursor")
_RAW_TRASH = page_reader(TrashList, "cells", RawTrashedCell, "next_cursor", raw=True)
_DELETED_CALLER, _RETENTION = reader(DeletedCaller), reader(Retention)
_HITS = reader(HitPage)
_QUEUES, _QUEUE = reader(QueuePage), reader(QueueDetail)
_FEED_PAGE = 100


def _check_http(url: str, api_key: str | None, workspace: str | None) -> None:
    # The URL and the key may hold secrets, so they stay out of these messages.
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        raise SetupError("The cellq URL has a bad host or port.") from None
    if parts.scheme not in ("http", "https") or not parts.host:
        raise SetupError(f"A cellq URL is a gateway's, like {DEFAULT_URL}, or Redis's, like redis://HOST.")
    if parts.userinfo or parts.query or parts.fragment:
        raise SetupError("A gateway's URL has no user, query or fragment; pass the key as api_key.")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise SetupError("The API key holds a character that no key has.")
    if workspace is not None:
        raise SetupError("Over HTTP the API key decides the workspace; `workspace` is for Redis URLs.")


def _changes(filters: Filters, limit: int, raw: bool, cursor: str, wait_seconds: float) -> Call[ChangeList]:
    request = GetChanges(**as_fields(filters), cursor=cursor, limit=limit, wait_seconds=wait_seconds)
    return Call("", request, _RAW_CHANGES if raw else _CHANGES)


class ClientOperations(Bound):
    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        workspace: str | None = None,
        timeout_seconds: float = 30,
        connect_seconds: float | None = None,
    ) -> None:
        """Nothing is sent until the first call.

        `url` is a gateway's or Redis's, by default `CELLQ_URL`. A gateway takes `api_key`, by default
        `CELLQ_API_KEY`; Redis takes a `workspace`. A call is retried for `timeout_seconds`, or only for
        `connect_seconds` while the server has never answered.
        """
        url = url or os.environ.get("CELLQ_URL") or DEFAULT_URL
        api_key = (os.environ.get("CELLQ_API_KEY", "") if api_key is None else api_key).strip()
        if is_redis_url(url):
            parse_address(url)
        else:
            _check_http(url, api_key, workspace)
        connect_seconds = timeout_seconds if connect_seconds is None else connect_seconds
        if not (timeout_seconds > 0 and connect_seconds > 0):
            raise SetupError("timeout_seconds and connect_seconds must be above 0.")
        workspace = DEFAULT_WORKSPACE if workspace is None else check_workspace(workspace)
        self._connection = Connection(Target(url, api_key, workspace, timeout_seconds, connect_seconds))
        self._sessions: set[Session] = set()

    def _session(self, agent: str, scopes: Sequence[str] | None) -> Session:
        return Session(self._connection, self._sessions, agent_id(agent), scopes)

    def cell(self, id: str) -> Operations:
        raise NotImplementedError

    def as_async(self) -> "AsyncClient":
        """An async client that shares this one's connection, and closes with it."""
        twin = AsyncClient.__new__(AsyncClient)
        twin._connection, twin._sessions = self._connection, self._sessions
        return twin

    @cell_task
    async def create(
        self,
        id: str | None = None,
        *,
        name: str | None = None,
        metadata: Any = None,
        kind: str = "session",
        caller_id: str | None = None,
        ttl_seconds: int | None = None,
        idle_seconds: int | None = None,
        idempotency_key: str | None = None,
    ) -> Operations:
        """Create a cell. Raises `CellExists`. A default id comes from the key, so a retry finds its cell."""
        key = key_for(idempotency_key)
        cell = self.cell(default_cell_id(key) if id is None else id)
        request = CreateCell(name, to_metadata(metadata), kind, caller_id, ttl_seconds, idle_seconds, cell.id)
        await self._connection.run(Call(cell.id, request, nothing, key))
        return cell

    @operation
    def list_cells(
        self,
        *,
        order: Order = "created",
        limit: int | None = None,
        cursor: str | None = None,
        raw: bool = False,
        **filters: Unpack[Filters],
    ) -> Call[CellList]:
        """Cells, by default sessions, from the latest. With `raw`, metadata stays JSON."""
        request = FindCells(**as_fields(filters), limit=limit, cursor=cursor or "", order=order)
        return Call("", request, _RAW_CELL_PAGE if raw else _CELL_PAGE)

    @operation
    def trash(
        self,
        *,
        id_prefix: str | None = None,
        caller_id: str | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        raw: bool = False,
    ) -> Call[TrashList]:
        """The cells that can be undeleted, from the one that was deleted last."""
        return Call("", GetTrash(id_prefix, caller_id, limit, cursor or ""), _RAW_TRASH if raw else _TRASH)

    @operation
    def delete_caller(
        self, caller_id: str, *, now: bool = False, idempotency_key: str | None = None
    ) -> Call[DeletedCaller]:
        """Delete an end user's cells, store items and memories. Only cells go to the trash."""
        return Call("", DeleteCaller(caller_id, now), _DELETED_CALLER, key_for(idempotency_key))

    @operation
    def retention(self, idle_seconds: int | None = None) -> Call[Retention]:
        """The workspace's default idle time; or with one, how many cells setting it would expire."""
        return Call("", GetRetention(idle_seconds), _RETENTION)

    @operation
    def set_retention(
        self, idle_seconds: int | None, *, idempotency_key: str | None = None
    ) -> Call[Retention]:
        """It holds for existing cells too, unless they have their own. None keeps cells for good."""
        return Call("", PutRetention(idle_seconds), _RETENTION, key_for(idempotency_key))

    @operation
    def changes(
        self,
        cursor: str | None = None,
        *,
        limit: int = 100,
        wait_seconds: float = 0,
        raw: bool = False,
        **filters: Unpack[Filters],
    ) -> Call[ChangeList]:
        """A page of the cells that changed after the cursor: all without one, and none from "now"."""
        return _changes(filters, limit, raw, cursor or "", wait_seconds)

    @task
    async def feed(
        self, cursor: str | None = None, *, follow: bool = True, raw: bool = False, **filters: Unpack[Filters]
    ) -> Feed:
        """Those changes one by one: through any outage until the client closes, or else until caught up."""
        ask = partial(_changes, filters, _FEED_PAGE, raw)
        return await Feed(self._connection, ask, cursor or "", follow).open()

    @task
    async def search(
        self,
        query: str,
        *,
        limit: int | None = 20,
        cursor: str | None = None,
        event_type: str | None = None,
        **filters: Unpack[Filters],
    ) -> HitList:
        """Events with all these words and "quoted phrases", from the cell that changed last.

        It gives `limit` hits if there are so many, and with None all.
        """
        hits, seen = HitList(), set[tuple[str, int]]()
        while True:
            room = MOST_HITS if limit is None else min(limit - len(hits), MOST_HITS)
            request = Search(
                **as_fields(filters), q=query, event_type=event_type, limit=room, cursor=cursor or ""
            )
            page = await self._connection.run(Call("", request, _HITS))
            # A cell that changes meanwhile comes again.
            hits += (hit for hit in page.hits if (hit.cell_id, hit.sequence) not in seen)
            seen.update((hit.cell_id, hit.sequence) for hit in page.hits)
            hits.unread_cells = tuple(dict.fromkeys((*hits.unread_cells, *page.unread_cells)))
            hits.next_cursor = cursor = page.next_cursor
            if cursor is None or len(hits) == limit:
                return hits

    def work(self, queue: str, **options: Unpack[LockOptions]) -> Work:
        """The queue's cells as they become due, until the client closes or none comes in `wait_seconds`."""
        return Work(partial(take, self._connection, queue, **options))

    @task
    async def take(self, queue: str, **options: Unpack[LockOptions]) -> Job | None:
        """One such job, or None. By default it does not wait."""
        return await take(self._connection, queue, **LockOptions(wait_seconds=0) | options)

    @task
    async def queues(self) -> list[Queue]:
        """The counts of each queue that has a wake-up."""
        queues: list[Queue] = []
        while True:
            page = await self._connection.run(
                Call("", GetQueues(queues[-1].queue if queues else None), _QUEUES)
            )
            queues += page.queues
            if not page.has_more:
                return queues

    @operation
    def queue(self, name: str) -> Call[QueueDetail]:
        return Call("", GetQueue(name), _QUEUE)

    @cell_task
    async def import_cell(
        self,
        source: transfer.File | Mapping[str, Any],
        id: str | None = None,
        *,
        progress: transfer.Progress | None = None,
        idempotency_key: str | None = None,
    ) -> Operations:
        """Create a cell from an export: a path or a binary file, read in bounded memory, or a document."""
        file = io.BytesIO(to_json(source)) if isinstance(source, Mapping) else source
        key = key_for(idempotency_key)
        return self.cell(await transfer.import_from(self._connection, id, file, key, progress))

    @task
    async def flush(self) -> None:
        """Wait until every enqueued event is durable, or raise what stopped some."""
        await self._connection.channel().queue.flush()

    @task
    async def close(self) -> None:
        """Flush, revoke the client's memory sessions, end its streams and close its connections."""
        await revoke_all(self._sessions)
        await self._connection.close()


class Client(ClientOperations, Blocking):
    """A blocking client. Threads can share one, and a forked child can go on using it."""

    def cell(self, id: str) -> Cell:
        return Cell(self._connection, id)

    def memory(
        self,
        agent: str = "default-agent",
        *,
        caller_id: str | None = None,
        scopes: Sequence[str] | None = None,
    ) -> Memory:
        """The workspace's long-term memory, as this agent, and for this end user."""
        return Memory(self._session(agent, scopes), TRUNK_NAME, caller_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(ClientOperations, Awaiting):
    """A client for asyncio. It can be made outside an event loop, and used from more than one."""

    def cell(self, id: str) -> AsyncCell:
        return AsyncCell(self._connection, id)

    def memory(
        self,
        agent: str = "default-agent",
        *,
        caller_id: str | None = None,
        scopes: Sequence[str] | None = None,
    ) -> AsyncMemory:
        """The workspace's long-term memory, as this agent, and for this end user."""
        return AsyncMemory(self._session(agent, scopes), TRUNK_NAME, caller_id)

    async def aclose(self) -> None:
        await self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
