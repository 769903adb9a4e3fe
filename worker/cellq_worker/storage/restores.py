"""Restores, each one checked: Litestream can give an older or a broken file and still exit with 0."""

import asyncio
import math
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import apsw

from cellq_worker.cell import BadCellFile, check_file
from cellq_worker.protocol.tenure import Stopped
from cellq_worker.storage import layout, litestream
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.catalog import Catalog
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.directory import DirectoryBucket

_DOWNLOADS_AT_ONCE = 8
_LOCAL_FAULTS = "no space", "too large", "quota", "too many open files", "permission denied", "input/output"


class DamagedReplica(Exception):
    """The bucket answers, but does not hold what the catalog says."""


@contextmanager
def _removed_on_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        shutil.rmtree(path.parent, ignore_errors=True)
        raise


class Restorer:
    def __init__(self, binary: str, bucket: Bucket) -> None:
        self._binary, self._bucket = binary, bucket

    async def fetch(self, prefix: str, txid: int | None, path: Path) -> None:
        """Raises `DamagedReplica`, or an `OSError` if the fault is the bucket's or the disk's."""
        with _removed_on_failure(path):
            path.parent.mkdir(parents=True)
            await asyncio.to_thread(self._restore, prefix, txid, path)

    def _restore(self, prefix: str, txid: int | None, path: Path) -> None:
        with self._on_disk(prefix, txid, path.parent) as source:
            try:
                litestream.restore(self._binary, source, prefix, txid, path)
            except litestream.LitestreamError as error:
                source.objects(prefix)
                if any(cause in str(error) for cause in _LOCAL_FAULTS):
                    raise
                raise DamagedReplica(str(error)) from None

    @contextmanager
    def _on_disk(self, prefix: str, txid: int | None, scratch: Path) -> Iterator[DirectoryBucket]:
        """The replica in a directory. Restoring from S3 itself costs 42 listings, and hangs for minutes."""
        if isinstance(self._bucket, DirectoryBucket):
            yield self._bucket
            return

        def download(name: str) -> None:
            # Litestream calls a level `0000` on S3, and `ltx/0` in a directory.
            level, _, file_name = name.removeprefix(prefix).partition("/")
            target = Path(folder, prefix, "ltx", level.lstrip("0") or "0", file_name)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                file.writelines(self._bucket.read(name))

        names = [n for n in self._bucket.objects(prefix) if 0 < litestream.last_txid(n) <= (txid or math.inf)]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
                list(threads.map(download, names))
            yield DirectoryBucket(Path(folder))

    async def cell(self, row: ReplicaRow, path: Path) -> int:
        """Restore a cell into a new directory, and return its position."""
        await self.fetch(row.prefix, row.txid, path)
        with _removed_on_failure(path):
            try:
                position = await asyncio.to_thread(check_file, path, row.workspace, row.id)
            except BadCellFile as error:
                raise DamagedReplica(f"{row.prefix} is damaged: {error}") from None
            if position < row.position:
                raise DamagedReplica(f"{row.prefix} ends at position {position}, before {row.position}")
        return position

    def _newest_catalog(self, shard: int) -> str | None:
        # Read first: a shard that was founded by then has a catalog that the listing must show.
        founded = self._bucket.exists(layout.founded(shard))
        for prefix in reversed(self._bucket.prefixes(layout.shard_root(shard))):
            if layout.last_part(prefix).isdecimal() and any(
                map(litestream.last_txid, self._bucket.objects(prefix))
            ):
                return prefix
        if founded:
            raise Stopped("its catalog is missing from the bucket")
        return None

    async def catalog(self, shard: int, path: Path) -> Catalog:
        """Restore the highest epoch's catalog into a new directory; a new shard gets an empty one.

        Raises `Stopped` if it is lost or damaged.
        """
        prefix = await asyncio.to_thread(self._newest_catalog, shard)
        with _removed_on_failure(path):
            if prefix is None:
                path.parent.mkdir(parents=True)
                return Catalog(path, shard)
            try:
                await self.fetch(prefix, None, path)
                catalog = Catalog(path, shard)
                if not await asyncio.to_thread(catalog.is_sound):
                    catalog.close()
                    raise DamagedReplica(f"{prefix} fails its integrity check")
            except (DamagedReplica, apsw.CorruptError, apsw.NotADBError, apsw.SQLError) as error:
                raise Stopped(f"its catalog is damaged: {error}") from None
        return catalog
