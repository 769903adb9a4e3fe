"""Restore drills: a replica is restored and checked before anybody needs it."""

import asyncio
import logging
from typing import Any

from cellq_core.redis import names
from cellq_worker.jobs import context
from cellq_worker.jobs.bucket_check import bucket_is_the_clusters
from cellq_worker.jobs.failures import cause_of
from cellq_worker.scratch import scratch_folder
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.restores import DamagedReplica, Restorer

log = logging.getLogger(__name__)


def drill(fields: list[Any]) -> None:
    """Report any failure under the replica's prefix. The shard's owner knows whether that is still in use."""
    row = ReplicaRow(*fields)
    try:
        if not bucket_is_the_clusters():
            return
        restorer = Restorer(find_binary(context.settings().litestream), context.bucket())
        with scratch_folder() as scratch:
            asyncio.run(restorer.cell(row, scratch / "cell" / "db"))
    except Exception as error:
        cause = str(error) if isinstance(error, DamagedReplica) else cause_of(error)
        log.warning("a restore drill failed", extra={"cell": row.name, "cause": cause})
        problem = f"A restore drill failed ({row.id!r} in {row.workspace!r}): {cause}"
        context.connection().hset(names.PROBLEMS, row.prefix, problem)
    else:
        context.connection().hdel(names.PROBLEMS, row.prefix)
