"""Restore drills: a replica is restored and checked before anybody needs it."""

import asyncio
import logging
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cellq_core.redis import names
from cellq_worker.jobs import context
from cellq_worker.jobs.bucket_check import bucket_is_the_clusters
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.restores import DamagedReplica, Restorer

log = logging.getLogger(__name__)

_SCRATCH = "cellq-drill-"
_LEFTOVER_SECONDS = 600


def _remove_leftovers() -> None:
    """A drill that was killed leaves a copy of its cell, which erasure knows nothing of."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _LEFTOVER_SECONDS:
                shutil.rmtree(folder)


def drill(fields: list[Any]) -> None:
    """Report a failure under the replica's prefix. The shard's owner knows whether that is still in use."""
    _remove_leftovers()
    if not bucket_is_the_clusters():
        return
    row = ReplicaRow(*fields)
    restorer = Restorer(find_binary(context.settings().litestream), context.bucket())
    with tempfile.TemporaryDirectory(prefix=_SCRATCH) as scratch:
        try:
            asyncio.run(restorer.cell(row, Path(scratch, "cell", "db")))
        except DamagedReplica as cause:
            log.warning("a restore drill failed", extra={"cell": row.name, "cause": str(cause)})
            context.connection().hset(names.PROBLEMS, row.prefix, f"A restore drill failed: {cause}")
        else:
            context.connection().hdel(names.PROBLEMS, row.prefix)
