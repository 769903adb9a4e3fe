"""`cellq token`."""

from enum import StrEnum
from typing import Annotated

import typer

from cellq_ops.cli.common import JsonOption
from cellq_ops.cli.connect import IdArgument, UrlOption, connect
from cellq_ops.printing import print_json

app = typer.Typer()


class Scope(StrEnum):
    events = "events"
    streams = "streams"
    all = "all"


@app.command()
def token(
    cell_id: IdArgument,
    scope: Annotated[Scope, typer.Option(help="What it reads. `all` adds KV, records and exports.")] = (
        Scope.events
    ),
    event_type: Annotated[
        list[str] | None, typer.Option(help="Show only events of this type. It may be repeated.")
    ] = None,
    ttl_seconds: Annotated[int | None, typer.Option(help="How long it lasts; an hour by default.")] = None,
    json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Print a token that reads one cell, for a browser. This needs a gateway."""
    with connect(url, None) as client:
        issued = client.cell(cell_id).token(ttl_seconds, scope=scope.value, event_types=event_type)
    if json:
        print_json({"token": issued})
    else:
        print(issued)
