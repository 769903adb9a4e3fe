"""`cellq changes`."""

import sys
from typing import Annotated

import msgspec
import typer

from cellq import Change
from cellq_ops import rendering
from cellq_ops.cli.common import JsonOption
from cellq_ops.cli.connect import UrlOption, WorkspaceOption, connect
from cellq_ops.cli.filters import CallerOption, KindOption, OutcomeOption, PrefixOption
from cellq_ops.printing import print_json, printable

app = typer.Typer()


def _describe(change: Change) -> str:
    if not (cell := change.cell):
        return f"{change.cell_id}  deleted"
    return f"{cell.id}  {cell.outcome}, at event {cell.event_sequence}, {rendering.when(cell.updated_at)}"


@app.command()
def changes(
    cursor: Annotated[
        str | None, typer.Option(help="Go on from an earlier run, or from `now`. By default, every cell.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    kind: KindOption = "*",
    prefix: PrefixOption = None,
    caller_id: CallerOption = None,
    outcome: OutcomeOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Print each cell that has changed, as it now is, and each deletion."""
    with connect(url, workspace) as client:
        feed = client.feed(
            cursor,
            follow=follow,
            raw=True,
            kind=kind,
            id_prefix=prefix,
            caller_id=caller_id,
            outcome=outcome.value if outcome else None,
        )
        try:
            for change in feed:
                if json:
                    print_json(msgspec.json.encode(msgspec.structs.asdict(change) | {"cursor": feed.cursor}))
                else:
                    print(printable(_describe(change)), flush=True)
        finally:
            print(f"To go on from here: --cursor {feed.cursor}", file=sys.stderr)
