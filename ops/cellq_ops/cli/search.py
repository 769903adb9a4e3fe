"""`cellq search`."""

import sys
from typing import Annotated

import typer

from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import UrlOption, WorkspaceOption, connect
from cellq_ops.cli.filters import (
    CallerOption,
    KindOption,
    OutcomeOption,
    PrefixOption,
    SinceOption,
    UntilOption,
    UpdatedSinceOption,
)
from cellq_ops.printing import print_json, print_table

app = typer.Typer()


@app.command()
def search(
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help='Words, and "phrases" in quotes.')],
    event_type: Annotated[str | None, typer.Option(help="Only events of this type.")] = None,
    kind: KindOption = "*",
    prefix: PrefixOption = None,
    caller_id: CallerOption = None,
    outcome: OutcomeOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    updated_since: UpdatedSinceOption = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many hits.")] = 20,
    cursor: Annotated[str | None, typer.Option(help="Go on from an earlier search.")] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Find the events that have all of these words, from the cell that changed last."""
    with connect(url, workspace) as client:
        hits = client.search(
            " ".join(query),
            limit=limit,
            cursor=cursor,
            event_type=event_type,
            kind=kind,
            id_prefix=prefix,
            caller_id=caller_id,
            outcome=outcome.value if outcome else None,
            since=since,
            until=until,
            updated_since=updated_since,
        )
    if json:
        print_json({"hits": list(hits), "next_cursor": hits.next_cursor})
    elif hits:
        print_table(["CELL", "EVENT", "TEXT"], [[hit.cell_id, hit.sequence, hit.snippet] for hit in hits])
    if not json and (hits.next_cursor or not hits):
        print(f"There may be more: add --cursor {hits.next_cursor}" if hits else "No hits.", file=sys.stderr)
    if hits.unread_cells:
        fail(f"These cells could not be searched: {', '.join(map(repr, hits.unread_cells))}.")
