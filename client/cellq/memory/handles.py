"""What an agent can do with its workspace's memories. Input is checked before anything is sent."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar, get_args

import msgspec
from msgspec import Raw

from cellq.memory.models import MemoryHit, MemoryRecord, read_hits
from cellq.memory.session import Session
from cellq.methods import Awaiting, Blocking, Bound, task
from cellq.models import field_reader, nothing, reader, to_metadata
from cellq.transports.call import HttpRequest, body, check, key_for, segment
from cellq_core.api.memory import commands
from cellq_core.api.memory.commands import DEFAULT_TYPE, Filter, Strategy
from cellq_core.api.memory.directory import ReserveBranch
from cellq_core.api.memory.names import TRUNK_ID, is_uuid
from cellq_core.api.memory.shapes import Diff, MemoryBranch, Merged, Synced
from cellq_core.errors import CellqError, InvalidRequest
from cellq_core.identity import check_label

T = TypeVar("T")

_MEMORY_ID = field_reader("memory_id", str)
_TRANSACTION_ID = field_reader("tx_id", str)
_RECORD, _RECORDS = reader(MemoryRecord), reader(list[MemoryRecord])
_BRANCH, _BRANCHES = reader(MemoryBranch), reader(list[MemoryBranch])
_DIFF, _MERGED, _SYNCED = reader(Diff), reader(Merged), reader(Synced)


def _memory_path(memory_id: str) -> str:
    if not (isinstance(memory_id, str) and is_uuid(memory_id)):
        raise InvalidRequest("A memory's id is a UUID, and this is not one.")
    return f"/v1/memories/{memory_id}"


def _reference(branch: str | MemoryBranch) -> str:
    reference = branch.id if isinstance(branch, MemoryBranch) else branch
    return check_label("branch", reference, commands.LABEL_BYTES)


def _branch_path(branch: str | MemoryBranch, rest: str = "") -> str:
    return f"/v1/branches/{segment(_reference(branch))}{rest}"


class _OnBranch(Bound):
    def __init__(self, session: Session, branch: str) -> None:
        self._session, self._connection = session, session.connection
        self.agent_id, self.branch = session.agent_id, branch

    def _get(
        self, path: str, read: Callable[[bytes], T], query: Mapping[str, Any] | None = None
    ) -> Coroutine[Any, Any, T]:
        return self._session.run(
            HttpRequest("GET", path, query={"branch": self.branch, **(query or {})}), read
        )

    def _write(
        self, method: str, path: str, read: Callable[[bytes], T], key: str | None, /, **fields: object
    ) -> Coroutine[Any, Any, T]:
        request = HttpRequest(method, path, body(**fields) if fields else b"", {"branch": self.branch})
        return self._session.run(request, read, key_for(key))

    def _memories_path(self) -> str:
        return "/v1/memories"

    @task
    async def remember(
        self,
        content: str,
        *,
        type: str = DEFAULT_TYPE,
        tags: Sequence[str] = (),
        metadata: Any = None,
        session_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> str:
        """Store a memory, or in a transaction stage it, and return its id."""
        if isinstance(tags, str):
            raise InvalidRequest("`tags` is a list of strings, not one string.")
        json = to_metadata(metadata)
        check(
            commands.Remember(commands.NewMemory(TRUNK_ID, content, type, list(tags), json, None, session_id))
        )
        about = {"type": type, "tags": list(tags), "metadata": Raw(json), "session_id": session_id}
        return await self._write(
            "POST", self._memories_path(), _MEMORY_ID, idempotency_key, content=content, **about
        )


class TransactionOperations(_OnBranch):
    """Memories that appear together or not at all. A `with` block commits, or on an error rolls back."""

    def __init__(self, session: Session, branch: str, id: str | None) -> None:
        super().__init__(session, branch)
        self.id = id
        self._ended = False

    def _path(self, rest: str) -> str:
        if self.id is None:
            raise InvalidRequest("The transaction has not begun: use it in a `with` block, or call begin().")
        return f"/v1/tx/{segment(self.id)}/{rest}"

    def _memories_path(self) -> str:
        return self._path("memories")

    @task
    async def begin(self) -> str:
        """Begin the transaction, unless it has an id already, and return its id."""
        self.id = self.id or await self._write("POST", "/v1/tx", _TRANSACTION_ID, None)
        return self.id

    @task
    async def commit(self, *, idempotency_key: str | None = None) -> None:
        await self._end("commit", idempotency_key)

    @task
    async def rollback(self) -> None:
        await self._end("rollback", None)

    async def _end(self, how: str, key: str | None) -> None:
        await self._write("POST", self._path(how), nothing, key)
        self._ended = True

    async def _leave(self, failed: bool) -> None:
        if not self._ended and failed:
            # The block's own exception matters more, and an abandoned transaction expires.
            with suppress(CellqError):
                await self._end("rollback", None)
        elif not self._ended:
            await self._end("commit", None)


class MemoryOperations(_OnBranch):
    """One agent's way to one branch. Making it sends nothing."""

    def on(self, branch: str | MemoryBranch) -> Self:
        """The same agent and session, on the branch with this id or name."""
        return type(self)(self._session, _reference(branch))

    @task
    async def search(
        self,
        query: str,
        *,
        top_k: int = 10,
        semantic: bool = True,
        type: str | None = None,
        tag: str | Sequence[str] | None = None,
        session_id: str | None = None,
        agent_id: str | None = None,
    ) -> list[MemoryHit]:
        """The best matches for plain text, by keywords and, unless `semantic` is false, by meaning."""
        wanted = Filter(type, tag if isinstance(tag, str | None) else list(tag), session_id, agent_id)
        check(commands.SearchMemories(query, top_k, wanted))
        asked = {"q": query, "top_k": top_k, "semantic": bool(semantic)}
        return await self._get("/v1/memories/search", read_hits, asked | msgspec.structs.asdict(wanted))

    @task
    async def recall(self, memory_id: str) -> MemoryRecord:
        """Raises `MemoryNotFound`."""
        return await self._get(_memory_path(memory_id), _RECORD)

    @task
    async def memories(
        self,
        *,
        limit: int | None = None,
        offset: int = 0,
        type: str | None = None,
        tag: str | Sequence[str] | None = None,
        session_id: str | None = None,
        agent_id: str | None = None,
    ) -> list[MemoryRecord]:
        """Memories, newest first."""
        wanted = Filter(type, tag if isinstance(tag, str | None) else list(tag), session_id, agent_id)
        check(commands.ListMemories(wanted, limit, offset))
        asked = {"limit": limit, "offset": offset, **msgspec.structs.asdict(wanted)}
        return [] if limit == 0 else await self._get("/v1/memories", _RECORDS, asked)

    @task
    async def update(self, memory_id: str, content: str, *, idempotency_key: str | None = None) -> None:
        """Replace a memory's content, and erase the old one."""
        path = _memory_path(memory_id)
        check(commands.EditMemory(memory_id, content))
        await self._write("PATCH", path, nothing, idempotency_key, content=content)

    @task
    async def forget(self, memory_id: str, *, idempotency_key: str | None = None) -> None:
        """Erase a memory from this branch."""
        await self._write("DELETE", _memory_path(memory_id), nothing, idempotency_key)

    @task
    async def create_branch(self, name: str, *, idempotency_key: str | None = None) -> MemoryBranch:
        """Fork this branch. `on` then reads and writes the new one."""
        check(ReserveBranch("", name, self.branch))
        request = HttpRequest("POST", "/v1/branches", body(name=name, **{"from": self.branch}), slow=True)
        return await self._session.run(request, _BRANCH, key_for(idempotency_key))

    @task
    async def branches(self) -> list[MemoryBranch]:
        return await self._session.run(HttpRequest("GET", "/v1/branches"), _BRANCHES)

    @task
    async def get_branch(self, branch: str) -> MemoryBranch:
        """The branch with this id or name. Raises `BranchNotFound`."""
        path = f"/v1/branches/by-name/{segment(_reference(branch))}"
        return await self._session.run(HttpRequest("GET", path), _BRANCH)

    @task
    async def delete_branch(self, branch: str | MemoryBranch, *, idempotency_key: str | None = None) -> None:
        await self._session.run(
            HttpRequest("DELETE", _branch_path(branch)), nothing, key_for(idempotency_key)
        )

    @task
    async def diff(self, branch: str | MemoryBranch) -> Diff:
        """How `branch` differs from this one: `added` is there and not here."""
        request = HttpRequest("GET", _branch_path(branch, "/diff"), query={"target": self.branch}, slow=True)
        return await self._session.run(request, _DIFF)

    @task
    async def merge(
        self,
        branch: str | MemoryBranch,
        strategy: Strategy | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Merged:
        """Merge `branch` into this one. In a conflict, `theirs` is that branch and `ours` is this."""
        if strategy not in (None, *get_args(Strategy)):
            raise InvalidRequest(f"A merge's strategy is one of {', '.join(get_args(Strategy))}, or None.")
        request = HttpRequest(
            "POST", _branch_path(branch, "/merge"), body(target=self.branch, strategy=strategy), slow=True
        )
        return await self._session.run(request, _MERGED, key_for(idempotency_key))

    @task
    async def sync(self) -> Synced:
        """Wait until the bucket alone holds every branch."""
        return await self._session.run(HttpRequest("POST", "/v1/sync", slow=True), _SYNCED)

    @task
    async def close(self) -> None:
        """Revoke the session, which the handles from `on` share. Closing the client does this too."""
        await self._session.close()


class Transaction(TransactionOperations, Blocking):
    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._finish(self._leave(kind is not None))


class AsyncTransaction(TransactionOperations, Awaiting):
    async def __aenter__(self) -> Self:
        await self.begin()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await self._leave(kind is not None)


class Memory(MemoryOperations, Blocking):
    def transaction(self, id: str | None = None) -> Transaction:
        """A new transaction on this branch, or with `id` one that has begun."""
        return Transaction(self._session, self.branch, id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncMemory(MemoryOperations, Awaiting):
    def transaction(self, id: str | None = None) -> AsyncTransaction:
        """A new transaction on this branch, or with `id` one that has begun."""
        return AsyncTransaction(self._session, self.branch, id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
