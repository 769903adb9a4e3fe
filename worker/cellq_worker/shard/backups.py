"""`backup`, `evict` and a snapshot's cut: waiting until the bucket alone holds a cell, or all of them.

A round is enough for that. The cell also gets a replica, unless that would upload much for the sake of
little.
"""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from cellq_core.api.shapes import Done
from cellq_core.api.shard import Cut
from cellq_worker.protocol.pacing import is_cheap
from cellq_worker.runners.pool import Deadly
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.replicas import Replicas
from cellq_worker.shard.slot import Slot

_EVICT_TRIES = 50
_EVICT_PAUSE_SECONDS = 0.02


class Backups:
    def __init__(self, shard: Shard, replicas: Replicas, next_round: Callable[[], Awaitable[None]]) -> None:
        self._shard, self._replicas, self._next_round = shard, replicas, next_round

    async def back_up(self, slot: Slot, evict: bool) -> bytes | None:
        """Gives no answer once the sender has given up, which must not keep rounds coming."""
        services, position = self._shard.services, slot.state.answered
        try:
            async with asyncio.timeout(services.settings.request_seconds):
                await self._store(slot, position, evict)
                if evict and slot.local.registration:
                    # Litestream may still upload, until it has let go.
                    await asyncio.wait([self._replicas.stop_watching(slot.name)])
        except TimeoutError:
            return None
        # Wait a little for a read or a sync to let go of the file. A later write keeps the cell here.
        for _ in range(_EVICT_TRIES if evict else 0):
            if self._shard.ledger.last(slot.name) > position or slot.state.answered > position:
                break
            if slot.evict():
                return msgspec.json.encode(Done("evicted"))
            await asyncio.sleep(_EVICT_PAUSE_SECONDS)
        return msgspec.json.encode(Done("backed_up"))

    async def cut(self, position: int) -> bytes | None:
        shard = self._shard
        try:
            async with asyncio.timeout(shard.services.settings.request_seconds):
                await shard.services.look()
                while shard.ledger.confirmed < position:
                    await self._next_round()
        except TimeoutError:
            return None
        deadly = {
            name: slot.state.answered
            for name, slot in shard.parked.items()
            if isinstance(slot.failure, Deadly)
            and slot.state.answered < min(shard.ledger.last(name), position)
        }
        return msgspec.json.encode(Cut(shard.services.cluster_id, position, deadly))

    async def _store(self, slot: Slot, position: int, evict: bool) -> None:
        shard, name = self._shard, slot.name
        cheap = is_cheap(shard.ledger.size_of(name), shard.size_of(name))
        # The first sync may have begun before the request.
        for _ in range(2 if cheap else 0):
            if slot.state.covered < position:
                await asyncio.wait([self._replicas.start(name, is_live=not evict)])
        covered = slot.state.covered

        def is_stored() -> bool:
            confirmed = slot.confirmed_row.position if slot.confirmed_row else 0
            return confirmed >= covered and max(confirmed, shard.ledger.confirmed) >= position

        if is_stored():
            # The round may be long past, and the bucket emptied since.
            await shard.services.look()
        while not is_stored():
            await self._next_round()
