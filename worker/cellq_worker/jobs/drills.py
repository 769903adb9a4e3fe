"""Restore drills: a replica is restored and checked before anybody needs it."""

import asyncio
import logging
from typing import Any

from cellq_core.redis import names
from cellq_worker.jobs import context
from cellq_worker.jobs.bucket_check import bucket_is_the_clusters
from cellq_worker.scratch import scratch_folder
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.restores import DamagedReplica, Restorer

log = logging.getLogger(__name__)


def drill(fields: list[Any]) -> None:
    """Report a failure under the replica's prefix. The shard's owner knows whether that is still in use."""
    if not bucket_is_the_clusters():
        return
    row = ReplicaRow(*fields)
    restorer = Restorer(find_binary(context.settings().litestream), context.bucket())
    with scratch_folder() as scratch:
        try:
            asyncio.run(restorer.cell(row, scratch / "cell" / "db"))
        except DamagedReplica as cause:
            log.warning("a restore drill failed", extra={"cell": row.name, "cause": str(cause)})
            context.connection().hset(names.PROBLEMS, row.prefix, f"A restore drill failed: {cause}")
        else:
            context.connection().hdel(names.PROBLEMS, row.prefix)
