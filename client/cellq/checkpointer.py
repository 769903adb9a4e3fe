"""Saves an agent's working state by thread.

A thread is a cell of kind `thread` with the thread's id, and its state is one KV value there. So the
cell's checkpoints, restores and forks apply to the state too. A cell of another kind is never touched.
"""

from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from cellq import ops
from cellq.client import AsyncClient, Client, ClientOperations
from cellq.methods import Awaiting, Blocking, Bound, task
from cellq_core.errors import CellExists, CellNotFound, InvalidRequest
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

    async def _kind(self, thread_id: str) -> str | None:
        try:
            return (await self._client.cell(thread_id).info()).kind
        except CellNotFound:
            return None

    @task
    async def save_state(self, thread_id: str, state: AgentState) -> None:
        value = Raw(_write(state))
        while (kind := await self._kind(thread_id)) is None:
            with suppress(CellExists):
                await self._client.create(thread_id, kind=_KIND)
        if kind != _KIND:
            raise CellExists(f"The cell {thread_id!r} is of kind {kind!r}, so it cannot be a thread.")
        # The cell may be gone again by now, and a plain write would bring it back as a session.
        await self._client.cell(thread_id).commit([ops.set(_STATE_KEY, value)], create=ops.create(kind=_KIND))

    @task
    async def load_state(self, thread_id: str) -> AgentState | None:
        try:
            fields = await self._client.cell(thread_id).get(_STATE_KEY)
        except CellNotFound:
            return None
        return _read(fields) if fields is not None and await self._kind(thread_id) == _KIND else None

    @task
    async def delete_thread(self, thread_id: str) -> None:
        """Succeeds also if there is no such thread."""
        if await self._kind(thread_id) == _KIND:
            with suppress(CellNotFound):
                await self._client.cell(thread_id).delete()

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
