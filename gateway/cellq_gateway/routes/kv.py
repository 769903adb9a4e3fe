"""Routes on a cell's keys and values."""

from collections.abc import AsyncIterator

from msgspec import Raw, Struct

from cellq_core.commands.history import DeleteKv, GetKv, ReadKv, SetKv
from cellq_core.shapes import KvResult, KvValue, KvWritten
from cellq_gateway.call import IDEMPOTENT, Call
from cellq_gateway.routing import CELL, route


class KvBody(Struct):
    key: str
    value: Raw
    expected_version: int | None = None


@route("GET", f"{CELL}/kv", needs="read", answers=KvResult)
async def get_values(call: Call) -> AsyncIterator[bytes]:
    """Read every key's value."""
    return call.read_pieces(ReadKv())


@route("POST", f"{CELL}/kv", needs="write", answers=KvWritten, headers=IDEMPOTENT)
async def set_value(call: Call, body: KvBody) -> bytes:
    """Set a key's value, creating the cell if it is missing."""
    return await call.write(SetKv(body.key, bytes(body.value), body.expected_version))


@route("GET", f"{CELL}/kv/{{key}}", needs="read", answers=KvValue)
async def get_value(call: Call) -> AsyncIterator[bytes]:
    """Read a key's value and version."""
    return call.read_pieces(GetKv(call.params["key"]))


@route("DELETE", f"{CELL}/kv/{{key}}", needs="write", status=204, headers=IDEMPOTENT)
async def delete_value(call: Call) -> bytes:
    """Delete a key."""
    return await call.write(DeleteKv(call.params["key"]))
