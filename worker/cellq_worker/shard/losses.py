"""A shard's possible losses: spans of time in which acknowledged writes may have gone missing.

Each is an object in the bucket, named `<since>-<until>` in milliseconds, so one listing reads them all. An
operator's acknowledgement is a second object. Neither is ever removed: a stream that resumes long afterwards
still has to know that sequences may have been used twice.
"""

import asyncio
import logging
import re

from cellq_core.commands.shard import PossibleLoss
from cellq_core.positions import now_ms, rfc3339
from cellq_worker.shard.loop import Shard
from cellq_worker.storage import layout

log = logging.getLogger(__name__)

_ACKNOWLEDGED = ".acknowledged"
_NAME = re.compile(rf"(\d+)-(\d+)({re.escape(_ACKNOWLEDGED)})?")


class Losses:
    def __init__(self, shard: Shard) -> None:
        self._shard, self._bucket = shard, shard.services.bucket
        self._unacknowledged: set[tuple[int, int]] = set()

    @property
    def since_ms(self) -> int | None:
        """The start of the earliest span that nobody has acknowledged."""
        return min(self._unacknowledged)[0] if self._unacknowledged else None

    def describe(self) -> PossibleLoss | None:
        if (since_ms := self.since_ms) is None:
            return None
        return PossibleLoss(rfc3339(since_ms), rfc3339(max(until for _, until in self._unacknowledged)))

    async def load(self) -> None:
        paths = await asyncio.to_thread(self._bucket.objects, layout.losses(self._shard.number))
        found = [match for path in paths if (match := _NAME.fullmatch(layout.last_part(path)))]
        spans = {(int(match[1]), int(match[2])) for match in found}
        self._unacknowledged = spans - {(int(match[1]), int(match[2])) for match in found if match[3]}
        self._shard.lost_ms = max((until_ms for _, until_ms in spans), default=0)
        self._tell()

    async def record(self, since_ms: int) -> None:
        self._unacknowledged.add(await self._record(since_ms, ""))
        self._tell()

    async def record_accepted(self) -> None:
        """An operator is giving up data knowingly, so only streams and caches have to find out."""
        await self._record(0, _ACKNOWLEDGED)

    async def acknowledge(self) -> PossibleLoss | None:
        loss = self.describe()
        for span in list(self._unacknowledged):
            await self._store(span, _ACKNOWLEDGED)
            self._unacknowledged.discard(span)
        return loss

    async def _record(self, since_ms: int, suffix: str) -> tuple[int, int]:
        # Positions may run ahead of this machine's clock.
        span = since_ms, max(now_ms(), since_ms)
        await self._store(span, suffix)
        self._shard.lost_ms = max(self._shard.lost_ms, span[1])
        return span

    async def _store(self, span: tuple[int, int], suffix: str) -> None:
        path = f"{layout.losses(self._shard.number)}{span[0]}-{span[1]}{suffix}"
        await asyncio.to_thread(self._bucket.create, path, b"lost")

    def _tell(self) -> None:
        if loss := self.describe():
            log.error(
                "acknowledged writes may be missing; see `cellq status`",
                extra={"shard": self._shard.number, "since": loss.since, "until": loss.until},
            )
