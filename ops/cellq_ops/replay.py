"""`cellq replay`: sends the commands that a superseded cluster kept in its log to the cluster that went on.

Each goes under its own idempotency key, so one that the bucket already held is not applied again, and a
replay that was cut short can be run again. `late_writes` says which are held back.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from cellq_core.api import op_decoder
from cellq_core.api.base import Write
from cellq_core.api.branches import Restore
from cellq_core.api.cells import Clear
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.events import Append
from cellq_core.api.locks import Acquire, Release, Renew
from cellq_core.api.preemption import as_asked
from cellq_core.api.queues import Take
from cellq_core.errors import BacklogFull, OutcomeUnknown, Refused, SetupError, Unavailable
from cellq_core.positions import ms_of, position_of, rfc3339
from cellq_core.redis import names
from cellq_core.redis.address import is_redis_url, parse_address
from cellq_core.redis.connection import RedisConnection, RedisFailure
from cellq_core.redis.sender import Sender
from cellq_core.redis.wire import decode_envelope
from cellq_ops.data_dir import DataDir
from cellq_ops.late_writes import LateWrites, parts_of
from cellq_ops.redis_server import find_redis, local_redis
from cellq_ops.supervisor import stop_together

_ENTRIES_A_READ = 16
_START_SECONDS = 60
_decode_op = op_decoder().decode


@dataclass
class Refusal:
    logged_at: str
    workspace: str | None
    id: str | None
    reason: str


@dataclass
class Report:
    replayed: int = 0
    # These stay in the kept log.
    refused: list[Refusal] = field(default_factory=list)


@contextmanager
def kept_redis(source: str) -> Iterator[str]:
    """The URL of a Redis. For the data directory of a `cellq up`, its Redis runs for the while."""
    if is_redis_url(source):
        yield source
        return
    directory = DataDir(Path(source))
    if not directory.redis.is_dir():
        raise SetupError(f"{source} is neither a Redis URL nor a data directory with `redis/` in it.")
    with directory.hold() as lock:
        redis = local_redis(find_redis(), directory, lock, os.environ)
        redis.start()
        try:
            asyncio.run(_wait_for(directory.redis_url))
            yield directory.redis_url
        finally:
            stop_together([redis], _START_SECONDS, lambda: False)


async def _wait_for(url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        try:
            with closing(await RedisConnection.connect(parse_address(url))) as connection:
                await connection.call("PING")
                return
        except RedisFailure:
            await asyncio.sleep(0.05)


async def replay(kept_url: str, sender: Sender) -> Report:
    report = Report()
    try:
        with closing(await RedisConnection.connect(parse_address(kept_url))) as kept:
            await _check_source(kept, await sender.connection(5))
            shards = range(await sender.shards())
            await asyncio.gather(*(_replay_shard(kept, shard, sender, report) for shard in shards))
    except (RedisFailure, Unavailable, BacklogFull, OutcomeUnknown) as error:
        raise Unavailable(f"The replay stopped, and can be run again: {str(error).rstrip('.')}.") from None
    return report


async def _check_source(kept: RedisConnection, live: RedisConnection) -> None:
    fields = "HMGET", names.CLUSTER, "id", "pulse"
    (kept_id, kept_pulse), (live_id, live_pulse) = await kept.call(*fields), await live.call(*fields)
    if kept_id != live_id:
        raise SetupError("That Redis holds no log of this cluster's bucket.")
    ours, theirs = (msgspec.json.decode(pulse or b"{}") for pulse in (live_pulse, kept_pulse))
    if ours.get("log") == theirs.get("log") or ours.get("number", 0) < theirs.get("number", 0):
        raise SetupError("That Redis has not been superseded by this one: name the old Redis, from the new.")


async def _replay_shard(kept: RedisConnection, shard: int, sender: Sender, report: Report) -> None:
    start, late = b"-", LateWrites(sender)
    while entries := await kept.call("XRANGE", names.log(shard), start, "+", "COUNT", _ENTRIES_A_READ):
        for stream_id, (workspace, message) in entries:
            is_tick = not workspace and message.isspace()
            if not is_tick and (refusal := await _send(sender, late, position_of(stream_id), message)):
                report.refused.append(refusal)
            else:
                report.replayed += not is_tick
                await kept.call("XDEL", names.log(shard), stream_id)
        start = b"(" + entries[-1][0]


def _without_locks(op: Write) -> Write:
    """The other log's locks mean nothing in this one, and a write that was acknowledged must get in."""
    op.fence = None
    for part in parts_of(op):
        if isinstance(part, Append | Clear | Restore):
            part.if_locked = as_asked(part.if_locked)
    return op


async def _send(sender: Sender, late: LateWrites, position: int, message: bytes) -> Refusal | None:
    logged_at = rfc3339(ms_of(position))
    try:
        envelope = decode_envelope(message)
        op = _decode_op(envelope.op)
    except (msgspec.DecodeError, UnicodeError):
        op = None
    if not isinstance(op, Write):
        return Refusal(logged_at, None, None, "This cellq cannot read the command.")
    late.note_lock(envelope, op)
    if isinstance(op, Acquire | Renew | Release | Take):
        return None
    where = envelope.workspace, envelope.cell
    try:
        if not (obstacle := await late.obstacle(envelope, op, ms_of(position))):
            await sender.send(*where, _without_locks(op), envelope.key)
        # The bucket may have held the write already.
        elif not await sender.send(*where, FindReceipt(envelope.key, envelope.digest)):
            return Refusal(logged_at, *where, obstacle)
    except (Unavailable, BacklogFull):
        raise
    except Refused as refusal:
        return Refusal(logged_at, envelope.workspace, envelope.cell, str(refusal))
    return None
