"""Restore drills: a replica is restored and checked before anybody needs it."""

import asyncio
import logging
import tempfile
from pathlib import Path
from typing import Any

from cellq_core import names
from cellq_worker.jobs import context
from cellq_worker.litestream import find_binary
from cellq_worker.storage.catalog import Row
from cellq_worker.storage.restores import DamagedReplica, Restorer

log = logging.getLogger(__name__)


def drill(fields: list[Any]) -> None:
    """Report a failure under the replica's prefix. The shard's owner knows whether that is still in use."""
    row = Row(*fields)
    restorer = Restorer(find_binary(context.settings().litestream), context.bucket())
    with tempfile.TemporaryDirectory(prefix="cellq-drill-") as scratch:
        try:
            asyncio.run(restorer.cell(row, Path(scratch, "cell", "db")))
        except DamagedReplica as cause:
            log.warning("a restore drill failed", extra={"cell": row.name, "cause": str(cause)})
            context.connection().hset(names.PROBLEMS, row.prefix, f"A restore drill failed: {cause}")
        else:
            context.connection().hdel(names.PROBLEMS, row.prefix)
