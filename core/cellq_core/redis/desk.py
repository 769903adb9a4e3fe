"""A *desk* finds due cells for all of one sender's takers on one queue, who wait in line at it.

It works in rounds. In each, it asks the shards that may have something how long their cells have been due,
and then has the oldest reserved. Between rounds it only listens: a shard says when a cell becomes due. A
shard that is slow to answer is left out of rounds until it has, so a takeover holds up only its own cells.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

import msgspec

from cellq_core.api.base import Notices, Sends
from cellq_core.api.queues import Offer, Offers, channel_of
from cellq_core.errors import Unavailable
from cellq_core.json import jsontext
from cellq_core.redis.live import REREAD_SECONDS

_PATIENCE_SECONDS = 0.25
_TAKERS_A_ROUND = 256
_OFFERS = msgspec.json.Decoder(Offers)


class Ticket:
    """One taker's place in line."""

    def __init__(self, claim: str, stir: asyncio.Event) -> None:
        self.claim, self.is_served = claim, asyncio.Event()
        self.is_new, self.is_patient = True, True
        self._stir = stir
        self._outcome: str | Exception | None = None

    def serve(self, outcome: str | Exception | None) -> None:
        self._outcome = outcome
        self.is_served.set()

    async def stop_waiting(self) -> None:
        """Return as soon as there is a cell, or every shard has said that it has none."""
        self.is_patient = False
        self._stir.set()
        await self.is_served.wait()

    def cell(self) -> str | None:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class Desk:
    def __init__(self, sender: Sends, workspace: str, queue: str) -> None:
        self._sender, self._workspace, self._queue = sender, workspace, queue
        self._line: dict[Ticket, None] = {}
        self._stir = asyncio.Event()
        # The shards that may have a due cell, and those that have yet to answer.
        self._hopeful: set[int] = set()
        self._asking: dict[int, asyncio.Task[None]] = {}
        # By shard, since when its oldest cells are due, if it has just said so.
        self._seen: dict[int, list[int]] = {}
        self._due_at = 0.0
        self.is_open = True
        self.task = asyncio.create_task(self._run())

    @contextmanager
    def line_up(self, claim: str) -> Iterator[Ticket]:
        self._line[ticket := Ticket(claim, self._stir)] = None
        self._stir.set()
        try:
            yield ticket
        finally:
            self._line.pop(ticket, None)

    def _serve(self, ticket: Ticket, outcome: str | Exception | None) -> None:
        del self._line[ticket]
        ticket.serve(outcome)

    def _fail(self, error: Exception) -> None:
        for ticket in list(self._line):
            self._serve(ticket, error)

    async def _run(self) -> None:
        try:
            async with self._sender.notices(channel_of(self._workspace, self._queue), self._stir) as notices:
                while True:
                    self._stir.clear()
                    try:
                        await self._step(notices)
                    except Exception as error:
                        self._fail(error)
                    try:
                        async with asyncio.timeout_at(self._due_at):
                            await self._stir.wait()
                    except TimeoutError:
                        if not self._line:
                            return
        finally:
            self.is_open = False
            self._fail(Unavailable("The client was closed."))
            for task in self._asking.values():
                task.cancel()

    async def _step(self, notices: Notices) -> None:
        shards, now = range(await self._sender.shards()), asyncio.get_running_loop().time()
        while notices.messages:
            self._hopeful.add(int(notices.take()))
        new = [ticket for ticket in self._line if ticket.is_new]
        # A shard tells only of the queues that it has lately been asked about.
        if new or (self._line and (notices.missed or now >= self._due_at)):
            self._due_at = now + REREAD_SECONDS
            self._hopeful.update(shards)
            await notices.subscribe()
        for ticket in new:
            ticket.is_new = False
        if self._line and self._hopeful - self._asking.keys():
            await self._round(new)
        if self._hopeful - self._asking.keys():
            if self._line:
                self._stir.set()
        elif not (self._asking or notices.messages):
            for ticket in [each for each in self._line if not (each.is_patient or each.is_new)]:
                self._serve(ticket, None)

    async def _round(self, new: list[Ticket]) -> None:
        shards, count = self._hopeful - self._asking.keys(), min(len(self._line), _TAKERS_A_ROUND)
        if new or (len(shards) > 1 and not shards <= self._seen.keys()):
            look = Offer(self._queue, count, claims=[ticket.claim for ticket in new])
            await self._ask(dict.fromkeys(shards, look))
        elif len(shards) == 1:
            self._seen = {shard: [0] * count for shard in shards}
        seen, self._seen = self._seen, {}
        oldest = sorted(
            (ms, shard) for shard, times in seen.items() if shard not in self._asking for ms in times
        )
        wanted = Counter(shard for _, shard in oldest[: len(self._line)])
        await self._ask({shard: Offer(self._queue, n, reserve=True) for shard, n in wanted.items()})

    async def _ask(self, requests: Mapping[int, Offer]) -> None:
        """Wait a moment for the answers. One that comes later counts all the same."""
        self._hopeful -= requests.keys()
        tasks = {shard: asyncio.create_task(self._ask_one(shard, each)) for shard, each in requests.items()}
        self._asking |= tasks
        if tasks:
            await asyncio.wait(tasks.values(), timeout=_PATIENCE_SECONDS)

    async def _ask_one(self, shard: int, request: Offer) -> None:
        try:
            offers = jsontext.decode(_OFFERS, await self._sender.ask(shard, self._workspace, request))
        except Exception as error:
            self._fail(error)
            return
        finally:
            del self._asking[shard]
            self._stir.set()
        for ticket in [each for each in self._line if each.claim in offers.claimed] if offers.claimed else ():
            self._serve(ticket, offers.claimed[ticket.claim])
        if request.reserve:
            for ticket, (_, cell) in zip(list(islice(self._line, len(offers.due))), offers.due, strict=False):
                self._serve(ticket, cell)
        elif offers.due:
            self._seen[shard] = [ms for ms, _ in offers.due]
        if offers.has_more or shard in self._seen:
            self._hopeful.add(shard)
