"""Jobs touch only the bucket that holds the pulse that Redis has recorded: never a copy of it."""

import logging
import time
from contextlib import suppress
from typing import Any

import msgspec
import redis

from cellq_core.errors import SetupError
from cellq_core.redis import names
from cellq_worker.jobs import context
from cellq_worker.protocol.pulse import Pulse
from cellq_worker.storage import layout

log = logging.getLogger(__name__)

# The field of this problem among those that `cellq status` shows.
WRONG_BUCKET = "bucket"
_REFUSAL = (
    "The bucket of `cellq jobs` is not the one that the workers write to, but a copy, an older state or "
    "another cluster's: give the jobs the workers' CELLQ_BUCKET_URL."
)


def _checked_pulse() -> int:
    """The number of the pulse that Redis has recorded, or 0. Raises `SetupError` if the bucket lacks it."""
    recorded: Any = context.connection().hget(names.CLUSTER, "pulse")
    if recorded is None:
        return 0
    number = msgspec.json.decode(recorded, type=Pulse).number
    with suppress(FileNotFoundError):
        if context.bucket().get(layout.pulse(number)) == recorded:
            return number
    raise SetupError(_REFUSAL)


def wait_for_a_new_pulse() -> None:
    """A copy that was made a moment ago holds the last pulse, but not the next."""
    first = None
    told, tell_at = {""}, time.monotonic() + 3 * context.settings().lease_seconds
    while True:
        try:
            if first is None:
                first = layout.highest_number(context.bucket().objects(layout.PULSES))
            if _checked_pulse() > first:
                return
            cause = "no worker has made a pulse yet"
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise SetupError(f"Redis at {context.address()} cannot be used: {error}") from None
        except (redis.RedisError, OSError) as error:
            cause = str(error)
        if cause not in told and time.monotonic() > tell_at:
            told.add(cause)
            log.warning("waiting to join the cluster", extra={"cause": cause})
        time.sleep(0.1)


def bucket_is_the_clusters() -> bool:
    """For a job that is about to use the bucket. Work that it leaves undone is handed over again."""
    try:
        found = _checked_pulse() > 0
    except SetupError as refusal:
        log.error("a job was not run", extra={"cause": str(refusal)})
        context.connection().hset(names.PROBLEMS, WRONG_BUCKET, str(refusal))
        return False
    context.connection().hdel(names.PROBLEMS, WRONG_BUCKET)
    return found
