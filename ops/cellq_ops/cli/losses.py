"""Commands for after a possible loss of writes: `acknowledge` and `replay`."""

import asyncio
from typing import Annotated

import typer

from cellq_core import cluster
from cellq_core.api.shard import PossibleLoss
from cellq_core.redis.sender import Sender
from cellq_ops.cli.common import DataOption, JsonOption, redis_url
from cellq_ops.printing import print_json, print_table

_PANEL = "Operate"

app = typer.Typer()


@app.command(rich_help_panel=_PANEL)
def acknowledge(data: DataOption = None) -> None:
    """Stop reporting the possible loss of writes that `status` shows."""

    async def ask() -> list[PossibleLoss | None]:
        async with Sender(redis_url(data)) as sender:
            shards = range(await sender.shards(5))
            return await asyncio.gather(*(cluster.acknowledge_loss(sender, shard) for shard in shards))

    if losses := [loss for loss in asyncio.run(ask()) if loss]:
        since, until = min(loss.since for loss in losses), max(loss.until for loss in losses)
        print(f"Acknowledged: writes between {since} and {until} may be missing.")
    else:
        print("No possible loss is being reported.")


@app.command(rich_help_panel=_PANEL)
def replay(
    source: Annotated[
        str,
        typer.Argument(help="The superseded cluster's Redis URL, or the data directory of its `cellq up`."),
    ],
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply the writes that a superseded cluster kept in its log. Exits 1 if any is refused."""
    from cellq_ops import replay as replays

    async def run(kept_url: str) -> replays.Report:
        async with Sender(live_url) as sender:
            return await replays.replay(kept_url, sender)

    live_url = redis_url(data)
    with replays.kept_redis(source) as kept_url:
        report = asyncio.run(run(kept_url))
    if as_json:
        print_json(report)
    else:
        if report.refused:
            rows = [[r.logged_at, r.workspace, r.id, r.reason] for r in report.refused]
            print_table(["LOGGED", "WORKSPACE", "CELL", "REFUSAL"], rows)
        print(
            f"Commands replayed: {report.replayed}. Refused, and still kept: {len(report.refused) or 'none'}."
        )
    if report.refused:
        raise typer.Exit(1)
