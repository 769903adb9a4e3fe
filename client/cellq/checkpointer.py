"""Saves an agent's working state by thread.

A thread is a cell of kind `thread` with the thread's id, and its state is one KV value there. So the
cell's checkpoints, restores and forks apply to the state too. A cell of another kind is never touched.

A state that a checkpointer has loaded or saved, and that someone else then erases, is not saved again.
"""

from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from cellq import ops
from cellq.adapters.base import info_of
from cellq.adapters.erasure import REDACTED, Seen
from cellq.client import AsyncClient, Client, ClientOperations
from cellq.methods import Awaiting, Blocking, Bound, task
from cellq.models import CellInfo
from cellq_core.errors import CellExists, CellNotFound, Conflict, InvalidRequest, SequenceConflict
from cellq_core.identity import check_id
from cellq_core.json import jsontext

_KIND = "thread"
_STATE_KEY = "agent_state"


class Todo(Struct, forbid_unknown_fields=True):
    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


class AgentState(Struct, forbid_unknown_fields=True):
    """Todos can be given as dicts. Everything else is any JSON."""

    todos: list[Todo] = []
    files: dict[str, Any] = {}
    scratchpad: Any = msgspec.field(default_factory=dict)
    pending_interrupts: list[Any] = []

    def __post_init__(self) -> None:
        self.todos = [Todo(**todo) if isinstance(todo, dict) else todo for todo in self.todos]


def _read(fields: Any) -> AgentState:
    try:
        return msgspec.convert(fields, AgentState)
    except ValueError as error:
        raise InvalidRequest(f"This is not an agent's state: {error}.") from None


def _write(state: AgentState) -> bytes:
    fields = msgspec.structs.asdict(state) | {"todos": msgspec.to_builtins(state.todos)}
    # What could not be loaded again is refused now.
    _read(fields)
    return jsontext.dumps(fields)


class _Threads(Bound):
    def __init__(self, client: ClientOperations) -> None:
        self._client = client.as_async()
        # When each thread's cell was created. A cell that is cleared counts as created again.
        self._seen = Seen[datetime]()

    async def _stored(self, info: CellInfo | None) -> Any:
        """The state's fields, or None."""
        if info and info.kind == _KIND:
            with suppress(CellNotFound):
                if (fields := await self._client.cell(info.id).get(_STATE_KEY)) != REDACTED:
                    return fields
        return None

    @task
    async def save_state(self, thread_id: str, state: AgentState) -> None:
        """Raises `Conflict` if the thread was erased since this checkpointer last loaded or saved it."""
        cell, value = self._client.cell(thread_id), Raw(_write(state))
        while True:
            info, seen = await info_of(cell), self._seen.get(thread_id)
            if info and info.kind != _KIND:
                raise CellExists(
                    f"The cell {thread_id!r} is of kind {info.kind!r}, so it cannot be a thread."
                )
            if seen and not (info and info.created_at == seen and await self._stored(info) is not None):
                raise Conflict(f"The thread {thread_id!r} has been erased. Load it again before you save it.")
            with suppress(CellExists, SequenceConflict):
                if info is None:
                    await self._client.create(thread_id, kind=_KIND)
                    continue
                await cell.commit([ops.set(_STATE_KEY, value)], expected_updated_at=info.updated_at)
                return self._seen.note(thread_id, info.created_at)

    @task
    async def load_state(self, thread_id: str) -> AgentState | None:
        info = await info_of(self._client.cell(thread_id))
        if info is None or (fields := await self._stored(info)) is None:
            self._seen.pop(thread_id, None)
            return None
        self._seen.note(thread_id, info.created_at)
        return _read(fields)

    @task
    async def delete_thread(self, thread_id: str) -> None:
        """Succeeds also if there is no such thread."""
        cell = self._client.cell(thread_id)
        if (info := await info_of(cell)) and info.kind == _KIND:
            with suppress(CellNotFound):
                await cell.delete()
        self._seen.pop(thread_id, None)

    @task
    async def list_threads(self) -> list[str]:
        """The threads' ids, newest first."""
        return [cell.id for cell in await self._client.list_cells(kind=_KIND)]


class Checkpointer(_Threads, Blocking):
    def __init__(self, client: Client) -> None:
        super().__init__(client)


class AsyncCheckpointer(_Threads, Awaiting):
    def __init__(self, client: AsyncClient) -> None:
        super().__init__(client)


class InMemoryCheckpointer:
    """A `Checkpointer` with no server, for tests. It accepts and refuses the same ids and states."""

    def __init__(self) -> None:
        self._states: dict[str, bytes] = {}

    def save_state(self, thread_id: str, state: AgentState) -> None:
        self._states[check_id(thread_id)] = _write(state)

    def load_state(self, thread_id: str) -> AgentState | None:
        saved = self._states.get(check_id(thread_id))
        return None if saved is None else _read(jsontext.loads(saved))

    def delete_thread(self, thread_id: str) -> None:
        self._states.pop(check_id(thread_id), None)

    def list_threads(self) -> list[str]:
        return list(self._states)[::-1]
