"""The last resort for a lost catalog: a new one, from the newest replica of each cell that still restores.

The commands above those replicas come from the latest state of the old catalog that restores, if there is
one. What it lacks is lost, and so are the cells whose replicas are damaged.
"""

import asyncio
import logging
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import apsw

from cellq_core.identity import cell_name
from cellq_core.positions import now_ms
from cellq_worker.cell import BadCellFile, CellFile, Outline, check_file, read_identity
from cellq_worker.protocol.ledger import Command
from cellq_worker.protocol.tenure import Round, Stopped
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.catalog import Catalog, report_unlisted
from cellq_worker.storage.changes import Changes, ReplicaRow
from cellq_worker.storage.listings import Entry
from cellq_worker.storage.litestream import last_txid
from cellq_worker.storage.restores import DamagedReplica, Restorer

log = logging.getLogger(__name__)

T = TypeVar("T")


def _describe(path: Path, name: str, prefix: str, txid: int) -> tuple[ReplicaRow, Outline]:
    workspace, cell_id = read_identity(path)
    position = check_file(path, workspace, cell_id)
    if cell_name(workspace, cell_id) != name:
        raise BadCellFile("the file is another cell's")
    with closing(CellFile(path, workspace, cell_id)) as file:
        outline = file.outline()
    scrub_ms, created = 0 if outline.header.erased_position else None, outline.header.incarnation
    return ReplicaRow(name, workspace, cell_id, prefix, txid, position, 0, scrub_ms, created), outline


async def _newest_sound(
    restorer: Restorer, bucket: Bucket, prefixes: list[str], path: Path, check: Callable[[str, int], T]
) -> T | None:
    """Restore to `path` the latest state of these prefixes, given from the oldest, that passes a check."""
    for prefix in reversed(prefixes):
        # A damaged file hides those after it, but not those before.
        txids = set(map(last_txid, await asyncio.to_thread(bucket.objects, prefix)))
        for txid in sorted(txids - {0}, reverse=True):
            try:
                await restorer.fetch(prefix, txid, path)
                return await asyncio.to_thread(check, prefix, txid)
            except (DamagedReplica, BadCellFile, Stopped, apsw.CorruptError, apsw.NotADBError, apsw.SQLError):
                shutil.rmtree(path.parent, ignore_errors=True)
    return None


async def salvage(
    restorer: Restorer, bucket: Bucket, prefixes: list[str], path: Path
) -> tuple[ReplicaRow, Outline] | None:
    """Restore to `path` the newest of one cell's replicas that is sound, and describe it."""
    replicas = {prefix: replica for prefix in prefixes if (replica := layout.parse_replica(prefix))}
    return await _newest_sound(
        restorer,
        bucket,
        sorted(replicas, key=replicas.__getitem__),
        path,
        lambda prefix, txid: _describe(path, replicas[prefix][0], prefix, txid),
    )


def _carried_above(
    path: Path, shard: int, rows: dict[str, ReplicaRow]
) -> tuple[int, dict[str, list[Command]]]:
    """An old catalog's watermark, and those of its commands that follow on from these replicas."""
    with closing(Catalog(path, shard)) as old:
        if not old.is_sound():
            raise DamagedReplica("the catalog fails its integrity check")
        watermark, _, index = old.restored()
        carried = {}
        for name, entries in index.items():
            reached, needed = (row.position if row else 0 for row in (rows.get(name), old.row(name)))
            if reached >= needed:
                carried[name] = old.commands([position for position, _ in entries if position > reached])
        return watermark, carried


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
            row, outline = found
            changes.rows[name] = row, row.position + 1
            changes.outlines[name] = Entry(outline, len(changes.rows)), None
        else:
            log.warning("a cell is given up: none of its replicas restores", extra={"cell": name})
        shutil.rmtree(scratch.parent, ignore_errors=True)
    rows = {name: row for name, (row, _) in changes.rows.items()}
    epochs = await asyncio.to_thread(bucket.prefixes, layout.shard_root(shard))
    epochs = [prefix for prefix in epochs if layout.last_part(prefix).isdecimal()]
    old = await _newest_sound(
        restorer, bucket, epochs, scratch, lambda *_: _carried_above(scratch, shard, rows)
    )
    shutil.rmtree(scratch.parent, ignore_errors=True)
    old_watermark, carried = old or (0, {})
    watermark = max(watermark, old_watermark)
    highest = max([watermark, *(row.position for row in rows.values())])
    path.parent.mkdir(exist_ok=True)
    catalog = Catalog(path, shard)
    failed = await asyncio.to_thread(catalog.write, Round(0, watermark, highest, carried), changes, now_ms())
    report_unlisted(failed)
    log.warning("catalog rebuilt", extra={"shard": shard, "replicas": len(rows), "carried": len(carried)})
    return catalog
