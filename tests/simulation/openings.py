"""Sequences too long or too narrow for chance to find. A run may open with one, before any other fault."""

from tests.simulation import faults
from tests.simulation.clock import sleep
from tests.simulation.cluster import CELLS, Cluster
from tests.simulation.faults import kill_all, until
from tests.simulation.stores import Route


async def _served(cluster, seconds=1):
    """Wait until the cluster has answered for a while."""
    await until(cluster, lambda: any(owner.tenure.answering for owner in cluster.owners()))
    await sleep(seconds)


async def _an_older_copy(cluster):
    await _served(cluster)
    old = cluster.sim.bucket.copy()
    await until(cluster, lambda: not old.holds(cluster.redis.data.pulse))
    return old


async def a_double_loss_after_a_replica_passes_its_catalog(cluster):
    """The replica's sync began before a command that is carried, and took one that is not."""
    sim = cluster.sim

    def has_passed():
        catalog = sim.bucket.newest_catalog()
        rows = (catalog.rows.get(write.cell) for _, write in catalog.carried())
        return any(row and sim.bucket.replica(row).position > catalog.watermark for row in rows)

    sim.replicas_a_second, sim.sync_seconds = 2, 2
    if await until(cluster, has_passed):
        kill_all(cluster)
        await faults.redis_flush(cluster)
        # A read, a repeated key or a sync would open the file before its outline has answered anything.
        cluster.hushed, sim.replicas_a_second = True, 0.05
        cluster.add_worker()
        await _served(cluster, 0)
        for cell in CELLS:
            cluster.redis.enqueue(cluster.new_write(cell))
        await sleep(0.5)
        cluster.hushed = False


async def a_replaced_owner_ends_its_round(cluster):
    """Its catalog drops a replica that its successor still names."""
    sim = cluster.sim

    def dropping_a_replica():
        named = {row.prefix for row in sim.bucket.newest_catalog().rows.values()}
        return [
            owner.worker for owner in faults.uploading_a_catalog(cluster) if named & owner.catalog.garbage
        ]

    sim.replicas_a_second, sim.sync_seconds = 4, 0
    if found := await until(cluster, dropping_a_replica):
        found[0].paused_until, sim.replicas_a_second = cluster.clock.now + 8, 0.05
        cluster.lose(found[0])
        cluster.add_worker()
        await sleep(10)


async def a_failover_after_a_handover(cluster):
    await _served(cluster)
    await faults.failover_after_a_handover(cluster)
    await sleep(4)


async def a_power_cut_and_an_old_backup_of_redis(cluster):
    await _served(cluster, 4)
    await faults.redis_restored_from_a_backup(cluster, then=faults.power_cut)
    await _served(cluster)


async def a_round_outlives_its_log(cluster):
    await _served(cluster)
    await faults.a_round_outlives_its_log_and_the_next_owner(cluster)
    await _served(cluster)


async def a_failover_as_the_next_owner_opens_the_log(cluster):
    """It loses the last owner's last writes, and comes after the new owner's look at the pulse."""
    route = cluster.sim.route
    await _served(cluster)
    await until(cluster, lambda: len(cluster.redis.data.log) > 10)
    lost_from = cluster.clock.now - 0.5
    kill_all(cluster)
    worker = cluster.add_worker()
    if await until(cluster, lambda: worker.owner and worker.owner.catalog_epoch):
        route.slowness = 50
        await faults.redis_failover(cluster, cluster.clock.now - lost_from)
        await until(cluster, lambda: not worker.owner or worker.owner.tenure.run)
        route.slowness = 1
        await _served(cluster)


async def a_superseded_cluster_starts_again(cluster):
    """Its log still has writes, and the cluster that took the bucket has stopped."""
    await _served(cluster)
    await until(cluster, lambda: len(cluster.redis.data.log) > 5)
    kill_all(cluster)
    second = cluster.sim.add_cluster(Cluster(cluster.sim))
    worker = second.add_worker()
    await _served(second)
    worker.stopping = True
    await until(cluster, lambda: not worker.alive)
    cluster.add_worker()
    await sleep(5)
    second.add_worker()


async def workers_stranded_on_an_older_bucket(cluster):
    """They stay on it for good, and a new worker starts on the right one."""
    route = Route(await _an_older_copy(cluster))
    for worker in (stranded := cluster.running()):
        worker.route = route
    cluster.add_worker()
    await until(cluster, lambda: not any(worker.alive for worker in stranded))


async def bucket_rolled_back_within_a_round(cluster):
    """Replicas go to an older copy, and the bucket is put back as soon as every worker has noticed."""
    sim = cluster.sim

    def a_round_begins():
        return any(cluster.clock.now - owner.round_began < 0.02 for owner in cluster.owners())

    sim.replicas_a_second, sim.sync_seconds = 4, 1
    while sim.storm:
        old = await _an_older_copy(cluster)
        if not await until(cluster, a_round_begins):
            return
        sim.route.bucket = old
        await faults.noticed(cluster)
        sim.route.bucket = sim.bucket


WRONG_BUCKETS = [workers_stranded_on_an_older_bucket, bucket_rolled_back_within_a_round]
OPENINGS = [
    a_double_loss_after_a_replica_passes_its_catalog,
    a_replaced_owner_ends_its_round,
    a_failover_after_a_handover,
    a_power_cut_and_an_old_backup_of_redis,
    a_round_outlives_its_log,
    a_failover_as_the_next_owner_opens_the_log,
    a_superseded_cluster_starts_again,
    *WRONG_BUCKETS,
]


def draw(random):
    """A few kinds of fault for one run, so that rare sequences come up; and an opening or a mistake."""
    opening = mistake = None
    if random.random() < 0.45:
        opening = random.choice(OPENINGS)
    elif random.random() < 0.6:
        mistake = random.choice(faults.SECOND_CLUSTERS + faults.WRONG_BUCKETS)
    # An empty Redis on an older bucket is how an operator goes back to a copy on purpose.
    keeps_redis = opening in WRONG_BUCKETS or mistake in faults.WRONG_BUCKETS
    kinds = faults.COMMON + ([] if keeps_redis else random.sample(faults.LOSING_REDIS, 5))
    return opening, random.sample(kinds, random.randint(2, 6)), mistake
