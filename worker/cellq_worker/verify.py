"""`cellq verify`: makes every catalog and cell again from the bucket alone, and checks each."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TypeVar

from cellq_core.api.seeds import SeededWrite
from cellq_core.errors import SetupError, Unavailable
from cellq_core.redis.wire import decode_envelope
from cellq_worker.cell import BadCellFile, CellFile
from cellq_worker.cell.state import Header
from cellq_worker.cluster import read_record
from cellq_worker.protocol.ledger import DEAD_LETTERS, Command
from cellq_worker.protocol.tenure import Stopped
from cellq_worker.runners.work import UnknownCommand, write_in
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage.catalog import Catalog, Outlined
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.restores import DamagedReplica, Restorer
from cellq_worker.storage.seeds import Seeds

T = TypeVar("T")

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
    """Checks one shard."""

    def __init__(self, shard: int, restorer: Restorer, seeds: Seeds, scratch: Path) -> None:
        self._shard, self._restorer, self._seeds, self._scratch = shard, restorer, seeds, scratch
        self._serials = count()
        self._catalog: Catalog | None = None
        self._carried: Mapping[str, Iterable[tuple[int, int]]] = {}
        self._loading = asyncio.Lock()

    def _path(self) -> Path:
        return self._scratch / f"{self._shard}.{next(self._serials)}" / "db"

    def close(self) -> None:
        if self._catalog:
            self._catalog.close()
            shutil.rmtree(self._catalog.path.parent)
            self._catalog = None

    async def load(self, looks: int = 2) -> Damage | None:
        try:
            catalog = await self._restorer.catalog(self._shard, self._path())
        except Stopped as cause:
            return await self.load(looks - 1) if looks > 1 else Damage(self._shard, None, None, str(cause))
        carried = (await asyncio.to_thread(catalog.restored)).carried
        self.close()
        self._catalog, self._carried = catalog, carried
        return None

    def names(self) -> list[str]:
        if self._catalog is None:
            return []
        rows = (row.name for row in self._catalog.rows())
        return list({*rows, *self._catalog.answered(), *self._carried} - {DEAD_LETTERS})

    async def cell(self, name: str) -> Damage | bool:
        """The damage, or else whether the cell exists."""
        for _ in range(_LOOKS):
            catalog = self._catalog
            assert catalog
            row, outlined = catalog.row(name), catalog.outlined(name)
            try:
                return await self._rebuild(name, row, outlined)
            except (DamagedReplica, BadCellFile, FileNotFoundError, UnknownCommand) as cause:
                found = row or outlined
                assert found
                damage = Damage(self._shard, found.workspace, found.id, str(cause))
            async with self._loading:
                if catalog is self._catalog:
                    await self.load()
            if self._catalog and self._catalog.row(name) == row:
                break
        return damage

    async def _rebuild(self, name: str, row: ReplicaRow | None, outlined: Outlined | None) -> bool:
        """Commands that were never answered are left out, since one of them may be deadly."""
        assert self._catalog
        answered, path = outlined.position if outlined else 0, self._path()
        positions = [position for position, _ in self._carried.get(name, ())]
        commands = self._catalog.commands([position for position in positions if position <= answered])
        try:
            if row:
                await self._restorer.cell(row, path)
            else:
                path.parent.mkdir()
            if outlined is None:
                return bool(row.created if row else positions)
            header = await asyncio.to_thread(self._replay, name, outlined, path, commands)
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)
        expected = outlined.outline.header.event_sequence if outlined.outline else header.event_sequence
        if (header.position, header.event_sequence) != (answered, expected):
            raise DamagedReplica(
                "its replica and its carried commands do not give the cell that was answered"
            )
        return bool(header.incarnation)

    def _replay(self, name: str, cell: Outlined, path: Path, commands: list[Command]) -> Header:
        with closing(CellFile(path, cell.workspace, cell.id, shared=False)) as file:
            for position, message in commands:
                op, seed_path = write_in(envelope := decode_envelope(message)), None
                if isinstance(op, SeededWrite) and file.needs_seed(position, envelope.key, op):
                    file.commit()
                    self._seeds.fetch(name, op.seed, seed_path := path.with_name(f"seed.{position}"))
                file.apply(position, envelope.key, envelope.digest, op, seed_path)
            return file.outline().header


async def verify(settings: WorkerSettings, on_progress: Callable[[int, int], None]) -> Report:
    """`on_progress` gets the number of cells checked and their total."""
    bucket, report = open_bucket(settings.bucket_url), Report()
    turns = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    async def in_turn(work: Awaitable[T]) -> T:
        async with turns:
            return await work

    try:
        if (record := await asyncio.to_thread(read_record, bucket)) is None:
            raise SetupError("The bucket holds no cellq cluster: check CELLQ_BUCKET_URL.")
        restorer = Restorer(find_binary(settings.litestream), bucket)
        seeds = Seeds(bucket, record.shards, settings.seed_seconds)
        with tempfile.TemporaryDirectory(prefix="cellq-verify-") as scratch, ExitStack() as open_catalogs:
            checkers = [_Checker(shard, restorer, seeds, Path(scratch)) for shard in range(record.shards)]
            for checker in checkers:
                open_catalogs.callback(checker.close)
            report.damaged += filter(None, await asyncio.gather(*(in_turn(each.load()) for each in checkers)))
            cells = [(checker, name) for checker in checkers for name in checker.names()]
            for at in range(0, len(cells), 32):
                found = await asyncio.gather(
                    *(in_turn(each.cell(name)) for each, name in cells[at : at + 32])
                )
                report.cells += sum(map(bool, found))
                report.damaged += [damage for damage in found if isinstance(damage, Damage)]
                on_progress(at + len(found), len(cells))
    except OSError as error:
        raise Unavailable(f"The bucket could not be checked: {error}.") from None
    return report
