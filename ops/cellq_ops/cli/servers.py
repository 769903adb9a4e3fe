"""Commands that run servers: everything on one machine, or one role of a fleet."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from cellq_ops.cli.common import fail
from cellq_ops.data_dir import DEFAULT_DATA

COMMANDS = ("up", "gateway", "worker", "jobs")
_PANEL = "Run"

app = typer.Typer()


@app.command(rich_help_panel=_PANEL)
def up(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The gateway's port; 0 picks a free one.")
    ] = 8080,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where everything is kept.")] = DEFAULT_DATA,
    workers: Annotated[int, typer.Option(min=1, max=64, help="How many workers to run.")] = 1,
) -> None:
    """Run everything on this machine: Redis, workers, jobs and a gateway."""
    # Only the children import these, and each of them would say that its own is missing.
    for name in ("apsw", "rq", "uvicorn"):
        if find_spec(name) is None:
            raise ModuleNotFoundError(name=name)
    from cellq_ops.launcher import launch

    launch(data, port, workers)


@app.command(rich_help_panel=_PANEL)
def gateway(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8080,
) -> None:
    """Run a gateway of a fleet. Needs CELLQ_REDIS_URL."""
    from cellq_gateway.server import serve

    serve(host, port)


@app.command(rich_help_panel=_PANEL)
def worker(
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="This worker's own cache, emptied at every start.")
    ] = DEFAULT_DATA / "worker",
) -> None:
    """Run a worker of a fleet. Needs CELLQ_REDIS_URL and CELLQ_BUCKET_URL."""
    from cellq_worker.admission import StoppedForGood
    from cellq_worker.main import run
    from cellq_worker.processes import SUPERSEDED_STATUS

    try:
        run(data.absolute())
    except StoppedForGood as cause:
        fail(str(cause), SUPERSEDED_STATUS)


@app.command(rich_help_panel=_PANEL)
def jobs() -> None:
    """Run the background jobs of a fleet. Needs CELLQ_REDIS_URL and CELLQ_BUCKET_URL."""
    from cellq_worker.jobs.main import run

    run()
