"""A cluster's cells as the bucket alone has them, for programs that run beside the workers."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from cellq_core.api.seeds import SeededWrite
from cellq_core.errors import SetupError
from cellq_core.redis.wire import decode_envelope
from cellq_worker.cell import BadCellFile, CellFile
from cellq_worker.cluster import Record, read_record
from cellq_worker.protocol.ledger import DEAD_LETTERS, Command
from cellq_worker.protocol.tenure import Stopped
from cellq_worker.runners.work import UnknownCommand, write_in
from cellq_worker.scratch import scratch_folder
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage.catalog import Catalog, Outlined
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.restores import DamagedReplica, Restorer
from cellq_worker.storage.seeds import Seeds

T = TypeVar("T")
# Takes how many are done, and their total.
Progress = Callable[[int, int], None]

# A running cluster replaces replicas and catalogs as they are read, so a failure is looked at again.
_LOOKS = 5
_AT_ONCE = max(16, 2 * (os.cpu_count() or 1))
DAMAGE = DamagedReplica, BadCellFile, FileNotFoundError, UnknownCommand


class Damage(NamedTuple):
    """A damaged cell, or with no `id` a damaged catalog."""

    shard: int
    workspace: str | None
    id: str | None
    reason: str


class StoredCell(NamedTuple):
    workspace: str
    id: str
    row: ReplicaRow | None
    outlined: Outlined | None
    # Of its carried commands.
    positions: list[int]


class StoredShard:
    def __init__(self, number: int, restorer: Restorer, seeds: Seeds, scratch: Path) -> None:
        self.number, self.watermark = number, 0
        self._restorer, self._seeds, self._scratch = restorer, seeds, scratch
        self._serials = count()
        self._catalog: Catalog | None = None
        self._carried: Mapping[str, Iterable[tuple[int, int]]] = {}
        self._loading = asyncio.Lock()

    def _path(self) -> Path:
        return self._scratch / f"{self.number}.{next(self._serials)}" / "db"

    def close(self) -> None:
        if self._catalog:
            self._catalog.close()
            shutil.rmtree(self._catalog.path.parent)
            self._catalog = None

    async def load(self, looks: int = 3) -> Damage | None:
        try:
            catalog = await self._restorer.catalog(self.number, self._path())
        except (Stopped, FileNotFoundError) as cause:
            return await self.load(looks - 1) if looks > 1 else Damage(self.number, None, None, str(cause))
        restored = await asyncio.to_thread(catalog.restored)
        self.close()
        self._catalog, self._carried, self.watermark = catalog, restored.carried, restored.watermark
        return None

    def names(self) -> list[str]:
        if self._catalog is None:
            return []
        rows = (row.name for row in self._catalog.rows())
        return list({*rows, *self._catalog.answered(), *self._carried} - {DEAD_LETTERS})

    def is_carried(self, name: str) -> bool:
        return name in self._carried

    def has_chore(self, name: str, chore: str) -> bool:
        assert self._catalog
        return self._catalog.has_chore(name, chore)

    def find(self, name: str) -> StoredCell | None:
        assert self._catalog
        row, outlined = self._catalog.row(name), self._catalog.outlined(name)
        positions = [position for position, _ in self._carried.get(name, ())]
        if known := row or outlined:
            return StoredCell(known.workspace, known.id, row, outlined, positions)
        if not positions:
            return None
        first = decode_envelope(self._catalog.commands(positions[:1])[0][1])
        return StoredCell(first.workspace, first.cell, None, None, positions)

    async def rebuild(
        self, name: str, up_to: Callable[[StoredCell], int], use: Callable[[StoredCell, CellFile], T]
    ) -> T | None:
        """Restore a cell, apply its commands up to a position, and `use` the file, in a thread.

        Returns None if the cell has been forgotten meanwhile. Raises one of `DAMAGE`.
        """
        looks = count(1)
        while (cell := self.find(name)) and (catalog := self._catalog):
            last, path = up_to(cell), self._path()
            commands = catalog.commands([position for position in cell.positions if position <= last])
            try:
                await self._restorer.cell(cell.row, path) if cell.row else path.parent.mkdir()
                return await asyncio.to_thread(self._replay, name, cell, path, commands, use)
            except DAMAGE:
                async with self._loading:
                    if catalog is self._catalog:
                        await self.load()
                if next(looks) == _LOOKS or ((now := self.find(name)) and now.row == cell.row):
                    raise
            finally:
                shutil.rmtree(path.parent, ignore_errors=True)
        return None

    def _replay(
        self,
        name: str,
        cell: StoredCell,
        path: Path,
        commands: list[Command],
        use: Callable[[StoredCell, CellFile], T],
    ) -> T:
        with closing(CellFile(path, cell.workspace, cell.id, shared=False)) as file:
            for position, message in commands:
                op, seed_path = write_in(envelope := decode_envelope(message)), None
                if isinstance(op, SeededWrite) and file.needs_seed(position, envelope.key, op):
                    file.commit()
                    self._seeds.fetch(name, op.seed, seed_path := path.with_name(f"seed.{position}"))
                file.apply(position, envelope.key, envelope.digest, op, seed_path)
            return use(cell, file)


@asynccontextmanager
async def stored_cluster(settings: WorkerSettings) -> AsyncIterator[tuple[Record, list[StoredShard]]]:
    """Its shards are not loaded yet."""
    bucket = open_bucket(settings.bucket_url)
    if (record := await asyncio.to_thread(read_record, bucket)) is None:
        raise SetupError("The bucket holds no cellq cluster: check CELLQ_BUCKET_URL.")
    restorer = Restorer(find_binary(settings.litestream), bucket)
    seeds = Seeds(bucket, record.shards, settings.seed_seconds)
    with scratch_folder() as scratch, ExitStack() as stack:
        shards = (StoredShard(number, restorer, seeds, scratch) for number in range(record.shards))
        yield record, [stack.enter_context(closing(shard)) for shard in shards]


async def for_each(
    items: Sequence[T], work: Callable[[T], Awaitable[object]], progress: Progress = lambda *_: None
) -> None:
    """Several at once. After a failure no more begin, and those that have are waited for."""
    waiting, done = iter(items), count(1)
    failures: list[Exception] = []

    async def take_turns() -> None:
        try:
            for item in waiting:
                await work(item)
                progress(next(done), len(items))
                if failures:
                    return
        except Exception as error:
            failures.append(error)

    await asyncio.gather(*(take_turns() for _ in range(_AT_ONCE)))
    if failures:
        raise failures[0]


def run(work: Awaitable[T]) -> T:
    """`asyncio.run`, with a thread for each piece of work that `for_each` has waiting on the bucket."""

    async def main() -> T:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_AT_ONCE + 4))
        return await work

    return asyncio.run(main())
