"""`cellq verify`: restores every catalog and cell from the bucket alone, and checks each."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from cellq_core.errors import SetupError, Unavailable
from cellq_worker.cluster import read_record
from cellq_worker.litestream import find_binary
from cellq_worker.protocol.tenure import Stopped
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage.bucket import open_bucket
from cellq_worker.storage.catalog import Row
from cellq_worker.storage.restores import DamagedReplica, Restorer

# A running cluster replaces replicas and catalogs as they are read, so a failure is looked at again.
_LOOKS = 5


@dataclass(frozen=True)
class Damage:
    """A damaged cell, or with no `id` a damaged catalog."""

    shard: int
    workspace: str | None
    id: str | None
    reason: str


@dataclass
class Report:
    cells: int = 0
    damaged: list[Damage] = field(default_factory=list)


class _Checker:
    def __init__(self, restorer: Restorer, scratch: Path) -> None:
        self._restorer, self._scratch = restorer, scratch
        self._serials = count()
        self._turns = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    def _path(self) -> Path:
        return self._scratch / str(next(self._serials)) / "db"

    async def rows(self, shard: int, looks: int = 2) -> dict[str, Row] | Damage:
        async with self._turns:
            try:
                catalog = await self._restorer.catalog(shard, path := self._path())
            except Stopped as cause:
                damage = Damage(shard, None, None, str(cause))
            else:
                rows = {row.name: row for row in catalog.rows()}
                catalog.close()
                shutil.rmtree(path.parent)
                return rows
        return await self.rows(shard, looks - 1) if looks > 1 else damage

    async def cell(self, shard: int, row: Row) -> Damage | None:
        for _ in range(_LOOKS):
            async with self._turns:
                try:
                    await self._restorer.cell(row, path := self._path())
                except DamagedReplica as cause:
                    damage = Damage(shard, row.workspace, row.id, str(cause))
                else:
                    shutil.rmtree(path.parent)
                    return None
            rows = await self.rows(shard)
            newer = row if isinstance(rows, Damage) else rows.get(row.name)
            if newer is None:
                return None
            if newer.prefix == row.prefix:
                break
            row = newer
        return damage


async def verify(settings: WorkerSettings, on_progress: Callable[[int, int], None]) -> Report:
    """`on_progress` gets the number of cells checked and their total."""
    bucket, report = open_bucket(settings.bucket_url), Report()
    try:
        if (record := await asyncio.to_thread(read_record, bucket)) is None:
            raise SetupError("The bucket holds no cellq cluster: check CELLQ_BUCKET_URL.")
        with tempfile.TemporaryDirectory(prefix="cellq-verify-") as scratch:
            checker = _Checker(Restorer(find_binary(settings.litestream), bucket), Path(scratch))
            catalogs = await asyncio.gather(*map(checker.rows, range(record.shards)))
            report.damaged += [found for found in catalogs if isinstance(found, Damage)]
            cells = [
                (n, row) for n, rows in enumerate(catalogs) if isinstance(rows, dict) for row in rows.values()
            ]
            report.cells = sum(bool(row.created) for _, row in cells)
            for at in range(0, len(cells), 32):
                found = await asyncio.gather(*(checker.cell(*cell) for cell in cells[at : at + 32]))
                report.damaged += filter(None, found)
                on_progress(at + len(found), len(cells))
    except OSError as error:
        raise Unavailable(f"The bucket could not be checked: {error}.") from None
    return report
