"""Snapshots on a schedule. They take long, so they have a process of their own and never hold up erasure."""

import logging
import time
from contextlib import suppress
from datetime import datetime

import redis

from cellq_core.redis import names
from cellq_worker import stored
from cellq_worker.jobs import context
from cellq_worker.jobs.failures import cause_of
from cellq_worker.snapshots import marks, taking
from cellq_worker.snapshots.archive import Archive, DamagedFile

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 300


def _take_if_due(archive: Archive, has_failed: bool) -> tuple[str, float]:
    """Returns what is wrong, and when the next is due. All the jobs go by the archive."""
    settings = context.settings()
    taken = archive.snapshots()
    last_at = datetime.fromisoformat(taken[-1].time).timestamp() if taken else 0
    is_late = time.time() >= last_at + settings.snapshot_seconds
    if is_due := is_late and not marks.is_running(archive.bucket, "taking"):
        taken.append(stored.run(taking.take(settings, archive, lambda *_: None)))
        log.info("snapshot taken", extra={"cells": taken[-1].cells, "copied_cells": taken[-1].copied_cells})
    if not taken:
        return "", 0
    if context.connection().hget(names.CLUSTER, "id") not in (None, archive.cluster_id().encode()):
        return (
            "The snapshots at CELLQ_SNAPSHOT_URL are another cluster's: give this one a place of its own.",
            0,
        )
    context.connection().set(names.SNAPSHOT, taken[-1].time)
    # It may have been the removal of old snapshots that failed, and they keep erased data.
    if is_due or has_failed:
        stored.run(taking.prune(archive, settings.snapshot_keep))
    problem = "The last snapshot is not whole; see `cellq snapshot list`." if taken[-1].stale else ""
    return problem, datetime.fromisoformat(taken[-1].time).timestamp() + settings.snapshot_seconds


def keep_taking(archive: Archive) -> None:
    retry_seconds = min(context.settings().snapshot_seconds / 10, _LONGEST_PAUSE_SECONDS)
    has_failed = False
    while True:
        due_at = 0.0
        with suppress(redis.RedisError):
            try:
                problem, due_at = _take_if_due(archive, has_failed)
                has_failed = False
            except redis.RedisError:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, DamagedFile) else cause_of(error)
                log.error("a snapshot failed", extra={"cause": cause})
                problem, has_failed = f"A snapshot failed: {cause}.", True
            if problem:
                context.connection().hset(names.PROBLEMS, names.SNAPSHOT, problem)
            else:
                context.connection().hdel(names.PROBLEMS, names.SNAPSHOT)
        wait_seconds = due_at - time.time()
        time.sleep(min(wait_seconds, _LONGEST_PAUSE_SECONDS) if wait_seconds > 0 else retry_seconds)
