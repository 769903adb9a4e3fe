"""`cellq verify`: makes every catalog and cell again from the bucket alone, and checks each."""

from dataclasses import dataclass, field

from cellq_core.errors import Unavailable
from cellq_worker.cell import CellFile
from cellq_worker.cell.round_trip import check_round_trip
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage.restores import DamagedReplica
from cellq_worker.stored import (
    DAMAGE,
    Damage,
    Progress,
    StoredCell,
    StoredShard,
    for_each,
    stored_cluster,
)


@dataclass
class Report:
    cells: int = 0
    damaged: list[Damage] = field(default_factory=list)


def _answered(cell: StoredCell) -> int:
    """Commands that were never answered are left out, since one of them may be deadly."""
    return cell.outlined.position if cell.outlined else 0


def _exists(cell: StoredCell, file: CellFile) -> bool:
    if cell.outlined is None:
        return bool(cell.row.created if cell.row else cell.positions)
    header, outline = file.outline().header, cell.outlined.outline
    expected = outline.header.event_sequence if outline else header.event_sequence
    if (header.position, header.event_sequence) != (cell.outlined.position, expected):
        raise DamagedReplica("its replica and its carried commands do not give the cell that was answered")
    return bool(header.incarnation)


def _check(cell: StoredCell, file: CellFile) -> bool:
    """Returns whether the cell exists."""
    exists = _exists(cell, file)
    check_round_trip(file)
    return exists


async def verify(settings: WorkerSettings, progress: Progress) -> Report:
    report = Report()

    async def load(shard: StoredShard) -> None:
        if damage := await shard.load():
            report.damaged.append(damage)

    async def check(each: tuple[StoredShard, str]) -> None:
        shard, name = each
        try:
            exists = await shard.rebuild(name, _answered, _check)
        except DAMAGE as cause:
            exists = True
            if cell := shard.find(name):
                report.damaged.append(Damage(shard.number, cell.workspace, cell.id, str(cause)))
        report.cells += bool(exists)

    try:
        async with stored_cluster(settings) as (_, shards):
            await for_each(shards, load)
            await for_each([(shard, name) for shard in shards for name in shard.names()], check, progress)
    except OSError as error:
        raise Unavailable(f"The bucket could not be checked: {error}.") from None
    report.damaged.sort(key=lambda each: (each.shard, each.workspace or "", each.id or ""))
    return report
