"""Lets a worker into its cluster, keeps the pulse going, and stops the worker if the bucket is another's."""

import asyncio
import logging
import time
from contextlib import suppress

from cellq_core.errors import SetupError
from cellq_core.redis import names
from cellq_core.redis.address import parse_address
from cellq_core.redis.connection import refuse_if_unfit
from cellq_worker.leases import Leases
from cellq_worker.protocol.joining import InUse, Joining
from cellq_worker.protocol.pulse import Superseded, WrongBucket
from cellq_worker.protocol.tenure import Setback
from cellq_worker.shard.services import Services

log = logging.getLogger(__name__)

_STOP_MARK_SECONDS = 5


class StoppedForGood(SetupError):
    """Another cluster took the bucket over while this worker ran."""


async def _join(services: Services) -> None:
    joining, told = Joining(services.pairing), {""}
    # A wait of one pulse is usual, and so is a moment without Redis.
    tell_at = time.monotonic() + 1.5 * services.settings.lease_seconds
    while True:
        try:
            if await joining.step():
                return
            cause = joining.waiting
        except (InUse, WrongBucket, Superseded) as refusal:
            raise SetupError(str(refusal)) from None
        except Setback as setback:
            refuse_if_unfit(parse_address(services.settings.redis_url), setback.__cause__ or setback)
            cause = str(setback)
        if cause not in told and time.monotonic() > tell_at:
            told.add(cause)
            log.warning("waiting to join the cluster", extra={"cause": cause})
        await asyncio.sleep(joining.pause_seconds)


async def stay_admitted(services: Services, leases: Leases) -> None:
    """Run until cancelled. Raises `SetupError` if the worker is refused, at once or later."""
    await services.connected.wait()
    await _join(services)
    leases.hurry.set()
    try:
        await services.pairing.keep()
    except WrongBucket as cause:
        raise SetupError(str(cause)) from None
    except Superseded as cause:
        services.refusal = str(cause)
        with suppress(OSError):
            await services.connection.call("HSET", names.CLUSTER, "refusal", str(cause))
        raise StoppedForGood(str(cause)) from None


async def mark_stop(services: Services) -> None:
    """Without the mark, the next start on an empty Redis is slower, and reports a possible loss."""
    with suppress(Setback, TimeoutError):
        async with asyncio.timeout(_STOP_MARK_SECONDS):
            await services.pairing.mark_stop()
