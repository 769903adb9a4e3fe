"""The routes of the operations that `cellq_core.api` declares."""

import asyncio
import re
from collections.abc import Awaitable
from functools import partial

import msgspec

from cellq_core.api import declared
from cellq_core.api.base import Asked, GatewayRequest, Read, Request, Steps, Write
from cellq_core.api.shapes import Queued
from cellq_gateway.call import Call, Response
from cellq_gateway.routing import serves

_RESPOND_ASYNC = re.compile(rb"(?:^|,)\s*respond-async\s*(?:$|[,;])", re.IGNORECASE)


async def _pause(call: Call, seconds: float) -> bool:
    """A long poll ends when its key is revoked, and holds up no gateway that is stopping."""
    await asyncio.sleep(seconds)
    await call.gateway.guard.confirm(call.caller)
    return not call.gateway.stopping.is_set()


async def _run_steps(call: Call, request: Steps) -> object:
    request.check()
    return request.run(
        Asked(call.gateway.sender, call.workspace, call.cell, call.idempotency_key, partial(_pause, call))
    )


async def _read(call: Call, command: Read) -> object:
    return call.read_pieces(command)


async def _enqueue(call: Call, command: Write) -> Response:
    key = await call.gateway.sender.enqueue(call.workspace, call.cell, command, call.idempotency_key)
    applied = [(b"preference-applied", b"respond-async")]
    return Response(msgspec.json.encode(Queued("queued", key)), 202, headers=applied)


def _run_command(call: Call, request: Request) -> Awaitable[object]:
    command, prefer = request.command(), call.headers.get(b"prefer")
    if not isinstance(command, Write):
        return _read(call, command)
    if prefer and request.operation.queueable and _RESPOND_ASYNC.search(prefer):
        return _enqueue(call, command)
    return call.write(command)


for kind in declared():
    if not issubclass(kind, GatewayRequest):
        serves(kind)(_run_steps if issubclass(kind, Steps) else _run_command)
