"""A shard's possible losses: spans of time in which acknowledged writes may have gone missing.

Each is an object in the bucket whose name holds its three times, so one listing reads them all. An operator's
acknowledgement is a second object. Neither is ever removed: a stream that resumes long afterwards still has
to know that sequences may have been used twice.
"""

import asyncio
import logging
import re
from typing import NamedTuple

from cellq_core.api.shard import PossibleLoss
from cellq_core.positions import ms_of, rfc3339
from cellq_worker.shard.loop import Shard
from cellq_worker.storage import layout

log = logging.getLogger(__name__)

_ACKNOWLEDGED = ".acknowledged"
_NAME = re.compile(rf"(\d+)-(\d+)-(\d+)({re.escape(_ACKNOWLEDGED)})?")


class _Span(NamedTuple):
    since_ms: int
    until_ms: int
    # The log's time from which an event may stand where a lost one stood.
    reused_ms: int


class Losses:
    def __init__(self, shard: Shard) -> None:
        self._shard, self._bucket = shard, shard.services.bucket
        self._spans: set[_Span] = set()
        self._unacknowledged: set[_Span] = set()

    @property
    def since_ms(self) -> int | None:
        """The start of the earliest span that nobody has acknowledged."""
        return min((span.since_ms for span in self._unacknowledged), default=None)

    def describe(self) -> PossibleLoss | None:
        if (since_ms := self.since_ms) is None:
            return None
        return PossibleLoss(rfc3339(since_ms), rfc3339(max(span.until_ms for span in self._unacknowledged)))

    async def load(self) -> None:
        paths = await asyncio.to_thread(self._bucket.objects, layout.losses(self._shard.number))
        found = [match for path in paths if (match := _NAME.fullmatch(layout.last_part(path)))]
        # An acknowledgement is listed after its span, and so has the last word.
        spans = {_Span(*map(int, match.group(1, 2, 3))): bool(match[4]) for match in found}
        self._unacknowledged = {span for span, acknowledged in spans.items() if not acknowledged}
        self._shard.lost_ms = min((span.reused_ms for span in spans), default=0)
        self._spans = set(spans)
        self._shard.losses = len(spans)
        self._tell()

    async def record(self, watermark: int, safe_ms: int) -> None:
        """The bucket holds all that was logged up to the watermark, and all that was before `safe_ms`."""
        since_ms = max(ms_of(watermark), safe_ms)
        span = _Span(since_ms, max(self._shard.clock_ms(), since_ms), ms_of(watermark) + 1)
        await self._store(span, "")
        self._unacknowledged.add(span)
        self._tell()

    async def record_accepted(self, position: int) -> None:
        """An operator is knowingly giving up writes before `position`. Only streams have to find out."""
        await self._store(_Span(0, self._shard.clock_ms(), max(ms_of(position), 1)), _ACKNOWLEDGED)

    async def acknowledge(self) -> PossibleLoss | None:
        loss = self.describe()
        for span in list(self._unacknowledged):
            await self._store(span, _ACKNOWLEDGED)
            self._unacknowledged.discard(span)
        return loss

    async def _store(self, span: _Span, suffix: str) -> None:
        path = f"{layout.losses(self._shard.number)}{'-'.join(map(str, span))}{suffix}"
        await asyncio.to_thread(self._bucket.create, path, b"lost")
        self._shard.lost_ms = min(self._shard.lost_ms or span.reused_ms, span.reused_ms)
        self._spans.add(span)
        self._shard.losses = len(self._spans)

    def _tell(self) -> None:
        if loss := self.describe():
            log.error(
                "acknowledged writes may be missing; see `cellq status`",
                extra={"shard": self._shard.number, "since": loss.since, "until": loss.until},
            )
