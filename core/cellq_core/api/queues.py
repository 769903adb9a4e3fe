"""Wake-ups, and the queues that deliver them.

A wake-up is kept by its cell, and a queue is only each shard's view of those. A take asks the shards for a
cell that is due (see `redis.desk`), and then logs a command to that cell, which alone decides.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from datetime import datetime
from time import monotonic

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import (
    CELL,
    Asked,
    Read,
    Request,
    ShardOp,
    Steps,
    Write,
    check_seconds,
    declare,
    recast,
)
from cellq_core.api.locks import Terms, Waiting, attempt, claim_of, to_ms
from cellq_core.api.shapes import Queue, QueueDetail, QueuePage, Taken, WakeResult, WakesResult
from cellq_core.errors import Conflict, InvalidRequest
from cellq_core.identity import INTERNAL_PREFIX, cell_name, check_label, check_queue, new_key
from cellq_core.json import jsontext
from cellq_core.positions import ms_from

QUEUES = "/api/v1/queues"
MOST_QUEUES, MOST_FAILED_CELLS = 1000, 100
# The start of the year 9900, which leaves room for the longest idle time in a date of four digits.
_END_MS = 250_246_627_200_000


def channel_of(workspace: str, queue: str) -> str:
    """On it, a shard gives its number when a cell has become due."""
    return cell_name(workspace, f"{INTERNAL_PREFIX}queue {queue}")


class Wake(Write, tag="wake"):
    """Answers `WakeResult`."""

    queue: str
    at_ms: int | None = None
    delay_ms: int = 0
    create: bool = True
    # Whether the cell is not idle until the wake-up is done, cancelled or has failed.
    keeps_cell: bool = False

    def check(self) -> None:
        check_queue(self.queue)

    def request(self) -> object:
        return replace(self, keeps_cell=False)


def _moment_ms(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text.upper())
        if moment.tzinfo and 0 <= (ms := ms_from(moment, round_up=True)) < _END_MS:
            return ms
    except (ValueError, OverflowError):
        pass
    raise InvalidRequest(
        "The `at` is not a time with a zone, from 1970 to 9899, such as 2030-01-31T12:00:00Z."
    )


@declare("wake_cell", "POST", f"{CELL}/wake", WakeResult, status=201)
class WakeCell(Request):
    """Make a cell due in a queue: now, at a time or after a delay. A missing cell is created, if `create`."""

    queue: str
    at: str | None = None
    delay_seconds: float | None = None
    create: bool = True

    def command(self) -> Wake:
        if self.at is not None and self.delay_seconds is not None:
            raise InvalidRequest("Give `at` or `delay_seconds`, not both.")
        check_seconds("delay_seconds", delay := self.delay_seconds or 0, limits.TTL_SECONDS)
        at_ms = None if self.at is None else _moment_ms(self.at)
        return Wake(self.queue, at_ms, to_ms(delay), self.create, keeps_cell=True)


@declare("get_wakes", "GET", f"{CELL}/wakes", WakesResult)
class ReadWakes(Read, tag="read_wakes"):
    """List a cell's wake-ups, from the earliest."""


class CancelWake(Write, tag="cancel_wake"):
    """Answers `Done`."""

    wake_id: str
    # Whether the cell's idle time starts again.
    resets_idle: bool = False

    def check(self) -> None:
        check_label("wake-up's id", self.wake_id, limits.ID_BYTES)

    def request(self) -> object:
        return replace(self, resets_idle=False)


@declare("cancel_wake", "DELETE", f"{CELL}/wakes/{{wake_id}}")
class CancelCellWake(Request):
    """Cancel a wake-up."""

    wake_id: str

    def command(self) -> CancelWake:
        return CancelWake(self.wake_id, resets_idle=True)


class NotDue(Conflict):
    """Somebody else was quicker. No caller sees this."""

    code = "not_due"


class Take(Write, tag="take"):
    """Answers `Taken`."""

    queue: str
    terms: Terms
    claim: str
    # Whether each wake-up counts its own attempts, and not those of the oldest.
    counts_each: bool = False

    def check(self) -> None:
        check_queue(self.queue)
        self.terms.check()


class Offers(Struct):
    """A shard's cells that have been due longest, each with the time since when and its id."""

    due: list[tuple[int, str]]
    has_more: bool
    # The cells that are held under the claims asked about.
    claimed: dict[str, str]


class Offer(ShardOp, tag="offer"):
    """Answers `Offers`. With `reserve`, these cells are offered to nobody else for a moment."""

    queue: str
    count: int
    reserve: bool = False
    claims: list[str] = []


@declare("take_cell", "POST", f"{QUEUES}/{{queue}}/take", Taken, slow=True, may_be_empty=True)
class TakeCell(Waiting, Steps, kw_only=True):
    """Lock the cell that has been due longest. With none, the answer is 204."""

    queue: str

    def check(self) -> None:
        super().check()
        check_queue(self.queue)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        key, until = asked.key or new_key(), monotonic() + self.wait_seconds
        op = Take(self.queue, recast(self, Terms), claim_of(key), counts_each=True)
        while True:
            with asked.sender.line_up(asked.workspace, self.queue, op.claim) as ticket:
                if not await asked.wait(ticket.is_served, until):
                    await ticket.stop_waiting()
            try:
                cell = ticket.cell()
                result = b"" if cell is None else await attempt(asked, cell, op, key)
                break
            except NotDue:
                pass
        yield result


class Counted(Queue, kw_only=True):
    """A queue in one shard."""

    workspace: str
    failed_cells: list[str] = []


class CountQueues(ShardOp, tag="count_queues"):
    """Answers a list of `Counted`: of that one queue, or of the first queues after a name."""

    queue: str | None = None
    after: str = ""


_COUNTS = msgspec.json.Decoder(list[Counted])


def summed(parts: Iterable[Counted]) -> list[Counted]:
    """The shards' parts of each queue as one, in order of name."""
    sums: dict[tuple[str, str], Counted] = {}
    for part in parts:
        total = sums.setdefault((part.workspace, part.queue), Counted(part.queue, workspace=part.workspace))
        for name in ("due", "scheduled", "running", "failed", "failed_cells"):
            setattr(total, name, getattr(total, name) + getattr(part, name))
        total.oldest_wait_seconds = max(total.oldest_wait_seconds, part.oldest_wait_seconds)
    return [sums[key] for key in sorted(sums)]


async def _count(asked: Asked, op: CountQueues) -> list[Counted]:
    shards = range(await asked.sender.shards())
    answers = await asyncio.gather(*(asked.sender.ask(shard, asked.workspace, op) for shard in shards))
    return summed(part for answer in answers for part in jsontext.decode(_COUNTS, answer))


@declare("get_queues", "GET", QUEUES, QueuePage)
class GetQueues(Steps):
    """Count the cells of each queue that has a wake-up, in order of name."""

    after: str | None = None

    def check(self) -> None:
        if self.after is not None:
            check_queue(self.after)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        queues = [recast(each, Queue) for each in await _count(asked, CountQueues(after=self.after or ""))]
        yield msgspec.json.encode(QueuePage(queues[:MOST_QUEUES], len(queues) > MOST_QUEUES))


@declare("get_queue", "GET", f"{QUEUES}/{{queue}}", QueueDetail)
class GetQueue(Steps):
    """Count one queue's cells, and name some of those that have failed."""

    queue: str

    def check(self) -> None:
        check_queue(self.queue)

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        (found,) = await _count(asked, CountQueues(self.queue)) or [Counted(self.queue, workspace="")]
        failed = sorted(found.failed_cells)[:MOST_FAILED_CELLS]
        yield msgspec.json.encode(recast(found, QueueDetail, failed_cells=failed))
