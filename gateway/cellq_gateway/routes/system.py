"""Routes about the gateway and the cluster."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache

import msgspec
from msgspec import Struct

from cellq_core import __version__, cluster
from cellq_core.api.base import Role
from cellq_core.api.shapes import Done
from cellq_core.api.shard import ShardStatus
from cellq_core.errors import Unavailable
from cellq_gateway import openapi
from cellq_gateway.call import Call
from cellq_gateway.gateway import Gateway
from cellq_gateway.routing import route, route_table

_READY_SECONDS = 1


class Health(Struct):
    status: str
    # The protocol that is spoken, and the program that speaks it.
    service: str
    server: str
    version: str


class Identity(Struct):
    workspace: str
    role: Role


class ClusterStatus(Struct):
    shards: list[ShardStatus]


class Readiness:
    """Anyone may ask, so all who ask at one time share one round of pings."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._round: asyncio.Task[str | None] | None = None

    async def obstacle(self) -> str | None:
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(self._look())
        return await asyncio.shield(self._round)

    async def _look(self) -> str | None:
        try:
            await self._gateway.guard.check_ready(_READY_SECONDS)
            await cluster.check_ready(self._gateway.sender)
        except Unavailable as error:
            return str(error)
        return None


@asynccontextmanager
async def lifespan(gateway: Gateway) -> AsyncIterator[Readiness]:
    yield Readiness(gateway)


@route("GET", "/health", needs="public", answers=Health)
async def get_health(call: Call) -> Health:
    """Tell that this gateway is running."""
    return Health("ok", "cellz", "cellq", __version__)


@route("GET", "/ready", needs="public", answers=Done)
async def get_readiness(call: Call) -> Done:
    """Answer 200 once every shard is served, and 503 until then."""
    if obstacle := await call.gateway.state(Readiness).obstacle():
        raise Unavailable(obstacle)
    return Done("ready")


@route(
    "GET", "/metrics", needs="operator", answers=str, media_type="text/plain; version=0.0.4; charset=utf-8"
)
async def get_metrics(call: Call) -> bytes:
    """Give this gateway's and the shards' metrics, for Prometheus."""
    shards = []
    with suppress(Unavailable):
        shards = await cluster.read_status(call.gateway.sender)
    return call.gateway.metrics.render(call.gateway.capacity, shards)


@cache
def _document() -> bytes:
    return msgspec.json.encode(openapi.describe(route_table()))


@route("GET", "/openapi.json", needs="read")
async def get_openapi(call: Call) -> bytes:
    """Give this document."""
    return _document()


@route("GET", "/api/v1/whoami", needs="read", answers=Identity)
async def get_identity(call: Call) -> Identity:
    """Tell the workspace and role of the caller's key."""
    return Identity(call.workspace, call.caller.role)


@route("GET", "/api/v1/cluster", needs="operator", answers=ClusterStatus)
async def get_cluster(call: Call) -> ClusterStatus:
    """Give each shard's owner, backlog, parked cells, pending erasures and possible loss of writes."""
    return ClusterStatus(await cluster.read_status(call.gateway.sender))
