"""Routes on a cell as a whole, from its creation to its deletion."""

import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from cellq_core import limits, operations
from cellq_core.commands.base import check_count
from cellq_core.commands.cells import Backup, Close, Create, Delete, GetCell, Patch, Point, Reopen
from cellq_core.commands.history import Redact
from cellq_core.commands.shard import CellFilter
from cellq_core.commands.streams import ReadStream, StreamPage
from cellq_core.errors import CellNotFound, InvalidRequest
from cellq_core.identity import check_id, default_cell_id
from cellq_core.listing import list_cells
from cellq_core.positions import now_ms, rfc3339
from cellq_core.shapes import CellPage, CellResult, Done, Outcome, Redacted
from cellq_gateway import tokens
from cellq_gateway.call import IDEMPOTENT, Call
from cellq_gateway.routing import CELL, CELLS, route

_TOKEN_SECONDS = 3600
_EPOCH = datetime.fromtimestamp(0, UTC)
_KEY_WITH_ID = re.compile(r"new-cell-([0-9a-f-]{36})")


class CreateBody(Struct):
    id: str | None = None
    name: str | None = None
    metadata: Raw | UnsetType = UNSET
    kind: str | None = None
    caller_id: str | None = None
    ttl_seconds: int | None = None


class ListQuery(Struct):
    kind: str = "session"
    id_prefix: str | None = None
    caller_id: str | None = None
    outcome: Outcome | None = None
    open_only: bool = False
    since: str | None = None
    until: str | None = None
    forked_from: str | None = None
    limit: int | None = None
    cursor: str | None = None


class PatchBody(Struct):
    name: str | None = None
    metadata: Raw | UnsetType = UNSET
    summary: str | UnsetType | None = UNSET
    ttl_seconds: int | UnsetType | None = UNSET


class ForkBody(Struct):
    id: str | None = None
    name: str | None = None
    sequence: int | None = None
    event_id: str | None = None
    checkpoint_id: str | None = None


class CloseBody(Struct):
    outcome: Literal["success", "failure", "aborted"]
    summary: str | None = None


class RedactBody(Struct):
    sequences: list[int] | None = None
    keys: list[str] | None = None


class TokenBody(Struct):
    ttl_seconds: int | None = None


class IssuedToken(Struct):
    token: str
    expires_at: str


def _new_cell(call: Call, given: str | None) -> tuple[str, str | None]:
    """The id of a cell to create, and the idempotency key to create it with."""
    key = call.idempotency_key
    if given is not None:
        return check_id(given), key
    if key is None:
        # If the outcome is unknown, the caller retries with this key, which must lead to the same cell.
        cell = default_cell_id(None)
        return cell, f"new-cell-{cell}"
    return (match[1] if (match := _KEY_WITH_ID.fullmatch(key)) else default_cell_id(key)), key


def _metadata(given: Raw | UnsetType) -> bytes:
    return b"{}" if given is UNSET or bytes(given) == b"null" else bytes(given)


def _bound_ms(name: Literal["since", "until"], text: str | None) -> int | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise InvalidRequest(
            f"The {name} is not a time such as 2030-01-31T12:00:00Z; in a query, '+' is written %2B."
        ) from None
    ms, rest = divmod(moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH, timedelta(milliseconds=1))
    # Cells are created on whole milliseconds, and both bounds are inclusive.
    return ms + 1 if rest and name == "since" else ms


@route("POST", CELLS, needs="write", answers=CellResult, status=201, headers=IDEMPOTENT)
async def create_cell(call: Call, body: CreateBody) -> bytes:
    """Create a cell."""
    cell, key = _new_cell(call, body.id)
    kind = "session" if body.kind is None else body.kind
    create = Create(body.name, _metadata(body.metadata), kind, body.caller_id, body.ttl_seconds)
    return await call.gateway.sender.send(call.workspace, cell, create, key)


@route("GET", CELLS, needs="read", answers=CellPage)
async def get_cells(call: Call, query: ListQuery) -> AsyncIterator[bytes]:
    """List cells, newest first."""
    filters = CellFilter(
        kind=query.kind,
        id_prefix=query.id_prefix,
        caller_id=query.caller_id,
        outcome=query.outcome,
        open_only=query.open_only,
        since_ms=_bound_ms("since", query.since),
        until_ms=_bound_ms("until", query.until),
        forked_from=query.forked_from,
    )
    return list_cells(call.gateway.sender, call.workspace, filters, query.limit, query.cursor or None)


@route("GET", CELL, needs="read", answers=CellResult)
async def get_cell(call: Call) -> bytes:
    """Describe a cell."""
    return await call.read(GetCell())


@route("PATCH", CELL, needs="write", answers=CellResult, headers=IDEMPOTENT)
async def patch_cell(call: Call, body: PatchBody) -> bytes:
    """Change a cell's name, metadata, summary or time to live."""
    metadata = None if body.metadata is UNSET else _metadata(body.metadata)
    return await call.write(Patch(body.name, metadata, body.summary, body.ttl_seconds))


@route("DELETE", CELL, needs="write", status=204, headers=IDEMPOTENT)
async def delete_cell(call: Call) -> bytes:
    """Delete a cell, and erase its bytes."""
    return await call.write(Delete())


@route("POST", f"{CELL}/fork", needs="write", answers=CellResult, status=201, headers=IDEMPOTENT)
async def fork_cell(call: Call, body: ForkBody) -> bytes:
    """Copy a cell's history up to a point into a new cell."""
    child, key = _new_cell(call, body.id)
    point = Point(body.sequence, body.event_id, body.checkpoint_id)
    return await operations.fork(call.gateway.sender, call.workspace, call.cell, child, point, body.name, key)


@route("POST", f"{CELL}/close", needs="write", answers=CellResult, headers=IDEMPOTENT)
async def close_cell(call: Call, body: CloseBody) -> bytes:
    """Close a cell with the outcome success, failure or aborted."""
    return await call.write(Close(body.outcome, body.summary))


@route("POST", f"{CELL}/reopen", needs="write", answers=CellResult, headers=IDEMPOTENT)
async def reopen_cell(call: Call) -> bytes:
    """Let a closed cell take writes again."""
    return await call.write(Reopen())


@route("POST", f"{CELL}/redact", needs="write", answers=Redacted, headers=IDEMPOTENT)
async def redact_cell(call: Call, body: RedactBody) -> bytes:
    """Erase some events' payloads and some keys' values, on every branch."""
    redact = Redact(body.sequences or [], body.keys or [])
    return await operations.redact(
        call.gateway.sender, call.workspace, call.cell, redact, call.idempotency_key
    )


@route("POST", f"{CELL}/backup", needs="write", answers=Done)
async def back_up_cell(call: Call) -> bytes:
    """Answer once the bucket alone holds the cell."""
    return await call.read(Backup())


@route("POST", f"{CELL}/evict", needs="write", answers=Done)
async def evict_cell(call: Call) -> bytes:
    """Back a cell up and take it off its worker, unless it is in use. Its next use restores it."""
    return await call.read(Backup(evict=True))


@route("POST", f"{CELL}/tokens", needs="read", answers=IssuedToken, status=201, takes_tokens=False)
async def issue_token(call: Call, body: TokenBody) -> IssuedToken:
    """Issue a token that reads this cell, to be sent as `?token=`."""
    check_count("ttl_seconds", body.ttl_seconds, 1, limits.TTL_SECONDS)
    incarnation = msgspec.json.decode(await call.read(ReadStream()), type=StreamPage).incarnation
    if not incarnation:
        raise CellNotFound("The cell does not exist; create it before issuing a token for it.")
    expires_ms = now_ms() + 1000 * (body.ttl_seconds or _TOKEN_SECONDS)
    claims = tokens.CellToken(call.workspace, call.cell, incarnation, call.caller.key_id, expires_ms)
    return IssuedToken(tokens.sign(call.gateway.guard.signing_secret, claims), rfc3339(expires_ms))
