"""A workspace's default for `idle_seconds`. It is kept in one of cellq's own cells, and a job applies it."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from cellq_core import limits
from cellq_core.api.base import Asked, Read, Sends, ShardOp, Steps, Write, check_count, declare
from cellq_core.api.listing import CellFilter
from cellq_core.identity import WORKSPACE_CELL

_PATH = "/api/v1/retention"


class Retention(Struct):
    idle_seconds: int | None
    # The cells that have been idle for so long, and have no idle time of their own.
    expiring_cells: int


class ReadRetention(Read, tag="read_retention"):
    """Answers a number of seconds, or null."""


class SetRetention(Write, tag="set_retention"):
    """Answers `retention`."""

    audit = "set_retention"
    retention: Retention

    def request(self) -> object:
        return "set_retention", self.retention.idle_seconds


class RetentionApplied(Write, tag="retention_applied"):
    """Sets the time of the job's next look. Answers `Done`."""

    has_more: bool = False


class CountCells(ShardOp, tag="count_cells"):
    """Answers a number."""

    filter: CellFilter


def idle_for(seconds: int) -> CellFilter:
    return CellFilter("*", idle_for_ms=1000 * seconds)


async def read_retention(sender: Sends, workspace: str) -> int | None:
    seconds: int | None = msgspec.json.decode(await sender.send(workspace, WORKSPACE_CELL, ReadRetention()))
    return seconds


async def _effect(asked: Asked, seconds: int | None) -> Retention:
    if seconds is None:
        return Retention(None, 0)
    op, shards = CountCells(idle_for(seconds)), range(await asked.sender.shards())
    counts = await asyncio.gather(*(asked.sender.ask(shard, asked.workspace, op) for shard in shards))
    return Retention(seconds, sum(map(int, counts)))


@declare("get_retention", "GET", _PATH, Retention)
class GetRetention(Steps):
    """Read the workspace's default idle time; or with `idle_seconds`, what setting that would do."""

    idle_seconds: int | None = None

    def check(self) -> None:
        check_count("idle_seconds", self.idle_seconds, 1, limits.TTL_SECONDS)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        seconds = self.idle_seconds or await read_retention(asked.sender, asked.workspace)
        yield msgspec.json.encode(await _effect(asked, seconds))


@declare("put_retention", "PUT", _PATH, Retention)
class PutRetention(Steps):
    """Expire every cell without an idle time of its own once it has been idle for so long; null for never."""

    idle_seconds: int | None

    def check(self) -> None:
        check_count("idle_seconds", self.idle_seconds, 1, limits.TTL_SECONDS)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        op = SetRetention(await _effect(asked, self.idle_seconds))
        yield await asked.sender.send(asked.workspace, WORKSPACE_CELL, op, asked.key)
