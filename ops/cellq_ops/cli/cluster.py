"""Commands that look after a cluster: `status`, `verify` and `repair`."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from cellq_core import cluster
from cellq_core.api.shard import ShardStatus
from cellq_core.errors import InvalidRequest
from cellq_core.identity import DEFAULT_WORKSPACE, INTERNAL_PREFIX, check_id, check_workspace
from cellq_core.redis.sender import Sender
from cellq_ops.cli.common import DataOption, JsonOption, bucket_url, redis_url
from cellq_ops.printing import print_json, print_table, printable

_PANEL = "Operate"
# A repair may restore a large cell.
_REPAIR_SECONDS = 300
_UNKNOWN = "unknown"

app = typer.Typer()


@app.command(rich_help_panel=_PANEL)
def status(data: DataOption = None, as_json: JsonOption = False) -> None:
    """Show each shard's owner, backlog and last confirm round, parked cells and pending erasures."""

    async def read() -> list[ShardStatus]:
        async with Sender(redis_url(data)) as sender:
            return await cluster.read_status(sender)

    shards = asyncio.run(read())
    healthy = all(s.state == "serving" and not (s.parked or s.problems or s.possible_loss) for s in shards)
    if as_json:
        print_json({"healthy": healthy, "shards": shards})
    else:
        _print_status(shards)


def _row(shard: ShardStatus) -> list[object]:
    from rich.filesize import decimal

    cells, carried, parked, erasures = (
        [_UNKNOWN] * 4
        if shard.cells is None
        else [shard.cells, decimal(shard.carried_bytes or 0), len(shard.parked), shard.pending_erasures]
    )
    return [
        *(shard.shard, shard.state, shard.owner, shard.epoch, cells, decimal(shard.backlog_bytes), carried),
        *(f"{shard.replication_lag_seconds:.1f} s", shard.last_confirm_at, parked, erasures),
    ]


def _print_status(shards: list[ShardStatus]) -> None:
    print_table(
        [
            *("SHARD", "STATE", "OWNER", "EPOCH", "CELLS", "BACKLOG", "CARRIED", "LAG"),
            *("LAST CONFIRM", "PARKED", "ERASURES"),
        ],
        map(_row, shards),
    )
    if taken_at := max(shard.last_snapshot_at or "" for shard in shards):
        print(f"\nThe last snapshot is of {taken_at}.")
    if parked := [[s.shard, c.workspace, c.id, c.commands, c.reason] for s in shards for c in s.parked]:
        print("\nParked cells (see `cellq repair --help`):")
        print_table(["SHARD", "WORKSPACE", "CELL", "WAITING", "REASON"], parked)
    if lost := [[s.shard, s.possible_loss.since, s.possible_loss.until] for s in shards if s.possible_loss]:
        print("\nAcknowledged writes may be missing (`cellq acknowledge` ends this report):")
        print_table(["SHARD", "SINCE", "UNTIL"], lost)
    notes: defaultdict[str, list[str]] = defaultdict(list)
    for shard in shards:
        letters = [f"{shard.dead_letters} log entries named no cell."] if shard.dead_letters else []
        for problem in (*shard.problems, *letters):
            notes[problem].append(str(shard.shard))
    if notes:
        print("\nProblems:")
        rows = [["all" if len(on) == len(shards) else ",".join(on), problem] for problem, on in notes.items()]
        print_table(["SHARD", "PROBLEM"], rows)


@app.command(rich_help_panel=_PANEL)
def verify(
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A data directory of `cellq up`, running or not.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Restore and check every cell from the bucket alone. Exits 1 and names what is damaged."""
    from cellq_ops.progress import counting
    from cellq_worker import stored
    from cellq_worker.settings import WorkerSettings
    from cellq_worker.verify import verify as verify_bucket

    settings = WorkerSettings(bucket_url=bucket_url(data))
    with counting("Verifying") as progress:
        report = stored.run(verify_bucket(settings, progress))
    damaged = [
        {"shard": item.shard, "workspace": item.workspace, "id": item.id, "reason": item.reason}
        for item in report.damaged
    ]
    if as_json:
        print_json({"cells": report.cells, "damaged": damaged})
    else:
        if damaged:
            print_table(["SHARD", "WORKSPACE", "CELL", "DAMAGE"], [list(item.values()) for item in damaged])
        print(f"Cells checked: {report.cells}. Damaged: {len(damaged) or 'none'}.")
    if damaged:
        raise typer.Exit(1)


@app.command(rich_help_panel=_PANEL)
def repair(
    cell: Annotated[str | None, typer.Argument(help="The id of a parked cell, as `status` shows it.")] = None,
    shard: Annotated[int | None, typer.Option(min=0, help="A stopped shard, instead of a cell.")] = None,
    workspace: Annotated[str, typer.Option(help="The cell's workspace.")] = DEFAULT_WORKSPACE,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Give up, for good, the data that stands in the way.")
    ] = False,
    data: DataOption = None,
) -> None:
    """Retry a parked cell or a stopped shard. Nothing is given up without --accept-loss."""

    async def ask() -> str:
        async with Sender(redis_url(data), _REPAIR_SECONDS) as sender:
            shards = await sender.shards(5)
            if cell is not None:
                return await cluster.repair_cell(
                    sender, check_workspace(workspace), _read_id(cell), accept_loss
                )
            if shard is None or shard >= shards:
                raise InvalidRequest(f"There is no shard {shard}: this cluster has 0 to {shards - 1}.")
            return await cluster.repair_shard(sender, shard, accept_loss)

    if (cell is None) == (shard is None):
        raise InvalidRequest("Name either a cell or a --shard to repair; `cellq status` lists those in need.")
    print(printable(asyncio.run(ask())))


def _read_id(text: str) -> str:
    """An operator may also repair one of cellq's own cells, by the escaped id that `status` shows."""
    escaped = printable(INTERNAL_PREFIX)
    return text.replace(escaped, INTERNAL_PREFIX) if text.startswith(escaped) else check_id(text)
