"""What an agent can do with its workspace's memories. Input is checked before anything is sent."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Self, TypeVar, Unpack, get_args
from uuid import uuid4

from msgspec import Raw

from cellq.filters import as_time
from cellq.memory import direct
from cellq.memory.filters import MemoryFilters, read_filters
from cellq.memory.models import MemoryHit, MemoryRecord, read_hits
from cellq.memory.session import Session
from cellq.methods import Awaiting, Blocking, Bound, task
from cellq.models import field_reader, nothing, reader, to_metadata
from cellq.transports.call import HttpRequest, body, check, key_for, segment
from cellq_core.api.base import Read, Write, check_filter
from cellq_core.api.listing import bound_ms
from cellq_core.api.memory import commands
from cellq_core.api.memory.commands import DEFAULT_TYPE, Strategy
from cellq_core.api.memory.directory import ReserveBranch
from cellq_core.api.memory.names import is_uuid
from cellq_core.api.memory.shapes import Diff, MemoryBranch, Merged, Synced
from cellq_core.errors import CellqError, InvalidRequest
from cellq_core.identity import check_label
from cellq_core.memory.branches import Branches

T = TypeVar("T")

_MEMORY_ID = field_reader("memory_id", str)
_TRANSACTION_ID = field_reader("tx_id", str)
_DELETED = field_reader("deleted", int)
_RECORD, _RECORDS = reader(MemoryRecord), reader(list[MemoryRecord])
_BRANCH, _BRANCHES = reader(MemoryBranch), reader(list[MemoryBranch])
_DIFF, _MERGED, _SYNCED = reader(Diff), reader(Merged), reader(Synced)


def _checked_id(memory_id: str) -> str:
    if not (isinstance(memory_id, str) and is_uuid(memory_id)):
        raise InvalidRequest("A memory's id is a UUID, and this is not one.")
    return memory_id.lower()


def _reference(branch: str | MemoryBranch) -> str:
    reference = branch.id if isinstance(branch, MemoryBranch) else branch
    return check_label("branch", reference, commands.LABEL_BYTES)


def _branch_path(branch: str | MemoryBranch, rest: str = "") -> str:
    return f"/v1/branches/{segment(_reference(branch))}{rest}"


class _OnBranch(Bound):
    def __init__(self, session: Session, branch: str, caller_id: str | None) -> None:
        check_filter("caller_id", caller_id)
        self._session, self._connection = session, session.connection
        self.agent_id, self.branch, self.caller_id = session.agent_id, branch, caller_id

    def _run(
        self, op: Write | Read, request: HttpRequest, read: Callable[[bytes], T], key: str | None = None
    ) -> Coroutine[Any, Any, T]:
        """Run a command on the branch, or have the gateway do so."""
        check(op)
        request.query = {"branch": self.branch, **(request.query or {})}
        request.direct = direct.on_branch(self.branch, op, semantic=bool(request.query.get("semantic")))
        return self._session.run(request, read, key_for(key) if isinstance(op, Write) else None)

    def _storing(self, memory: commands.NewMemory) -> tuple[Write, str]:
        return commands.Remember(memory), "/v1/memories"

    @task
    async def remember(
        self,
        content: str,
        *,
        type: str = DEFAULT_TYPE,
        tags: Sequence[str] = (),
        metadata: Any = None,
        session_id: str | None = None,
        caller_id: str | None = None,
        occurred_at: datetime | None = None,
        ttl_seconds: int | None = None,
        idempotency_key: str | None = None,
    ) -> str:
        """Store a memory, or in a transaction stage it, and return its id."""
        if isinstance(tags, str):
            raise InvalidRequest("`tags` is a list of strings, not one string.")
        json, time = (
            to_metadata(metadata),
            None if occurred_at is None else as_time("occurred_at", occurred_at),
        )
        about: dict[str, Any] = {
            "content": content,
            "type": type,
            "tags": list(tags),
            "ttl_seconds": ttl_seconds,
        }
        about |= {
            "session_id": session_id or None,
            "caller_id": self.caller_id if caller_id is None else caller_id,
        }
        occurred_ms = bound_ms("occurred_at", time)
        op, path = self._storing(
            commands.NewMemory(
                str(uuid4()), metadata=json, agent_id=self.agent_id, occurred_ms=occurred_ms, **about
            )
        )
        check(op)
        request = HttpRequest("POST", path, body(metadata=Raw(json), occurred_at=time, **about))
        return await self._run(op, request, _MEMORY_ID, idempotency_key)


class TransactionOperations(_OnBranch):
    """Memories that appear together or not at all. A `with` block commits, or on an error rolls back."""

    def __init__(self, session: Session, branch: str, caller_id: str | None, id: str | None) -> None:
        super().__init__(session, branch, caller_id)
        self.id = id
        self._ended = False

    def _begun(self) -> str:
        if self.id is None:
            raise InvalidRequest("The transaction has not begun: use it in a `with` block, or call begin().")
        return self.id

    def _storing(self, memory: commands.NewMemory) -> tuple[Write, str]:
        stage = commands.Stage(memory, transaction=self._begun(), agent_id=self.agent_id)
        return stage, f"/v1/tx/{segment(self._begun())}/memories"

    @task
    async def begin(self) -> str:
        """Begin the transaction, unless it has an id already, and return its id."""
        # The gateway, or `direct`, gives it its time.
        op = commands.Begin(0, transaction=str(uuid4()), agent_id=self.agent_id)
        self.id = self.id or await self._run(op, HttpRequest("POST", "/v1/tx"), _TRANSACTION_ID)
        return self.id

    @task
    async def commit(self, *, idempotency_key: str | None = None) -> None:
        await self._end("commit", idempotency_key)

    @task
    async def rollback(self) -> None:
        await self._end("rollback", None)

    async def _end(self, how: str, key: str | None) -> None:
        id, agent = self._begun(), self.agent_id
        op = (
            commands.CommitStaged.of(id, agent)
            if how == "commit"
            else commands.Rollback(transaction=id, agent_id=agent)
        )
        await self._run(op, HttpRequest("POST", f"/v1/tx/{segment(id)}/{how}"), nothing, key)
        self._ended = True

    async def _leave(self, failed: bool) -> None:
        if not self._ended and failed:
            # The block's own exception matters more, and an abandoned transaction expires.
            with suppress(CellqError):
                await self._end("rollback", None)
        elif not self._ended:
            await self._end("commit", None)


class MemoryOperations(_OnBranch):
    """One agent's way to one branch, and with a `caller_id` to one end user's part of it."""

    def on(self, branch: str | MemoryBranch) -> Self:
        """The same agent, caller and session, on the branch with this id or name."""
        return type(self)(self._session, _reference(branch), self.caller_id)

    def _at(self, method: str, memory_id: str, data: bytes = b"", **query: str | None) -> HttpRequest:
        return HttpRequest(method, f"/v1/memories/{memory_id}", data, {"caller_id": self.caller_id, **query})

    def _on_branches(
        self,
        request: HttpRequest,
        work: Callable[[Branches, str | None], Awaitable[object]],
        read: Callable[[bytes], T],
        key: str | None = None,
    ) -> Coroutine[Any, Any, T]:
        request.direct = direct.on_branches(work)
        return self._session.run(request, read, key)

    @task
    async def search(
        self, query: str, *, top_k: int = 10, semantic: bool = True, **filters: Unpack[MemoryFilters]
    ) -> list[MemoryHit]:
        """The best matches for plain text, by keywords and, unless `semantic` is false, by meaning."""
        wanted, asked = read_filters(filters, self.caller_id)
        asked |= {"q": query, "top_k": top_k, "semantic": bool(semantic)}
        request = HttpRequest("GET", "/v1/memories/search", query=asked)
        return await self._run(commands.SearchMemories(query, top_k, wanted), request, read_hits)

    @task
    async def recall(self, memory_id: str) -> MemoryRecord:
        """Raises `MemoryNotFound`."""
        op = commands.GetMemory(_checked_id(memory_id), self.caller_id)
        return await self._run(op, self._at("GET", op.id), _RECORD)

    @task
    async def memories(
        self, *, limit: int | None = None, offset: int = 0, **filters: Unpack[MemoryFilters]
    ) -> list[MemoryRecord]:
        """Memories, newest first."""
        wanted, asked = read_filters(filters, self.caller_id)
        check(op := commands.ListMemories(wanted, limit, offset))
        request = HttpRequest("GET", "/v1/memories", query=asked | {"limit": limit, "offset": offset})
        return [] if limit == 0 else await self._run(op, request, _RECORDS)

    @task
    async def update(
        self,
        memory_id: str,
        content: str,
        *,
        expected_version: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Replace a memory's content, and erase the old one.

        Raises `MemoryChanged` if the memory is not at `expected_version`, and `Forbidden` if it is shared and
        the handle has a caller.
        """
        op = commands.EditMemory(
            _checked_id(memory_id),
            content,
            None,
            self.caller_id,
            expected_version=expected_version,
            own_only=True,
        )
        check(op)
        request = self._at("PATCH", op.id, body(content=content), expected_version=expected_version)
        await self._run(op, request, nothing, idempotency_key)

    @task
    async def forget(
        self, memory_id: str, *, expected_version: str | None = None, idempotency_key: str | None = None
    ) -> None:
        """Erase a memory from this branch. It is refused where `update` is."""
        op = commands.DeleteMemory(
            _checked_id(memory_id), self.caller_id, expected_version=expected_version, own_only=True
        )
        await self._run(
            op, self._at("DELETE", op.id, expected_version=expected_version), nothing, idempotency_key
        )

    @task
    async def forget_all(
        self, *, idempotency_key: str | None = None, **filters: Unpack[MemoryFilters]
    ) -> int:
        """Erase this branch's memories that fit, and count them. With a caller, only that caller's own."""
        wanted, asked = read_filters(filters, self.caller_id)
        request = HttpRequest("DELETE", "/v1/memories", query=asked, slow=True)
        return await self._run(commands.DeleteMemories(wanted), request, _DELETED, idempotency_key)

    @task
    async def create_branch(self, name: str, *, idempotency_key: str | None = None) -> MemoryBranch:
        """Fork this branch. `on` then reads and writes the new one."""
        check(ReserveBranch("", name, self.branch))
        request = HttpRequest("POST", "/v1/branches", body(name=name, **{"from": self.branch}), slow=True)
        return await self._on_branches(
            request, lambda them, key: them.create(name, self.branch, key), _BRANCH, key_for(idempotency_key)
        )

    @task
    async def branches(self) -> list[MemoryBranch]:
        return await self._on_branches(
            HttpRequest("GET", "/v1/branches"), lambda them, _: them.all(), _BRANCHES
        )

    @task
    async def get_branch(self, branch: str) -> MemoryBranch:
        """The branch with this id or name. Raises `BranchNotFound`."""
        name = _reference(branch)
        request = HttpRequest("GET", f"/v1/branches/by-name/{segment(name)}")
        return await self._on_branches(request, lambda them, _: them.find(name), _BRANCH)

    @task
    async def delete_branch(self, branch: str | MemoryBranch, *, idempotency_key: str | None = None) -> None:
        request, name = HttpRequest("DELETE", _branch_path(branch)), _reference(branch)
        await self._on_branches(
            request, lambda them, key: them.delete(name, key), nothing, key_for(idempotency_key)
        )

    @task
    async def diff(self, branch: str | MemoryBranch, *, caller_id: str | None = None) -> Diff:
        """How `branch` differs from this one, and what merging it would do: `added` is there and not here."""
        check(op := commands.ReadFingerprints(self.caller_id if caller_id is None else caller_id))
        asked = {"target": self.branch, "caller_id": op.caller_id}
        request = HttpRequest("GET", _branch_path(branch, "/diff"), query=asked, slow=True)
        return await self._on_branches(
            request, lambda them, _: them.diff(_reference(branch), self.branch, op.caller_id), _DIFF
        )

    @task
    async def merge(
        self,
        branch: str | MemoryBranch,
        strategy: Strategy | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Merged:
        """Merge `branch` into this one, for every caller. In a conflict, `theirs` is that branch."""
        if strategy not in (None, *get_args(Strategy)):
            raise InvalidRequest(f"A merge's strategy is one of {', '.join(get_args(Strategy))}, or None.")
        request = HttpRequest(
            "POST", _branch_path(branch, "/merge"), body(target=self.branch, strategy=strategy), slow=True
        )
        return await self._on_branches(
            request,
            lambda them, key: them.merge(_reference(branch), self.branch, strategy, key),
            _MERGED,
            key_for(idempotency_key),
        )

    @task
    async def sync(self) -> Synced:
        """Wait until the bucket alone holds every branch."""
        request = HttpRequest("POST", "/v1/sync", slow=True)
        return await self._on_branches(request, lambda them, _: them.back_up(), _SYNCED)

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
        return Transaction(self._session, self.branch, self.caller_id, id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncMemory(MemoryOperations, Awaiting):
    def transaction(self, id: str | None = None) -> AsyncTransaction:
        """A new transaction on this branch, or with `id` one that has begun."""
        return AsyncTransaction(self._session, self.branch, self.caller_id, id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
