"""A cell as a whole: its life from creation to deletion."""

import re
from collections.abc import AsyncIterator
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import (
    CELL,
    CELLS,
    Asked,
    GatewayRequest,
    Read,
    Request,
    Steps,
    Write,
    check_count,
    check_filter,
    declare,
    recast,
)
from cellq_core.api.forms import Metadata
from cellq_core.api.keys import TokenScope, check_token_types
from cellq_core.api.kv import check_kv_key
from cellq_core.api.listing import bound_ms
from cellq_core.api.preemption import IfLocked, as_asked, if_locked
from cellq_core.api.shapes import CellResult, Done, IssuedToken
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.identity import check_id, check_label, check_text, default_cell_id
from cellq_core.json import jsontext

_KEY_WITH_ID = re.compile(r"new-cell-([0-9a-f-]{36})")


def new_cell(given: str | None, key: str | None) -> tuple[str, str | None]:
    """The id of a cell to create, and the idempotency key to create it with."""
    if given is not None:
        return check_id(given), key
    if key is None:
        # If the outcome is unknown, the caller retries with this key, which must lead to the same cell.
        cell = default_cell_id(None)
        return cell, f"new-cell-{cell}"
    return (match[1] if (match := _KEY_WITH_ID.fullmatch(key)) else default_cell_id(key)), key


def _check_description(name: str | None, metadata: bytes | None, ttl_seconds: int | None) -> None:
    check_text("name", name or "", limits.TEXT_BYTES)
    check_count("ttl_seconds", ttl_seconds, 1, limits.TTL_SECONDS)
    if len(metadata or b"") > limits.METADATA_BYTES:
        raise TooLarge(f"The metadata is over {limits.METADATA_BYTES // 2**20} MiB.")


class Defaults(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a write gives its cell: a caller if that has none, and an idle time unless it has a longer one."""

    caller_id: str | None = None
    idle_seconds: int | None = None

    def check(self) -> None:
        check_filter("caller_id", self.caller_id)
        check_count("idle_seconds", self.idle_seconds, 1, limits.TTL_SECONDS)


class Create(Write, tag="create"):
    """Answers `CellResult`."""

    name: str | None = None
    metadata: Metadata = b"{}"
    kind: str = "session"
    caller_id: str | None = None
    ttl_seconds: int | None = None
    idle_seconds: int | None = None

    def check(self) -> None:
        _check_description(self.name, self.metadata, self.ttl_seconds)
        Defaults(None, self.idle_seconds).check()
        if check_label("kind", self.kind, limits.ID_BYTES) == "*":
            raise InvalidRequest("A kind cannot be '*', which lists every kind.")
        check_text("caller_id", self.caller_id or "", limits.ID_BYTES)

    def request(self) -> object:
        return replace(self, metadata=jsontext.canonical(self.metadata))


@declare("create_cell", "POST", CELLS, CellResult, status=201)
class CreateCell(Steps):
    """Create a cell."""

    name: str | None = None
    metadata: Metadata = b"{}"
    kind: str = "session"
    caller_id: str | None = None
    ttl_seconds: int | None = None
    idle_seconds: int | None = None
    id: str | None = None

    def check(self) -> None:
        recast(self, Create).check()

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        cell, key = new_cell(self.id, asked.key)
        yield await asked.sender.send(asked.workspace, cell, recast(self, Create), key)


@declare("get_cell", "GET", CELL, CellResult)
class GetCell(Read, tag="get_cell"):
    """Describe a cell."""


@declare("patch_cell", "PATCH", CELL, CellResult)
class Patch(Write, tag="patch"):
    """Change a cell's name, metadata, summary, caller, time to live or idle time."""

    name: str | None = None
    metadata: Metadata | None = None
    summary: str | UnsetType | None = UNSET
    ttl_seconds: int | UnsetType | None = UNSET
    caller_id: str | UnsetType | None = UNSET
    idle_seconds: int | UnsetType | None = UNSET

    def check(self) -> None:
        caller_id = None if self.caller_id is UNSET else self.caller_id
        Defaults(caller_id, None if self.idle_seconds is UNSET else self.idle_seconds).check()
        _check_description(self.name, self.metadata, None if self.ttl_seconds is UNSET else self.ttl_seconds)
        check_text("summary", self.summary or "", limits.TEXT_BYTES)

    def request(self) -> object:
        return self if self.metadata is None else replace(self, metadata=jsontext.canonical(self.metadata))


@declare("close_cell", "POST", f"{CELL}/close", CellResult)
class Close(Write, tag="close"):
    """Close a cell with the outcome success, failure or aborted."""

    outcome: Literal["success", "failure", "aborted"]
    summary: str | None = None

    def check(self) -> None:
        if self.outcome not in ("success", "failure", "aborted"):
            raise InvalidRequest("A cell closes with the outcome success, failure or aborted.")
        check_text("summary", self.summary or "", limits.TEXT_BYTES)


@declare("reopen_cell", "POST", f"{CELL}/reopen", CellResult)
class Reopen(Write, tag="reopen"):
    """Let a closed cell take writes again."""


@declare("delete_cell", "DELETE", CELL)
class Delete(Write, tag="delete"):
    """Delete a cell into the trash, or with `now` for good. If it is gone, `now` empties its trash.

    With `deleted_at`, `now` erases that one copy from the trash, and leaves a live cell of the id alone.
    """

    audit = "delete"
    now: bool = False
    deleted_at: str | None = None
    # The id of the live cell's newest event.
    expected_event_id: str | None = None

    @property
    def deleted_ms(self) -> int | None:
        return bound_ms("deleted_at", self.deleted_at)

    def check(self) -> None:
        check_filter("expected_event_id", self.expected_event_id)
        if self.deleted_ms is not None and not self.now:
            raise InvalidRequest("A `deleted_at` names a cell that is in the trash; erasing it takes `now`.")


class Clear(Write, tag="clear"):
    """Answers `CellResult`."""

    audit = "clear"
    if_locked: IfLocked = None

    def request(self) -> object:
        return replace(self, if_locked=as_asked(self.if_locked))


@declare("clear_cell", "POST", f"{CELL}/clear", CellResult)
class ClearCell(Request):
    """Erase all that a cell holds, and keep its name, metadata, kind, caller and expiry."""

    preempt: bool = False

    def command(self) -> Clear:
        return Clear(if_locked(self.preempt))


class Expire(Write, tag="expire"):
    """Deletes the cell if its time is up at this position, and otherwise does nothing. Answers `Done`."""

    # The workspace's default.
    idle_seconds: int | None = None


class Redact(Write, tag="redact"):
    """Erase some events' payloads and some keys' values, on every branch."""

    audit = "redact"
    sequences: list[int] = []
    keys: list[str] = []

    def check(self) -> None:
        if not (self.sequences or self.keys):
            raise InvalidRequest("A redaction needs `sequences` or `keys`, and this one names nothing.")
        if len(self.sequences) + len(self.keys) > limits.BATCH_EVENTS:
            raise TooLarge(f"A redaction names at most {limits.BATCH_EVENTS} sequences and keys.")
        for sequence in self.sequences:
            check_count("sequence", sequence)
        for key in self.keys:
            check_kv_key(key)


class Backup(Read, tag="backup"):
    """Answers `Done`, whose status says whether the cell has left its worker."""

    evict: bool = False


@declare("back_up_cell", "POST", f"{CELL}/backup", Done, keyed=False, slow=True)
class BackUpCell(Request):
    """Answer once the bucket alone holds the cell."""

    def command(self) -> Backup:
        return Backup()


@declare("evict_cell", "POST", f"{CELL}/evict", Done, keyed=False, slow=True)
class EvictCell(Request):
    """Back a cell up and take it off its worker, unless it is in use. Its next use restores it."""

    def command(self) -> Backup:
        return Backup(evict=True)


@declare("issue_token", "POST", f"{CELL}/tokens", IssuedToken, status=201, needs="read")
class IssueToken(GatewayRequest):
    """Issue a token that reads this cell, to be sent as `?token=` or as `Bearer`.

    Its `scope` is `events` for events, turns, messages, context, search and their streams; `streams` for
    token streams alone; or `all`. With `event_types`, it shows no event of another type.
    """

    ttl_seconds: int | None = None
    scope: TokenScope = "events"
    event_types: list[str] | None = None

    def check(self) -> None:
        check_count("ttl_seconds", self.ttl_seconds, 1, limits.TTL_SECONDS)
        check_token_types(self.event_types)
