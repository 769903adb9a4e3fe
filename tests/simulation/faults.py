"""What can go wrong with a cluster, and the mistakes that its operators make."""

from tests.simulation.clock import sleep
from tests.simulation.cluster import CELLS, Cluster
from tests.simulation.stores import LEASE_SECONDS, Route


def _victim(cluster):
    workers = [owner.worker for owner in cluster.owners()]
    if not workers or cluster.random.random() < 0.2:
        workers = cluster.running()
    return cluster.random.choice(workers) if workers else None


async def crash(cluster):
    if worker := _victim(cluster):
        worker.alive = False
        cluster.lose(worker)
        await sleep(cluster.random.random() * 2)
        cluster.add_worker()


async def pause(cluster):
    if (worker := _victim(cluster)) and worker.paused_until < cluster.clock.now - LEASE_SECONDS:
        seconds = cluster.random.choice((LEASE_SECONDS / 4, cluster.random.uniform(2, 12)))
        worker.paused_until = cluster.clock.now + seconds
        if seconds > LEASE_SECONDS / 4:
            cluster.lose(worker)


def kill_all(cluster, but=None):
    for worker in cluster.workers:
        if worker is not but:
            worker.alive = False
            cluster.lose(worker)


async def power_cut(cluster):
    kill_all(cluster)
    cluster.add_worker()
    await redis_restart(cluster)


async def scale(cluster):
    if worker := _victim(cluster):
        worker.stopping = cluster.random.random() < 0.7 or len(cluster.workers) > 8
        cluster.add_worker()


async def litestream(cluster):
    for owner in cluster.owners():
        owner.daemon_died = True


async def park(cluster):
    cluster.sim.parked = cluster.random.choice(CELLS)
    await sleep(cluster.random.uniform(1, 8))
    cluster.sim.parked = None


async def redis_restart(cluster):
    cluster.redis.up = False
    cluster.redis.restart()
    await sleep(cluster.random.choice((0, cluster.random.uniform(0, 5))))
    cluster.redis.up = True


async def redis_flush(cluster):
    cluster.redis.wipe()
    cluster.judge.redis_lost_data()


async def redis_replaced(cluster, skews=(0, -60)):
    cluster.redis.skew = cluster.random.choice(skews)
    cluster.redis.server += 1
    await redis_flush(cluster)
    await redis_restart(cluster)


async def redis_failover(cluster, seconds=None):
    cluster.redis.skew = cluster.random.choice((0, -60))
    cluster.redis.server += 1
    cluster.redis.go_back(seconds or cluster.random.uniform(0, 4))
    cluster.judge.redis_lost_data()
    await redis_restart(cluster)


async def flush_as_a_replaced_owner_wakes(cluster):
    if (worker := _victim(cluster)) and worker.paused_until < cluster.clock.now:
        seconds = cluster.random.uniform(5, 8)
        worker.paused_until = cluster.clock.now + seconds
        cluster.lose(worker)
        cluster.add_worker()
        await sleep(seconds - 0.01)
        await redis_flush(cluster)


async def until(cluster, condition):
    while cluster.sim.storm and not (found := condition()):
        await sleep(0.02)
    return cluster.sim.storm and found


def uploading_a_catalog(cluster):
    return [
        owner
        for owner in cluster.owners()
        if owner.tenure.answering and owner.catalog is not owner.uploaded.get(owner.catalog_epoch)
    ]


async def a_round_outlives_its_log_and_the_next_owner(cluster):
    """The owner stands still in a round. It wakes when another has opened a new log, and died."""

    def with_a_new_log():
        return [owner.worker for owner in cluster.owners() if owner.worker is not old and owner.tenure.run]

    if any(worker.paused_until for worker in cluster.workers) or not (
        found := await until(cluster, lambda: uploading_a_catalog(cluster))
    ):
        return
    old = found[0].worker
    old.paused_until = cluster.clock.now + 18
    cluster.lose(old)
    cluster.add_worker()
    await redis_replaced(cluster, skews=(-60,))
    if await until(cluster, with_a_new_log):
        cluster.queue(cluster.new_write())
        kill_all(cluster, but=old)
    await sleep(max(old.paused_until - cluster.clock.now, 0))
    cluster.add_worker()


async def failover_after_a_handover(cluster):
    cluster.add_worker()
    await scale(cluster)
    await sleep(cluster.random.uniform(3, 6))
    # The replica has the release, but not the new owner's lease.
    released_until = [at for at, data in cluster.redis.past if data.lease.released]
    await redis_failover(cluster, released_until and cluster.clock.now - released_until[-1] + 0.001)


async def bucket_away(cluster):
    route = cluster.sim.route
    route.up = False
    await sleep(cluster.random.uniform(0, 6))
    route.up = True


async def bucket_slow(cluster):
    route = cluster.sim.route
    route.slowness = cluster.random.choice((10, 50))
    await sleep(cluster.random.uniform(0, 8))
    route.slowness = 1


async def redis_restored_from_a_backup(cluster, then=None):
    """Nothing says that this is another Redis, except that it lacks pulses."""
    newest = cluster.sim.bucket.newest_pulse()
    past = [data for _, data in cluster.redis.past if data.pulse and data.pulse.number < newest.recorded]
    if past:
        cluster.redis.data, cluster.redis.past = past[-1], []
        cluster.judge.redis_lost_data()
        await (then or cluster.random.choice((redis_restart, power_cut)))(cluster)


async def stopped_and_given_an_empty_redis(cluster):
    for worker in (workers := cluster.running()):
        worker.stopping = True
    while any(worker.alive for worker in workers):
        await sleep(0.2)
    await redis_replaced(cluster)
    cluster.add_worker()


async def _perhaps_hold_up(cluster):
    """Leave the workers be, or pause them all, or cut them off from the bucket."""
    how, end = cluster.random.randrange(3), cluster.clock.now + cluster.random.uniform(4, 20)
    for worker in cluster.running():
        if how == 1:
            worker.paused_until = max(worker.paused_until, end)
            cluster.lose(worker)
        elif how == 2:
            worker.cut_off_until = end
    await sleep(cluster.random.random())


async def second_cluster(cluster):
    await _perhaps_hold_up(cluster)
    cluster.sim.add_cluster(Cluster(cluster.sim)).add_worker()


async def second_cluster_on_a_clone_of_redis(cluster):
    await _perhaps_hold_up(cluster)
    clone = Cluster(cluster.sim)
    clone.redis.data, clone.redis.logged_ms = cluster.redis.data, dict(cluster.redis.logged_ms)
    clone.redis.members, clone.redis.run = dict(cluster.redis.members), "a-clone"
    clone.redis.server = cluster.redis.server + 1000
    cluster.sim.add_cluster(clone).add_worker()


async def worker_on_a_copied_bucket(cluster):
    copy_first = cluster.random.random() < 0.5
    copy = cluster.sim.bucket.copy()
    await _perhaps_hold_up(cluster)
    cluster.sim.add_copy(cluster.add_worker(Route(copy if copy_first else cluster.sim.bucket.copy())))


async def noticed(cluster, seconds=0):
    """Wait so long, and then until every worker has found that the bucket is another."""
    strays = {worker: worker.pairing.strays for worker in cluster.running() if worker.admitted}
    await sleep(seconds)
    while any(worker.alive and worker.pairing.strays == n for worker, n in strays.items()):
        await sleep(0.02)


async def bucket_rolled_back(cluster):
    """The bucket is an older copy until every worker has noticed. Then it is put back."""
    sim = cluster.sim
    route, bucket, old = sim.route, sim.bucket, sim.bucket.copy()
    while old.holds(cluster.redis.data.pulse):
        await sleep(cluster.random.random())
    if sim.route is route and route.bucket is bucket:
        route.bucket = old
        await noticed(cluster, cluster.random.uniform(1, 8))
        route.bucket = bucket


COMMON = [crash, pause, power_cut, scale, litestream, park, redis_restart, bucket_away, bucket_slow]
LOSING_REDIS = [
    redis_flush,
    redis_replaced,
    redis_failover,
    redis_restored_from_a_backup,
    flush_as_a_replaced_owner_wakes,
    a_round_outlives_its_log_and_the_next_owner,
    failover_after_a_handover,
    stopped_and_given_an_empty_redis,
]
SECOND_CLUSTERS = [second_cluster, second_cluster_on_a_clone_of_redis]
WRONG_BUCKETS = [worker_on_a_copied_bucket, bucket_rolled_back]
