"""The last resort for a lost catalog: a new one, from the newest replica of each cell that still restores.

What only the catalog held is lost: the commands that it carried, and the cells whose replicas are damaged.
"""

import asyncio
import logging
import shutil
from pathlib import Path

from cellq_core.identity import cell_name
from cellq_core.positions import now_ms
from cellq_worker.cell import BadCellFile, CellFile, Summary, check_file, read_identity
from cellq_worker.litestream import last_txid
from cellq_worker.protocol.tenure import Round
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.catalog import Catalog, Changes, Row
from cellq_worker.storage.restores import DamagedReplica, Restorer

log = logging.getLogger(__name__)


def _describe(path: Path, name: str, prefix: str, txid: int) -> tuple[Row, Summary]:
    workspace, cell_id = read_identity(path)
    position = check_file(path, workspace, cell_id)
    if cell_name(workspace, cell_id) != name:
        raise BadCellFile("the file is another cell's")
    file = CellFile(path, workspace, cell_id)
    try:
        summary = file.summary()
    finally:
        file.close()
    scrub_ms = 0 if summary.erased_position else None
    return Row(name, workspace, cell_id, prefix, txid, position, 0, scrub_ms, summary.incarnation), summary


async def salvage(
    restorer: Restorer, bucket: Bucket, prefixes: list[str], path: Path
) -> tuple[Row, Summary] | None:
    """Restore to `path` the newest of one cell's replicas that is sound, and describe it."""
    replicas = sorted((replica, prefix) for prefix in prefixes if (replica := layout.parse_replica(prefix)))
    for (name, _, _), prefix in reversed(replicas):
        # A damaged file hides those after it, but not those before.
        txids = set(map(last_txid, await asyncio.to_thread(bucket.objects, prefix)))
        for txid in sorted(txids - {0}, reverse=True):
            try:
                await restorer.fetch(prefix, txid, path)
                return await asyncio.to_thread(_describe, path, name, prefix, txid)
            except (DamagedReplica, BadCellFile):
                shutil.rmtree(path.parent, ignore_errors=True)
    return None


async def rebuild_catalog(
    restorer: Restorer, bucket: Bucket, shard: int, watermark: int, path: Path
) -> Catalog:
    by_cell: dict[str, list[str]] = {}
    for prefix in await asyncio.to_thread(bucket.prefixes, layout.replicas(shard)):
        if replica := layout.parse_replica(prefix):
            by_cell.setdefault(replica[0], []).append(prefix)
    changes, scratch = Changes(), path.parent / "scratch" / "db"
    for name, prefixes in by_cell.items():
        if found := await salvage(restorer, bucket, prefixes, scratch):
            changes.rows[name] = found
        else:
            log.warning("a cell is given up: none of its replicas restores", extra={"cell": name})
        shutil.rmtree(scratch.parent, ignore_errors=True)
    highest = max([watermark, *(row.position for row, _ in changes.rows.values())])
    path.parent.mkdir(exist_ok=True)
    catalog = Catalog(path, shard)
    await asyncio.to_thread(catalog.write, Round(0, watermark, highest, {}), changes, now_ms())
    log.warning("catalog rebuilt from replicas", extra={"shard": shard, "cells": len(changes.rows)})
    return catalog
