"""What all requests of one gateway share. None of it outlives the process or matters to another gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar, cast

from cellq_core.redis.sender import Sender
from cellq_gateway.browsers import Origins
from cellq_gateway.capacity import Capacity
from cellq_gateway.guard import Guard
from cellq_gateway.metrics import Metrics
from cellq_gateway.routing import route_modules
from cellq_gateway.settings import GatewaySettings

T = TypeVar("T")


class Gateway:
    def __init__(self, settings: GatewaySettings, sender: Sender, beyond_loopback: bool) -> None:
        self.settings = settings
        self.sender = sender
        self.guard = Guard(sender, settings.bootstrap_key, beyond_loopback)
        self.origins = Origins(settings.cors_origins)
        self.capacity = Capacity(settings)
        self.metrics = Metrics()
        # Set when the process has been told to stop.
        self.stopping = asyncio.Event()
        self._states: dict[type, object] = {}

    def state(self, kind: type[T]) -> T:
        """What a route module's `lifespan` yielded."""
        return cast(T, self._states[kind])

    @asynccontextmanager
    async def lifespans(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for module in route_modules():
                if lifespan := getattr(module, "lifespan", None):
                    state = await stack.enter_async_context(lifespan(self))
                    self._states[type(state)] = state
            yield
