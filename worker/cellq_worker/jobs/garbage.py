"""Removes what a shard's owner has named as garbage."""

import time
from typing import Any

import redis

from cellq_core.redis import names
from cellq_worker.jobs import context, failures
from cellq_worker.jobs.bucket_check import bucket_is_the_clusters

# An item of garbage with this prefix is not in the bucket. It stands for trimmed commands in Redis's AOF.
AOF = "aof/"
_REWRITE_SECONDS = 1800


def sweep(shard: int, paths: list[str]) -> None:
    with failures.reported("sweep", str(shard), "The removal of garbage and erased data"):
        _sweep(shard, paths)


def _sweep(shard: int, paths: list[str]) -> None:
    if not bucket_is_the_clusters():
        return
    gone = [path for path in paths if not path.startswith(AOF)]
    for path in gone:
        context.bucket().delete(path)
    if len(gone) < len(paths) and _rewrite_aof(context.connection()):
        gone = paths
    if gone:
        context.connection().sadd(names.swept(shard), *gone)


def _wait_for_rewrite(connection: redis.Redis) -> dict[str, Any]:
    for _ in range(_REWRITE_SECONDS * 20):
        info: Any = connection.info("persistence")
        if not info["aof_rewrite_in_progress"] and not info["aof_rewrite_scheduled"]:
            return dict(info)
        time.sleep(0.05)
    raise TimeoutError("Redis's AOF rewrite does not end")


def _rewrite_aof(connection: redis.Redis) -> bool:
    try:
        # A rewrite that is already running may have begun before the trim.
        if _wait_for_rewrite(connection)["aof_enabled"]:
            connection.bgrewriteaof()
            if _wait_for_rewrite(connection)["aof_last_bgrewrite_status"] != "ok":
                raise redis.ResponseError("the rewrite failed")
    except (redis.ResponseError, KeyError) as error:
        problem = f"Redis does not rewrite its AOF for cellq ({error}), so erased commands may stay in it."
        connection.hset(names.PROBLEMS, AOF, problem)
        return False
    connection.hdel(names.PROBLEMS, AOF)
    return True
