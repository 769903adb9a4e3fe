"""A worker's leases: the heartbeat that renews them, and the taking and handing over of shards."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

from cellq_core.redis.connection import RedisConnection
from cellq_worker import scripts
from cellq_worker.protocol.lease import Lease, Watch, assign, next_epoch
from cellq_worker.protocol.tenure import Deposed, Stopped
from cellq_worker.shard.control import bounds_of
from cellq_worker.shard.owner import Owner, highest_claim
from cellq_worker.shard.services import Services

log = logging.getLogger(__name__)

# A shard that moves is slow until its busy cells are restored, so few move at a time.
_HANDOVERS_AT_ONCE = 2
_LONGEST_STOP_SECONDS = 600


class Leases:
    def __init__(self, services: Services) -> None:
        self.owners: dict[int, Owner] = {}
        self.stopping = False
        # Set when the next heartbeat should not wait.
        self.hurry = asyncio.Event()
        self._services = services
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._restarts: dict[int, bool] = {}
        self._stops: dict[int, int] = {}

    @property
    def idle(self) -> bool:
        return not self._tasks

    def restart(self, shard: int, accept_loss: bool) -> None:
        self._restarts[shard] = accept_loss
        self.owners[shard].wake()

    async def beat(self, connection: RedisConnection, watch: Watch) -> bool:
        """Renew, hand over and contend. Returns False if Redis needs the cluster's record for this run."""
        services = self._services
        owners = [owner for owner in self.owners.values() if not owner.deposed and not owner.tenure.released]
        held = [
            scripts.Held(o.shard.number, o.shard.holder, o.tenure.epoch, int(o.tenure.claimed), *bounds_of(o))
            for o in owners
        ]
        # A worker that has not yet joined only watches the leases.
        joined = services.pairing.has_joined
        member, refusal = services.pairing.may_serve and not self.stopping, services.refusal if joined else ""
        lease_ms = services.settings.lease_ms
        beat = await scripts.beat(
            connection, services.clock, services.worker, member, lease_ms, services.shards, held, refusal
        )
        for owner, renewal in zip(owners, beat.renewals, strict=True):
            was_open = owner.tenure.run is not None
            try:
                owner.tenure.renewed(connection.run, renewal)
            except Deposed:
                owner.deposed = True
            if owner.deposed or (was_open and owner.tenure.run is None):
                owner.wake()
        wanted = [worker == services.worker for worker in assign(beat.workers, services.shards)]
        self._hand_over(wanted)
        for shard, lease in enumerate(beat.leases):
            watch.look(shard, lease, now := time.monotonic())
            takeable = lease.vacant or watch.stood_still(shard, lease, now)
            if wanted[shard] and takeable and shard not in self._tasks:
                self._tasks[shard] = services.spawn(self._contend(connection, watch, shard, lease))
        return beat.cluster_loaded or not joined

    def _hand_over(self, wanted: list[bool]) -> None:
        unwanted = [owner for shard, owner in self.owners.items() if not wanted[shard]]
        unwanted.sort(key=lambda owner: not owner.tenure.leaving)
        leaving = unwanted if self.stopping else unwanted[:_HANDOVERS_AT_ONCE]
        for owner in self.owners.values():
            if owner.tenure.leaving != (owner in leaving):
                owner.tenure.leaving = owner in leaving
                owner.wake()

    async def _contend(self, connection: RedisConnection, watch: Watch, shard: int, lease: Lease) -> None:
        services = self._services
        try:
            claimed = await asyncio.to_thread(highest_claim, services.bucket, shard)
            watch.note_claim(shard, lease, claimed)
            epoch = next_epoch(lease, claimed, watch.stood_still(shard, lease, time.monotonic()))
            holder = f"{services.worker}/{secrets.token_hex(4)}"
            if epoch and not self.stopping and await scripts.take(connection, shard, lease, holder, epoch):
                owner = Owner(services, shard, holder, epoch, lease, self._restarts.pop(shard, False))
                if owner.shard.after_death:
                    services.runners.start_one()
                await self._hold(owner)
        except OSError as error:
            log.warning("cannot take a shard", extra={"shard": shard, "cause": str(error)})
            await asyncio.sleep(1)
        finally:
            del self._tasks[shard]

    async def _hold(self, owner: Owner) -> None:
        shard = owner.shard.number
        self.owners[shard] = owner
        self.hurry.set()
        try:
            await self._serve(owner)
            log.info("shard released", extra={"shard": shard})
        except Deposed as cause:
            log.warning("standing down", extra={"shard": shard, "cause": str(cause)})
        finally:
            del self.owners[shard]
            self.hurry.set()
            await owner.close()

    async def _serve(self, owner: Owner) -> None:
        shard, tenure = owner.shard.number, owner.tenure
        try:
            await tenure.hold()
            self._stops.pop(shard, None)
            return
        except Stopped as cause:
            owner.stopped = f"The shard is stopped: {cause}."
            log.error("shard stopped", extra={"shard": shard, "cause": str(cause)})
        except Deposed:
            raise
        except Exception as error:
            # The log and the bucket still hold everything, so a new tenure starts from them.
            log.exception("a tenure failed", extra={"shard": shard})
            owner.stopped = f"The shard is stopped: its worker logged a {type(error).__name__}."
        tenure.redis_changed()
        # The fault may have been the bucket's, and passing, so the shard is tried again now and then.
        self._stops[shard] = stops = self._stops.get(shard, 0) + 1
        with suppress(TimeoutError):
            async with asyncio.timeout(min(2 ** min(stops + 1, 16), _LONGEST_STOP_SECONDS)):
                while shard not in self._restarts and not tenure.leaving:
                    await owner.pause(_LONGEST_STOP_SECONDS)
        tenure.released = True
        await owner.release()
