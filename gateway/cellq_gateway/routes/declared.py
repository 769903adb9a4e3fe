"""The routes of the operations that `cellq_core.api` declares."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from functools import partial

import msgspec
from msgspec.structs import replace

from cellq_core.api import declared
from cellq_core.api.base import Asked, EventRead, GatewayRequest, Read, Request, Steps, Write
from cellq_core.api.events import ReadEvents
from cellq_core.api.shapes import Queued
from cellq_gateway.call import Call, Response, race
from cellq_gateway.routing import serves
from cellq_gateway.scopes import check_shows_description

_RESPOND_ASYNC = re.compile(rb"(?:^|,)\s*respond-async\s*(?:$|[,;])", re.IGNORECASE)


async def _pause(call: Call, seconds: float) -> bool:
    """A long poll ends when its key is revoked, and holds up no gateway that is stopping."""
    await asyncio.sleep(seconds)
    await call.gateway.guard.confirm(call.caller)
    return not call.gateway.stopping.is_set()


async def _run_steps(call: Call, request: Steps) -> object:
    request.check()
    about = call.workspace, call.cell, call.idempotency_key, partial(_pause, call), call.fence
    pieces = request.run(Asked(call.gateway.sender, *about))
    return _while_wanted(call, pieces) if getattr(request, "wait_seconds", 0) else pieces


async def _while_wanted(call: Call, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A long poll must not take a lock for a caller who has hung up."""
    result: list[bytes] = []

    async def gather() -> None:
        result.extend([piece async for piece in pieces])

    await race(gather(), call.until_gone())
    yield b"".join(result)


async def _read(call: Call, command: Read) -> object:
    if (token := call.caller.token) and isinstance(command, EventRead):
        if isinstance(command, ReadEvents) and command.with_caller:
            check_shows_description(token)
        command = replace(command, shown_types=token.event_types)
    return call.read_pieces(command)


async def _enqueue(call: Call, command: Write) -> Response:
    key = await call.gateway.sender.enqueue(call.workspace, call.cell, command, call.idempotency_key)
    applied = [(b"preference-applied", b"respond-async")]
    return Response(msgspec.json.encode(Queued("queued", key)), 202, headers=applied)


def _run_command(call: Call, request: Request) -> Awaitable[object]:
    command, prefer = request.command(), call.headers.get(b"prefer")
    if not isinstance(command, Write):
        return _read(call, command)
    if b"cellq-lock" in call.headers:
        command = command.under(call.fence)
    if prefer and request.operation.queueable and _RESPOND_ASYNC.search(prefer):
        return _enqueue(call, command)
    return call.write(command)


for kind in declared():
    if not issubclass(kind, GatewayRequest):
        serves(kind)(_run_steps if issubclass(kind, Steps) else _run_command)
