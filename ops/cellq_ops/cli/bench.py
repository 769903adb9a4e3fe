"""`cellq bench`."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from cellq_core.errors import InvalidRequest, SetupError
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.printing import print_json

app = typer.Typer()


@app.command(rich_help_panel="Operate")
def bench(
    peers: Annotated[bool, typer.Option("--peers", help="Compare with PostgreSQL, which it starts.")] = False,
    fleet: Annotated[
        bool, typer.Option("--fleet", help="Measure a fleet's latency, bucket traffic and takeovers.")
    ] = False,
    scale: Annotated[bool, typer.Option("--scale", help="Measure many cells, long cells and load.")] = False,
    memory: Annotated[bool, typer.Option("--memory", help="Measure the memory API.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Take only this measure. May be repeated.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="The longest interval. Under 10, the run is only a trial.")
    ] = 30,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns a side in each comparison.")] = 3,
    transcripts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replay these chat transcripts as the events.")
    ] = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Draw the ratios against their targets.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to make its temporary folder, if not /var/tmp.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Start a stack of its own and measure it. Exits 1 if a measure fails or a write is lost."""
    from cellq_ops.bench.chart import draw_chart
    from cellq_ops.bench.plan import Plan
    from cellq_ops.bench.report import print_report
    from cellq_ops.bench.run import choose, run

    if not 0.1 <= seconds <= 3600:
        raise InvalidRequest("--seconds must be from 0.1 to 3600.")
    if chart and not peers:
        raise InvalidRequest("--chart draws ratios to PostgreSQL, so it needs --peers.")
    if chart and (chart.is_dir() or not chart.parent.is_dir() or not os.access(chart.parent, os.W_OK)):
        raise SetupError(f"Cannot write {chart}: give --chart a file in a folder that you can write to.")
    try:
        report = run(
            Plan(peers, seconds, rounds, transcripts, data), choose(only or [], peers, fleet, scale, memory)
        )
    except asyncio.CancelledError:
        fail("Interrupted. The servers are stopped and their data is removed.")
    (print_json if as_json else print_report)(report)
    if chart:
        chart.write_text(draw_chart(report), encoding="utf-8")
    if report["failures"]:
        raise typer.Exit(1)
