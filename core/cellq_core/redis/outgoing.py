"""A message from the moment that it is handed over for delivery until it has its answer."""

import asyncio
from dataclasses import dataclass

from cellq_core.redis.wire import Spooled

# How long a message goes unanswered before its sender looks into it.
PATIENCE_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Outgoing:
    """A write has a `key`, a `target` and no `channel`. A message to a worker's inbox has no `shard`."""

    token: int
    shard: int | None
    channel: str
    target: str
    message: bytes
    future: "asyncio.Future[bytes | Spooled]"
    deadline: float
    key: str = ""
    wants_reply: bool = True
    # True for a small request that no probe can ask after. It is simply sent again whenever it is overdue.
    timed: bool = False
    # The shard that a fetched result came from, if its next owner can be asked for the result instead.
    origin: int | None = None
    maybe_logged: bool = False
    # True until Redis has said what became of the latest send.
    queued: bool = True
    resends: int = 0
    overdue_at: float = 0
    patience_seconds: float = PATIENCE_SECONDS
    # Why the cluster turned away the latest repeat of a write.
    refusal: str = ""

    @property
    def destination(self) -> int | str:
        return self.channel if self.shard is None else self.shard
