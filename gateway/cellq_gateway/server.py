"""Runs a gateway. It listens at once, and answers 503 until Redis and the workers are there."""

import asyncio
import errno
import gc
import logging
import math
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import uvicorn
import uvloop

from cellq_core import limits
from cellq_core.errors import SetupError, Unavailable
from cellq_core.logs import configure_logging
from cellq_core.redis.sender import Sender
from cellq_core.tracing import configure_tracing
from cellq_gateway.app import App
from cellq_gateway.browsers import is_loopback
from cellq_gateway.call import race
from cellq_gateway.connections import KEEP_ALIVE_SECONDS, HttpConnection, SocketConnection, drop_stalled
from cellq_gateway.gateway import Gateway
from cellq_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS = 1


def serve(host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT, which end the streams and let requests in flight finish."""
    settings = GatewaySettings()
    configure_logging(settings.log_level)
    configure_tracing("cellq-gateway")
    # Each stream holds a descriptor, and the usual soft limit is below CELLQ_MAX_STREAMS.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(settings, host, port))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again once it has stopped, and so turn a clean stop into a kill.
        yield


async def _serve(settings: GatewaySettings, host: str, port: int) -> None:
    async with Sender(settings.redis_url, settings.request_seconds) as sender:
        gateway = Gateway(settings, sender, beyond_loopback=not is_loopback(host))
        server = _Server(_configure(gateway))

        def stop() -> None:
            server.should_exit = True
            gateway.stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await race(
            _listen(gateway, server, host, port),
            gateway.guard.keep_current(),
            drop_stalled(gateway, server.server_state.connections),
        )


async def _listen(gateway: Gateway, server: _Server, host: str, port: int) -> None:
    needs_keys = not is_loopback(host) and gateway.settings.bootstrap_key is None
    if needs_keys:
        with suppress(Unavailable):
            await _require_keys(gateway, host, _FIRST_LOOK_SECONDS)

    async def see_to_keys() -> None:
        # The cluster may not have been there to ask. Until it is, every request is refused.
        if needs_keys:
            await _require_keys(gateway, host, None)
        await gateway.guard.register_bootstrap_key()
        await asyncio.Future()

    with _bind(host, port) as listener:
        async with gateway.lifespans():
            # What exists now lives as long as the process, and need not be scanned by every collection.
            gc.freeze()
            log.info("listening", extra={"host": host, "port": listener.getsockname()[1]})
            await race(server.serve([listener]), see_to_keys())


async def _require_keys(gateway: Gateway, host: str, seconds: float | None) -> None:
    if not await gateway.guard.has_keys(seconds):
        raise SetupError(
            f"The gateway will not listen on {host} while no API key exists: "
            "run `cellq keys create`, or set CELLQ_BOOTSTRAP_KEY."
        )


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(f"Port {port} is in use: stop what holds it, or pass another --port.") from None
        raise SetupError(f"The gateway cannot listen on {host} port {port}: {error}.") from None


def _configure(gateway: Gateway) -> uvicorn.Config:
    return uvicorn.Config(
        App(gateway),
        http=HttpConnection,
        ws=cast(Any, partial(SocketConnection, gateway.capacity)),
        ws_max_size=limits.REQUEST_BYTES,
        ws_ping_timeout=gateway.settings.stall_seconds,
        ws_per_message_deflate=False,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        # Below warnings, uvicorn logs the URL of each WebSocket, and with it any token.
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(gateway.settings.request_seconds) + 1,
    )
